"""Judge a job's steps and endings, and draw up its ledger."""

import polars as pl

from flopledger.analytics.causes import charged_for, ending_of
from flopledger.analytics.goodput import Booked, goodput_figures
from flopledger.analytics.ledger import Telemetry, attempt_ledger
from flopledger.analytics.mfu import Run, with_tokens
from flopledger.analytics.setup import attempt_settings
from flopledger.analytics.stages.case import US_PER_HOUR, Case
from flopledger.analytics.steps import judge_steps
from flopledger.core.frames import US_PER_S

_SOURCES = ("steps", "collectives", "counters")


def judge(case: Case) -> None:
    """Signs of how an attempt ended must be on it by now."""
    attempts = case.attempts
    case.endings = [ending_of(a, was_restarted=a is not attempts[-1]) for a in attempts]
    if all(attempt.steps.is_empty() for attempt in attempts):
        return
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
    needs_activity = not case.runs or not all(attempt.is_watched for attempt in attempts)
    telemetry = Telemetry(
        collectives=case.telemetry.collective_activity() if needs_activity else None,
        counters=case.telemetry.counter_activity(),
        delays=case.delays,
    )
    sources = set()
    for at, attempt in enumerate([] if untimed else attempts):
        # Ratios need no count of GPUs.
        held = 1 if case.held[at] is None else case.held[at] or 0
        ledger = attempt_ledger(
            attempt,
            case.runs[at].steps if case.runs else None,
            telemetry,
            gpus=held,
            working_gpus=case.working[at] or held,
            was_restarted=at + 1 < len(attempts),
        )
        case.booked.append(Booked(attempt, ledger.gpu_us, held))
        sources.add(ledger.source)
        case.ledger.update(ledger.gpu_us)
        case.notes += ledger.notes
    source = next((source for source in _SOURCES if source in sources), None)
    case.row |= goodput_figures(case.booked, has_evidence=source is not None)
    case.row["goodput_source"] = source if "goodput" in case.row else None
    if not untimed and None not in case.held:
        _write_rows(case)


def _write_rows(case: Case) -> None:
    case.row["gpu_hours"] = case.ledger.total() / US_PER_HOUR
    case.row["cost"] = _cost(case, case.ledger.total())
    for at, one in enumerate(case.booked):
        dates = {"start": one.attempt.start_us, "end": one.attempt.end_us}
        for entry, us in (+one.gpu_us).items():
            row = {
                "attempt": at + 1,
                "entry": entry.value,
                "charged_to": charged_for(entry, case.endings[at]),
                "gpu_seconds": us / US_PER_S,
                "cost": _cost(case, us),
            }
            case.result.ledger.append(row)
            case.result.periods.append(row | dates if one.attempt.is_dated else row)


def _cost(case: Case, gpu_us: int) -> float | None:
    price = case.options.price
    return None if price is None else gpu_us / US_PER_HOUR * price
