"""A trainer's steps can carry on across a requeue with no sign of it. The scheduler's shows it."""

from dataclasses import replace
from itertools import pairwise

import polars as pl

from flopledger.analytics.assembly.model import Attempt


def cut_at_requeues(guest: Attempt, holders: list[Attempt]) -> list[Attempt]:
    holders = [holder for holder in holders if holder.overlap_us(guest.start_us, guest.end_us) > 0]
    if len(holders) < 2 or not guest.is_dated or guest.steps.is_empty():
        return [guest]
    held = sorted((h.start_us or 0, h.end_us or 0) for h in holders)
    ends_us = pl.col("end_us")
    inside = guest.steps.select(pl.any_horizontal(False, *(ends_us.is_between(*h) for h in held)))
    if not inside.to_series().all():
        return [guest]  # its clock is in another zone, or it ran elsewhere
    parts = []
    for (_, ended_us), (start_us, _) in pairwise(held):
        before, after = (
            guest.steps.filter(ends_us <= ended_us),
            guest.steps.filter(ends_us > ended_us),
        )
        if start_us < ended_us or before.is_empty() or after.is_empty():
            continue
        last_step = before["step"][-1]
        parts.append(
            replace(
                guest,
                end_us=ended_us,
                state=None,
                has_ended=False,
                signs=[],
                steps=before,
                phases=[phase for phase in guest.phases if phase.end_us <= ended_us],
                saved_steps=[step for step in guest.saved_steps if step <= last_step],
            )
        )
        guest = replace(
            guest,
            start_us=start_us,
            steps=_begun_after(after, start_us, before),
            phases=[phase for phase in guest.phases if phase.end_us > ended_us],
        )
    return [*parts, guest]


def _begun_after(steps: pl.DataFrame, start_us: int, before: pl.DataFrame) -> pl.DataFrame:
    """The first row spanned the queue. Its steps are given the pace of those before it."""
    each_us = before.select(((pl.col("end_us") - pl.col("start_us")) / pl.col("count")).median())
    began_us = (pl.col("end_us") - pl.col("count") * round(each_us.item())).clip(start_us)
    return steps.with_columns(
        start_us=pl.when(pl.row_index() == 0).then(began_us).otherwise("start_us")
    )
