"""A Grafana panel's data as CSV: a column for each series, or rows of series, time and value."""

import re
from collections import Counter
from collections.abc import Iterator

from flopledger.core.errors import InputError
from flopledger.core.frames import Frames
from flopledger.core.gpu_fields import is_gpu_field
from flopledger.ingest.parsing import tables
from flopledger.ingest.parsing.gpu_cells import cell_reading
from flopledger.ingest.parsing.gpu_samples import GpuSamples
from flopledger.ingest.parsing.gpu_tables import TIME_NAMES
from flopledger.ingest.parsing.series import parse_labels, queried_field
from flopledger.ingest.reading import Format, Reading
from flopledger.ingest.source import Source

_SELECTOR = re.compile(r"([\w:]*) *\{([^=]*=.*)\}")
# The legend of NVIDIA's dashboard, which teams often extend with the host.
_LEGEND = re.compile(r"(?i)(?:(?P<host>\w[\w.:-]{0,252}?)[ :/-]{1,9})?GPU ?(?P<gpu>\d{1,2})")
_EARLIEST_US = 10**15  # the year 2001
_LONG_NAMES = ["series", "time", "value"]


def _is_header(cells: list[str]) -> bool:
    names = [tables.column_name(cell) for cell in cells]
    if names == _LONG_NAMES:
        return True
    # Beside columns that are named for fields, `gpu0` is somebody's table and no legend.
    is_table = any(map(is_gpu_field, names))
    return (
        not is_table and any(name in TIME_NAMES for name in names) and any(map(_is_series, cells))
    )


def _is_series(title: str) -> bool:
    return bool(_SELECTOR.fullmatch(title) or _LEGEND.fullmatch(title))


def recognises(source: Source) -> bool:
    layout = tables.find_header(source, _is_header)
    return layout is not None and bool(re.search("(?i)gpu|dcgm", source.head_text))


def read(reading: Reading) -> Frames:
    layout = tables.find_header(reading.source, _is_header)
    assert layout
    samples = GpuSamples(reading)
    known: dict[tuple[str, int], tuple[str, int] | None] = {}
    for line, stamp, cells in _rows(reading, layout):
        for title, _ in cells:
            if title not in known:
                known[title] = _series(reading, samples, *title)
        try:
            if (time_us := reading.times.epoch_us(stamp)) < _EARLIEST_US:
                raise InputError(f"{stamp!r} is no date; a spreadsheet may have made it a number")
            values = [
                (series[1], *cell_reading(series[0], cell))
                for title, cell in cells
                if (series := known[title])
            ]
        except InputError as error:
            reading.skip(line, error)
            continue
        reading.records += 1
        for device, name, value in values:
            samples.add(device, time_us, 0, name, value, line)
    reading.require_records("GPU samples")
    return samples.frames()


def _rows(
    reading: Reading, layout: tables.Layout
) -> Iterator[tuple[int, str, list[tuple[tuple[str, int], str]]]]:
    """Each row's line, time and cells. A cell's key is its title, and which of that title it is."""
    seen: Counter[str] = Counter()
    titles = {}
    for at, title in enumerate(layout.titles):
        if _is_series(title):
            seen[title] += 1
            titles[at] = title, seen[title]
    time_at = next(at for at, name in enumerate(layout.names) if name in TIME_NAMES)
    for line, cells in tables.rows(reading, layout):
        if layout.names == _LONG_NAMES:
            yield line, cells[1], [((cells[0], 1), cells[2])]
        else:
            # Joining series by time leaves a hole wherever one had no point.
            pairs = ((title, cells[at]) for at, title in titles.items())
            yield line, cells[time_at], [pair for pair in pairs if pair[1] not in ("", "undefined")]


def _series(
    reading: Reading, samples: GpuSamples, title: str, repeat: int
) -> tuple[str, int] | None:
    if selector := _SELECTOR.fullmatch(title):
        labels = parse_labels(selector[2])
        name = selector[1] or labels.get("__name__")
    elif legend := _LEGEND.fullmatch(title):
        name, labels = None, {"gpu": legend["gpu"], "host": legend["host"] or ""}
        if repeat > 1:
            raise InputError(f"several series are called {title[:60]!r}; clear the panel's legend")
    else:
        raise InputError(f"the series {title[:60]!r} names no GPU; clear the panel's legend")
    field = queried_field(reading, name, labels)
    return (field, samples.device(labels)) if field else None


FORMAT = Format("grafana_csv", recognises, read)
