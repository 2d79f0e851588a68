"""A file's GPU readings, under any source's names, to device and sample facts."""

import hashlib
from collections import Counter
from collections.abc import Callable, Mapping

import numpy as np
import polars as pl

from flopledger.core.errors import InputError
from flopledger.core.facts import GPU_DEVICES, GPU_SAMPLES
from flopledger.core.frames import ID, INT, REAL, Frames
from flopledger.core.place_facts import PLACE_FACTS
from flopledger.ingest.parsing.gpu_labels import Device, identify
from flopledger.ingest.parsing.gpu_rows import Readings, wide_rows

_CHUNK_READINGS = 500_000
_SCHEMA = {"device": INT, "time": INT, "page": ID, "name": INT, "value": REAL, "line": INT}


def page_id(file_digest: bytes, ordinal: int) -> int:
    """What stands in for a time, for a file's `ordinal`-th sample that has none."""
    return int.from_bytes(hashlib.sha256(file_digest + str(ordinal).encode()).digest()[:8]) | 1


class GpuSamples:
    """Collects readings one at a time, and gives one wide row for each GPU and time."""

    def __init__(self, origin: str, warn: Callable[[str], None]) -> None:
        """`origin` names the file, and stands in for a host that is not stated."""
        self.dropped: Counter[str] = Counter()
        """Impossible values, by their source's name for them. `frames` fills it."""
        self._origin = origin
        self._warn = warn
        self._devices: dict[Device, int] = {}
        self._names: dict[str, int] = {}
        self._pending: list[tuple[int, int, int, int, float, int]] = []
        self._chunks: list[pl.DataFrame] = []

    def device(self, labels: Mapping[str, str]) -> int:
        """A handle for the GPU or MIG slice that these lower-case labels name."""
        return self._devices.setdefault(identify(labels, self._origin), len(self._devices))

    def add(self, device: int, time_us: int, page: int, name: str, value: float, line: int) -> None:
        """`line` is 0 where the source has no lines."""
        number = self._names.setdefault(name, len(self._names))
        self._pending.append((device, time_us, page, number, value, line))
        if len(self._pending) >= _CHUNK_READINGS:
            self._flush()

    def _flush(self) -> None:
        self._chunks.append(pl.DataFrame(self._pending, _SCHEMA, orient="row"))
        self._pending = []

    def frames(self) -> Frames:
        self._flush()
        readings = pl.concat(self._chunks, rechunk=True)
        self._chunks = [readings]
        if readings.is_empty():
            raise InputError("holds none of the GPU fields that flopledger uses")
        device, time_us, page, name, value, _ = (column.to_numpy() for column in readings)
        rows = wide_rows(
            Readings(device, time_us, page.view(np.int64), name, value),
            list(self._names),
            list(self._devices),
            [0] * len(self._devices),
        )
        self._warn_of(readings[rows.impossible])
        return {
            GPU_DEVICES: GPU_DEVICES.conform(rows.devices),
            GPU_SAMPLES: rows.samples,
            **({PLACE_FACTS: rows.places} if len(rows.places) else {}),
        }

    def _warn_of(self, impossible: pl.DataFrame) -> None:
        names = list(self._names)
        bad = impossible.group_by("name").agg(pl.col("line").min(), pl.len())
        self.dropped = Counter()
        for line, name, times in sorted((line, names[n], k) for n, line, k in bad.iter_rows()):
            self.dropped[name] = times
            where = f", the first on line {line}" if line else ""
            self._warn(f"dropped {times:,} impossible values of {name}{where}")
