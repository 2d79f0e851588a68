"""One launch's steps and phases, each counted once however many ranks report it."""

import polars as pl

from flopledger.analytics.assembly.model import STEP_ROWS, Phase
from flopledger.core.frames import US_PER_S
from flopledger.core.results import Entry
from flopledger.core.sdk import LOSS, PHASES, STEP

# A ready batch takes this long to hand over, and a phase for each would only cost time.
LEAST_WAIT_US = 50


def on_one_clock(timeline: pl.DataFrame) -> pl.DataFrame:
    """Ranks end their steps together, so what one usually differs by is its clock."""
    ends = timeline.filter(pl.col("kind") == STEP)
    first = ends.filter(pl.col("rank") == pl.col("rank").min()).select("index", lead_us="time_us")
    offsets = (
        ends.join(first, on="index")
        .group_by("rank")
        .agg(offset_us=(pl.col("time_us") - pl.col("lead_us")).median().cast(pl.Int64))
    )
    return (
        timeline.join(offsets, on="rank", how="left")
        .with_columns(pl.col("time_us") - pl.col("offset_us").fill_null(0))
        .drop("offset_us")
    )


def phases_of(timeline: pl.DataFrame) -> pl.DataFrame:
    """Each as long as its slowest rank took, since the others wait for that one."""
    rows = timeline.filter(pl.col("kind").is_in(PHASES)).sort("time_us")
    return (
        rows.with_columns(nth=pl.int_range(pl.len()).over("rank", "kind", "index"))
        .sort("rank")
        .group_by("kind", "index", "nth")
        .agg(
            pl.col("step").first(),
            pl.col("rank").first(),
            start_us=(pl.col("time_us") - pl.col("length_us")).first(),
            length_us=pl.col("length_us").max(),
        )
        .with_columns(end_us=pl.col("start_us") + pl.col("length_us"))
        .sort("end_us", "kind")
    )


def steps_of(timeline: pl.DataFrame, phases: pl.DataFrame, world_size: int) -> pl.DataFrame:
    """By `index`. The lowest rank speaks for the job, and the others where it was cut off."""
    tokens = pl.col("value")
    steps = (
        timeline.filter(pl.col("kind") == STEP)
        .sort("rank")
        .group_by("index")
        .agg(
            pl.col("step", "length_us").first(),
            pl.col("wait_us").max(),
            end_us=pl.col("time_us").first(),
            reported_s=pl.coalesce("gpu_us", "own_us").first() / US_PER_S,
            tokens=pl.when(tokens.count() > 0).then(tokens.sum() / pl.len() * world_size),
        )
    )
    losses = (
        timeline.filter(pl.col("kind") == LOSS)
        .sort("time_us", "rank")
        .unique(("index", "rank"), keep="last", maintain_order=True)
        .group_by("index")
        .agg(loss=pl.col("value").mean())
    )
    steps = (
        steps.join(losses, on="index", how="left")
        .sort("index")
        .with_columns(pl.col("end_us").cum_max(), count=pl.col("index").diff().fill_null(1))
        .with_columns(
            pl.col("tokens") * pl.col("count"), began_us=pl.col("end_us") - pl.col("length_us")
        )
    )
    # A wait is laid just before its step, and after any phase that came between.
    before = phases.select(pl.col("end_us").max().over("index").alias("free_us"), "index").unique()
    steps = steps.join(before, on="index", how="left", maintain_order="left")
    earliest_us = pl.max_horizontal(
        pl.col("began_us") - pl.col("wait_us"),
        pl.col("end_us").shift(),
        pl.when(pl.col("free_us") <= pl.col("end_us") - pl.col("wait_us")).then("free_us"),
    )
    return steps.with_columns(wait_from_us=earliest_us).with_columns(
        start_us=pl.col("end_us").shift().fill_null(pl.min_horizontal("wait_from_us", "began_us"))
    )


def numbered(steps: pl.DataFrame, phases: pl.DataFrame) -> pl.DataFrame:
    """Adds `part`, which grows where a restore took the counter back, and mends the counter.

    One that falls with no restore counts within an epoch, and is carried on instead.
    """
    step = pl.col("step")
    restores = phases.filter(pl.col("kind") == Entry.RESTORE.value)["index"].implode()
    steps = steps.with_columns(
        step=pl.when(step.has_nulls()).then(pl.col("index") + 1).otherwise(step)
    )
    is_rollback = ((step.diff() <= 0) & pl.col("index").is_in(restores)).fill_null(False)
    carried = pl.when((step.diff() < 0) & ~is_rollback).then(pl.col("count") - step.diff())
    return steps.with_columns(
        part=is_rollback.cum_sum(), carried=carried.fill_null(0).cum_sum()
    ).with_columns(step + pl.col("carried"))


def resumed(steps: pl.DataFrame, stated: int, saved: int) -> pl.DataFrame:
    """Counts on from the checkpoint of step `saved`, which the trainer knows as `stated`.

    A counter that begins below it, as `enumerate` does, counts only this launch's steps.
    """
    first = steps["step"][0]
    more = saved + 1 - first if first < stated else saved - stated
    return steps.with_columns(pl.col("step", "carried") + more)


def step_rows(steps: pl.DataFrame) -> pl.DataFrame:
    """Blocks that repeat a number, as in gradient accumulation, are one step."""
    tokens = pl.col("tokens")
    merged = steps.group_by("step", maintain_order=True).agg(
        pl.col("start_us", "count").first(),
        pl.col("end_us").last(),
        pl.col("reported_s").sum(),
        pl.col("loss").mean(),
        tokens=pl.when(tokens.count() > 0).then(tokens.sum()),
    )
    # A gap that records were dropped from may hide repeats too.
    count = pl.min_horizontal("count", pl.col("step").diff())
    return STEP_ROWS.conform(merged.with_columns(count=count))


def as_phases(phases: pl.DataFrame, steps: pl.DataFrame) -> list[Phase]:
    waits = steps.filter(pl.col("wait_us") >= LEAST_WAIT_US).select(
        "wait_from_us",
        pl.min_horizontal(pl.col("wait_from_us") + pl.col("wait_us"), "end_us").alias("to"),
    )
    return [
        *(Phase(Entry(k), a, b) for k, a, b in phases.select("kind", "start_us", "end_us").rows()),
        *(Phase(Entry.DATA_WAIT, start_us, end_us) for start_us, end_us in waits.rows()),
    ]
