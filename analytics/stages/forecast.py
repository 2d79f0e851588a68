"""When an unfinished job will reach its last step, if it goes on as it lately has."""

import polars as pl

from flopledger.analytics.assembly.model import OPEN_STATES
from flopledger.analytics.settings import job_settings, whole_setting
from flopledger.analytics.stages.case import Case
from flopledger.core.frames import S_PER_DAY, US_PER_DAY, US_PER_S
from flopledger.core.results import Entry

_RECENT_US = US_PER_DAY
_RECENT_ROWS = 100
_FORESEEABLE_S = 100 * 365 * S_PER_DAY


def forecast_end(case: Case) -> None:
    trained = [at for at, run in enumerate(case.runs) if not run.steps.is_empty()]
    if not trained:
        return
    target = case.row["target_step"] = whole_setting(job_settings(case.job), "total_steps", 13)
    steps, last = case.runs[trained[-1]].steps, case.attempts[-1]
    reached = (case.attempts[trained[-1]].first_step or 0) - 1 + int(steps["kept"].sum())
    is_open = last.state in OPEN_STATES and not last.has_ended
    if not case.booked or not (reached < target if target else is_open):
        return
    shares = _recent_shares(case, trained[0])
    case.row["recent_goodput"] = shares[Entry.PRODUCTIVE]
    # A straggler's delay is part of the step's time.
    if not target or not (stepping := shares[Entry.PRODUCTIVE] + shares[Entry.STRAGGLER]):
        return
    step_us = (pl.col("free_us") - pl.col("excess_us")).sum() / pl.col("count").sum()
    remaining_us = (target - reached) * steps.tail(_RECENT_ROWS).select(step_us).item() / stepping
    if remaining_us / US_PER_S < _FORESEEABLE_S:
        case.row["remaining_s"] = remaining_us / US_PER_S
        if is_open and last.is_dated and last.end_us:
            case.row["expected_end"] = last.end_us + round(remaining_us)


def _recent_shares(case: Case, first: int) -> dict[Entry, float]:
    """Each entry's share of the last day, or of all the time since the job's first step."""
    each_gpu_us: dict[Entry, float] = dict.fromkeys(Entry, 0)
    elapsed_us = 0
    for at in range(len(case.booked) - 1, first - 1, -1):
        attempt, _, gpus, periods = case.booked[at]
        later = case.attempts[at + 1] if at + 1 < len(case.attempts) else None
        end_us = attempt.end_us or 0
        if later and later.is_dated and attempt.is_dated:
            elapsed_us = min(elapsed_us + max((later.start_us or 0) - end_us, 0), _RECENT_US)
        began_us = case.runs[at].steps["start_us"][0] if at == first else attempt.start_us or 0
        since_us = max(began_us, end_us - (_RECENT_US - elapsed_us))
        for account, start_us, until_us, gpu_us in periods:
            share = max(until_us - max(start_us, since_us), 0) / (until_us - start_us)
            each_gpu_us[account.entry] += gpu_us * share / (case.working[at] or gpus)
        elapsed_us += end_us - since_us
    return {entry: us / (elapsed_us or 1) for entry, us in each_gpu_us.items()}
