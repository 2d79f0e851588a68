"""All facts in, all results out."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import reduce
from typing import Any

import polars as pl

from flopledger.analytics.assembly.grouping import assemble_jobs
from flopledger.analytics.assembly.model import Stream
from flopledger.analytics.job import analyse_job
from flopledger.analytics.job_telemetry import TelemetryIndex
from flopledger.core.facts import STREAMS
from flopledger.core.frames import Frames, Table, with_epoch_us
from flopledger.core.options import Options
from flopledger.core.results import ATTEMPTS, FINDINGS, JOBS, LEDGER, STEPS

_NO_OPTIONS = Options()
_UTC_FORMATS = ("nccl_inspector", "flight_recorder", "dcgm_table", "event_table", "mllog")


def analyse(facts: Frames, overrides: Options = _NO_OPTIONS) -> Frames:
    """`overrides` win over the options that each stream was imported with."""
    facts = {table: with_epoch_us(frame) for table, frame in facts.items()}
    streams = _streams(facts[STREAMS])
    telemetry = TelemetryIndex(facts, streams)
    rows: dict[Table, list[dict[str, Any]]] = {JOBS: [], ATTEMPTS: [], LEDGER: [], FINDINGS: []}
    steps = [STEPS.empty()]
    for job in assemble_jobs(facts, streams):
        own = sorted((streams[stream] for stream in job.streams), key=lambda stream: stream.order)
        options = reduce(lambda earlier, stream: stream.options.over(earlier), own, _NO_OPTIONS)
        result = analyse_job(job, telemetry.of(job), overrides.over(options))
        result.job["notes"] += _zone_notes(own)
        named = {"job_id": job.job_id}
        rows[JOBS].append(result.job | named | {"inputs": sorted({stream.path for stream in own})})
        rows[ATTEMPTS] += [row | named for row in result.attempts]
        rows[LEDGER] += [row | named for row in result.ledger]
        rows[FINDINGS] += [
            asdict(finding) | named | {"start": finding.start_us, "end": finding.end_us}
            for finding in result.findings
        ]
        steps += [
            STEPS.conform(frame.with_columns(job_id=pl.lit(job.job_id))) for frame in result.steps
        ]
    return {table: table.from_rows(rows[table]) for table in rows} | {STEPS: pl.concat(steps)}


def _streams(frame: pl.DataFrame) -> Mapping[int, Stream]:
    rows = frame.sort("imported_us", "path").iter_rows(named=True)
    return {
        row["stream"]: Stream(
            stream=row["stream"],
            path=row["path"],
            folder=row["folder"],
            format=row["format"],
            zone_assumed=row["zone_assumed"],
            options=Options.from_json(row["options"]),
            order=order,
        )
        for order, row in enumerate(rows)
    }


def _zone_notes(streams: list[Stream]) -> list[str]:
    if not any(stream.zone_assumed for stream in streams):
        return []
    note = "Times with no zone were read as UTC"
    if any(s.format in _UTC_FORMATS and not s.zone_assumed for s in streams):
        return [
            f"{note}. If they are local, pass --tz, or they will not line up with the other inputs."
        ]
    return [f"{note}; --tz sets their zone."]
