"""Sort a launch's records into series, and choose the one that marks each stage's steps."""

from typing import NamedTuple

import numpy as np
import polars as pl

from flopledger.analytics.buckets import Buckets, order_by
from flopledger.analytics.stragglers.layout import BULK_BYTES, Layout, Role
from flopledger.analytics.stragglers.rhythm import MIN_STEPS
from flopledger.analytics.stragglers.robust import Floats, Ints
from flopledger.analytics.threads import each
from flopledger.core.frames import US_PER_S

_REDUCTIONS = ("ReduceScatter", "AllReduce")

Key = tuple[int, str]
"""A kind of communicator, and a counter."""


class Series(NamedTuple):
    """The records of one stage that share a counter."""

    member: Ints
    """Each one's process, as its place among the stage's."""
    comm: Ints
    seq: Ints
    end_s: Floats
    duration_s: Floats
    size_bytes: Ints
    op: pl.Series
    peer: Ints
    """Negative where there is none."""


def split_series(rows: pl.DataFrame, layout: Layout, zero_us: int) -> dict[int, dict[Key, Series]]:
    """By stage. Times are counted from `zero_us`."""
    parts = Buckets(*(rows[name].to_physical().to_numpy() for name in ("stage", "kind", "counter")))
    keys = rows.select("stage", "kind", "counter")[parts.firsts].rows()
    member_of = np.zeros_like(layout.stage_of)
    for stage in range(layout.stages):
        is_own = layout.stage_of == stage
        member_of[is_own] = np.arange(is_own.sum())
    proc, comm, seq, end_us, duration_us, size_bytes = (
        rows[name].to_numpy()
        for name in ("proc", "comm", "seq", "end_us", "duration_us", "size_bytes")
    )
    peer = rows["peer"].fill_null(-1).to_numpy()
    places = np.split(order_by(parts.of), np.cumsum(parts.sizes)[:-1])

    def series_at(at: Ints) -> Series:
        return Series(
            member_of[proc[at]],
            comm[at],
            seq[at],
            (end_us[at] - zero_us) / US_PER_S,
            duration_us[at] / US_PER_S,
            size_bytes[at],
            rows["op"].gather(at),
            peer[at],
        )

    found: dict[int, dict[Key, Series]] = {}
    for (stage, kind, counter), own in zip(keys, each(series_at, places, len(rows)), strict=True):
        found.setdefault(stage, {})[kind, counter] = own
    return found


def least_bulk_bytes(series: list[Series]) -> int:
    """Some formats give no size, and then any operation may be a large one."""
    return BULK_BYTES if any(one.size_bytes.max() >= BULK_BYTES for one in series) else 0


def pacing_series(series: dict[int, dict[Key, Series]], layout: Layout) -> dict[int, Key]:
    """For each stage, the series that marks its steps: the gradients', if they show."""
    bulk_bytes = least_bulk_bytes([one for own in series.values() for one in own.values()])
    pacing = {}
    for stage, own in series.items():
        extents = {key: _extent(one, bulk_bytes) for key, one in own.items()}
        extents = {key: extent for key, extent in extents.items() if extent[0] >= MIN_STEPS}
        longest_s = max((lasted_s for _, lasted_s in extents.values()), default=0)
        ranked = []
        for (kind, counter), (count, lasted_s) in extents.items():
            role, size = layout.kinds[kind].role, layout.kinds[kind].size
            if lasted_s >= longest_s / 2:
                key = (role != Role.DATA, counter not in _REDUCTIONS, role == Role.OTHER)
                ranked.append((*key, round(np.log2(count)), -size, kind, counter))
        if ranked:
            pacing[stage] = min(ranked)[-2:]
    return pacing


def _extent(series: Series, bulk_bytes: int) -> tuple[float, float]:
    """In a typical communicator: how many large operations there are, and for how long."""
    comms = Buckets(series.comm)
    counts = comms.distinct(series.seq, series.size_bytes >= bulk_bytes)
    lasted_s = comms.highest(series.end_s) - comms.lowest(series.end_s)
    return float(np.median(counts)), float(np.median(lasted_s))
