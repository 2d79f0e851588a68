"""Stage one: how long each process spent in communication, in each window of time.

No clock is shared. A collective's shortest duration is taken as its transfer time, and what a
rank spent beyond that as waiting. Records are matched by communicator, type and number.
"""

import math

import polars as pl

from flopledger.analytics.stragglers.launches import Launch

_WINDOWS = 32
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
    if launch.span_us:
        shared_us = pl.col("time_us").min().over(_COLLECTIVE)
        at_us = pl.when("is_p2p").then("time_us").otherwise(shared_us)
    else:
        busy_us = records.group_by("process").agg(pl.col("duration_us").sum())["duration_us"].max()
        seq = pl.col("seq")
        progress = ((seq - seq.min()) / (seq.max() - seq.min() + 1)).over("comm", "op")
        at_us = (progress * pl.lit(busy_us) * _RUN_OVER_COMMUNICATION).cast(pl.Int64)
    records = records.with_columns(at_us=at_us)
    span_us = records.select(pl.col("at_us").max() - pl.col("at_us").min()).item()
    # Windows are aligned to the epoch and a power of two long, so that two make the next size up.
    width_us = 2 ** math.ceil(math.log2(max(span_us / _WINDOWS, 1)))
    return records.with_columns(window=pl.col("at_us") // width_us)


def window_lengths(records: pl.DataFrame) -> pl.DataFrame:
    """A window runs from the last collective before it to its own last."""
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
        .otherwise(length_us)
    )


def regular_collectives(records: pl.DataFrame) -> pl.DataFrame:
    """Records of the collectives that recur, with `transfer_us` and `wait_us`."""
    duration_us = pl.col("duration_us")
    records = records.filter(~pl.col("is_p2p"))
    collectives = (
        records.group_by(_COLLECTIVE)
        .agg(
            transfer_us=duration_us.min(),
            spread_us=duration_us.max() - duration_us.min(),
            bytes=pl.col("size_bytes").max(),
        )
        .with_columns(size_class=(pl.col("bytes") + 1).log(2).floor())
        .with_columns(repeats=pl.len().over(_CLASS))
        .filter(pl.col("repeats") >= _MIN_REPEATS)
    )
    # A rank that writes the checkpoints keeps the rest waiting, but only now and then: at a
    # barrier that is rarer than the steps, or at a few of the ordinary collectives.
    is_barrier = pl.col("bytes") <= _BARRIER_BYTES
    steps = pl.col("repeats").filter(~is_barrier).min().fill_null(0)
    usual_us = pl.col("spread_us").quantile(0.9, "lower").over(_CLASS)
    collectives = collectives.filter(~is_barrier | (pl.col("repeats") * 5 >= steps)).with_columns(
        damping=(1.5 * usual_us / pl.col("spread_us")).fill_nan(1).clip(upper_bound=1)
    )
    return records.join(collectives, on=_COLLECTIVE).with_columns(
        wait_us=(duration_us - pl.col("transfer_us")) * pl.col("damping")
    )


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
