"""Sift the samples that are new into `gpu_signals`. Their context is kept between passes."""

from collections.abc import Iterator

import polars as pl

from flopledger.analytics.health.signals import CONTEXT_US, signals_from
from flopledger.core.facts import GPU_SAMPLES
from flopledger.core.frames import INT
from flopledger.core.health import GPU_SIGNALS, WINDOW_US
from flopledger.sql import fleet_health
from flopledger.sql.store import Store

_GPU_WINDOWS_IN_A_QUERY = 500_000
# A longer stretch is an import or a backlog, which the next pass will not come back to.
_LONGEST_KEPT_US = 3 * CONTEXT_US
_SIGNAL_KEYS = ("gpu", "name", "time", "value")


class Sifter:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._windows: dict[int, pl.DataFrame] = {}
        self.changed_nodes: set[str] = set()
        """Those whose signals were written, even by an update that failed. The caller clears it."""

    def update(self, changes: pl.DataFrame, gpus: pl.DataFrame) -> None:
        """Redo the windows that the changes bear on."""
        sampled = changes.filter(source=GPU_SAMPLES.name).drop_nulls("start_us")
        if sampled.is_empty():
            return
        edges = sampled.select(pl.col("start_us", "end_us") // WINDOW_US * WINDOW_US).unique()
        touched_us = edges.sort("start_us").rows()
        known = {
            at_us: rows
            for at_us, rows in self._windows.items()
            if not any(first_us <= at_us <= last_us for first_us, last_us in touched_us)
        }
        self._windows = {}
        for from_us, until_us in _stretches(touched_us, len(gpus)):
            windows = self._read(known, max(from_us - CONTEXT_US, 0), until_us)
            if not windows.is_empty():
                hosts = gpus.select("gpu", "host")
                self.changed_nodes |= self._write(windows, hosts, from_us, until_us)

    def _read(self, known: dict[int, pl.DataFrame], from_us: int, until_us: int) -> pl.DataFrame:
        if until_us - from_us > _LONGEST_KEPT_US:
            return fleet_health.read_windows(self._store, from_us, until_us)
        wanted_us = range(from_us, until_us, WINDOW_US)
        # The last of them lies ahead of the samples, and is new with each window.
        for first_us, last_us in _runs([at_us for at_us in wanted_us if at_us not in known]):
            rows = fleet_health.read_windows(self._store, first_us, last_us + WINDOW_US)
            for at_us in range(first_us, last_us + 1, WINDOW_US):
                known[at_us] = rows.filter(window_us=at_us) if len(rows) else rows
        self._windows |= {at_us: known[at_us] for at_us in wanted_us}
        parts = [known[at_us] for at_us in wanted_us if len(known[at_us])]
        return pl.concat(parts) if parts else pl.DataFrame()

    def _write(
        self, windows: pl.DataFrame, hosts: pl.DataFrame, from_us: int, until_us: int
    ) -> set[str]:
        new = signals_from(windows, hosts, from_us)
        # Signals outlive their samples, and stand wherever those have expired.
        redone = windows.filter(pl.col("window_us") >= from_us).select("gpu", "window_us")
        sampled = redone.join(hosts, on="gpu", how="left").select("host", "window_us")
        old = fleet_health.read_signals_between(self._store, from_us, until_us)
        old = (
            old.join(hosts, on="gpu", how="left")
            .with_columns(window_us=pl.col("time").cast(INT) // WINDOW_US * WINDOW_US)
            .join(sampled, on=["host", "window_us"], how="semi", nulls_equal=True)
            .select(old.columns)
        )
        written = fleet_health.write_changed(self._store, GPU_SIGNALS.name, _SIGNAL_KEYS, old, new)
        return set(written["node"].unique())


def _runs(windows_us: list[int]) -> Iterator[tuple[int, int]]:
    """The first and last of each run of neighbours."""
    firsts = (at_us for at_us in windows_us if at_us - WINDOW_US not in windows_us)
    lasts = (at_us for at_us in windows_us if at_us + WINDOW_US not in windows_us)
    return zip(firsts, lasts, strict=True)


def _stretches(touched_us: list[tuple[int, int]], gpus: int) -> Iterator[tuple[int, int]]:
    """The touched windows, and those whose context they are."""
    joined: list[list[int]] = []
    for from_us, last_us in touched_us:
        until_us = last_us + WINDOW_US + CONTEXT_US
        if joined and from_us <= joined[-1][1] + CONTEXT_US:
            joined[-1][1] = max(joined[-1][1], until_us)
        else:
            joined.append([from_us, until_us])
    step_us = max(_GPU_WINDOWS_IN_A_QUERY // max(gpus, 1) * WINDOW_US, 2 * CONTEXT_US)
    for first_us, last_us in joined:
        for from_us in range(first_us, last_us, step_us):
            yield from_us, min(from_us + step_us, last_us)
