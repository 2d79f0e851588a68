"""Read from the store the telemetry of one job, and no more."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import polars as pl

from flopledger.analytics.assembly.model import Job
from flopledger.analytics.assembly.telemetry import Piece
from flopledger.analytics.job_telemetry import Summaries
from flopledger.analytics.sdk.blocks import block_steps, launches_of
from flopledger.core.facts import (
    COLLECTIVES,
    GPU_DEVICES,
    RAS_RANKS,
    RECORDER_ENTRIES,
    RECORDER_GROUPS,
    SPANS,
)
from flopledger.core.frames import Frames, Table, with_epoch_us
from flopledger.core.hosts import short_host
from flopledger.core.pipeline_ops import PIPELINE_OPS
from flopledger.core.traces import DATED_US, NCCL_LINES, PORT_SAMPLES, TRACE_EVENTS
from flopledger.sql.ports import read_ports
from flopledger.sql.sdk_reads import read_ranks_telemetry
from flopledger.sql.store import Store


class TelemetryReader:
    def __init__(self, store: Store, pieces: Sequence[Piece], facts: Frames) -> None:
        """`facts` has all of SPANS and GPU_DEVICES."""
        self._store, self._facts = store, facts
        self._by_stream: dict[int, list[Piece]] = defaultdict(list)
        for piece in pieces:
            if not piece.gpu:
                self._by_stream[piece.stream].append(piece)

    def _pieces(self, job: Job, source: str) -> list[Piece]:
        own = (piece for stream in job.streams for piece in self._by_stream.get(stream, ()))
        return [piece for piece in own if piece.source == source]

    def has_any(self, job: Job) -> bool:
        return bool(job.gpus or launches_of(job.attempts)) or not self._by_stream.keys().isdisjoint(
            job.streams
        )

    def traces(self, job: Job) -> list[Piece]:
        return self._pieces(job, COLLECTIVES.name)

    @cached_property
    def gpus(self) -> pl.DataFrame:
        """GPU_DEVICES, with the `start_us` and `end_us` of each one's dated samples."""
        spans = with_epoch_us(self._facts[SPANS]).select("stream", "gpu", "start_us", "end_us")
        return self._facts[GPU_DEVICES].join(spans, on=("stream", "gpu"), how="left")

    def read(self, job: Job, summaries: Summaries) -> Frames:
        """All but what `summaries` stand for."""
        frames: dict[Table, pl.DataFrame] = {}
        if dumps := self._pieces(job, RECORDER_GROUPS.name):
            frames.update(self._store.read_dumps([piece.stream for piece in dumps]))
        for table in (TRACE_EVENTS, NCCL_LINES, RAS_RANKS, PIPELINE_OPS):
            if pieces := self._pieces(job, table.name):
                frames[table] = self._store.read_keys(table, "stream", [p.stream for p in pieces])
        # Port counters only support a hang or a slow link, and the Inspector places no hang.
        if frames or _has_a_slow_link(summaries):
            span_us = _traced_us(job, frames, self.traces(job))
            frames[PORT_SAMPLES] = read_ports(self._store, _hosts_in(job, frames), *span_us)
        if launches := launches_of(job.attempts):
            runs = {launch.run for launch in launches}
            frames.update(read_ranks_telemetry(self._store, runs, block_steps(launches)))
        return frames


def _has_a_slow_link(summaries: Summaries) -> bool:
    launches = summaries.collectives.launches if summaries.collectives else ()
    return any(
        blame.finding.kind == "slow_link" for one in launches for blame in one.verdict.blames
    )


def _hosts_in(job: Job, frames: Frames) -> set[str]:
    named = {
        host
        for table in (TRACE_EVENTS, NCCL_LINES, RECORDER_GROUPS)
        if table in frames
        for host in frames[table]["host"].drop_nulls().unique()
    }
    held = {host for attempt in job.attempts for host in attempt.hosts}
    return {short_host(host) for host in named | held | job.traced_hosts} - {""}


def _traced_us(job: Job, frames: Frames, traces: Sequence[Piece]) -> tuple[int, int]:
    times_us = [at for a in job.attempts if a.is_dated for at in (a.start_us, a.end_us)]
    times_us += [at for piece in traces for at in (piece.start_us, piece.end_us)]
    for table in (TRACE_EVENTS, RECORDER_ENTRIES, NCCL_LINES):
        if table in frames:
            time_us = pl.col("time").dt.epoch("us")
            time_us = time_us.filter(time_us > DATED_US)
            times_us += frames[table].select(time_us.min(), end=time_us.max()).row(0)
    return min(filter(None, times_us), default=0), max(filter(None, times_us), default=0)
