"""How much later than its peers each rank was, in each block of steps, and why.

Ranks in step take equally long, so a step's length hides the slow one. Two things show it. It
calls each collective last. And if the ranks meet outside their timed steps, or it is slow between
them, its steps are the odd ones out in length, one way or the other.
"""

import polars as pl

from flopledger.analytics.sdk.launches import SdkLaunch
from flopledger.core.sdk import STEP

_MIN_RANKS_FOR_AN_ODD_ONE = 3


def above_the_others(value: pl.Expr, *within: str) -> pl.Expr:
    """Less the median of the rest, which leaves out the row itself even among two."""
    lower, higher = value.quantile(0.5, "lower"), value.quantile(0.5, "higher")
    return (value - pl.when(value >= higher).then(lower).otherwise(higher)).over(*within)


def clock_offsets(blocks: pl.DataFrame) -> pl.DataFrame:
    """Ranks end their steps together, so what a host usually differs by is its clock."""
    time_us = pl.col("time_us")
    usual = blocks.with_columns(off_us=time_us - time_us.quantile(0.5, "lower").over("index"))
    return usual.group_by("host").agg(offset_us=pl.col("off_us").median().cast(pl.Int64))


def on_job_clock(launch: SdkLaunch, calls: pl.DataFrame, blocks: pl.DataFrame) -> pl.DataFrame:
    """The launch's collectives, with their rank and host, and the `index` of their step."""
    offsets = clock_offsets(blocks)
    places = launch.ranks.select("process", "rank", "host", "pid", "gpu_index", "gpu_model")
    places = places.join(offsets, on="host", how="left").with_columns(
        pl.col("offset_us").fill_null(0)
    )
    calls = calls.join(places, on="process").with_columns(
        pl.col("time_us", "end_us") - pl.col("offset_us")
    )
    steps = (
        launch.timeline.filter(kind=STEP)
        .join(places, on="process")
        .sort("rank")
        .unique("index", keep="first")
        .select(
            "index", "step", over_us=pl.col("time_us") - pl.col("offset_us"), length_us="length_us"
        )
        .sort("over_us")
    )
    # An operation is of the step in which its first caller called it.
    first_us = pl.col("time_us").min().over("group", "seq", "is_p2p")
    calls = calls.with_columns(at_us=pl.when("is_p2p").then("time_us").otherwise(first_us))
    return (
        calls.sort("at_us")
        .join_asof(steps, left_on="at_us", right_on="over_us", strategy="forward")
        .drop("offset_us", "at_us", "over_us", "length_us")
    )


def lateness(blocks: pl.DataFrame, calls: pl.DataFrame | None, size: int) -> pl.DataFrame:
    """Whole blocks, each with what it had more than its peers' of `waited_us` and `paused_us`.

    `late_us` is what is left of its lateness after those, and null where nothing can show it.
    """
    count = pl.col("count")
    blocks = blocks.filter(
        count == count.max().over("block"), pl.col("index") == pl.col("index").max().over("block")
    )
    blocks = blocks.filter(pl.len().over("block") > 1)
    own_us = pl.when(pl.col("gpu_us").has_nulls().over("block")).then("own_us").otherwise("gpu_us")
    is_enough = pl.len().over("block") >= _MIN_RANKS_FOR_AN_ODD_ONE
    blocks = blocks.with_columns(
        waited_us=above_the_others(pl.col("wait_us"), "block").clip(0),
        paused_us=above_the_others(pl.col("gc_us"), "block").clip(0),
        usual_us=(own_us + pl.col("wait_us")).median().over("block"),
        odd_us=pl.when(is_enough).then((own_us - own_us.median().over("block")).abs()),
    )
    called_us = pl.lit(None, pl.Float64)
    if calls is not None:
        called = _late_calls(calls, size)
        blocks = blocks.join(called, on=("rank", "block"), how="left", maintain_order="left")
        called_us = pl.col("each_us") * count
    explained_us = pl.col("waited_us") + pl.col("paused_us")
    # Where the calls are on record they say who was last, and an odd length alone does not.
    late_us = pl.coalesce(called_us, "odd_us")
    return blocks.with_columns(
        late_us=late_us - explained_us.clip(upper_bound=late_us.clip(0)),
        is_by_calls=called_us.is_not_null(),
    )


def _late_calls(calls: pl.DataFrame, size: int) -> pl.DataFrame:
    """The calls are of one group."""
    operation = ("group", "seq")
    present = pl.len().over(operation)
    return (
        calls.drop_nulls("index")
        .filter(present > 1, 2 * present > pl.col("comm_size").fill_null(0))
        .with_columns(each_us=above_the_others(pl.col("time_us"), *operation))
        # Calls that overlap compute are all late by the same delay, so they must not be summed.
        .group_by("rank", "index")
        .agg(pl.col("each_us").max())
        .group_by("rank", block=pl.col("index") // size)
        .agg(pl.col("each_us").mean())
    )
