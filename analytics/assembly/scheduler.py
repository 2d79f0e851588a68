"""Move other sources' attempts into the allocations that held them."""

from dataclasses import replace

import polars as pl

from flopledger.analytics.assembly.model import Attempt, Authority, Phase
from flopledger.analytics.assembly.requeues import cut_at_requeues
from flopledger.analytics.assembly.twins import without_twins
from flopledger.core.frames import US_PER_HOUR

_ZONES_APART_US = 26 * US_PER_HOUR  # from UTC-12 to UTC+14
_NOT_PLACED = (
    "A log's times lie outside its job's allocations, so the time around its steps is unknown. "
    "If the inputs use different time zones, pass --tz."
)


def reconcile(attempts: list[Attempt]) -> list[Attempt]:
    """One attempt for each stretch of time, however many sources describe it, in order."""
    if len(attempts) < 2:
        return attempts
    attempts = without_twins(attempts)
    merged: list[Attempt] = []
    for authority in reversed(Authority):
        merged = _move_in(merged, [a for a in attempts if a.authority is authority])
    if all(attempt.is_dated and attempt.start_us is not None for attempt in merged):
        merged.sort(key=lambda attempt: attempt.start_us or 0)
    return merged


def _move_in(holders: list[Attempt], guests: list[Attempt]) -> list[Attempt]:
    inside: list[list[Attempt]] = [[] for _ in holders]
    strays = []
    guests = [part for guest in guests for part in cut_at_requeues(guest, holders)]
    for holder in holders:
        # A job that is still running has outlasted the scheduler's snapshot of it.
        later_us = [g.end_us or 0 for g in guests if _is_under_way(holder, g)]
        if later_us and not holder.has_ended and not holder.has_failed:
            holder.end_us = max([holder.end_us or 0, *later_us])
    for guest in guests:
        overlaps = [holder.overlap_us(guest.start_us, guest.end_us) for holder in holders]
        if guest.is_dated and max(overlaps, default=-1) >= (guest.duration_us or 0) * 0.9:
            inside[overlaps.index(max(overlaps))].append(guest)
        else:
            strays.append(guest)
    homeless = []
    for guest in strays:
        roomy = (
            at for at, holder in enumerate(holders) if not inside[at] and _could_hold(holder, guest)
        )
        if (at := next(roomy, None)) is None or guest.start_us is None:
            homeless.append(guest)
        else:
            inside[at].append(_moved_to(guest, holders[at]))
    pairs = zip(holders, inside, strict=True)
    return [*(part for holder, held in pairs for part in _share(holder, held)), *homeless]


def _could_hold(holder: Attempt, guest: Attempt) -> bool:
    """A log's times may be in another zone. Events at other times are of another attempt."""
    if not holder.steps.is_empty() and "trainer" not in guest.settings:
        return False
    if guest.authority is not Authority.EVIDENCE and guest.is_dated and holder.is_dated:
        apart_us = abs((guest.start_us or 0) - (holder.start_us or 0))
        if apart_us > (holder.duration_us or 0) + _ZONES_APART_US:
            return False
    return (holder.duration_us or 0) >= (guest.duration_us or 1) * 0.99


def _is_under_way(holder: Attempt, guest: Attempt) -> bool:
    if not (holder.is_dated and guest.is_dated) or None in (holder.start_us, guest.start_us):
        return False
    if holder.record and holder.record.is_from_events:  # events would have told of its end
        return (holder.start_us or 0) <= (guest.start_us or 0)
    latest_us = (holder.end_us or 0) if holder.duration_us else (holder.start_us or 0) + US_PER_HOUR
    return (holder.start_us or 0) <= (guest.start_us or 0) <= latest_us


def _moved_to(guest: Attempt, holder: Attempt) -> Attempt:
    """The job id says that it ran here, but not when: only its steps and phases are certain."""
    shift_us = (holder.start_us or 0) - (guest.start_us or 0)
    return replace(
        guest,
        start_us=holder.start_us,
        steps=guest.steps.with_columns(pl.col("start_us", "end_us") + shift_us),
        phases=[Phase(p.entry, p.start_us + shift_us, p.end_us + shift_us) for p in guest.phases],
        is_watched=False,
        notes=[*guest.notes, _NOT_PLACED] if guest.is_dated and holder.is_dated else guest.notes,
    )


def _share(holder: Attempt, guests: list[Attempt]) -> list[Attempt]:
    """Restarts inside an allocation divide it: each lasts until the next begins."""
    if not guests or not holder.steps.is_empty():
        for guest in guests:
            holder.settings = guest.settings | holder.settings
            holder.signs = [*holder.signs, *guest.signs]
        return [holder]
    guests = sorted(guests, key=lambda guest: guest.start_us or 0)
    first_us, last_us = holder.start_us or 0, holder.end_us or 0
    cuts = [first_us, *(min(max(g.start_us or 0, first_us), last_us) for g in guests[1:]), last_us]
    parts = [
        replace(
            guest,
            start_us=cuts[n],
            end_us=cuts[n + 1],
            authority=holder.authority,
            is_dated=holder.is_dated,
            submit_us=holder.submit_us or guest.submit_us,
            allocated_gpus=holder.allocated_gpus or guest.allocated_gpus,
            hosts=holder.hosts or guest.hosts,
            gpu_indices=holder.gpu_indices or guest.gpu_indices,
            phases=[*guest.phases, *holder.phases],
            saved_steps=[*guest.saved_steps, *holder.saved_steps],
            settings=holder.settings | guest.settings,
        )
        for n, guest in enumerate(guests)
    ]
    last = parts[-1]
    last.has_ended, last.failed_node = holder.has_ended, holder.failed_node or last.failed_node
    last.signs, last.notes = [*last.signs, *holder.signs], [*last.notes, *holder.notes]
    # A batch script that ends with `echo` is COMPLETED to Slurm even when its trainer crashed.
    if holder.has_failed or not last.has_failed:
        last.state = holder.state or last.state
    return parts
