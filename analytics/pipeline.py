"""From assembled jobs to result frames."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict
from functools import reduce
from itertools import groupby
from typing import Any

import polars as pl

from flopledger.analytics.assembly.evidence import Evidence
from flopledger.analytics.assembly.isolation import assemble_what_can_be, name_of
from flopledger.analytics.assembly.model import Job, Stream
from flopledger.analytics.assembly.running import Present
from flopledger.analytics.assembly.telemetry import find_pieces
from flopledger.analytics.findings import finding_ids
from flopledger.analytics.health.book import FaultBook
from flopledger.analytics.job import analyse_job
from flopledger.analytics.job_telemetry import NO_SUMMARIES, Summaries, job_telemetry
from flopledger.analytics.progress.stretches import stalled_since_us, watch_progress
from flopledger.analytics.stages.case import JobResult
from flopledger.core.errors import FlopledgerError
from flopledger.core.facts import (
    ALLOCATIONS,
    GPU_DEVICES,
    JOB_EVENTS,
    LOG_FACTS,
    SPANS,
    STREAMS,
)
from flopledger.core.frames import Frames, Table
from flopledger.core.options import Options
from flopledger.core.places import Places
from flopledger.core.results import (
    ATTEMPTS,
    FINDINGS,
    JOB_METRICS,
    JOBS,
    LEDGER,
    LEDGER_PERIODS,
    PROGRESS,
    RANK_WORK,
    STEPS,
)
from flopledger.core.sdk import SDK_RANKS, SDK_STEPS

NO_OPTIONS = Options()
_OF_HOSTS = ("gpu_metrics", "kernel_log")
_UTC_FORMATS = (
    "nccl_inspector",
    "flight_recorder",
    "profiler_trace",
    "dcgm_table",
    "event_table",
    "sdk",
    "mllog",
)


def _raise(name: str, error: Exception) -> None:
    raise error


def analyse(
    facts: Frames,
    telemetry_of: Callable[[Job], tuple[Frames, Summaries]] = lambda job: ({}, NO_SUMMARIES),
    overrides: Options = NO_OPTIONS,
    defaults: Options = NO_OPTIONS,
    present: Present | None = None,
    on_failure: Callable[[str, Exception], None] = _raise,
    faults: FaultBook | None = None,
) -> Frames:
    """Every job in the sparse `facts`. Telemetry is too large to pass whole, so it is asked for."""
    evidence = Evidence()
    evidence.set_streams(facts[STREAMS])
    evidence.set_logs(facts[LOG_FACTS])
    evidence.set_allocations(facts[ALLOCATIONS])
    evidence.set_events(facts[JOB_EVENTS])
    if SDK_STEPS in facts:
        evidence.set_sdk(facts[SDK_RANKS], facts[SDK_STEPS])
    evidence.places = Places.from_facts(facts)
    streams = evidence.streams
    pieces = find_pieces(facts[SPANS], facts[GPU_DEVICES])
    jobs, set_aside = assemble_what_can_be(evidence, pieces, present)
    for one, error in set_aside.items():
        on_failure(name_of(one, evidence), error)
    if faults is not None:
        faults.attach(jobs, streams, evidence.places)

    def analysed() -> Iterator[JobResult]:
        for job in jobs:
            options = overrides.over(options_of(job, streams, defaults))
            try:
                telemetry, summaries = telemetry_of(job)
                yield result_of(job, telemetry, streams, options, present, summaries)
            except FlopledgerError:
                raise  # the store or a flag is at fault, and not this job
            except Exception as error:
                on_failure(job.job_id, error)

    return result_frames(analysed())


def options_of(job: Job, streams: Mapping[int, Stream], defaults: Options) -> Options:
    own = sorted((streams[stream] for stream in job.streams), key=lambda stream: stream.order)
    # Thousands of files in a row have the same.
    distinct = (options for options, _ in groupby(stream.options for stream in own))
    return reduce(lambda earlier, options: options.over(earlier), distinct, defaults)


def result_of(
    job: Job,
    telemetry: Frames,
    streams: Mapping[int, Stream],
    options: Options,
    present: Present | None = None,
    summaries: Summaries = NO_SUMMARIES,
) -> JobResult:
    own = [streams[stream] for stream in job.streams]
    progress = watch_progress(job, streams, summaries.traced_us, present)
    # Until they are judged, later collectives must not count as having cleared a straggler.
    for row in progress:
        if summaries.judged_us and row["last_collective"]:
            row["last_collective"] = min(row["last_collective"], summaries.judged_us)
    result = analyse_job(job, job_telemetry(job, telemetry, streams, summaries), options)
    result.progress = progress
    result.job["stalled_since"] = stalled_since_us(job, progress, present)
    result.job["is_live"] = any(s.is_live and s.format not in _OF_HOSTS for s in own)
    result.job["notes"] += _zone_notes(own)
    result.job |= {"job_id": job.job_id, "inputs": sorted({stream.path for stream in own})}
    return result


def result_frames(results: Iterable[JobResult]) -> Frames:
    in_rows = (JOBS, PROGRESS, ATTEMPTS, LEDGER, LEDGER_PERIODS, FINDINGS)
    rows: dict[Table, list[dict[str, Any]]] = {table: [] for table in in_rows}
    framed = {table: [table.empty()] for table in (STEPS, RANK_WORK, JOB_METRICS)}
    for result in results:
        named = {"job_id": result.job["job_id"]}
        rows[JOBS].append(result.job)
        rows[ATTEMPTS] += [row | named for row in result.attempts]
        rows[PROGRESS] += [row | named for row in result.progress]
        rows[LEDGER] += [row | named for row in result.ledger]
        rows[LEDGER_PERIODS] += [row | named for row in result.periods]
        rows[FINDINGS] += [
            asdict(one) | named | {"start": one.start_us, "end": one.end_us, "finding_id": key}
            for one, key in zip(
                result.findings, finding_ids(named["job_id"], result.findings), strict=True
            )
        ]
        job_id = pl.lit(named["job_id"])
        for table, own in zip(
            framed, (result.steps, result.rank_work, result.job_metrics), strict=True
        ):
            framed[table] += [table.conform(frame.with_columns(job_id=job_id)) for frame in own]
    frames = {table: pl.concat(parts) for table, parts in framed.items()}
    return {table: table.from_rows(rows[table]) for table in rows} | frames


def _zone_notes(streams: list[Stream]) -> list[str]:
    if not any(stream.zone_assumed for stream in streams):
        return []
    note = "Times with no zone were read as UTC"
    if any(s.format in _UTC_FORMATS and not s.zone_assumed for s in streams):
        return [
            f"{note}. If they are local, pass --tz, or they will not line up with the other inputs."
        ]
    return [f"{note}; --tz sets their zone."]
