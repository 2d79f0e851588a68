"""Tables of DCGM fields over time: a column for each field, or a row for each reading."""

import re

from flopledger.core.frames import Frames
from flopledger.core.gpu_fields import is_gpu_field
from flopledger.ingest.parsing import tables
from flopledger.ingest.parsing.gpu_tables import (
    METRIC_NAMES,
    TIME_NAMES,
    VALUE_NAMES,
    read_gpu_rows,
)
from flopledger.ingest.parsing.series import is_gpu_metric
from flopledger.ingest.reading import Format, Reading
from flopledger.ingest.source import Source


def _layout(source: Source) -> tables.Layout | None:
    def is_header(cells: list[str]) -> bool:
        names = {tables.column_name(cell) for cell in cells}
        if names.isdisjoint(TIME_NAMES):
            return False
        if not names.isdisjoint(VALUE_NAMES) and not names.isdisjoint(METRIC_NAMES):
            return any(map(is_gpu_metric, re.findall(r"\w+", source.head_text)))
        return any(map(is_gpu_field, names))

    return tables.find_header(source, is_header)


def recognises(source: Source) -> bool:
    return _layout(source) is not None


def read(reading: Reading) -> Frames:
    layout = _layout(reading.source)
    assert layout
    return read_gpu_rows(reading, layout.names, tables.rows(reading, layout))


FORMAT = Format("dcgm_table", recognises, read)
