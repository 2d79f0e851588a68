"""Read from the store the telemetry of one job, and no more."""

from collections import defaultdict
from collections.abc import Sequence

import polars as pl

from flopledger.analytics.assembly.model import Job
from flopledger.analytics.assembly.telemetry import Piece
from flopledger.analytics.sdk.blocks import block_steps, launches_of
from flopledger.core.facts import COLLECTIVES, RAS_RANKS, RECORDER_ENTRIES, RECORDER_GROUPS
from flopledger.core.frames import Frames
from flopledger.core.hosts import short_host
from flopledger.core.pipeline_ops import PIPELINE_OPS
from flopledger.core.traces import DATED_US, NCCL_LINES, PORT_SAMPLES, TRACE_EVENTS
from flopledger.ingest.parsing.times import LATEST_US
from flopledger.sql.ports import read_ports
from flopledger.sql.sdk_reads import read_ranks_telemetry
from flopledger.sql.store import Store


class TelemetryReader:
    def __init__(self, store: Store, pieces: Sequence[Piece]) -> None:
        self._store = store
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

    def last_collective_us(self, job: Job) -> int | None:
        return max(
            (piece.end_us or 0 for piece in self._pieces(job, COLLECTIVES.name)), default=None
        )

    def read(self, job: Job) -> Frames:
        frames = {}
        if traces := self._pieces(job, COLLECTIVES.name):
            start_us = min(piece.start_us or 0 for piece in traces)
            streams = [piece.stream for piece in traces]
            end_us = self.last_collective_us(job) or 0
            frames[COLLECTIVES] = self._store.read_traces(streams, start_us, end_us)
        if dumps := self._pieces(job, RECORDER_GROUPS.name):
            frames.update(self._store.read_dumps([piece.stream for piece in dumps]))
        for table in (TRACE_EVENTS, NCCL_LINES, RAS_RANKS, PIPELINE_OPS):
            if pieces := self._pieces(job, table.name):
                frames[table] = self._store.read_keys(table, "stream", [p.stream for p in pieces])
        if hosts := _hosts_in(job, frames):
            frames[PORT_SAMPLES] = read_ports(self._store, hosts, *_traced_us(job, frames))
        if launches := launches_of(job.attempts):
            runs = {launch.run for launch in launches}
            frames.update(read_ranks_telemetry(self._store, runs, block_steps(launches)))
        if job.gpus:
            frames.update(self._store.read_series(job.gpus, *series_span_us(job)))
        return frames


def _hosts_in(job: Job, frames: Frames) -> set[str]:
    """Port counters only support what traces show, so a job with none has no use for them."""
    named = {
        host
        for table in (COLLECTIVES, TRACE_EVENTS, NCCL_LINES, RECORDER_GROUPS)
        if table in frames
        for host in frames[table]["host"].drop_nulls().unique()
    }
    held = {host for attempt in job.attempts for host in attempt.hosts} if frames else set()
    return {short_host(host) for host in named | held} - {""}


def _traced_us(job: Job, frames: Frames) -> tuple[int, int]:
    times_us = [at for a in job.attempts if a.is_dated for at in (a.start_us, a.end_us)]
    for table in (COLLECTIVES, TRACE_EVENTS, RECORDER_ENTRIES, NCCL_LINES):
        if table in frames:
            time_us = pl.col("time").dt.epoch("us")
            time_us = time_us.filter(time_us > DATED_US)
            times_us += frames[table].select(time_us.min(), end=time_us.max()).row(0)
    return min(filter(None, times_us), default=0), max(filter(None, times_us), default=0)


def series_span_us(job: Job) -> tuple[int, int]:
    """A scheduler's GPUs go on to other jobs; series among a job's files are all its own."""
    attempts = job.attempts
    if not attempts or not all(
        a.hosts and a.is_dated and a.duration_us is not None for a in attempts
    ):
        return 0, LATEST_US
    return min(a.start_us or 0 for a in attempts), max(a.end_us or 0 for a in attempts)
