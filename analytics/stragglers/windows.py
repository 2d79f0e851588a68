"""Stage one: how long each process spent in communication, in each window of time.

No clock is shared. A collective's shortest duration is taken as its transfer time, and what a
rank spent beyond that as waiting. Records are matched by communicator, type and number.
"""

import math

import polars as pl

from flopledger.analytics.stragglers.launches import Launch
from flopledger.analytics.stragglers.rhythm import step_edges_us

BULK_BYTES = 8192
_WINDOWS = 32
# Steps cannot be found without times, so windows are few enough that each is likely to hold one.
_UNTIMED_WINDOWS = 10
_SMALLEST_RING = 128
_HALT_WINDOWS = 4
_BURST_SLACK_US = 1000
_MIN_REPEATS = 8
_MIN_OBSERVED_SHARE = 0.3
_BARRIER_BYTES = 8
# With no usable times, communication is taken as a tenth of the run, which errs toward silence.
_RUN_OVER_COMMUNICATION = 10
_COLLECTIVE = ("comm", "op", "seq")
_CLASS = ("comm", "op", "size_class")


def timed_records(launch: Launch) -> pl.DataFrame:
    """The usable records, each with the `window` and the time `at_us` that all its ranks share."""
    records = launch.collectives.filter("gpu_timed").drop_nulls("duration_us")
    if records.is_empty():
        return records
    return _windows_by_time(records) if launch.span_us else _windows_by_number(records)


def _windows_by_time(records: pl.DataFrame) -> pl.DataFrame:
    """A window holds whole steps. In part of one, a victim is late before it is seen to wait."""
    at_us = pl.col("at_us")
    records = _on_one_clock(records)
    first_us, last_us = records.select(at_us.min(), last=at_us.max()).row(0)
    beats = (
        records.filter(~pl.col("is_p2p"), pl.col("size_bytes") >= BULK_BYTES)
        .group_by(_COLLECTIVE)
        .agg(at_us.first(), size_class=_size_class(pl.col("size_bytes").max()))
        .select(at_us, series=pl.struct(_CLASS).rank("dense"))
    )
    edges_us = step_edges_us(beats)
    if edges_us.is_empty():
        return records.with_columns(window=at_us // _width_us(last_us - first_us))
    # A long halt must not leave all the steps in a handful of windows.
    step_us = edges_us.diff().drop_nulls().sort()[len(edges_us) // 2]
    width_us = _width_us(min(last_us - first_us, 2 * step_us * len(edges_us)))
    starts_us = pl.concat([pl.Series([first_us]), edges_us])
    step_start_us = starts_us.gather(edges_us.search_sorted(records["at_us"], "right"))
    return records.with_columns(window=step_start_us // width_us)


def _width_us(span_us: int) -> int:
    """Windows are aligned to the epoch and a power of two long, so two make the next size up."""
    return 1 << math.ceil(math.log2(max(span_us / _WINDOWS, 1)))


def _on_one_clock(records: pl.DataFrame) -> pl.DataFrame:
    """A collective ends on all its ranks at once, which shows how far each clock is ahead."""
    time_us = pl.col("time_us")
    skews = (
        records.filter(~pl.col("is_p2p"))
        .with_columns(skew_us=time_us - time_us.min().over(_COLLECTIVE))
        .group_by("process", "comm")
        .agg(pl.col("skew_us").median())
        .group_by("process")
        .agg(pl.col("skew_us").max().cast(pl.Int64))
    )
    own_us = time_us - pl.col("skew_us").fill_null(0)
    return records.join(skews, on="process", how="left").with_columns(
        at_us=pl.when("is_p2p").then(own_us).otherwise(own_us.min().over(_COLLECTIVE))
    )


def _windows_by_number(records: pl.DataFrame) -> pl.DataFrame:
    """For records written at exit: every series is taken to run evenly through the job."""
    seq = pl.col("seq")
    # Each process numbers its own sends and receives, together.
    series = ("comm", pl.when("is_p2p").then("process").otherwise("op"))
    # A busy communicator's ring holds only its latest records, so the rest are cut to match.
    ring = ("process", "comm", "is_p2p")
    done = (seq / (seq.max() + 1)).over(series)
    overflowed = records.with_columns(done=done).filter(pl.len().over(ring) >= _SMALLEST_RING)
    oldest = overflowed.group_by(ring).agg(pl.col("done").min())["done"].max()
    records = records.filter(done >= (oldest or 0))
    busy_us = records.group_by("process").agg(pl.col("duration_us").sum())["duration_us"].max()
    progress = ((seq - seq.min()) / (seq.max() - seq.min() + 1)).over(series)
    return records.with_columns(
        at_us=(progress * pl.lit(busy_us) * _RUN_OVER_COMMUNICATION).cast(pl.Int64),
        window=(progress * _UNTIMED_WINDOWS).cast(pl.Int64),
    )


def _size_class(size_bytes: pl.Expr) -> pl.Expr:
    return (size_bytes + 1).log(2).floor()


def window_lengths(records: pl.DataFrame) -> pl.DataFrame:
    """A window runs from the last collective before it to its own last, less any long halt."""
    at_us = pl.col("at_us")
    windows = (
        records.group_by("window").agg(first_us=at_us.min(), end_us=at_us.max()).sort("window")
    )
    windows = windows.with_columns(start_us=pl.col("end_us").shift(1).fill_null(pl.col("first_us")))
    length_us = pl.col("end_us") - pl.col("start_us")
    # The work that led up to the very first collective is outside the trace.
    usual_us = length_us.median().cast(pl.Int64)
    return windows.with_columns(
        length_us=pl.when(pl.row_index() == 0)
        .then(pl.max_horizontal(length_us, usual_us))
        .otherwise(pl.min_horizontal(length_us, _HALT_WINDOWS * usual_us))
    )


def regular_collectives(records: pl.DataFrame, *, is_timed: bool) -> pl.DataFrame:
    """Records of the collectives that recur, with `transfer_us` and `wait_us`."""
    duration_us = pl.col("duration_us")
    records = records.filter(~pl.col("is_p2p"))
    collectives = (
        records.group_by(_COLLECTIVE)
        .agg(
            transfer_us=duration_us.min(),
            spread_us=duration_us.max() - duration_us.min(),
            bytes=pl.col("size_bytes").max(),
            ended_us=pl.col("at_us").first(),
        )
        .with_columns(size_class=_size_class(pl.col("bytes")))
        .with_columns(repeats=pl.len().over(_CLASS))
        .filter(pl.col("repeats") >= _MIN_REPEATS)
    )
    # A rank that writes the checkpoints keeps the rest waiting, but only now and then: at a
    # barrier that is rarer than the steps, or at a few of the ordinary collectives.
    is_barrier = pl.col("bytes") <= _BARRIER_BYTES
    steps = pl.col("repeats").filter(~is_barrier).min().fill_null(0)
    collectives = _damped(
        collectives.filter(~is_barrier | (pl.col("repeats") * 5 >= steps)), is_timed
    )
    return records.join(collectives, on=_COLLECTIVE).with_columns(
        wait_us=(duration_us - pl.col("transfer_us")) * pl.col("damping")
    )


def _damped(collectives: pl.DataFrame, is_timed: bool) -> pl.DataFrame:
    """Cap rare waits. Buckets sent back to back count as one, since only the first can wait."""
    gap_us = pl.col("ended_us").diff().over(_CLASS)
    follows = (gap_us <= 3 * pl.col("transfer_us") + _BURST_SLACK_US).fill_null(False) & is_timed
    collectives = collectives.sort(*_CLASS, "seq").with_columns(burst=(~follows).cum_sum())
    spread_us = pl.col("spread_us")
    usual_us = pl.max_horizontal(
        spread_us.quantile(0.9, "lower"),
        spread_us.rolling_median(5, center=True),  # a wait that lasts is not rare
    ).over(_CLASS)
    bursts = (
        collectives.group_by("burst", *_CLASS, maintain_order=True)
        .agg(spread_us.sum())
        .select("burst", damping=(1.5 * usual_us / spread_us).fill_nan(1).clip(upper_bound=1))
    )
    return collectives.join(bursts, on="burst")


def process_windows(records: pl.DataFrame, regular: pl.DataFrame) -> pl.DataFrame:
    """`wait_us`, and `comm_us` for all time in communication, by process and window.

    A missing record is given its collective's mean: a gap is not a late arrival.
    """
    mean_us = pl.col("wait_us").mean()
    typical = (
        regular.group_by(*_COLLECTIVE, "window")
        .agg(mean_us, pl.col("transfer_us").first())
        .group_by("comm", "window")
        .agg(pl.col("wait_us", "transfer_us").sum(), held=pl.len())
    )
    own = (
        regular.with_columns(beyond_us=pl.col("wait_us") - mean_us.over(_COLLECTIVE))
        .group_by("process", "comm", "window")
        .agg(pl.col("beyond_us").sum(), seen=pl.len())
    )
    seen, held = pl.col("seen"), pl.col("held")
    beyond_us = (pl.col("beyond_us") * (held / seen).clip(upper_bound=2)).fill_null(0)
    windows = (
        own.select("process", "comm")
        .unique()
        .join(typical, on="comm")
        .join(own, on=("process", "comm", "window"), how="left")
        .group_by("process", "window")
        .agg(
            (pl.col("wait_us") + beyond_us).sum(),
            pl.col("transfer_us").sum(),
            observed=seen.sum() / held.sum(),
        )
        .filter(pl.col("observed") >= _MIN_OBSERVED_SHARE)
    )
    return windows.join(_p2p_windows(records), on=("process", "window"), how="left").select(
        "process",
        "window",
        "wait_us",
        comm_us=pl.sum_horizontal("wait_us", "transfer_us", "p2p_us"),
    )


def _p2p_windows(records: pl.DataFrame) -> pl.DataFrame:
    """Sends and receives cannot be paired, but the time spent in them is not a rank's own work."""
    seq = pl.col("seq")
    for_the_lost = ((seq.max() - seq.min() + 1) / seq.n_unique()).over("process", "comm")
    return (
        records.filter("is_p2p")
        .with_columns(p2p_us=pl.col("duration_us") * for_the_lost)
        .group_by("process", "window")
        .agg(pl.col("p2p_us").sum())
    )
