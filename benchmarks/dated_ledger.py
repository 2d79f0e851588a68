"""Rows and CPU time of the dated ledger for a month-long job, against judging its steps alone.

Usage: python benchmarks/dated_ledger.py [DAYS]
"""

import sys
import time

import numpy as np
import polars as pl

from flopledger.analytics.assembly.model import STEP_ROWS, Attempt, Phase
from flopledger.analytics.ledger.bookkeeper import Activity, Terms, attempt_ledger
from flopledger.analytics.ledger.steps import judge_steps
from flopledger.core.frames import US_PER_S
from flopledger.core.results import Entry, Party

START_US = 1_780_000_000 * US_PER_S
STEP_US = 5 * US_PER_S
SAVE_EVERY = 720
TERMS = Terms(16_384, 16_384, False, Party.USER, None)


def attempt_of(days: int, waits_for_data: bool) -> Attempt:
    number = np.arange(1, days * 86_400 * US_PER_S // STEP_US + 1)
    ends_us = START_US + number * STEP_US
    rows = pl.DataFrame({"step": number, "start_us": ends_us - STEP_US, "end_us": ends_us})
    saves_us = ends_us[::SAVE_EVERY].tolist()
    phases = [Phase(Entry.CHECKPOINT, at, at + US_PER_S) for at in saves_us]
    if waits_for_data:
        phases += [Phase(Entry.DATA_WAIT, at - US_PER_S, at) for at in ends_us.tolist()]
    steps = STEP_ROWS.conform(rows.with_columns(count=1))
    return Attempt(START_US, int(ends_us[-1]), steps=steps, phases=phases, is_watched=True)


def main() -> None:
    days = int(sys.argv[1]) if len(sys.argv) > 1 else 30
    print("| Job | Steps | Periods | Periods a step | CPU s | Against judging the steps |")
    print("|---|---|---|---|---|---|")
    for name, waits in (("a save each hour", False), ("and a wait in every step", True)):
        attempt = attempt_of(days, waits)
        began_s = time.process_time()
        (steps,) = judge_steps([attempt])
        judged_s = time.process_time()
        periods = len(attempt_ledger(attempt, steps, Activity(), TERMS).periods)
        booking_s = time.process_time() - judged_s
        print(
            f"| {name} | {len(steps):,} | {periods:,} | {periods / len(steps):.3f} "
            f"| {booking_s:.2f} | {booking_s / (judged_s - began_s):.1f} |"
        )


if __name__ == "__main__":
    main()
