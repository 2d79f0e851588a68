"""Prometheus text: saved /metrics and /federate pages, OpenMetrics, and what promtool prints."""

import re
from contextlib import suppress
from pathlib import Path

from flopledger.core.errors import InputError
from flopledger.core.frames import Frames
from flopledger.ingest.parsing.fabric_series import FabricSeries, is_fabric_metric
from flopledger.ingest.parsing.gpu_samples import GpuSamples, page_id
from flopledger.ingest.parsing.series import is_gpu_metric, parse_labels
from flopledger.ingest.parsing.values import real
from flopledger.ingest.reading import Reading

_START = re.compile(
    r"(?i)\s*(?:(?:dcgm|amd|gpu|pcie|nccl|node_infiniband|node_uname)_\w+ *\{"
    r'|\{.*__name__="(?:dcgm|amd|gpu|nccl|node_infiniband)_)'
)
_BARE_SAMPLE = re.compile(r"\s*((?i:dcgm|amd|gpu)_\w+) +[-+\d.eE]+\s*")
_POINT = r"(?P<value>[^\s=]\S*)(?:\s+(?:@\[)?(?P<stamp>\d[\d.eE+]*)\]?)?(?:\s+#.*)?"
_SAMPLE = re.compile(
    r'\s*(?P<name>\w*) *\{(?P<labels>(?:[^"}]++|"(?:[^"\\]++|\\.)*+")*+)\}'
    rf"\s*(?:(?:=> *)?{_POINT}|=>)\s*"
)
# `promtool query range` names a series once, and then lists its points.
_LISTED_POINT = re.compile(r"\s*(?P<value>\S+) @\[(?P<stamp>[\d.]+)\]\s*")
_DESCRIPTION = re.compile(r"\s*# (?:HELP|TYPE) \S+")
_CLOCK_LINE = re.compile(r"(?i)[\s#=*-]*(?:(?:time|timestamp|date)[:= ]+)?(.*\d{4}.*?)[\s#=*-]*")


def read_pages(reading: Reading) -> Frames:
    pages = _Pages(reading)
    for line, text in reading.source.lines():
        try:
            pages.read_line(line, text)
        except InputError as error:
            reading.skip(line, error)
    reading.require_records("samples")
    fabric = pages.fabric.frames()
    return {**pages.samples.frames(), **fabric} if pages.has_gpus or not fabric else fabric


class _Pages:
    def __init__(self, reading: Reading) -> None:
        self.samples = GpuSamples(reading)
        self.fabric = FabricSeries(Path(reading.source.name).stem)
        self.has_gpus = False
        self._reading = reading
        self._labels: dict[str, tuple[str, int | None]] = {}
        self._listed: tuple[str, str] | None = None
        self._on_page: set[object] = set()
        self._pages = 0
        self._turn_page(0)

    def read_line(self, line: int, text: str) -> None:
        if _START.match(text):
            self._listed = None
            if not (match := _SAMPLE.fullmatch(text)):
                raise InputError("not a complete sample")
            if match["value"]:
                self._add(line, (match["name"], match["labels"]), match)
            else:
                self._listed = match["name"], match["labels"]
        elif point := _LISTED_POINT.fullmatch(text):
            if self._listed:
                self._add(line, self._listed, point)
        elif description := _DESCRIPTION.match(text):
            self._note(description[0])
        elif _BARE_SAMPLE.fullmatch(text):
            self._reading.records += 1  # about the node, and no one GPU
        else:
            self._listed = None
            self._read_clock(text)

    def _read_clock(self, text: str) -> None:
        """A loop of `date; curl` dates each page."""
        clock = _CLOCK_LINE.fullmatch(text) if len(text) < 80 else None
        if clock and len(clock[1]) >= 10:
            with suppress(InputError):
                self._turn_page(self._reading.times.epoch_us(clock[1]))

    def _turn_page(self, time_us: int) -> None:
        self._pages += 1
        self._on_page.clear()
        self._time_us = time_us
        self._page = 0 if time_us else page_id(self._reading.source.digest, self._pages)

    def _note(self, item: object) -> None:
        """Nothing appears twice on a page."""
        if item in self._on_page:
            self._turn_page(0)
        self._on_page.add(item)

    def _add(self, line: int, series: tuple[str, str], point: re.Match[str]) -> None:
        name, label_text = series
        if label_text not in self._labels:
            self._labels[label_text] = parse_labels(label_text).get("__name__", ""), None
        inner_name, device = self._labels[label_text]
        name = name or inner_name
        value = real(point["value"], name)
        if stamp := point["stamp"]:
            time_us, page = self._reading.times.epoch_us(stamp), 0
        else:
            self._note(series)
            time_us, page = self._time_us, self._page
        self._reading.records += 1
        if is_fabric_metric(name):
            self.fabric.add(name, parse_labels(label_text), time_us, page, value)
        elif is_gpu_metric(name):
            self.has_gpus = True
            if device is None:
                device = self.samples.device(parse_labels(label_text))
                self._labels[label_text] = inner_name, device
            self.samples.add(device, time_us, page, name, value, line)
