"""Describe a job and its attempts, once everything has been measured."""

from typing import Any

from flopledger.analytics.caveats import caveats
from flopledger.analytics.settings import job_settings
from flopledger.analytics.stages.case import Case
from flopledger.analytics.verdict import missing_inputs, verdict
from flopledger.core.frames import US_PER_HOUR, US_PER_S
from flopledger.core.results import DEFINITIONS, JOB_LABELS


def describe(case: Case) -> None:
    settings, attempts, telemetry = job_settings(case.job), case.attempts, case.telemetry
    rows = case.result.attempts = [_attempt_row(case, at) for at in range(len(attempts))]
    case.row |= {name: settings.get(name) for name in JOB_LABELS}
    case.row |= {
        "state": attempts[-1].state if rows else settings.get("state") or None,
        "start": rows[0]["start"] if rows else None,
        "end": max((row["end"] for row in rows if row["end"]), default=None),
        "gpus": case.gpus,
        "attempts": len(rows),
        "time_to_train_s": attempts[-1].time_to_train_s if rows else None,
        "benchmark": settings.get("benchmark"),
        "score_factor": float(settings.get("score_factor", 0)) or None,
        "ranks": telemetry.ranks,
        "collectives": telemetry.collectives,
        "collective_coverage": telemetry.collective_coverage,
        "missing_inputs": missing_inputs(case.job, telemetry, case.ledger),
        "definitions": DEFINITIONS,
    }
    case.findings.sort(key=lambda finding: -(finding.cost_gpu_hours or 0))
    cause = case.endings[-1].cause if rows else None
    case.row["verdict"], case.row["next_step"] = verdict(
        case.row, case.ledger, case.findings, cause
    )
    case.notes += caveats(case.job, case.row, case.runs, case.options)
    case.row["notes"] = list(dict.fromkeys(case.notes))


def _attempt_row(case: Case, at: int) -> dict[str, Any]:
    attempt, gpus, ending = case.attempts[at], case.held[at], case.endings[at]
    gpu_us = None if attempt.duration_us is None or gpus is None else attempt.duration_us * gpus
    return {
        "attempt": at + 1,
        "state": attempt.state,
        "submit": attempt.submit_us,
        "start": attempt.start_us if attempt.is_dated else None,
        "end": attempt.end_us if attempt.is_dated else None,
        "gpus": gpus,
        "gpu_hours": None if gpu_us is None else gpu_us / US_PER_HOUR,
        "hosts": attempt.hosts,
        "first_step": attempt.first_step,
        "last_step": attempt.last_step,
        "cause": ending.cause,
        "cause_detail": ending.detail,
        "failed_node": attempt.failed_node,
        "charged_to": ending.charged_to,
        "is_interruption": ending.is_interruption,
        "detection_s": _seconds(ending.detection_us),
        "queue_s": _seconds(_queue_us(case, at)),
        "repeated_steps": case.runs[at].steps["redone"].sum() if case.runs else None,
    }


def _queue_us(case: Case, at: int) -> int | None:
    """The run waited from its submission, or from the end of what ran before if that is later."""
    attempt = case.attempts[at]
    if not attempt.is_dated or attempt.start_us is None:
        return None
    before = case.attempts[at - 1] if at else None
    ended_us = before.end_us if before and before.is_dated and before.authority else None
    if attempt.submit_us is None and not attempt.authority:
        return None
    since_us = [t for t in (attempt.submit_us, ended_us) if t is not None and t <= attempt.start_us]
    return attempt.start_us - max(since_us) if since_us else None


def _seconds(us: int | None) -> float | None:
    return None if us is None else us / US_PER_S
