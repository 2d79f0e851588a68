"""What a job's traces, dumps and GPU series say, before its ledger is drawn up."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import polars as pl

from flopledger.analytics.assembly.model import Attempt, Job, Stream
from flopledger.analytics.ledger.activity import collective_activity, counter_activity
from flopledger.analytics.sdk.telemetry import RankTelemetry, rank_telemetry, traced_launches
from flopledger.analytics.segments import summary as segments
from flopledger.analytics.segments.summary import JudgedLaunch
from flopledger.analytics.series.book import Series
from flopledger.analytics.stragglers.launches import Launch
from flopledger.analytics.stragglers.sampling import Sampling
from flopledger.analytics.traces.dump_sets import DumpSet
from flopledger.analytics.traces.ports import port_evidence
from flopledger.analytics.traces.recorded import Recorded
from flopledger.core.facts import COLLECTIVES
from flopledger.core.frames import Frames, with_epoch_us
from flopledger.core.pipeline_ops import PIPELINE_OPS
from flopledger.core.traces import PORT_SAMPLES

# Set-up sends some that are too small to be recorded.
_FIRST_COLLECTIVES = 32
_WRITTEN_AT_EXIT = (
    "The Inspector wrote its records at exit, so they do not say when anything happened. "
    "Set NCCL_INSPECTOR_DUMP_THREAD_INTERVAL_MICROSECONDS=500."
)


@dataclass(frozen=True)
class Summaries:
    """Of the telemetry that is too large to read again for each pass."""

    series: Series | None = None
    collectives: segments.Summary | None = None
    traced_us: Sequence[int] = ()
    """The last collective of each second. For records not yet read, times that stand for them."""
    judged_us: int | None = None
    """Where records are not yet read, the last that is."""


NO_SUMMARIES = Summaries()


@dataclass
class JobTelemetry:
    launches: list[Launch] = field(default_factory=list)
    recorded: Recorded = field(default_factory=Recorded)
    ports: pl.DataFrame | None = None
    sdk: list[RankTelemetry] = field(default_factory=list)
    op_traces: list[pl.DataFrame] = field(default_factory=list)
    series: Series | None = None
    activity: list[pl.DataFrame] = field(default_factory=list)
    """That of the Inspector's records."""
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
        worked = list(self.activity)
        if others := [one.collectives for one in timed if not isinstance(one, JudgedLaunch)]:
            worked.append(collective_activity(pl.concat(others, how="diagonal")))
        return pl.concat([*worked, *map(self.recorded.stalls, timed)]) if worked else None

    @property
    def is_unbroken(self) -> bool:
        """The Inspector records from a process's start to its end. The others keep excerpts."""
        return not self.sampling and not any(one.is_by_rank for one in self.launches)

    def launched_us(self) -> list[int]:
        """When each launch began whose records are there from its first collectives."""
        return [
            launch.span_us[0]
            for launch in (self.launches if self.is_unbroken else ())
            if isinstance(launch, JudgedLaunch) and launch.span_us
            if launch.first_number < _FIRST_COLLECTIVES
        ]

    def counter_activity(self) -> pl.DataFrame | None:
        return counter_activity(self.series) if self.series else None

    def attempts(self) -> list[Attempt]:
        """For a job known from nothing else: each lasts from its first evidence to its last."""
        spans = [(*launch.span_us, launch.ranks) for launch in self.launches if launch.span_us]
        if self.series:
            spans += _series_spans(self.series.summary.gpus)
        has_others = self.series is not None or any(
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


def job_telemetry(
    job: Job, facts: Frames, streams: Mapping[int, Stream], summaries: Summaries = NO_SUMMARIES
) -> JobTelemetry:
    """`facts` holds the job's own telemetry; a table that it has none in may be absent."""
    rows = {table: with_epoch_us(frame) for table, frame in facts.items() if not frame.is_empty()}
    found = JobTelemetry(sdk=rank_telemetry(job, facts), series=summaries.series)
    found.recorded = recorded = Recorded.of(rows, streams)
    found.ranks, found.collectives = recorded.ranks, recorded.collectives
    found.gpu_models = (found.series.models if found.series else []) or recorded.gpu_models
    found.ports = rows.get(PORT_SAMPLES)
    if COLLECTIVES in rows:
        terms = segments.terms_of(job, (streams[stream] for stream in job.streams))
        _add_collectives(found, segments.summarise(rows[COLLECTIVES], terms))
    elif summaries.collectives:
        _add_collectives(found, summaries.collectives)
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


def _add_collectives(found: JobTelemetry, summary: segments.Summary) -> None:
    impossible, present, implied = summary.impossible, summary.present, summary.implied
    if impossible:
        found.notes.append(
            f"{impossible:,} NCCL records claim a length that overlaps earlier collectives, a "
            "known fault of its profiler. Those lengths were dropped."
        )
    found.launches, found.sampling = list(summary.launches), summary.sampling
    found.activity = summary.activity
    found.notes += summary.notes
    found.ranks = max(found.ranks or 0, *(launch.ranks for launch in found.launches))
    if found.sampling:
        share = found.sampling.window_us / found.sampling.period_us
        found.notes.append(f"The collector keeps the collectives of {share:.0%} of the time.")
    found.collectives = summary.distinct
    found.collective_coverage = present / implied if implied else None
    if present < implied:
        found.notes.append(
            f"NCCL record coverage is {present / implied:.1%}: {present:,} of the {implied:,} "
            "records that the sequence numbers imply. The Inspector drops records under load; "
            "a gap is not read as a slow or hung rank."
        )
    if not all(launch.span_us for launch in found.launches):
        found.notes.append(_WRITTEN_AT_EXIT)


def _series_spans(gpus: pl.DataFrame) -> list[tuple[int, int, int]]:
    """Each stretch in which some GPU was sampled, and the number of GPUs in it."""
    series = gpus.select(start_us="first_us", end_us="last_us")
    is_later = pl.col("start_us") > pl.col("end_us").cum_max().shift(1)
    return (
        series.sort("start_us")
        .group_by(stretch=is_later.fill_null(True).cum_sum())
        .agg(pl.col("start_us").min(), pl.col("end_us").max(), pl.len())
        .drop("stretch")
        .rows()
    )
