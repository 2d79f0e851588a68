"""When GPUs were at work, for jobs with no step records: from counters or from collectives."""

import numpy as np
import polars as pl

from flopledger.analytics.buckets import changes, order_by
from flopledger.analytics.series.book import Series
from flopledger.analytics.series.runs import BLANK, BUSY, IDLE_AFTER_US
from flopledger.analytics.stragglers.lanes import lane_codes
from flopledger.core.frames import INT, TEXT, Table
from flopledger.core.results import Entry

# A row is one GPU over one stretch. Time that no row covers is unknown.
ACTIVITY = Table("activity", {"unit": TEXT, "entry": TEXT, "start_us": INT, "end_us": INT})

_START_US = pl.col("start_us")
_RECURRING = 5
_STALL_STEPS = 3


def counter_activity(series: Series) -> pl.DataFrame:
    """A sample holds until the next, unless several are missing in between. A blank is a gap."""
    known = series.use.filter(pl.col("state") != BLANK, ~pl.col("is_hole"))
    runs = (
        known.select("start_us", "end_us", "last_us", unit="id", is_busy=pl.col("state") == BUSY)
        .pipe(_runs, "is_busy", pl.col("last_us"))
        .join(series.summary.gpus.select("gpu", unit="id"), on="unit", maintain_order="left")
    )
    gap_us = pl.col("end_us") - pl.col("start_us")
    busy = pl.col("is_busy")
    follows_work, precedes_work = (
        busy.shift(n) & (pl.col("unit").shift(n) == pl.col("unit")) & (pl.col(far).shift(n) == near)
        for n, far, near in ((1, "end_us", pl.col("start_us")), (-1, "start_us", pl.col("end_us")))
    )
    # One reading says nothing of the hours until a rare next one.
    idle_until_us = pl.min_horizontal("end_us", pl.col("last_us") + IDLE_AFTER_US)
    is_idle = ~busy & (pl.col("last_us") > pl.col("start_us")) & (gap_us >= IDLE_AFTER_US)
    entry = (
        pl.when(is_idle)
        .then(pl.lit(Entry.IDLE.value))
        .when(busy | (follows_work & precedes_work))
        .then(pl.lit(Entry.PRODUCTIVE.value))
    )
    end_us = pl.when(is_idle).then(idle_until_us).otherwise("end_us")
    rows = runs.with_columns(entry=entry, end_us=end_us, unit="gpu")
    return ACTIVITY.conform(rows.drop_nulls("entry"))


def collective_activity(collectives: pl.DataFrame, *, is_unbroken: bool = False) -> pl.DataFrame:
    """Time between a process's records is work, unless some are missing or it fell silent.

    Where recording `is_unbroken`, such a silence is a stall, or else a long step.
    """
    silence_us = pl.col("end_us") - pl.col("previous_us")
    records, units = _in_sequence(collectives)
    is_heard = ~pl.col("is_gap") & (silence_us < IDLE_AFTER_US)
    is_stall = pl.lit(False)
    if is_unbroken and records.select(silence_us.max() >= IDLE_AFTER_US).item():
        heard_us = pl.when(~pl.col("is_gap")).then(silence_us).fill_null(0)
        # Silences that recur are steps if they fill most of the time, and else saves or the like.
        rhythm_us = heard_us.top_k(_RECURRING).min().over("unit")
        filled = (heard_us.filter(heard_us >= IDLE_AFTER_US).sum() / heard_us.sum()).over("unit")
        is_stall = heard_us > pl.max_horizontal(IDLE_AFTER_US, _STALL_STEPS * rhythm_us)
        is_heard |= ~pl.col("is_gap") & (rhythm_us >= IDLE_AFTER_US) & (filled > 0.5)
    records = records.with_columns(
        start_us=pl.when(is_heard | is_stall)
        .then("previous_us")
        .when(pl.col("duration_us") < IDLE_AFTER_US)
        .then(pl.max_horizontal("previous_us", "own_us")),
        entry=pl.when(is_stall)
        .then(pl.lit(Entry.STALL.value))
        .otherwise(pl.lit(Entry.PRODUCTIVE.value)),
    )
    runs = _runs(records.drop_nulls("start_us"), "entry")
    return ACTIVITY.conform(runs.with_columns(unit=units.gather(runs["unit"])))


def _in_sequence(collectives: pl.DataFrame) -> tuple[pl.DataFrame, pl.Series]:
    """Each process's records in order of time, and the names that `unit` is the number of."""
    proc, comm, op = lane_codes(collectives)
    time_us, seq = collectives["time_us"].to_numpy(), collectives["seq"].to_numpy()
    by_lane = order_by(proc, comm, op, seq)
    lane = np.cumsum(changes(proc[by_lane], comm[by_lane], op[by_lane]))
    by_time = order_by(proc[by_lane], time_us[by_lane])
    order, lane = by_lane[by_time], lane[by_time]
    in_lane, skips = order_by(lane), np.zeros(len(order), bool)
    skips[in_lane[1:]] = (np.diff(seq[order[in_lane]]) > 1) & (np.diff(lane[in_lane]) == 0)
    is_first = changes(proc[order])
    own = collectives.select("duration_us", "time_us", "is_p2p")[order]
    records = own.with_columns(unit=proc[order], is_first=is_first, skips=skips).select(
        "duration_us",
        "unit",
        end_us="time_us",
        previous_us=pl.when(~pl.col("is_first")).then(pl.col("time_us").shift(1)),
        own_us=pl.col("time_us") - pl.col("duration_us").fill_null(0),
        is_gap=pl.col("skips") & ~pl.col("is_p2p"),
    )
    return records, collectives["process"].gather(order[is_first])


def _runs(rows: pl.DataFrame, value: str, last_us: pl.Expr = _START_US) -> pl.DataFrame:
    """Join one unit's adjacent rows that have the same value."""
    breaks = (
        (pl.col("unit") != pl.col("unit").shift(1))
        | (pl.col(value) != pl.col(value).shift(1))
        | (pl.col("start_us") != pl.col("end_us").shift(1))
    )
    return (
        rows.with_columns(run=breaks.fill_null(True).cum_sum())
        .group_by("run", maintain_order=True)
        .agg(
            pl.col("unit", value, "start_us").first(),
            pl.col("end_us").last(),
            last_us=last_us.last(),
        )
    )


def within(activity: pl.DataFrame, start_us: int, end_us: int) -> pl.DataFrame:
    clipped = activity.with_columns(pl.col("start_us", "end_us").clip(start_us, end_us))
    return clipped.filter(pl.col("end_us") > pl.col("start_us"))


def most_at_once(activity: pl.DataFrame) -> int:
    edges = pl.concat(
        activity.select(at=edge, change=pl.lit(change, pl.Int64))
        for edge, change in (("start_us", 1), ("end_us", -1))
    )
    return int(edges.sort("at", "change").select(pl.col("change").cum_sum().max()).item())
