"""`nvidia-smi --query-gpu=… --format=csv`, with or without its header and units."""

import re
from collections.abc import Iterator
from itertools import islice, pairwise

from flopledger.core.errors import InputError
from flopledger.core.frames import Frames
from flopledger.core.gpu_fields import is_gpu_field
from flopledger.ingest.parsing import tables
from flopledger.ingest.parsing.gpu_labels import IDENTITY_NAMES
from flopledger.ingest.parsing.gpu_tables import read_gpu_rows
from flopledger.ingest.reading import Format, Reading
from flopledger.ingest.source import Source

_FIELD = re.compile(r"(?i)(utilization|memory|power|temperature|clocks\w*)\.[\w.]+( ?\[.*\])?")
_STAMP = re.compile(r"\d{4}/\d\d/\d\d \d\d:\d\d:\d\d\.\d{3}")
_WITH_UNIT = re.compile(r"[\d.,]+ (%|MiB|W|MHz)")
_SAMPLE_ROWS = 2000


def _is_header(cells: list[str]) -> bool:
    return any(map(_FIELD.fullmatch, cells)) and not any("--" in cell for cell in cells)


def _is_data(cells: list[str]) -> bool:
    marked = any(_STAMP.fullmatch(cell) or _WITH_UNIT.fullmatch(cell) for cell in cells)
    return len(cells) > 1 and marked


def _first_row(source: Source) -> tables.Layout | None:
    """With no header, only a file that opens with a row is taken for one."""
    layout = tables.find_header(source, _is_data)
    above = source.head_text.split("\n")[: layout.header_line - 1] if layout else []
    return None if any(line.strip() and "nvidia-smi" not in line for line in above) else layout


def recognises(source: Source) -> bool:
    return bool(tables.find_header(source, _is_header) or _first_row(source))


def read(reading: Reading) -> Frames:
    layout = tables.find_header(reading.source, _is_header) or _layout_without_header(reading)
    rows = tables.rows(reading, layout)
    if {"index", "uuid", "gpu_uuid", "pci_bus_id", "gpu_bus_id"}.isdisjoint(layout.names):
        return read_gpu_rows(reading, [*layout.names, "index"], _indexed(reading, layout, rows))
    return read_gpu_rows(reading, layout.names, rows)


def _layout_without_header(reading: Reading) -> tables.Layout:
    first = _first_row(reading.source)
    assert first
    start, width = first.header_line - 1, len(first.names)
    if reading.columns is not None and len(reading.columns) == width:
        return tables.Layout(list(map(tables.column_name, reading.columns)), first.delimiter, start)
    # Only units that one field has are safe to name: two percentages could be in either order.
    cells = tables.split_line(reading.source.head_text.split("\n")[start], first.delimiter)
    names = [_name_from_unit(cell.strip()) for cell in cells]
    hint = f"pass its {width} --query-gpu fields as --columns"
    if reading.columns is not None:
        raise InputError(f"--columns names {len(reading.columns)} fields; {hint}", start + 1)
    names = [name if names.count(name) == 1 else "unnamed" for name in names]
    # A lone wattage that never moves is a limit, not a draw.
    layout = tables.Layout(names, first.delimiter, start)
    if "power_draw" in names:
        at = names.index("power_draw")
        if len({row[at] for row in _sample(reading, layout)}) == 1:
            names[at] = "unnamed"
    if not any(map(is_gpu_field, names)):
        raise InputError(f"nvidia-smi output with no header; {hint}", start + 1)
    known = ", ".join(name for name in names if is_gpu_field(name) or name in IDENTITY_NAMES)
    reading.warn(f"no header, so only {known} was read, by its unit; {hint}")
    return layout


def _name_from_unit(cell: str) -> str:
    if _STAMP.fullmatch(cell):
        return "timestamp"
    if cell.startswith("GPU-"):
        return "uuid"
    if cell.startswith(("NVIDIA ", "Tesla ")):
        return "name"
    return "power_draw" if cell.endswith(" W") else "unnamed"


def _sample(reading: Reading, layout: tables.Layout) -> list[list[str]]:
    scratch = Reading(reading.source, reading.times)
    return [cells for _, cells in islice(tables.rows(scratch, layout), _SAMPLE_ROWS)]


def _indexed(
    reading: Reading, layout: tables.Layout, rows: Iterator[tuple[int, list[str]]]
) -> Iterator[tuple[int, list[str]]]:
    """With no column that names the GPU, each poll still prints the GPUs in order."""
    gpus = _gpus_per_poll(reading, layout)
    if gpus > 1:
        reading.warn(f"no index or uuid column; the timestamps show {gpus} GPUs in each poll")
    for ordinal, (line, cells) in enumerate(rows):
        yield line, [*cells, str(ordinal % gpus) if gpus > 1 else ""]


def _gpus_per_poll(reading: Reading, layout: tables.Layout) -> int:
    """A poll's rows come in a burst, milliseconds apart."""
    sample = _sample(reading, layout)
    if "timestamp" not in layout.names:
        if len(sample) > 1:
            reading.warn("no timestamp, index or uuid column, so all rows are read as one GPU")
        return 1
    at = layout.names.index("timestamp")
    times_us = [reading.times.epoch_us(row[at]) for row in sample if _STAMP.fullmatch(row[at])]
    gaps_us = [later - earlier for earlier, later in pairwise(times_us)]
    if gaps_us and max(gaps_us) < 100_000 and len(times_us) <= 16:
        return len(times_us)
    for gpus in range(2, 17):
        between = gaps_us[gpus - 1 :: gpus]
        within = [gap for i, gap in enumerate(gaps_us, 1) if i % gpus]
        if between and _typical(between, 0.1) > 4 * _typical(within, 0.95):
            return gpus
    return 1


def _typical(values: list[int], quantile: float) -> int:
    return sorted(values)[int(quantile * len(values))]


FORMAT = Format("nvidia_smi", recognises, read)
