"""`diverged`: the loss stopped being a number, and training went on."""

import polars as pl

from flopledger.analytics.assembly.model import OPEN_STATES
from flopledger.analytics.findings import DIRECT, Finding
from flopledger.analytics.ledger.steps import first_lasting_nan
from flopledger.analytics.stages.case import Case
from flopledger.core.frames import US_PER_HOUR

# Loss scaling skips a step now and then, and the next one is a number again.
_MIN_ROWS_WHILE_RUNNING = 3


def diverged(case: Case) -> Finding | None:
    wasted = {
        at: rows
        for at, run in enumerate(case.runs)
        if (step := first_lasting_nan(run.steps)) is not None
        and _is_for_good(case, at, rows := run.steps.filter(pl.col("step") >= step))
    }
    if not wasted:
        return None
    first, last = min(wasted), max(wasted)
    onset = wasted[first]["step"][0]
    # The first row also stands for the unlogged steps before it, which may have been sound.
    counts = pl.when(pl.row_index() == 0).then(1).otherwise("count")
    work_us = ((pl.col("free_us") - pl.col("excess_us")) * counts / pl.col("count")).sum()
    steps = sum(rows.select(counts.sum()).item() for rows in wasted.values())
    gpu_us = sum(
        rows.select(work_us).item() * (case.working[at] or 0) for at, rows in wasted.items()
    )
    is_current = last == len(case.attempts) - 1
    is_running = is_current and case.attempts[last].state == "RUNNING"
    return Finding(
        kind="diverged",
        summary=f"The loss is not a number from step {onset:,} on, and {steps:,} "
        f"{'step' if steps == 1 else 'steps'} ran for nothing.",
        action=_action(case, first, onset, is_current, is_running),
        confidence=DIRECT,
        start_us=wasted[first]["end_us"][0] if case.attempts[first].is_dated else None,
        end_us=wasted[last]["end_us"][-1] if case.attempts[last].is_dated else None,
        cost_gpu_hours=gpu_us / US_PER_HOUR or None,
        lost_gpu_hours_per_hour=case.held[last] if is_running else None,
        evidence=[_evidence(case, at, rows) for at, rows in wasted.items()],
    )


def _is_for_good(case: Case, at: int, rows: pl.DataFrame) -> bool:
    attempt = case.attempts[at]
    may_recover = attempt.state in OPEN_STATES and attempt is case.attempts[-1]
    return not may_recover or rows["loss"].count() >= _MIN_ROWS_WHILE_RUNNING


def _evidence(case: Case, at: int, rows: pl.DataFrame) -> str:
    sound = case.runs[at].steps.filter(pl.col("loss").is_finite())
    first, last = rows["step"][0], rows["step"][-1]
    before = "It never had a finite loss."
    if not sound.is_empty():
        before = f"Its last finite loss was {sound['loss'][-1]:.4g}, at step {sound['step'][-1]:,}."
    return f"Attempt {at + 1} logged no number from step {first:,} to {last:,}. {before}"


def _action(case: Case, at: int, onset: int, is_current: bool, is_running: bool) -> str:
    guard = "Make the trainer exit when its loss is not finite."
    if not is_current:
        return guard
    stop = "Stop the job. " if is_running else ""
    if not any(run.steps["loss"].is_finite().any() for run in case.runs):
        return f"{stop}Check the data, the initial weights and the precision. {guard}"
    saved = [s for attempt in case.attempts[: at + 1] for s in attempt.saved_steps if s < onset]
    back = f"the checkpoint of step {max(saved):,}" if saved else f"before step {onset:,}"
    return f"{stop}Resume from {back}, with a lower learning rate or without that batch. {guard}"
