"""`checkpoint_interval`: the job saves far more or less often than its failures call for."""

from statistics import median

from flopledger.analytics.advice.failure_model import (
    daly_interval,
    expected_ettr,
    mean_time_to_failure,
    young_interval,
)
from flopledger.analytics.assembly.model import Attempt
from flopledger.analytics.findings import DIRECT, INDIRECT, WEAK, Finding
from flopledger.analytics.ledger.background import blocking_phases
from flopledger.analytics.spans import merged
from flopledger.analytics.stages.case import Case
from flopledger.core.durations import duration
from flopledger.core.frames import US_PER_HOUR, US_PER_S
from flopledger.core.results import Cause, Entry

# The cost is flat near its least: an interval that is off by half loses only a quarter more.
_OFF_BY = 2
_WORTH_SAYING = 0.02
_ENOUGH_FAILURES = 5
# A shorter job is a trial, and its settings are not those of a real run.
_MIN_MTTF_S = 600


def checkpoint_interval(case: Case) -> Finding | None:
    trained = [at for at, attempt in enumerate(case.attempts) if not attempt.steps.is_empty()]
    saves = [save for at in trained for save in _saves_s(case.attempts[at])]
    if len(saves) < 2 or not (gpu_us := sum(case.booked[at].gpu_us.total() for at in trained)):
        return None
    interval_s, save_s = (median(column) for column in zip(*saves, strict=True))
    if not (interval_s and save_s):
        return None
    endings = [case.endings[at] for at in trained]
    failures = sum(one.is_interruption or one.cause is Cause.PREEMPTED for one in endings)
    # With no failure yet, the next is taken to be due now: the case for frequent saves at its best.
    per_gpu_s = max(failures, 1) / (gpu_us / US_PER_S)
    mttf_s = mean_time_to_failure(case.booked[trained[-1]].gpus or 1, per_gpu_s)
    best_s = young_interval(save_s, mttf_s)
    is_rare = interval_s > _OFF_BY * best_s and failures > 0
    is_frequent = interval_s < best_s / _OFF_BY and (failures > 0 or mttf_s >= _MIN_MTTF_S)
    if not (is_rare or is_frequent):
        return None

    restart_s = _restart_s(case, trained)
    now, best = (expected_ettr(mttf_s, restart_s, each, save_s) for each in (interval_s, best_s))
    # No more can be saved than was really spent.
    spent_us = case.ledger[Entry.CHECKPOINT] + is_rare * case.ledger[Entry.LOST_WORK]
    saving = min(best - now, spent_us / gpu_us - (1 + is_rare) * save_s / best_s)
    if saving < _WORTH_SAYING:
        return None
    step_s = case.row["median_step_s"]
    in_steps = f" (about {max(round(best_s / step_s), 1):,} steps)" if step_s else ""
    evidence = [
        f"A save blocks training for {duration(save_s)}, by the median of {len(saves):,}.",
        f"Failures: {failures:,}, or one in {duration(mttf_s)} at the job's present size."
        if failures
        else f"It has not failed, so it lasts at least {duration(mttf_s)} between failures.",
        f"The best interval is {duration(best_s)} by Young's formula, and "
        f"{duration(daly_interval(save_s, mttf_s))} by Daly's.",
    ]
    if now > 0:
        evidence.append(f"The expected ETTR would rise from {now:.1%} to {best:.1%}.")
    return Finding(
        kind="checkpoint_interval",
        summary=f"It saves every {duration(interval_s)}, too {'seldom' if is_rare else 'often'} "
        f"for how often it fails; every {duration(best_s)} would save {saving:.0%} of its time.",
        action=f"Save {'' if failures else 'no more often than '}every {duration(best_s)}{in_steps}"
        + ("." if is_rare else ", or save asynchronously."),
        confidence=DIRECT if failures >= _ENOUGH_FAILURES else WEAK if failures == 1 else INDIRECT,
        cost_gpu_hours=saving * gpu_us / US_PER_HOUR if case.gpus else None,
        evidence=evidence,
    )


def _saves_s(attempt: Attempt) -> list[tuple[float, float]]:
    """For each save, the time since the one before, and how long it blocked."""
    own = [phase for phase in blocking_phases(attempt) if phase.entry is Entry.CHECKPOINT]
    unblocking = {(p.start_us, p.end_us) for p in own if p.start_us == p.end_us}
    saves, since_us = [], attempt.steps["start_us"][0]
    for start_us, end_us in sorted([*merged((p.start_us, p.end_us) for p in own), *unblocking]):
        if start_us > since_us and end_us <= (attempt.end_us or 0):
            saves.append(((start_us - since_us) / US_PER_S, (end_us - start_us) / US_PER_S))
            since_us = end_us
    return saves


def _restart_s(case: Case, trained: list[int]) -> float:
    starts_us = (
        (one.gpu_us[Entry.STARTUP] + one.gpu_us[Entry.RESTORE]) / (one.gpus or 1)
        for one in (case.booked[at] for at in trained)
    )
    return median(starts_us) / US_PER_S
