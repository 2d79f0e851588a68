"""A launch's records with processes and communicators numbered, and exchanges made collectives."""

from dataclasses import dataclass

import polars as pl

from flopledger.analytics.stragglers.exchanges import join_exchanges
from flopledger.analytics.stragglers.launches import Launch

_KEPT = ("seq", "comm_rank", "comm_size", "is_p2p", "peer", "size_bytes")
# `op` is an Enum, which can be compared only with the names that it holds.
_NAMED_OPS = ("AllGather", "AllToAll", "Recv", "Ring", "Send", "p2p")


@dataclass
class Records:
    processes: pl.DataFrame
    """`process`, `host`, `pid`, `rank` and `gpu_index`; a row's place is its `proc`."""
    rows: pl.DataFrame
    strays: pl.DataFrame
    """`proc` and `end_us` of operations that cannot be matched, and are not work either."""
    has_durations: bool
    has_exact_times: bool
    """Its times are those of the operations, and not of when they were written."""


def number_records(launch: Launch) -> Records:
    rows, (lanes, lane_of) = launch.collectives, launch.lanes
    ranks = pl.col("process").replace_strict(
        launch.global_ranks(), default=None, return_dtype=pl.Int64
    )
    processes = (
        lanes.group_by("process")
        .agg(pl.col("host", "pid", "rank", "gpu_index").max())
        .with_columns(rank=pl.coalesce("rank", ranks))
        .sort("rank", "host", "pid", nulls_last=True)
    )
    is_timed = pl.col("gpu_timed") & pl.col("duration_us").is_not_null()
    timed, enqueued = rows.select(is_timed.sum(), (~pl.col("gpu_timed")).sum().alias("n")).row(0)
    has_durations = timed * 4 >= enqueued or rows["duration_us"].count() > len(rows) / 2
    is_usable = (pl.col("comm") != "") & (is_timed if has_durations else True)
    # Where the start is known, it is exact, while `time` can be when the record was written.
    end_us = pl.coalesce(pl.col("start_us") + pl.col("duration_us"), "time_us")
    is_exact = not has_durations or rows["start_us"].count() > 0.9 * len(rows)
    ops = pl.Enum(sorted({*lanes["op"].unique(), *_NAMED_OPS}))
    numbers = lanes.select(
        pl.col("op").cast(ops),
        pl.col("description").cast(pl.Enum(lanes["description"].drop_nulls().unique().sort())),
        proc=pl.col("process").cast(pl.Enum(processes["process"])).to_physical().cast(pl.Int64),
        comm="comm_number",
    )
    rows = rows.select(
        *_KEPT,
        end_us=end_us if has_durations else pl.coalesce("start_us", "time_us"),
        duration_us=pl.col("duration_us") if has_durations else pl.lit(0, pl.Int64),
        is_usable=is_usable,
    ).hstack(numbers[lane_of])
    strays = rows.select("proc", "end_us").filter(~rows["is_usable"])
    usable = (rows.filter("is_usable") if len(strays) else rows).drop("is_usable").rechunk()
    return Records(processes, join_exchanges(usable), strays, has_durations, is_exact)
