"""Rows of a GPU table, with a column for each field or a row for each reading."""

from collections import Counter
from collections.abc import Iterable

from flopledger.core.errors import InputError
from flopledger.core.frames import Frames
from flopledger.core.gpu_fields import is_gpu_field
from flopledger.ingest.parsing.gpu_cells import cell_reading
from flopledger.ingest.parsing.gpu_labels import IDENTITY_NAMES
from flopledger.ingest.parsing.gpu_samples import GpuSamples, page_id
from flopledger.ingest.parsing.series import parse_labels
from flopledger.ingest.reading import Reading

TIME_NAMES = ("timestamp", "time", "ts", "datetime", "date_time")
METRIC_NAMES = ("metric_name", "metric", "field", "field_name", "name")
VALUE_NAMES = ("value", "value_a", "metric_value")
# Columns that hold all the labels of a series as text.
_LABELS_NAMES = ("labels", "labels_raw", "tags")


def read_gpu_rows(
    reading: Reading, names: list[str], rows: Iterable[tuple[int, list[str]]]
) -> Frames:
    samples = GpuSamples(reading)
    time_at = _position(names, TIME_NAMES)
    value_at = _position(names, VALUE_NAMES)
    metric_at = None if value_at is None else _position(names, METRIC_NAMES)
    labels_at = _position(names, _LABELS_NAMES)
    fields = [(names.index(name), name) for name in dict.fromkeys(names) if is_gpu_field(name)]
    identity_at = [i for i, name in enumerate(names) if name in IDENTITY_NAMES and i != metric_at]
    devices: dict[tuple[str, ...], int] = {}
    undated: Counter[tuple[int, str]] = Counter()
    last_time = ("", 0)
    for line, cells in rows:
        if metric_at is not None and value_at is not None:
            metric = cells[metric_at]
            fields = [(value_at, metric)] if is_gpu_field(metric) else []
        try:
            values = [cell_reading(name, cells[at]) for at, name in fields]
            if time_at is not None and (not cells[time_at] or cells[time_at] != last_time[0]):
                last_time = (cells[time_at], reading.times.epoch_us(cells[time_at]))
        except InputError as error:
            reading.skip(line, error)
            continue
        reading.records += 1
        identity = tuple(cells[at] for at in identity_at)
        identity += () if labels_at is None else (cells[labels_at],)
        if identity not in devices:
            labels = {} if labels_at is None else parse_labels(cells[labels_at])
            labels |= {names[at]: cells[at] for at in identity_at if cells[at]}
            devices[identity] = samples.device(labels)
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
