"""Rows of a GPU table, with a column for each field or a row for each reading."""

import math
import re
from collections import Counter
from collections.abc import Iterable

from flopledger.core.errors import InputError
from flopledger.core.frames import Frames
from flopledger.core.gpu_fields import is_gpu_field
from flopledger.ingest.parsing.gpu_labels import IDENTITY_NAMES
from flopledger.ingest.parsing.gpu_samples import GpuSamples, page_id
from flopledger.ingest.parsing.values import is_blank, real
from flopledger.ingest.reading import Reading

TIME_NAMES = ("timestamp", "time", "ts", "datetime", "date_time")
METRIC_NAMES = ("metric_name", "metric", "field", "field_name", "name")
_UNIT = re.compile(r" ?(%|W|MiB|MHz|C)$")
_NO_VALUE = re.compile(r"\[.*\]|<<<.*>>>|ERR!|Not Supported|Unknown Error", re.IGNORECASE)


def read_gpu_rows(
    reading: Reading, names: list[str], rows: Iterable[tuple[int, list[str]]]
) -> Frames:
    samples = GpuSamples(reading.source.name, reading.warn)
    time_at = _position(names, TIME_NAMES)
    metric_at = _position(names, METRIC_NAMES) if "value" in names else None
    fields = [(names.index(name), name) for name in dict.fromkeys(names) if is_gpu_field(name)]
    identity_at = [i for i, name in enumerate(names) if name in IDENTITY_NAMES and i != metric_at]
    devices: dict[tuple[str, ...], int] = {}
    undated: Counter[tuple[int, str]] = Counter()
    last_time = ("", 0)
    for line, cells in rows:
        if metric_at is not None:
            metric = cells[metric_at]
            fields = [(names.index("value"), metric)] if is_gpu_field(metric) else []
        try:
            values = [(name, _number(cells[at], name)) for at, name in fields]
            if time_at is not None and (not cells[time_at] or cells[time_at] != last_time[0]):
                last_time = (cells[time_at], reading.times.epoch_us(cells[time_at]))
        except InputError as error:
            reading.skip(line, error)
            continue
        reading.records += 1
        identity = tuple(cells[at] for at in identity_at)
        if identity not in devices:
            devices[identity] = samples.device({names[at]: cells[at] for at in identity_at})
        device = devices[identity]
        for name, value in values:
            page = 0
            if time_at is None:
                undated[device, name] += 1
                page = page_id(reading.source.digest, undated[device, name])
            samples.add(device, last_time[1], page, name, value, line)
    reading.require_records("GPU samples")
    return samples.frames()


def _position(names: list[str], wanted: Iterable[str]) -> int | None:
    return next((names.index(name) for name in wanted if name in names), None)


def _number(cell: str, name: str) -> float:
    """NaN for a blank."""
    try:
        return float(cell)
    except ValueError:
        if is_blank(cell) or _NO_VALUE.fullmatch(cell):
            return math.nan
    if re.fullmatch(r"0[xX][0-9a-fA-F]{1,16}", cell):
        return float(int(cell, 16))
    return real(_UNIT.sub("", cell), name)
