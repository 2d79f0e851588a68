"""Sort a job's collectives into launches: sets of processes that ran together."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from flopledger.analytics.buckets import Buckets, coded
from flopledger.analytics.stragglers.lanes import Lanes, lanes_of
from flopledger.analytics.stragglers.robust import Ints

_RESTART_US = 5_000_000
_MIN_RESTART_COLLECTIVES = 8
_EXTENT = (pl.col("first_us").min().alias("start_us"), pl.col("last_us").max().alias("end_us"))


@dataclass
class Launch:
    collectives: pl.DataFrame

    @cached_property
    def is_by_rank(self) -> bool:
        """Its source knows global ranks, as the Inspector does not."""
        return "rank" in self.collectives.columns and not self.collectives["rank"].null_count()

    @cached_property
    def lanes(self) -> Lanes:
        return lanes_of(self.collectives)

    @cached_property
    def span_us(self) -> tuple[int, int] | None:
        """None when the records were written in one go at exit, and their times say nothing."""
        written_us, busy_us, start_us, end_us = self.lanes.table.select(
            (pl.col("last_us") - pl.col("first_us")).sum(),
            pl.col("busy_us").sum(),
            pl.col("began_us").min(),
            end=pl.col("last_us").max(),
        ).row(0)
        return None if not self.is_by_rank and written_us < busy_us / 2 else (start_us, end_us)

    @cached_property
    def ranks(self) -> int:
        processes, widest = self.lanes.table.select(
            pl.col("proc").n_unique(), pl.col("comm_size").max()
        ).row(0)
        return int(max(processes, widest))

    @property
    def mixes_gpus(self) -> bool:
        """A process's records are of several GPUs, and do not say which."""
        return max(_held_ranks(self.collectives, ("process",)), default=1) > 1

    def global_ranks(self) -> dict[str, int]:
        """Each process's rank in the first communicator that spans the launch, if one does."""
        if self.is_by_rank:
            return dict(self.lanes.table.select("process", "rank").unique().iter_rows())
        spanning = self.lanes.table.filter(pl.col("comm_size") == self.ranks)
        first = spanning.sort("first_us", "comm").unique("process", keep="first")
        return dict(first.select("process", "comm_rank").iter_rows())


def split_launches(collectives: pl.DataFrame) -> list[Launch]:
    """Communicators belong together when they share a process, or ran at the same time."""
    whole = _with_processes(collectives)
    islands = _islands(whole.lanes.table)
    spans = whole.lanes.table.group_by(island=pl.Series(islands)).agg(_EXTENT)
    is_later = pl.col("start_us") > pl.col("end_us").cum_max().shift(1)
    launch_of = (
        spans.sort("start_us", "island")
        .select("island", launch=is_later.fill_null(True).cum_sum())
        .sort("island")["launch"]
    )
    if launch_of.n_unique() == 1:
        return _split_restarts(whole)
    parts = whole.collectives.with_columns(launch_of[islands[whole.lanes.of]]).partition_by(
        "launch", as_dict=True, include_key=False
    )
    return [run for key in sorted(parts) for run in _split_restarts(Launch(parts[key]))]


def _with_processes(collectives: pl.DataFrame) -> Launch:
    """A process that drives several GPUs, as in JAX, is one for each where they can be told apart:
    where all of them are in each of its communicators."""
    name = pl.format("{} pid {}", "host", "pid")
    held = _held_ranks(collectives)
    if len(held) == 1 and held != {1}:
        gpu = pl.col("comm_rank").rank("dense").over("host", "pid", "comm")
        return Launch(collectives.with_columns(process=pl.format("{} {}", name, gpu)))
    # Each name is spelled once, and not spelled and looked up again for each record.
    same = Buckets(coded(collectives["host"]).codes, collectives["pid"].to_numpy())
    names, places = coded(collectives[same.firsts].select(name).to_series())
    proc = places[same.of]
    launch = Launch(collectives.with_columns(process=names.gather(proc)))
    launch.lanes = lanes_of(launch.collectives, proc)
    return launch


def _held_ranks(collectives: pl.DataFrame, key: tuple[str, ...] = ("host", "pid")) -> set[int]:
    """How many ranks of a communicator one process has. The others are launched alike."""
    own = collectives.filter(pl.col(name) == pl.col(name).first() for name in key)
    return set(own.group_by("comm").agg(pl.col("comm_rank").n_unique())["comm_rank"])


def _split_restarts(launch: Launch) -> list[Launch]:
    """A restarted container has its old name and pids, but does its work in new communicators."""
    is_later = pl.col("start_us") > pl.col("end_us").cum_max().shift(1) + _RESTART_US
    comms = (
        launch.lanes.table.group_by("comm")
        .agg(_EXTENT)
        .sort("start_us", "comm")
        .select("comm", stretch=is_later.fill_null(False).cum_sum())
    )
    if not comms["stretch"][-1]:
        return [launch]
    runs: list[list[pl.DataFrame]] = [[]]
    seen: set[tuple[int, str]] = set()
    stretches = launch.collectives.join(comms, on="comm").sort("stretch", maintain_order=True)
    for stretch in stretches.partition_by("stretch", include_key=False):
        # Set-up and training also follow one another, but are busy with different operations.
        counts = stretch.group_by("comm_size", "op").agg(pl.col("seq").n_unique())
        size, op, collectives = counts.sort("seq", "comm_size", "op").row(-1)
        if collectives >= _MIN_RESTART_COLLECTIVES:
            if (size, op) in seen:
                runs.append([])
                seen.clear()
            seen.add((size, op))
        runs[-1].append(stretch)
    return [launch] if len(runs) == 1 else [Launch(pl.concat(run)) for run in runs]


def _islands(lanes: pl.DataFrame) -> Ints:
    """By lane: a number that it shares with those reachable through shared processes."""
    proc, comm = Buckets(lanes["proc"].to_numpy()), lanes["comm_number"].to_numpy()
    parent = np.arange(comm.max(initial=-1) + 1)
    while not np.array_equal(root := parent[comm], least := proc.lowest(root)[proc.of]):
        np.minimum.at(parent, root, least)
        while not np.array_equal(parent, above := parent[parent]):
            parent = above
    return Buckets(root).of


def record_coverage(collectives: pl.DataFrame) -> tuple[int, int, int]:
    """Distinct collectives, the records of them, and the records that their numbers imply."""
    own = collectives.select("comm", "op", "seq", "comm_size", "is_p2p").filter(~pl.col("is_p2p"))
    series, seq = Buckets(coded(own["comm"]).codes, coded(own["op"]).codes), own["seq"].to_numpy()
    numbers = series.highest(seq) - series.lowest(seq) + 1.0
    implied = numbers * series.highest(own["comm_size"].to_numpy())
    return len(Buckets(series.of, seq)), len(own), int(implied.sum())
