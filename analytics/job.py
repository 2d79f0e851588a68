"""Analyse one job: its findings, its ledger and its figures."""

from flopledger.analytics.assembly.model import Job
from flopledger.analytics.job_telemetry import JobTelemetry
from flopledger.analytics.stages import (
    advice,
    booking,
    energy,
    faults,
    forecast,
    gpu_series,
    hangs,
    mfu,
    sdk,
    stragglers,
    summary,
)
from flopledger.analytics.stages.case import Case, JobResult
from flopledger.core.options import Options

STAGES = (
    sdk.add_ranks,
    hangs.find_hangs,
    sdk.find_stalls,
    stragglers.find_stragglers,
    sdk.judge_ranks,
    faults.tie_faults,
    booking.judge,
    booking.book,
    hangs.price_hangs,
    faults.price_faults,
    mfu.measure_mfu,
    energy.measure_energy,
    gpu_series.reduce_series,
    advice.advise,
    forecast.forecast_end,
    stragglers.weigh_restarts,
    summary.describe,
)


def analyse_job(job: Job, telemetry: JobTelemetry, options: Options) -> JobResult:
    case = Case(job, telemetry, options)
    for stage in STAGES:
        stage(case)
    return case.result
