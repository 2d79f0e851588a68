"""What NCCL's debug lines and averages say of a job: its ranks, their hosts, and its calls."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from flopledger.analytics.assembly.model import Stream
from flopledger.analytics.findings import INDIRECT
from flopledger.analytics.traces.launch_counts import Counts
from flopledger.analytics.traces.waits import Hang
from flopledger.analytics.traces.watchdog import split_episodes, watchdog_hang
from flopledger.core.frames import INT
from flopledger.core.operations import P2P
from flopledger.core.traces import Said

_KIND = pl.col("kind")
_PROCESS_COMM = ("host", "pid", "comm")
_MAX_LISTED = 3
_ONLY_CALLS = (
    "NCCL's debug log has its calls but not their lengths, so it cannot show a slow rank. "
    "The Inspector's files can."
)
_ONLY_AVERAGES = (
    "The Inspector's Prometheus mode gives averages that cannot be matched across ranks, so it "
    "cannot show a slow rank. Unset NCCL_INSPECTOR_PROM_DUMP to get each collective."
)


@dataclass
class NcclLogs:
    lines: pl.DataFrame
    streams: Mapping[int, Stream]

    def __post_init__(self) -> None:
        # Other output can run into the start of a line, and so into its host's name.
        host = pl.col("host")
        shortest = host.get(host.str.len_bytes().fill_null(2**16).arg_min()).over("pid", "comm")
        is_longer = pl.col("pid").is_not_null() & host.str.ends_with(shortest)
        self.lines = self.lines.with_columns(host=pl.when(is_longer).then(shortest).otherwise(host))

    def _said(self, kind: Said) -> pl.DataFrame:
        return self.lines.filter(kind == _KIND)

    @cached_property
    def ranks(self) -> int | None:
        gpus = self._said(Said.AVERAGE).select("host", "gpu_index").drop_nulls().n_unique()
        return max(self.lines.select(pl.col("comm_size").max()).item() or 0, gpus) or None

    @cached_property
    def _called(self) -> pl.DataFrame:
        """Each process's count of each kind of collective. An opCount can stay 0, so is no key."""
        inits = self._said(Said.INIT).unique(_PROCESS_COMM, keep="last")
        return (
            self._said(Said.CALL)
            .filter(~pl.col("op").is_in(P2P))
            .group_by(*_PROCESS_COMM, "comm_size", "op")
            .agg(calls=pl.len().cast(INT))
            .sort("op")
            .group_by(*_PROCESS_COMM, "comm_size")
            .agg(
                launches=pl.col("calls").sum(),
                counts=pl.format("{}={}", "op", "calls").str.join(" "),
            )
            .join(
                inits.select(*_PROCESS_COMM, "comm_id", "comm_rank", "gpu_index"),
                on=_PROCESS_COMM,
                how="left",
            )
        )

    @cached_property
    def collectives(self) -> int | None:
        """At least: a communicator whose first lines are lost cannot be told from another."""
        if self._said(Said.CALL).is_empty():
            return None
        launches, named = pl.col("launches"), pl.col("comm_id").is_not_null()
        comms = self._called.group_by("comm_size", "comm_id").agg(
            launches.max(), all=launches.sum()
        )
        least = pl.max_horizontal(
            launches.filter(named).sum(),
            launches.max(),
            pl.col("all").sum() // pl.col("comm_size").first().clip(1),
        )
        return int(comms.group_by("comm_size").agg(least=least)["least"].sum())

    def hangs(self, job_ranks: int | None) -> list[Hang]:
        episodes = split_episodes(self.lines, self.streams)
        hangs = []
        for episode in episodes:
            hang = watchdog_hang(episode, self.ranks or job_ranks)
            if not hang.ranks and len(episodes) == 1 and (counted := self._counted_hang()):
                counted.evidence += hang.evidence
                counted.start_us, counted.end_us = hang.start_us, hang.end_us
                counted.waited_us, hang = hang.waited_us, counted
            hang.hosts = hang.hosts or self.hosts_of(hang.ranks, episode)
            hang.evidence += _net_errors(episode if len(episodes) > 1 else self.lines)
            hangs.append(hang)
        return hangs

    def _counted_hang(self) -> Hang | None:
        """Counts hold only where each process had a file to itself, and none is missing."""
        calls, members = self._said(Said.CALL), self._called
        if (
            calls.is_empty()
            or calls.select("stream", "pid").n_unique() > calls["stream"].n_unique()
        ):
            return None
        whole = members.drop_nulls("comm_id").filter(
            pl.len().over("comm_id") == pl.col("comm_size")
        )
        if whole.is_empty():
            return None
        hang = Counts(whole.with_columns(comm="comm_id", state=pl.lit("running"))).uneven()
        if hang:
            hang.confidence = min(hang.confidence, INDIRECT)
        return hang if hang and (hang.ranks or hang.is_the_programs) else None

    def hosts_of(self, ranks: list[int], near: pl.DataFrame | None = None) -> list[str]:
        """Where restarts moved a rank, only the lines `near` a hang can tell."""
        for lines in (self.lines,) if near is None else (near, self.lines):
            own = lines.filter(
                _KIND == Said.INIT,
                pl.col("comm_size") == (self.ranks or 0),
                pl.col("comm_rank").is_in(ranks),
            ).unique(["comm_rank", "host"])
            if len(own) == own["comm_rank"].n_unique() == len(ranks):
                return sorted(set(own["host"]))
        return []

    def notes(self, has_timings: bool) -> Iterator[str]:
        if not has_timings and len(self._said(Said.CALL)):
            yield _ONLY_CALLS
        if not has_timings and len(averages := self._said(Said.AVERAGE)):
            yield _ONLY_AVERAGES
            yield from _bandwidths(averages)
        if self._said(Said.TIMEOUT).is_empty():
            yield from _net_errors(self.lines)


def _bandwidths(averages: pl.DataFrame) -> Iterator[str]:
    size, rate = pl.col("size_bytes"), pl.col("bus_gb_per_s")
    largest = (
        averages.drop_nulls("bus_gb_per_s")
        .filter(size.fill_null(0) == size.fill_null(0).max().over("op"))
        .group_by("op")
        .agg(size.max(), low=rate.min(), usual=rate.median(), high=rate.max())
        .sort("size_bytes", "op", descending=True, nulls_last=True)
    )
    for op, _, low, usual, high in largest.head(_MAX_LISTED).iter_rows():
        yield (
            f"The largest {op} operations reach a bus bandwidth of {usual:,.1f} GB/s "
            f"({low:,.1f} to {high:,.1f} over the GPUs)."
        )


def _net_errors(lines: pl.DataFrame) -> list[str]:
    """Both ends of a broken link complain, and so do a dead process's peers: this blames nobody."""
    errors = lines.filter(_KIND == Said.NET_ERROR).sort("stream", "line")
    if errors.is_empty():
        return []
    first = errors.row(0, named=True)
    where = f" on {first['host']}" if first["host"] else ""
    sentences = [f"NCCL logged {len(errors):,} network error(s), first{where}: {first['detail']}"]
    peers = errors.drop_nulls("peer_address")
    if peers["peer_address"].n_unique() == 1 and peers["host"].n_unique() > 1:
        sentences.append(f"Several hosts failed to reach the one peer {peers['peer_address'][0]}.")
    return sentences
