"""Sort a run's processes into launches. They never talk to each other, so only time can tell."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import polars as pl

from flopledger.core.sdk import STEP


@dataclass(eq=False)
class SdkLaunch:
    """Processes that ran together."""

    run: str
    ranks: pl.DataFrame
    """The latest word of each, by rank."""
    timeline: pl.DataFrame
    """The rows of its timeline ranks, with their `rank`."""

    @cached_property
    def world_size(self) -> int:
        return int(
            self.ranks.select(pl.max_horizontal("world_size", pl.col("rank") + 1).max()).item()
        )

    @cached_property
    def last_heard_us(self) -> int:
        return int(self.ranks.select(pl.col("time_us").max()).item())

    @property
    def first_step_us(self) -> int | None:
        began_us = (pl.col("time_us") - pl.col("length_us")).min()
        first_us: int | None = self.timeline.filter(kind=STEP).select(began_us).item()
        return first_us


def split_launches(ranks: pl.DataFrame, timeline: pl.DataFrame) -> list[SdkLaunch]:
    """Of one run, in order. `ranks` may hold several records of a process."""
    stated = pl.col("settings").filter(pl.col("settings") != "").last().over("process")
    latest = (
        ranks.sort("serial", "stream")
        .with_columns(settings=stated.fill_null(""))
        .unique("process", keep="last")
        .sort("opened_us", "process")
    )
    rows = timeline.partition_by("process", as_dict=True)
    launches = []
    for alike in latest.partition_by("scheduler_job", "rendezvous", "world_size"):
        for own in _one_of_each_rank(alike):
            listed = own.filter("is_timeline").select("process", "rank").rows()
            parts = [
                rows[p,].with_columns(rank=pl.lit(r, pl.Int64)) for p, r in listed if (p,) in rows
            ]
            empty = timeline.clear().with_columns(rank=pl.lit(None, pl.Int64))
            launches.append(SdkLaunch(own["job"][0], own.sort("rank"), pl.concat([empty, *parts])))
    return sorted(launches, key=lambda launch: launch.ranks["opened_us"].sort()[0])


def _one_of_each_rank(processes: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """A rank that comes again is in the next launch, which began once the earlier were silent."""
    marked = processes.with_columns(at=pl.int_range(pl.len())).select(
        seen_at=pl.col("at").shift().over("rank").fill_null(-1).cum_max(),
        is_after_all=pl.col("opened_us") > pl.col("time_us").cum_max().shift(),
    )
    silences = marked["is_after_all"].arg_true().cast(pl.Int64)
    first = 0
    while first < len(processes):
        cut = int(marked["seen_at"].search_sorted(first))
        earlier = silences.filter((silences > first) & (silences <= cut))
        if cut < len(processes) and len(earlier):
            cut = earlier[-1]
        yield processes[first:cut]
        first = cut


class SdkPart(NamedTuple):
    """What an attempt is of a launch: all of it, unless the trainer rolled back in place."""

    launch: SdkLaunch
    steps: pl.DataFrame
    phases: pl.DataFrame
