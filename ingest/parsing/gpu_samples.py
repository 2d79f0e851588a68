"""A file's GPU readings, under any source's names, to device and sample facts."""

import hashlib
from collections.abc import Iterator, Mapping
from itertools import chain, pairwise

import numpy as np
import polars as pl

from flopledger.core.errors import InputError
from flopledger.core.facts import GPU_DEVICES, GPU_SAMPLES
from flopledger.core.frames import ID, INT, REAL, Frames
from flopledger.core.place_facts import PLACE_FACTS
from flopledger.ingest.parsing.gpu_holders import joined_places
from flopledger.ingest.parsing.gpu_labels import Device, identify
from flopledger.ingest.parsing.gpu_rows import Readings, wide_rows
from flopledger.ingest.parsing.gpu_units import Signs, sign_of
from flopledger.ingest.reading import Reading
from flopledger.ingest.spool import Spool

_CHUNK_READINGS = 500_000
_STRETCH_READINGS = 2_000_000
# Each stretch is a pass over the spool, so past this many they grow instead.
_MOST_STRETCHES = 32
_READINGS_TO_A_TIME = 1000
_SCHEMA = {"device": INT, "time": INT, "page": ID, "name": INT, "value": REAL, "line": INT}


def page_id(file_digest: bytes, ordinal: int) -> int:
    """What stands in for a time, for a file's `ordinal`-th sample that has none."""
    return int.from_bytes(hashlib.sha256(file_digest + str(ordinal).encode()).digest()[:8]) | 1


class GpuSamples:
    """Collects readings one at a time, and gives one wide row for each GPU and time."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._devices: dict[Device, int] = {}
        self._names: dict[str, int] = {}
        self._pending: list[tuple[int, int, int, int, float, int]] = []
        self._readings = Spool(lambda chunks: pl.concat([pl.DataFrame(schema=_SCHEMA), *chunks]))
        self._times_us: list[pl.Series] = []
        """An even sample of the readings' times."""
        self._signs: list[pl.DataFrame] = []

    def device(self, labels: Mapping[str, str]) -> int:
        """A handle for the GPU or MIG slice that these lower-case labels name."""
        # The file's name stands in for a host that is not stated.
        device = identify(labels, self._reading.source.name)
        return self._devices.setdefault(device, len(self._devices))

    def add(self, device: int, time_us: int, page: int, name: str, value: float, line: int) -> None:
        """`line` is 0 where the source has no lines."""
        number = self._names.setdefault(name, len(self._names))
        self._pending.append((device, time_us, page, number, value, line))
        if len(self._pending) >= _CHUNK_READINGS:
            self._flush()

    def _flush(self) -> None:
        chunk, self._pending = pl.DataFrame(self._pending, _SCHEMA, orient="row"), []
        self._readings.add(chunk)
        self._times_us.append(chunk["time"].sort().gather_every(_READINGS_TO_A_TIME))
        signs = chunk.group_by("name", "device", sign_of(pl.col("value")).alias("value")).len()
        self._signs = [pl.concat([*self._signs, signs]).group_by("name", "device", "value").sum()]

    def frames(self) -> Frames:
        """A large file's first samples are the reading's `overflow`."""
        self._flush()
        if not self._names:
            raise InputError("holds none of the GPU fields that flopledger uses")
        names, devices = list(self._names), list(self._devices)
        signs = Signs(*(column.to_numpy() for column in self._signs[0]))
        samples, places, impossible = Spool(_joined_samples), [], []
        for readings in self._by_stretch():
            device, time_us, page, name, value, _ = (column.to_numpy() for column in readings)
            own = Readings(device, time_us, page.view(np.int64), name, value)
            rows = wide_rows(own, names, devices, [0] * len(devices), signs)
            samples.add(rows.samples)
            places += [rows.places] if len(rows.places) else []
            impossible.append(
                readings[rows.impossible].group_by("name").agg(pl.min("line"), pl.len())
            )
        self._warn_of(pl.concat(impossible))
        if samples.has_pieces:
            self._reading.overflow[GPU_SAMPLES] = samples.pieces()
        return {
            GPU_DEVICES: GPU_DEVICES.conform(rows.devices),
            GPU_SAMPLES: samples.rest(),
            **({PLACE_FACTS: joined_places(places)} if places else {}),
        }

    def _by_stretch(self) -> Iterator[pl.DataFrame]:
        """All the readings of one time are in one stretch, so a row is never split."""
        times_us = pl.concat(self._times_us).sort()
        each = max(_STRETCH_READINGS // _READINGS_TO_A_TIME, len(times_us) // _MOST_STRETCHES)
        cuts_us = times_us.gather_every(each).unique().sort()[1:]
        rest = self._readings.rest()
        for from_us, until_us in pairwise((-(2**63), *cuts_us, 2**63 - 1)):
            is_within = pl.col("time").is_between(from_us, until_us, "left")
            chunks = chain(self._readings.pieces(), [rest])
            yield pl.concat((chunk.filter(is_within) for chunk in chunks), rechunk=True)

    def _warn_of(self, impossible: pl.DataFrame) -> None:
        names = list(self._names)
        bad = impossible.group_by("name").agg(pl.min("line"), pl.sum("len"))
        for line, name, times in sorted((line, names[n], k) for n, line, k in bad.iter_rows()):
            where = f", the first on line {line}" if line else ""
            self._reading.warn(f"dropped {times:,} impossible values of {name}{where}")


def _joined_samples(parts: list[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(parts) if parts else GPU_SAMPLES.empty()
