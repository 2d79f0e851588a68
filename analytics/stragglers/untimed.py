"""Find a slow rank in records whose times say nothing, as when they were written at exit.

Like ranks take the same time in all, so the one that works longest communicates least. Its victims
arrive late elsewhere, but have waited for it first.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from flopledger.analytics.stragglers.collective_trace import with_kinds
from flopledger.analytics.stragglers.layout import Layout, Role
from flopledger.analytics.stragglers.persistence import stretches
from flopledger.analytics.stragglers.records import Records
from flopledger.analytics.stragglers.robust import Floats, Groups, median, median_of_others
from flopledger.analytics.stragglers.slow_rank import MIN_EXCESS
from flopledger.core.frames import US_PER_S

_WINDOWS = 10
_SMALLEST_RING = 128
_MIN_REPEATS = 8
# With no usable times, communication is taken as a tenth of the run, which errs toward silence.
_RUN_OVER_COMMUNICATION = 10


class Laggard(NamedTuple):
    proc: int
    delay_s: float
    """Over the records that were compared."""
    share_of_run: float
    """That those records cover."""


def find_laggards(records: Records, layout: Layout, span_s: float | None) -> list[Laggard]:
    rows, kept_share = _in_windows(with_kinds(records, layout))
    busy_s, in_collectives_s = (
        _busy_s(own, len(layout.stage_of)) for own in (rows, rows.filter(~pl.col("is_p2p")))
    )
    usual_s = float(np.nanmax(median(busy_s, axis=0), initial=0))
    window_s = span_s * kept_share / _WINDOWS if span_s else usual_s * _RUN_OVER_COMMUNICATION
    if not window_s > 0:
        return []
    found: dict[int, list[Laggard]] = {}
    for stage in range(layout.stages):
        members = np.flatnonzero(layout.stage_of == stage)
        # Sends that share a kernel are counted twice, so the collectives must agree.
        lead_s = np.minimum(
            *(median_of_others(s[:, members]) - s[:, members] for s in (busy_s, in_collectives_s))
        )
        for role in (Role.TENSOR, Role.DATA):
            for kind in layout.kinds_of(stage, role):
                groups, own_s = Groups(layout.column(kind)[members]), busy_s[:, members]
                lead_s = np.minimum(lead_s, groups.median_of_others(own_s) - own_s)
        for stretch in stretches(lead_s / window_s, MIN_EXCESS * 2 / 3):
            delay_s = float(np.nansum(lead_s[stretch.first : stretch.last, stretch.column]))
            found.setdefault(stage, []).append(
                Laggard(int(members[stretch.column]), delay_s, kept_share)
            )
    if layout.hides_pipeline and (len(found) > 1 or not layout.kinds_of(0, Role.TENSOR)):
        return []
    return [laggard for own in found.values() for laggard in own]


def may_overlap(records: Records, layout: Layout) -> bool:
    """As in DDP and FSDP, where one delay is waited for again in each of a step's transfers.

    Series of one length come once a step, and so after the work.
    """
    if any(kind.role not in (Role.DATA, Role.OTHER) for kind in layout.kinds):
        return False
    lengths = records.rows.group_by("comm", "op").agg(pl.col("seq").max() + 1)["seq"].sort()
    lengths = lengths.filter(lengths >= _MIN_REPEATS)
    return len(lengths) < 2 or bool(lengths[-1] > 1.5 * lengths[0])


def _in_windows(rows: pl.DataFrame) -> tuple[pl.DataFrame, float]:
    """Every series is taken to run evenly through the job."""
    seq, series = pl.col("seq"), ("stage", "kind", "counter")
    rows = rows.filter(seq.n_unique().over(series) >= _MIN_REPEATS)
    rows = rows.with_columns(done=(seq / (seq.max() + 1)).over(series))
    # A busy communicator's ring holds only its latest records, so the rest are cut to match.
    rings = rows.group_by("proc", "comm", "is_p2p").agg(pl.col("done").min(), pl.len())
    oldest = rings.filter(pl.col("len") >= _SMALLEST_RING).select(pl.col("done").max()).item() or 0
    count = (seq.max() - seq.min() + 1).over(series)
    windows = rows.filter(pl.col("done") >= oldest).with_columns(
        window=((seq - seq.min().over(series)) * _WINDOWS) // count
    )
    return windows, 1 - oldest


def _busy_s(rows: pl.DataFrame, processes: int) -> Floats:
    """By window and process. A lost record is given its operation's mean: a gap is no arrival."""
    operation = ("stage", "kind", "counter", "seq", "window")
    duration_us = pl.col("duration_us")
    rows = rows.with_columns(mean_us=duration_us.mean().over(operation))
    usual = (
        rows.unique(operation)
        .group_by("stage", "window")
        .agg(usual_us=pl.col("mean_us").sum(), held=pl.len())
    )
    own = (
        rows.group_by("stage", "window", "proc")
        .agg(beyond_us=(duration_us - pl.col("mean_us")).sum(), seen=pl.len())
        .join(usual, on=("stage", "window"))
        .filter(pl.col("seen") >= pl.col("held") / 2)
    )
    busy_s = np.full((_WINDOWS, processes), np.nan)
    busy_us = (own["usual_us"] + own["beyond_us"] * own["held"] / own["seen"]).to_numpy()
    busy_s[own["window"].to_numpy(), own["proc"].to_numpy()] = busy_us / US_PER_S
    return busy_s
