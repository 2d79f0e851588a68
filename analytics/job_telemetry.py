"""What a job's traces, dumps and GPU series say, before its ledger is drawn up."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import polars as pl

from flopledger.analytics.activity import collective_activity, counter_activity
from flopledger.analytics.assembly.model import Attempt, Job, Stream
from flopledger.analytics.sdk.telemetry import RankTelemetry, rank_telemetry, traced_launches
from flopledger.analytics.stragglers.dump_sets import DumpSet
from flopledger.analytics.stragglers.launches import Launch, record_coverage, split_launches
from flopledger.analytics.stragglers.sampling import Sampling
from flopledger.analytics.traces.impossible import without_impossible
from flopledger.analytics.traces.ports import port_evidence
from flopledger.analytics.traces.recorded import Recorded
from flopledger.core.facts import COLLECTIVES, GPU_DEVICES
from flopledger.core.frames import Frames, with_epoch_us
from flopledger.core.hosts import short_host
from flopledger.core.pipeline_ops import PIPELINE_OPS
from flopledger.core.results import GPU_METRICS
from flopledger.core.traces import PORT_SAMPLES

# Set-up sends some that are too small to be recorded.
_FIRST_COLLECTIVES = 32
_WRITTEN_AT_EXIT = (
    "The Inspector wrote its records at exit, so they do not say when anything happened. "
    "Set NCCL_INSPECTOR_DUMP_THREAD_INTERVAL_MICROSECONDS=500."
)


@dataclass
class JobTelemetry:
    launches: list[Launch] = field(default_factory=list)
    recorded: Recorded = field(default_factory=Recorded)
    ports: pl.DataFrame | None = None
    sdk: list[RankTelemetry] = field(default_factory=list)
    op_traces: list[pl.DataFrame] = field(default_factory=list)
    metrics: pl.DataFrame | None = None
    gpu_models: list[str] = field(default_factory=list)
    sampling: Sampling | None = None
    ranks: int | None = None
    collectives: int | None = None
    collective_coverage: float | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def dump_sets(self) -> list[DumpSet]:
        return self.recorded.dump_sets

    def port_evidence(self, hosts: Sequence[str], start_us: int, end_us: int) -> list[str]:
        """What those machines' network ports counted then. It supports a verdict, and no more."""
        return [] if self.ports is None else port_evidence(self.ports, hosts, start_us, end_us)

    def collective_activity(self) -> pl.DataFrame | None:
        timed = [launch for launch in self.launches if launch.span_us]
        if not timed:
            return None
        records = pl.concat((launch.collectives for launch in timed), how="diagonal")
        worked = collective_activity(records, is_unbroken=self.is_unbroken)
        return pl.concat([worked, *map(self.recorded.stalls, timed)])

    @property
    def is_unbroken(self) -> bool:
        """The Inspector records from a process's start to its end. The others keep excerpts."""
        return not self.sampling and not any(one.is_by_rank for one in self.launches)

    def launched_us(self) -> list[int]:
        """When each launch began whose records are there from its first collectives."""
        return [
            launch.span_us[0]
            for launch in (self.launches if self.is_unbroken else ())
            if launch.span_us and _first_number(launch) < _FIRST_COLLECTIVES
        ]

    def counter_activity(self) -> pl.DataFrame | None:
        return None if self.metrics is None else counter_activity(self.metrics)

    def attempts(self) -> list[Attempt]:
        """For a job known from nothing else: each lasts from its first evidence to its last."""
        spans = [(*launch.span_us, launch.ranks) for launch in self.launches if launch.span_us]
        if self.metrics is not None:
            spans += _series_spans(self.metrics)
        has_others = self.metrics is not None or any(
            launch.span_us and not launch.is_by_rank for launch in self.launches
        )
        spans += self.recorded.spans(has_others)
        joined: list[tuple[int, int, int]] = []
        for start_us, end_us, gpus in sorted(spans):
            if joined and start_us <= joined[-1][1]:
                first_us, last_us, others = joined.pop()
                start_us, end_us, gpus = first_us, max(last_us, end_us), max(others, gpus)
            joined.append((start_us, end_us, gpus))
        attempts = [Attempt(start, end, settings={"gpus": str(n)}) for start, end, n in joined]
        return self.recorded.describe(attempts, has_others) if attempts else [Attempt(None, None)]


def _first_number(launch: Launch) -> int:
    """Of its busiest communicator, since one that is seldom used has low numbers at any time."""
    series = launch.collectives.group_by("comm", "op").agg(pl.len(), pl.col("seq").min())
    return int(series.sort("len", "seq")["seq"][-1])


def job_telemetry(job: Job, facts: Frames, streams: Mapping[int, Stream]) -> JobTelemetry:
    """`facts` holds the job's own telemetry; a table that it has none in may be absent."""
    rows = {table: with_epoch_us(frame) for table, frame in facts.items() if not frame.is_empty()}
    found = JobTelemetry(sdk=rank_telemetry(job, facts))
    if GPU_METRICS in rows:
        metrics = _while_held(job, rows[GPU_METRICS], rows[GPU_DEVICES])
        held = rows[GPU_DEVICES].join(metrics, on="gpu", how="semi")
        found.gpu_models = sorted(set(held["model"].drop_nulls()))
        found.metrics = None if metrics.is_empty() else metrics
    found.recorded = recorded = Recorded.of(rows, streams)
    found.ranks, found.collectives = recorded.ranks, recorded.collectives
    found.gpu_models = found.gpu_models or recorded.gpu_models
    found.ports = rows.get(PORT_SAMPLES)
    if COLLECTIVES in rows:
        if sampled := [lengths for s in job.streams if (lengths := streams[s].sampling_us)]:
            found.sampling = Sampling(*max(sampled))
        _add_collectives(found, rows[COLLECTIVES])
    if PIPELINE_OPS in rows:
        found.op_traces = rows[PIPELINE_OPS].sort("stream").partition_by("stream")
        found.ranks = max(trace["world_size"][0] for trace in found.op_traces)
    found.launches += recorded.launches(found.launches)
    found.notes += recorded.notes(bool(found.launches))
    if found.sdk:
        found.launches = traced_launches(found.sdk, found.launches)
        found.ranks = max(found.ranks or 0, *(one.launch.world_size for one in found.sdk))
        found.collectives = found.collectives or sum(one.collectives for one in found.sdk) or None
    return found


def _while_held(job: Job, metrics: pl.DataFrame, devices: pl.DataFrame) -> pl.DataFrame:
    """A GPU on one of the job's hosts counts only during the attempts that held it."""
    hosts = {short_host(host) for attempt in job.attempts for host in attempt.hosts}
    places = devices.select("gpu", "host", "index").unique().rows()
    named = [(gpu, short_host(host or ""), index) for gpu, host, index in places]
    placed = [place for place in named if place[1] in hosts]
    if not placed:
        return metrics
    is_held = ~pl.col("gpu").is_in([gpu for gpu, _, _ in placed])
    for attempt in job.attempts:
        indices = dict.fromkeys(map(short_host, attempt.hosts)) | attempt.gpu_indices
        own = [
            gpu
            for gpu, host, index in placed
            if host in indices and index in (indices[host] or (index,))
        ]
        if own and attempt.duration_us is not None:
            during = pl.col("time_us").is_between(attempt.start_us, attempt.end_us)
            is_held |= pl.col("gpu").is_in(own) & during
    return metrics.filter(is_held)


def _add_collectives(found: JobTelemetry, collectives: pl.DataFrame) -> None:
    collectives, impossible = without_impossible(collectives)
    if impossible:
        found.notes.append(
            f"{impossible:,} NCCL records claim a length that overlaps earlier collectives, a "
            "known fault of its profiler. Those lengths were dropped."
        )
    found.launches = split_launches(collectives)
    found.ranks = max(found.ranks or 0, *(launch.ranks for launch in found.launches))
    if found.sampling:
        # Only the numbers within a window are expected.
        collectives = collectives.with_columns(
            comm=pl.format("{} {}", "comm", found.sampling.period)
        )
        share = found.sampling.window_us / found.sampling.period_us
        found.notes.append(f"The collector keeps the collectives of {share:.0%} of the time.")
    found.collectives, present, implied = record_coverage(collectives)
    found.collective_coverage = present / implied if implied else None
    if present < implied:
        found.notes.append(
            f"NCCL record coverage is {present / implied:.1%}: {present:,} of the {implied:,} "
            "records that the sequence numbers imply. The Inspector drops records under load; "
            "a gap is not read as a slow or hung rank."
        )
    if not all(launch.span_us for launch in found.launches):
        found.notes.append(_WRITTEN_AT_EXIT)


def _series_spans(metrics: pl.DataFrame) -> list[tuple[int, int, int]]:
    """Each stretch in which some GPU was sampled, and the number of GPUs in it."""
    time_us = pl.col("time_us")
    series = metrics.group_by("gpu").agg(start_us=time_us.min(), end_us=time_us.max())
    is_later = pl.col("start_us") > pl.col("end_us").cum_max().shift(1)
    return (
        series.sort("start_us")
        .group_by(stretch=is_later.fill_null(True).cum_sum())
        .agg(pl.col("start_us").min(), pl.col("end_us").max(), pl.len())
        .drop("stretch")
        .rows()
    )
