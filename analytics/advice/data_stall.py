"""`data_stall`: by the trainer's own record, its steps wait for their input."""

import polars as pl

from flopledger.analytics.findings import DIRECT, INDIRECT, Finding
from flopledger.analytics.stages.case import Case
from flopledger.core.durations import duration
from flopledger.core.frames import US_PER_HOUR, US_PER_S
from flopledger.core.results import Entry

_SHARE = 0.05
# A long job's average would hide an hour of starving.
_EPISODE_US = 600 * US_PER_S
_EPISODE_SHARE = 0.25
# The first batch is always waited for, and so is an epoch's.
_MIN_ROWS = 3


def data_stall(case: Case) -> Finding | None:
    if not case.ledger[Entry.DATA_WAIT]:
        return None
    rows = pl.concat(
        run.steps.select(
            *("step", "count", "start_us", "end_us", "waited_us"),
            step_us=pl.col("free_us") - pl.col("excess_us") + pl.col("waited_us"),
            attempt=at,
        )
        for at, run in enumerate(case.runs)
    )
    waited_us, step_us = pl.col("waited_us"), pl.col("step_us")
    starved = rows.filter(waited_us > _SHARE * step_us)
    if len(starved) < _MIN_ROWS:
        return None
    share = rows.select(waited_us.sum() / step_us.sum()).item()
    by_episode = rows.group_by("attempt", pl.col("end_us") // _EPISODE_US).agg(waited_us.sum())
    if share < _SHARE and by_episode.select(waited_us.max()).item() < _EPISODE_SHARE * _EPISODE_US:
        return None
    first, last = starved.row(0, named=True), starved.row(-1, named=True)
    is_dated = all(attempt.is_dated for attempt in case.attempts)
    # A timer on the host runs on while the GPU works off its queue.
    is_timer = any("trainer" in attempt.settings for attempt in case.attempts)
    each_s = starved.select(waited_us.sum() / pl.col("count").sum()).item() / US_PER_S
    return Finding(
        kind="data_stall",
        summary=f"Steps spend {share:.1%} of their time waiting for data.",
        action="Add loader workers or prefetching, tokenise in advance, or move the data closer.",
        confidence=INDIRECT if is_timer else DIRECT,
        start_us=first["start_us"] if is_dated else None,
        end_us=last["end_us"] if is_dated else None,
        cost_gpu_hours=case.ledger[Entry.DATA_WAIT] / US_PER_HOUR if case.gpus else None,
        slowdown=1 / (1 - share) if share < 1 else None,
        evidence=[
            f"By the trainer's own {'timer' if is_timer else 'events'}, "
            f"{starved['count'].sum():,} of {rows['count'].sum():,} steps waited for "
            f"{duration(each_s)} on average, from step {first['step'] - first['count'] + 1:,}."
        ],
    )
