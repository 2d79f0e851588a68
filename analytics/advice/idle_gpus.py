"""`idle_gpus`: the job holds GPUs that it does not use."""

import polars as pl

from flopledger.analytics.findings import DIRECT, WEAK, Finding
from flopledger.analytics.ledger.activity import most_at_once, within
from flopledger.analytics.spans import overlap_us
from flopledger.analytics.stages.case import Case
from flopledger.core.durations import duration
from flopledger.core.frames import US_PER_HOUR, US_PER_S
from flopledger.core.results import Entry

# A pause this long counts if pauses are this share of the job, and a longer one always.
_PAUSE_US, _SHARE = 300 * US_PER_S, 0.1
_LONG_PAUSE_US = 1800 * US_PER_S
# Counters alone cannot tell start-up from idling.
_START_UP_US = 900 * US_PER_S
_UNEXPLAINED = (Entry.IDLE, Entry.TEARDOWN)
_MAX_NAMED = 8


def idle_gpus(case: Case) -> Finding | None:
    if case.activity.counters is None:
        return _never_asked_for(case)
    parts = [rows for at in range(len(case.booked)) if (rows := _idle(case, at)) is not None]
    if not parts or (idle := pl.concat(parts).filter(pl.col("idle_us") > 0)).is_empty():
        return None
    idle_us, longest_us = idle.select(pl.col("idle_us").sum(), most=pl.col("idle_us").max()).row(0)
    share = idle_us / case.ledger.total()
    if longest_us < _LONG_PAUSE_US and (longest_us < _PAUSE_US or share < _SHARE):
        return None
    pauses = idle.filter(pl.col("idle_us") >= _PAUSE_US)
    units = pauses["unit"].unique().sort().to_list()
    start_us, end_us = pauses.select(pl.col("start_us").min(), pl.col("end_us").max()).row(0)
    held = max(case.gpus or 0, len(units))
    is_part = most_at_once(pauses) < (case.gpus or 0)
    more = f" and {len(units) - _MAX_NAMED:,} more" if len(units) > _MAX_NAMED else ""
    is_running = case.attempts[-1].state == "RUNNING"
    still_idle = pauses.filter(pl.col("end_us") > (case.attempts[-1].end_us or 0) - _PAUSE_US)
    return Finding(
        kind="idle_gpus",
        summary=f"{len(units):,} of the job's {held:,} GPUs stood unused "
        f"for up to {duration(longest_us / US_PER_S)} at a stretch, {share:.0%} of its GPU time.",
        action="Start a process for every GPU, or ask for fewer."
        if is_part
        else "Do the work that needs no GPU in a job that holds none, and exit when training ends.",
        confidence=DIRECT,
        start_us=start_us,
        end_us=end_us,
        cost_gpu_hours=idle_us / US_PER_HOUR,
        lost_gpu_hours_per_hour=(len(still_idle) or None) if is_running else None,
        evidence=[f"No activity counter was above 1% on {', '.join(units[:_MAX_NAMED])}{more}."],
    )


def _idle(case: Case, at: int) -> pl.DataFrame | None:
    """Each GPU's idle stretches, with the part that no stall, save or start-up explains."""
    attempt, _, gpus, periods = case.booked[at]
    if case.activity.counters is None or not attempt.is_dated or not periods:
        return None
    start_us = attempt.start_us or 0
    rows = within(case.activity.counters, start_us, attempt.end_us or 0)
    if rows.is_empty() or most_at_once(rows) > gpus:
        return None
    is_idle = pl.col("entry") == Entry.IDLE.value
    is_start_up = (pl.col("end_us") <= start_us + _START_UP_US) & (
        pl.col("end_us") <= pl.col("start_us").filter(~is_idle).min().over("unit")
    )
    busy = rows.filter(~is_idle).select("start_us", "end_us").rows()
    rows = rows.filter(is_idle & ~is_start_up.fill_null(False))
    if rows.is_empty():
        return None
    free = [(p.start_us, p.end_us) for p in periods if p.account.entry in _UNEXPLAINED]
    steps = [(p.start_us, p.end_us) for p in periods if p.account.entry is Entry.PRODUCTIVE]
    # Steps ran on some GPU, so during them another is idle only beside one that is seen at work.
    beside_us = overlap_us(rows, steps) + overlap_us(rows, busy) - overlap_us(rows, steps + busy)
    stepless_us = overlap_us(rows, free + steps) - overlap_us(rows, steps)
    return rows.with_columns(idle_us=beside_us + stepless_us)


def _never_asked_for(case: Case) -> Finding | None:
    spare = [
        (attempt, held, working)
        for attempt, held, working in zip(case.attempts, case.held, case.working, strict=True)
        if held and working and working < held and not attempt.steps.is_empty()
    ]
    spare_us = sum((held - working) * (a.duration_us or 0) for a, held, working in spare)
    if not spare_us or spare_us < _SHARE * case.ledger.total():
        return None
    last, held, working = spare[-1]
    return Finding(
        kind="idle_gpus",
        summary=f"The trainer ran on {working:,} of the {held:,} GPUs held.",
        action="Start a process for every GPU, or ask for fewer.",
        confidence=WEAK,
        start_us=spare[0][0].start_us if last.is_dated else None,
        end_us=last.end_us if last.is_dated else None,
        cost_gpu_hours=spare_us / US_PER_HOUR,
        evidence=["No counters show whether something else used the others."],
    )
