"""Judge a job's steps and endings, and draw up its ledger."""

from dataclasses import replace
from typing import Any

import polars as pl

from flopledger.analytics.ledger.bookkeeper import Activity, AttemptLedger, Terms, attempt_ledger
from flopledger.analytics.ledger.causes import ending_of
from flopledger.analytics.ledger.goodput import Booked, goodput_figures
from flopledger.analytics.ledger.steps import judge_steps
from flopledger.analytics.ledger.timeline import Account
from flopledger.analytics.mfu.throughput import Run, with_tokens
from flopledger.analytics.settings import attempt_settings
from flopledger.analytics.stages.case import Case
from flopledger.core.frames import US_PER_HOUR, US_PER_S
from flopledger.core.results import Party

_SOURCES = ("steps", "collectives", "counters")


def judge(case: Case) -> None:
    """Signs of how an attempt ended must be on it by now."""
    if any(not attempt.steps.is_empty() for attempt in case.attempts):
        _judge_steps(case)
    case.activity = _activity(case)
    for at, attempt in enumerate(case.attempts):
        case.endings.append(
            ending_of(
                attempt,
                attempt.progress_us or case.activity.traced_span(attempt)[1],
                was_restarted=at + 1 < len(case.attempts),
                steps_redone=int(case.runs[at].steps["redone"].sum()) if case.runs else 0,
            )
        )


def _activity(case: Case) -> Activity:
    activity = Activity(counters=case.telemetry.counter_activity())
    if not case.runs or not all(attempt.is_watched for attempt in case.attempts):
        activity.collectives = case.telemetry.collective_activity()
        activity.launched_us = case.telemetry.launched_us()
    return activity


def _judge_steps(case: Case) -> None:
    attempts = case.attempts
    for at, steps in enumerate(judge_steps(attempts)):
        attempt = attempts[at]
        settings = attempt_settings(case.job, attempt)
        steps = with_tokens(steps, settings, case.options)
        case.runs.append(Run(steps, settings, case.working[at]))
        case.result.steps.append(
            steps.select(
                *("step", "step_s", "tokens", "loss", "pace"),
                attempt=at + 1,
                steps="count",
                kept_steps="kept",
                time=pl.when(attempt.is_dated).then("end_us"),
            )
        )
    every = pl.concat((run.steps for run in case.runs), how="vertical_relaxed")
    # A trainer's own timer is the better measure, wherever it gives one.
    timer = "reported_s" if every["reported_s"].count() else "step_s"
    case.row |= {
        "steps": every["count"].sum(),
        "repeated_steps": every["redone"].sum(),
        "median_step_s": every[timer].median(),
    }


def book(case: Case) -> None:
    attempts = case.attempts
    untimed = any(attempt.duration_us is None for attempt in attempts)
    activity = replace(case.activity, delays=case.delays)
    ledgers = [
        attempt_ledger(a, case.runs[at].steps if case.runs else None, activity, _terms(case, at))
        for at, a in enumerate([] if untimed else attempts)
    ]
    for at, ledger in enumerate(ledgers):
        gpus = _terms(case, at).gpus
        case.booked.append(Booked(attempts[at], ledger.by_entry(), gpus, ledger.periods))
        case.ledger.update(case.booked[-1].gpu_us)
        case.notes += ledger.notes
    sources = {ledger.source for ledger in ledgers}
    source = next((source for source in _SOURCES if source in sources), None)
    case.row |= goodput_figures(case.booked, has_evidence=source is not None)
    case.row["goodput_source"] = source if "goodput" in case.row else None
    if not untimed and None not in case.held:
        _write_rows(case, ledgers)


def _terms(case: Case, at: int) -> Terms:
    # Ratios need no count of GPUs.
    held = 1 if case.held[at] is None else case.held[at] or 0
    own = case.endings[at].charged_to
    before = case.endings[at - 1].charged_to if at else None
    attempt = case.attempts[at]
    died_starting = attempt.is_watched and attempt.steps.is_empty() and own
    return Terms(
        gpus=held,
        working_gpus=case.working[at] or held,
        was_restarted=at + 1 < len(case.attempts),
        start_charged_to=died_starting or before or Party.USER,
        end_charged_to=own,
    )


def _write_rows(case: Case, ledgers: list[AttemptLedger]) -> None:
    case.row["gpu_hours"] = case.ledger.total() / US_PER_HOUR
    case.row["cost"] = _cost(case, case.ledger.total())
    for at, ledger in enumerate(ledgers):
        totals = [_row(case, at, account, us) for account, us in ledger.gpu_us.items()]
        case.result.ledger += totals
        if not case.attempts[at].is_dated:
            case.result.periods += map(dict, totals)
            continue
        case.result.periods += [
            _row(case, at, p.account, p.gpu_us) | {"start": p.start_us, "end": p.end_us}
            for p in ledger.periods
        ]


def _row(case: Case, at: int, account: Account, gpu_us: float) -> dict[str, Any]:
    return {
        "attempt": at + 1,
        "entry": account.entry.value,
        "charged_to": account.charged_to,
        "gpu_seconds": gpu_us / US_PER_S,
        "cost": _cost(case, gpu_us),
    }


def _cost(case: Case, gpu_us: float) -> float | None:
    price = case.options.price
    return None if price is None else gpu_us / US_PER_HOUR * price
