"""Every rank's steps, summed over blocks with the same bounds, and what they add to an attempt."""

from collections.abc import Iterable

import polars as pl

from flopledger.analytics.assembly.model import Attempt, Phase
from flopledger.analytics.sdk.launches import SdkLaunch
from flopledger.analytics.sdk.timeline import LEAST_WAIT_US
from flopledger.core.results import Entry
from flopledger.core.sdk import PHASES, STEP

MAX_ROWS = 1_000_000
_SUMS = ("count", "own_us", "gpu_us", "wait_us", "gc_us", "value")


def launches_of(attempts: Iterable[Attempt]) -> list[SdkLaunch]:
    return list(dict.fromkeys(attempt.sdk.launch for attempt in attempts if attempt.sdk))


def block_steps(launches: Iterable[SdkLaunch]) -> int:
    """A power of two, no less than any rank used, that keeps a job within `MAX_ROWS`."""
    ranks = pl.concat(launch.ranks.select("steps", "block_steps") for launch in launches)
    least = max(ranks["block_steps"].sort()[-1], -(-int(ranks["steps"].sum()) // MAX_ROWS), 1)
    return 1 << int(least - 1).bit_length()


def in_blocks(launch: SdkLaunch, rows: pl.DataFrame, size: int) -> pl.DataFrame:
    """By rank and block. `rows` may already be summed, over any smaller power of two."""
    sums = (
        pl.when(pl.col(name).count() > 0).then(pl.col(name).sum()).alias(name) for name in _SUMS
    )
    return (
        rows.filter(kind=STEP)
        .join(launch.ranks.select("process", "rank", "host"), on="process")
        .group_by("rank", "host", block=pl.col("index") // size)
        .agg(*sums, pl.col("index", "time_us").max())
        .sort("rank", "block")
    )


def add_other_ranks(attempt: Attempt, blocks: pl.DataFrame, rows: pl.DataFrame, size: int) -> None:
    """The attempt was drawn from a few ranks. The rest may have other tokens, or wait longer."""
    assert attempt.sdk
    launch, steps, phases = attempt.sdk
    if launch.ranks["is_timeline"].all() or not attempt.is_watched:
        return
    value, count = pl.col("value"), pl.col("count")
    whole = blocks.filter(count == count.max().over("block")).group_by("block")
    totals = whole.agg(
        block_steps=count.first(),
        all_tokens=pl.when(value.count() > 0).then(value.sum() / pl.len() * launch.world_size),
        longest_wait_us=pl.col("wait_us").max(),
    )
    steps = steps.with_columns(block=pl.col("index") // size).join(
        totals, on="block", how="left", maintain_order="left"
    )
    # A rollback can divide a block between two attempts.
    share = count.sum().over("block") / pl.col("block_steps")
    weight = pl.col("tokens") / pl.col("tokens").sum().over("block")
    tokens = (
        pl.col("all_tokens")
        * share
        * weight.fill_nan(None).fill_null(count / count.sum().over("block"))
    )
    exact = (
        steps.with_columns(exact=tokens)
        .group_by("step")
        .agg(pl.when(pl.col("exact").count() > 0).then(pl.col("exact").sum()))
    )
    attempt.steps = (
        attempt.steps.join(exact, on="step", how="left", maintain_order="left")
        .with_columns(tokens=pl.coalesce("exact", "tokens"))
        .drop("exact")
    )
    attempt.phases = [*attempt.phases, *_longer_waits(steps), *_longer_phases(launch, phases, rows)]


def _longer_waits(steps: pl.DataFrame) -> list[Phase]:
    """Within a block, the wait is laid on the steps that took longest."""
    extra_us = pl.col("longest_wait_us") - pl.col("wait_us").sum().over("block")
    slack_us = pl.col("length_us") - pl.col("length_us").min().over("block") + 1
    from_us = pl.col("wait_from_us") + pl.col("wait_us")
    to_us = from_us + (extra_us * (slack_us / slack_us.sum().over("block"))).cast(pl.Int64)
    spans = steps.select(from_us=from_us, to_us=to_us.clip(upper_bound="end_us"))
    lasting = spans.filter(pl.col("to_us") - pl.col("from_us") >= LEAST_WAIT_US)
    return [Phase(Entry.DATA_WAIT, *span) for span in lasting.rows()]


def _longer_phases(launch: SdkLaunch, phases: pl.DataFrame, rows: pl.DataFrame) -> list[Phase]:
    longest = (
        rows.filter(pl.col("kind").is_in(PHASES))
        .join(launch.ranks, on="process", how="semi")
        .group_by("kind", "index")
        .agg(longest_us=pl.col("length_us").max())
    )
    longer = phases.join(longest, on=("kind", "index")).filter(
        pl.col("longest_us") > pl.col("length_us").max().over("kind", "index"), pl.col("nth") == 0
    )
    spans = longer.select("kind", "end_us", pl.col("start_us") + pl.col("longest_us"))
    return [Phase(Entry(kind), from_us, to_us) for kind, from_us, to_us in spans.rows()]
