"""Columns of GPU readings to one wide row for each GPU and time, for files and OTLP alike."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from flopledger.core.frames import FLAG, ID, INT, REAL, TEXT
from flopledger.core.gpu_fields import ACTIVITY_COLUMNS, AMD_CLOCK, XID_COUNT, meaning, short_name
from flopledger.ingest.parsing.gpu_holders import pod_places
from flopledger.ingest.parsing.gpu_labels import Device
from flopledger.ingest.parsing.gpu_units import Flags, Floats, Ints, Signs, in_stored_units

_DEVICE_TYPES = {"index": INT, "slice_size": INT, "counted_xid": INT, "is_secondary": FLAG}
_BY_LABEL = ("sm_clock_mhz", "memory_clock_mhz", "recent_xid")
_OF_THE_BOARD = ("util", "memory_util")


class Readings(NamedTuple):
    """One element of each array for each reading."""

    device: Ints
    time_us: Ints
    page: Ints
    """The bits of a page's unsigned id."""
    name: Ints
    value: Floats

    def among(self, which: Ints | Flags) -> "Readings":
        device, time_us, page, name, value = self
        return Readings(device[which], time_us[which], page[which], name[which], value[which])


class Rows(NamedTuple):
    devices: pl.DataFrame
    """A row for each `gpu` of each `part`."""
    samples: pl.DataFrame
    described_in: Ints
    """Each sample's row of `devices`."""
    places: pl.DataFrame
    impossible: Ints
    """Which readings were."""


def wide_rows(
    readings: Readings,
    names: Sequence[str],
    devices: Sequence[Device],
    parts: Sequence[int],
    signs: Signs | None = None,
) -> Rows:
    """`parts` says which file or request each device is from. No part bears on another's rows.

    Where the readings are only a stretch of a file's time, `signs` are those of all, by device.
    """
    series = pl.DataFrame(
        pl.Series(name, column, _DEVICE_TYPES.get(name, TEXT))
        for name, column in zip(Device._fields, zip(*devices, strict=True), strict=True)
    ).with_columns(pl.Series("part", parts, INT))
    names = [*names, *_BY_LABEL]
    readings = _named_by_labels(readings, names, devices)
    fields = [known.field.column if (known := meaning(name)) else "" for name in names]

    def is_of(columns: Sequence[str]) -> Flags:
        return np.array([field in columns for field in fields])[readings.name]

    kept = np.flatnonzero(~is_of([""]))
    if len(kept) < len(readings.name):
        readings = readings.among(kept)
    host_of = _numbered(zip(parts, (one.host for one in devices), strict=True))
    signs = signs and signs._replace(source=host_of[signs.source])
    value, is_impossible = in_stored_units(
        names, readings.name, host_of[readings.device], readings.value, signs
    )
    readings = readings._replace(value=value)
    if series["is_secondary"].any():
        is_copy = series["is_secondary"].to_numpy()[readings.device] & is_of(_OF_THE_BOARD)
        readings = readings.among(~is_copy)

    # Every pod or job that shares a GPU gets its own copy of a reading; they merge in one row.
    board = _numbered((part, one.gpu, one.slice) for part, one in zip(parts, devices, strict=True))
    moment = _distinct(readings.time_us)[0]
    if readings.page.any():
        moment = _distinct(_distinct(readings.page)[0] * len(moment) + moment)[0]
    row, first = _distinct(board[readings.device] * (moment.max(initial=0) + 1) + moment)
    is_blank = np.zeros(len(first), bool)
    is_blank[row[np.isnan(readings.value) & is_of(ACTIVITY_COLUMNS)]] = True
    samples = pl.DataFrame(
        [
            *series["gpu", "slice"][readings.device[first]],
            pl.Series("time", readings.time_us[first]),
            pl.Series("page", readings.page[first].view(np.uint64), ID),
            # Null, not false, so that the other parts of a sample can fill it in.
            pl.Series("activity_blank", np.where(is_blank, 1, np.nan), nan_to_null=True).cast(FLAG),
            *_values(readings, fields, row, len(first)),
        ]
    )
    places = pl.DataFrame()
    if series["holder"].count() or series["slice_size"].count():
        one = _distinct(row * len(devices) + readings.device)[1]
        seen = series[readings.device[one]].with_columns(
            pl.Series("row", row[one]), *samples["time", "page"][row[one]]
        )
        samples, places = samples.with_columns(_holdings(seen)), pod_places(seen)
    gpu = _numbered(zip(parts, (one.gpu for one in devices), strict=True))
    described = series["part", "gpu", "uuid", "host", "index", "pci", "model"]
    if gpu.max() + 1 < len(gpu):
        described = described.group_by("part", "gpu", maintain_order=True).max()
    return Rows(described, samples, gpu[readings.device[first]], places, kept[is_impossible])


def _numbered(keys: Iterable[Hashable]) -> Ints:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)


def _distinct(keys: Ints) -> tuple[Ints, Ints]:
    """Each key's place among the distinct ones in order, and where to find one of each."""
    ordered = np.sort(keys)
    distinct = np.append(ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]])
    place = distinct.searchsorted(keys)
    found = np.empty(len(distinct), np.int64)
    found[place] = np.arange(len(keys))
    return place, found


def _named_by_labels(readings: Readings, names: list[str], devices: Sequence[Device]) -> Readings:
    """AMD has one metric for all its clocks, and DCGM one for the counts of all Xids."""
    sm_clock, memory_clock, recent_xid = range(len(names) - len(_BY_LABEL), len(names))
    short = np.array([short_name(name) for name in names])
    name, value = readings.name, readings.value
    if AMD_CLOCK in short:
        kinds = np.array([(one.clock_type or "").lower()[-6:] for one in devices])
        is_clock = (short == AMD_CLOCK)[name]
        name = np.where(is_clock & (kinds == "system")[readings.device], sm_clock, name)
        name = np.where(is_clock & (kinds == "memory")[readings.device], memory_clock, name)
    if XID_COUNT in short:
        is_counted = (short == XID_COUNT)[name] & (value > 0)
        codes = np.array([one.counted_xid for one in devices], float)
        name = np.where(is_counted, recent_xid, name)
        value = np.where(is_counted, codes[readings.device], value)
    return readings._replace(name=name, value=value)


def _values(readings: Readings, fields: Sequence[str], row: Ints, rows: int) -> list[pl.Series]:
    """Of several readings of one field in a row, the largest."""
    columns = [field for field in dict.fromkeys(fields) if field]
    column = np.array([columns.index(field) if field else 0 for field in fields])[readings.name]
    cells = np.full((len(columns), rows), np.nan)
    with np.errstate(invalid="ignore"):
        np.fmax.at(cells.reshape(-1), column * rows + row, readings.value)
    return [
        pl.Series(name, own, REAL, nan_to_null=True)
        for name, own in zip(columns, cells, strict=True)
    ]


def _holdings(seen: pl.DataFrame) -> pl.DataFrame:
    """`seen` has each device of each row, in the rows' order."""
    holders = pl.col("holders").list.drop_nulls().list.unique().list.sort().list.join(",")
    return (
        seen.group_by("row", maintain_order=True)
        .agg(pl.col("slice_size").max(), holders="holder")
        .select("slice_size", holders=holders.replace("", None))
    )
