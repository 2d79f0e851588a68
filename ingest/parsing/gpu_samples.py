"""GPU readings under any source's names, to device and sample facts."""

import hashlib
from collections import Counter
from collections.abc import Callable, Mapping

import polars as pl

from flopledger.core.errors import InputError
from flopledger.core.facts import GPU_DEVICES, GPU_SAMPLES
from flopledger.core.frames import FLAG, ID, INT, REAL, TEXT, Frames, Table
from flopledger.core.gpu_fields import ACTIVITY_COLUMNS, AMD_CLOCK, XID_COUNT, short_name
from flopledger.core.place_facts import PLACE_FACTS
from flopledger.ingest.parsing.gpu_holders import pod_places
from flopledger.ingest.parsing.gpu_labels import Device, identify
from flopledger.ingest.parsing.gpu_units import in_stored_units

_CHUNK_READINGS = 500_000
_SCHEMA = {"device": INT, "time": INT, "page": ID, "name": TEXT, "value": REAL, "line": INT}
_SERIES = Table(
    "series",
    {
        "gpu": TEXT,
        "host": TEXT,
        "slice": TEXT,
        "slice_size": INT,
        "holder": TEXT,
        "is_secondary": FLAG,
        "clock_type": TEXT,
        "counted_xid": INT,
    },
)
_SAMPLE_KEY = ("gpu", "time", "page", "slice")


def page_id(file_digest: bytes, ordinal: int) -> int:
    """What stands in for a time, for a file's `ordinal`-th sample that has none."""
    return int.from_bytes(hashlib.sha256(file_digest + str(ordinal).encode()).digest()[:8]) | 1


class GpuSamples:
    """Collects readings one at a time, and gives one wide row for each GPU and time."""

    def __init__(self, origin: str, warn: Callable[[str], None]) -> None:
        """`origin` names the file or feed, and stands in for a host that is not stated."""
        self.dropped: Counter[str] = Counter()
        """Impossible values, by their source's name for them. `frames` fills it."""
        self._origin = origin
        self._warn = warn
        self._devices: dict[Device, int] = {}
        self._pending: list[tuple[int, int, int, str, float, int]] = []
        self._chunks: list[pl.DataFrame] = []

    def device(self, labels: Mapping[str, str]) -> int:
        """A handle for the GPU or MIG slice that these lower-case labels name."""
        return self._devices.setdefault(identify(labels, self._origin), len(self._devices))

    def add(self, device: int, time_us: int, page: int, name: str, value: float, line: int) -> None:
        """`line` is 0 where the source has no lines."""
        self._pending.append((device, time_us, page, name, value, line))
        if len(self._pending) >= _CHUNK_READINGS:
            self._flush()

    def _flush(self) -> None:
        self._chunks.append(pl.DataFrame(self._pending, _SCHEMA, orient="row"))
        self._pending = []

    def frames(self) -> Frames:
        self._flush()
        readings = pl.concat(self._chunks)
        if readings.is_empty():
            raise InputError("holds none of the GPU fields that flopledger uses")
        devices = [vars(device) for device in self._devices]
        series = _SERIES.from_rows(devices).with_columns(device=pl.int_range(pl.len()))
        readings = _named_by_labels(readings, series)
        readings = readings.join(series.select("device", "host"), on="device")
        readings = self._without_impossible(in_stored_units(readings))
        return {
            GPU_DEVICES: GPU_DEVICES.from_rows(devices).group_by("gpu").max(),
            GPU_SAMPLES: _wide(readings, series),
            **({PLACE_FACTS: pods} if len(pods := pod_places(readings, series)) else {}),
        }

    def _without_impossible(self, readings: pl.DataFrame) -> pl.DataFrame:
        impossible = ~pl.col("value").is_between(0, pl.col("highest"))
        bad = readings.filter(impossible).group_by("name").agg(pl.len(), pl.col("line").min())
        self.dropped = Counter(dict(bad.select("name", "len").iter_rows()))
        for name, times, line in bad.sort("line", "name").iter_rows():
            where = f", the first on line {line}" if line else ""
            self._warn(f"dropped {times:,} impossible values of {name}{where}")
        return readings.with_columns(value=pl.when(~impossible).then("value"))


def _named_by_labels(readings: pl.DataFrame, series: pl.DataFrame) -> pl.DataFrame:
    """AMD has one metric for all its clocks, and DCGM one for the counts of all Xids."""
    names = readings["name"].unique().to_list()
    clocks, counts = ([n for n in names if short_name(n) == s] for s in (AMD_CLOCK, XID_COUNT))
    if not clocks and not counts:
        return readings
    name, clock_type = pl.col("name"), pl.col("clock_type").str.to_lowercase()
    is_counted = name.is_in(counts) & (pl.col("value") > 0)
    return (
        readings.join(series.select("device", "clock_type", "counted_xid"), on="device")
        .with_columns(
            name=pl.when(name.is_in(clocks) & clock_type.str.ends_with("system"))
            .then(pl.lit("sm_clock_mhz"))
            .when(name.is_in(clocks) & clock_type.str.ends_with("memory"))
            .then(pl.lit("memory_clock_mhz"))
            .when(is_counted)
            .then(pl.lit("recent_xid"))
            .otherwise(name),
            value=pl.when(is_counted).then("counted_xid").otherwise("value"),
        )
        .select(list(_SCHEMA))
    )


def _wide(readings: pl.DataFrame, series: pl.DataFrame) -> pl.DataFrame:
    column, value = pl.col("column"), pl.col("value")
    if secondary := series.filter("is_secondary")["device"].to_list():
        is_the_boards = column.is_in(("util", "memory_util"))
        readings = readings.filter(~(pl.col("device").is_in(secondary) & is_the_boards))
    columns = readings["column"].unique().to_list()
    by_series = readings.group_by("device", "time", "page").agg(
        *(value.filter(column == name).max().alias(name) for name in columns),
        activity_blank=(value.is_null() & column.is_in(ACTIVITY_COLUMNS)).any(),
    )
    # Every pod or job that shares a GPU gets its own copy of a reading; they merge here.
    holders = pl.col("holder").drop_nulls().unique().sort().str.join(",")
    samples = (
        by_series.join(series, on="device")
        .group_by(_SAMPLE_KEY)
        .agg(
            pl.col(*columns, "slice_size").max(),
            pl.col("activity_blank").any(),
            holders=holders if series["holder"].count() else pl.lit(""),
        )
    )
    # Null, not empty, so that the other parts of a sample can fill them in.
    return samples.with_columns(
        activity_blank=pl.when("activity_blank").then(True),
        holders=pl.when(pl.col("holders") != "").then("holders"),
    )
