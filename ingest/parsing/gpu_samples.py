"""GPU readings under any source's names, to device and sample facts."""

import hashlib
import re
from collections.abc import Callable, Mapping
from typing import Any

import polars as pl

from flopledger.core.errors import InputError
from flopledger.core.facts import GPU_DEVICES, GPU_SAMPLES
from flopledger.core.frames import ID, INT, REAL, TEXT, Frames
from flopledger.core.gpu_fields import (
    AMBIGUOUS_UTIL_NAMES,
    BLANK_FP64,
    BLANK_INT32,
    BLANK_INT64,
    FIELDS_BY_NAME,
    short_name,
)

# Each part of a GPU's identity, with its labels or columns in order of preference.
_IDENTITY = {
    "uuid": ("uuid", "gpu_uuid"),
    "host": ("hostname", "host", "node", "node_name", "nodename", "instance"),
    "index": ("gpu", "index", "gpu_index", "gpu_id", "gpu_idx", "device"),
    "pci": ("pci_bus_id", "gpu_bus_id"),
    "model": ("modelname", "model_name", "gpu_model", "gpu_name", "name", "model"),
    "slice": ("gpu_i_id",),
}
IDENTITY_NAMES = frozenset(name for names in _IDENTITY.values() for name in names)
_NO_VALUE = re.compile(r"<<<.*>>>|\[.*\]|N/A")
_NIL_UUID = re.compile(r"(GPU-)?[0-]+")
_CHUNK_READINGS = 500_000
_SCHEMA = {"device": INT, "time": INT, "page": ID, "name": TEXT, "value": REAL, "line": INT}


def page_id(file_digest: bytes, ordinal: int) -> int:
    """What stands in for a time, for a file's `ordinal`-th sample that has none."""
    return int.from_bytes(hashlib.sha256(file_digest + str(ordinal).encode()).digest()[:8]) | 1


class GpuSamples:
    """Collects readings one at a time, and gives one wide row for each GPU and time."""

    def __init__(self, origin: str, warn: Callable[[str], None]) -> None:
        """`origin` names the file or feed, and stands in for a host that is not stated."""
        self._origin = origin
        self._warn = warn
        self._devices: list[dict[str, Any]] = []
        self._pending: list[tuple[int, int, int, str, float, int]] = []
        self._chunks: list[pl.DataFrame] = []

    def device(self, labels: Mapping[str, str]) -> int:
        """A handle for the GPU or MIG slice that these lower-case labels name."""
        stated = {k: v for k, v in labels.items() if v and not _NO_VALUE.fullmatch(v)}
        if "instance" in stated:
            stated["instance"] = re.sub(r":\d+$", "", stated["instance"])
        parts: dict[str, Any] = {
            part: next((stated[name] for name in names if name in stated), None)
            for part, names in _IDENTITY.items()
        }
        if (parts["index"] or "").startswith("GPU-"):
            parts["uuid"], parts["index"] = parts["uuid"] or parts["index"], None
        place = parts["pci"] or parts["index"] or "0"
        if index := re.fullmatch(r"\D*(\d{1,6})(\.0)?", parts["index"] or ""):
            place = parts["pci"] or int(index[1])
        parts["index"] = int(index[1]) if index else None
        if parts["uuid"] and not _NIL_UUID.fullmatch(parts["uuid"]):
            parts["gpu"] = parts["uuid"]
        else:
            # With no host, one file for each node is the only safe reading.
            parts["gpu"] = f"{parts['host'] or self._origin}/{place}"
        self._devices.append(parts)
        return len(self._devices) - 1

    def add(self, device: int, time_us: int, page: int, name: str, value: float, line: int) -> None:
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
        readings = self._without_impossible(_in_stored_units(readings))
        devices = GPU_DEVICES.from_rows(self._devices)
        slices = pl.Series([device["slice"] or "" for device in self._devices])
        keys = devices.select("gpu", slice=slices, device=pl.int_range(pl.len()))
        # Every pod or job that shares a GPU gets its own copy of a reading; they merge here.
        samples = (
            readings.join(keys, on="device")
            .group_by("gpu", "time", "page", "slice")
            .agg(
                pl.col("value").filter(pl.col("column") == column).max().alias(column)
                for column in readings["column"].unique()
            )
        )
        return {GPU_DEVICES: devices.group_by("gpu").max(), GPU_SAMPLES: samples}

    def _without_impossible(self, readings: pl.DataFrame) -> pl.DataFrame:
        impossible = ~pl.col("value").is_between(0, pl.col("highest"))
        bad = readings.filter(impossible).group_by("name", maintain_order=True)
        for name, times, line in bad.agg(pl.len(), pl.col("line").min()).iter_rows():
            self._warn(f"dropped {times:,} impossible values of {name}, the first on line {line}")
        return readings.with_columns(value=pl.when(~impossible).then("value"))


def _in_stored_units(readings: pl.DataFrame) -> pl.DataFrame:
    value = pl.col("value")
    is_blank = (
        value.is_nan()
        | value.is_between(BLANK_INT32, BLANK_INT32 + 15)
        | value.is_between(BLANK_FP64, BLANK_FP64 + 15)
        | (value >= float(BLANK_INT64))
    )
    readings = readings.with_columns(value=pl.when(~is_blank).then(value))
    fields = []
    for name, percent_like in readings.group_by("name").agg(value.is_between(2, 100).any()).rows():
        field, factor = FIELDS_BY_NAME[short_name(name)]
        if percent_like and short_name(name) in AMBIGUOUS_UTIL_NAMES:
            factor = 0.01
        fields.append((name, field.column, factor, float(field.highest)))
    units = pl.DataFrame(fields, ["name", "column", "factor", "highest"], orient="row")
    return readings.join(units, on="name", maintain_order="left").with_columns(
        (value * pl.col("factor")).round(9)
    )
