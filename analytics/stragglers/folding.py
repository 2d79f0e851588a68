"""Lay a stage's records out by step, place in the step, and rank.

Like ranks run the same program in each step, so a record's number says which of the step's
operations it is, however many others were lost. Each rank is read on its own clock.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl

from flopledger.analytics.buckets import Buckets, order_by
from flopledger.analytics.stragglers.layout import BULK_BYTES, Layout
from flopledger.analytics.stragglers.rhythm import MAX_HOLE, MIN_STEPS, step_edges
from flopledger.analytics.stragglers.robust import (
    Flags,
    Floats,
    Groups,
    Ints,
    filled,
    mean,
    median,
    quantile,
    ratio,
    rolling_median,
)
from flopledger.analytics.stragglers.series import Key, Series, least_bulk_bytes
from flopledger.core.frames import US_PER_S

_SAMPLE = 256
_MAX_SWEEPS = 64
# An array may be this much larger than the records in it.
_MAX_SPARSENESS = 20


class Slot(NamedTuple):
    """One operation of the step."""

    kind: int
    op: str
    turn: int
    """Its place among the step's operations that share its counter."""
    peer: int | None
    is_bulk: bool


@dataclass
class Folded:
    """Arrays are by step, slot and member, and hold NaN where a record is missing."""

    members: Ints
    steps: Ints
    """Their numbers, which skip what was not sampled."""
    slots: list[Slot]
    start_s: Floats
    duration_s: Floats
    size_bytes: Floats
    follows_stray: Flags
    """By step and slot: some operation outside the usual program came just before."""
    begin_s: Floats
    end_s: Floats
    """When each step began and ended, on the clock of a typical member."""
    ahead_s: Floats
    """By member: about how far its clock is ahead of that."""
    jitter_s: float
    """How far a record's time can be from its operation's end."""

    def of_steps(self, at: Ints) -> "Folded":
        """`at` rises."""
        if len(at) == len(self.steps):
            return self
        names = ("steps", "start_s", "duration_s", "size_bytes", "follows_stray")
        return replace(self, **{n: getattr(self, n)[at] for n in (*names, "begin_s", "end_s")})


class _Cuts(NamedTuple):
    steps: Ints
    """Row i of `at_s` is the end of this step."""
    at_s: Floats
    last_seq: Floats
    """The pacing series' last number in each step."""
    jitter_s: float


def fold(
    series: dict[Key, Series], members: Ints, strays: pl.DataFrame, pacing: Key, layout: Layout
) -> Folded | None:
    """`series` are those of one stage, whose processes are `members`. None if no rhythm shows."""
    records = sum(len(own.seq) for own in series.values())
    bulk_bytes = least_bulk_bytes(list(series.values()))
    cuts = _cuts(series[pacing], Groups(layout.column(pacing[0])[members]))
    if cuts is None:
        return None
    shape = (len(cuts.steps) - 1, len(members))
    strays = strays.filter(pl.col("proc").is_in(members))
    stray_member: list[Ints] = [np.searchsorted(members, strays["proc"].to_numpy())]
    stray_s = [strays["end_us"].to_numpy() / US_PER_S]
    slots: list[Slot] = []
    blocks = []
    is_irregular = np.diff(cuts.steps) != 1
    for key, own in series.items():
        step: Ints
        if key == pacing:
            step = np.searchsorted(cuts.last_seq, own.seq) - 1
        else:
            step = _step_of(cuts, own.member, own.end_s)
        turn, turns, is_off = _turns(own, step, cuts.steps[1:], shape)
        fits = turn >= 0
        stray_member.append(own.member[~fits])
        stray_s.append(own.end_s[~fits])
        if not fits.any() or turns * shape[0] * shape[1] > _MAX_SPARSENESS * records:
            continue
        cell = ((step * turns + turn) * shape[1] + own.member)[fits]
        block = []
        for values, dtype in (
            (own.end_s - own.duration_s, np.float64),
            (own.duration_s, np.float32),
            (own.size_bytes, np.float32),
        ):
            block.append(np.full((shape[0], turns, shape[1]), np.nan, dtype))
            block[-1].ravel()[cell] = values[fits]
        own_slots = _slots(own, key[0], turn, bulk_bytes)
        seen = [slot.turn for slot in own_slots]
        slots += own_slots
        blocks.append(block if len(seen) == turns else [part[:, seen] for part in block])
        if any(slot.is_bulk for slot in own_slots):
            is_irregular |= is_off
    if not slots:
        return None
    start_s, duration_s, size_bytes = (
        np.concatenate(parts, axis=1) for parts in zip(*blocks, strict=True)
    )
    del blocks
    order = _in_order(start_s - cuts.at_s[:-1, None, :])
    start_s = start_s.take(order, axis=1)
    seen_share = np.mean(~np.isnan(start_s), axis=(1, 2))
    usual_share = quantile(seen_share[seen_share > 0], 0.75)
    edges_s = median(cuts.at_s, axis=1)
    folded = Folded(
        members,
        cuts.steps[1:],
        [slots[at] for at in order],
        start_s,
        duration_s.take(order, axis=1),
        size_bytes.take(order, axis=1),
        _after_strays(start_s, cuts, np.concatenate(stray_member), np.concatenate(stray_s)),
        edges_s[:-1],
        edges_s[:-1] + median(np.diff(cuts.at_s, axis=0), axis=1),
        median(cuts.at_s - edges_s[:, None], axis=0),
        cuts.jitter_s,
    )
    is_irregular |= folded.end_s <= folded.begin_s
    return folded.of_steps(np.flatnonzero(~is_irregular & (seen_share >= usual_share / 2)))


def _cuts(pacing: Series, groups: Groups) -> _Cuts | None:
    """Each member's own time for the end of each step, within the step's last collective."""
    numbers = Buckets(pacing.seq)
    seqs, at = pacing.seq[numbers.firsts], numbers.of
    end_s, duration_s = np.full((2, len(seqs), len(groups.of)), np.nan)
    end_s[at, pacing.member], duration_s[at, pacing.member] = pacing.end_s, pacing.duration_s
    sizes = np.zeros(len(seqs))
    np.maximum.at(sizes, at, pacing.size_bytes.astype(float))
    silence_s = median(end_s[1:] - duration_s[1:] - end_s[:-1], axis=1)
    silence_s = np.append(np.where(np.diff(seqs) <= MAX_HOLE, silence_s, np.nan), np.nan)
    steps, places = step_edges(seqs, silence_s, sizes)
    if len(steps) < MIN_STEPS - 1:
        return None
    # A scalar that follows the gradients can be written together with them, so it marks no time.
    for _ in range(MAX_HOLE if np.median(np.diff(places)) > 1 else 0):
        places = places - ((sizes[places] < min(BULK_BYTES, sizes.max())) & (places > 0))
    end_s, transfer_s = end_s[places], np.fmin.reduce(duration_s[places], axis=1)
    # A collective ends on all its ranks at once, which shows how far each clock is ahead.
    ahead_s = np.zeros(end_s.shape[1])
    for _ in range(3):
        shared_s = median(end_s - ahead_s, axis=1)
        ahead_s = filled(median(end_s - shared_s[:, None], axis=0), 0)
    apart_s = end_s - ahead_s - groups.median_of_others(end_s - ahead_s)
    every = np.unique(np.concatenate([steps - 1, steps, steps + 1]))
    step_s = float(median(np.diff(shared_s) / np.diff(steps)))
    if not step_s > 0:
        return None
    beyond = every - np.clip(every, steps[0], steps[-1])
    at_s = (np.interp(every, steps, shared_s) + beyond * step_s)[:, None] + ahead_s
    known = np.searchsorted(every, steps)
    at_s[known] = filled(end_s, at_s[known])
    at_s -= median(transfer_s) / 2
    turns = median(np.diff(seqs[places]) / np.diff(steps))
    last_seq = np.round(np.interp(every, steps, seqs[places]) + beyond * turns)
    jitter_s = float(filled(quantile(np.abs(apart_s), 0.95), 0)) / 2
    return _Cuts(every, np.maximum.accumulate(at_s), last_seq, jitter_s)


def _step_of(cuts: _Cuts, member: Ints, at_s: Floats) -> Ints:
    """The row between whose cuts each time falls: -1 before the first, and past the last after."""
    first_s, last_s = cuts.at_s[0], cuts.at_s[-1]
    width_s = float((last_s - first_s).max()) + 2
    # Laid end to end, all members' cuts are one sorted array.
    lined_s = (cuts.at_s - first_s + np.arange(len(first_s)) * width_s).T.ravel()
    own_s = np.clip(at_s - first_s[member], -0.5, width_s - 1) + member * width_s
    return np.asarray(np.searchsorted(lined_s, own_s) - 1 - member * len(cuts.steps))


def _turns(
    series: Series, step: Ints, numbers: Ints, shape: tuple[int, int]
) -> tuple[Ints, int, Flags]:
    """Each record's turn in its step or -1, the turns in a step, and the steps that had more."""
    inside = (step >= 0) & (step < shape[0])
    step, member, seq = np.clip(step, 0, shape[0] - 1), series.member, series.seq
    first, last = np.full(shape, np.inf), np.full(shape, -np.inf)
    cell = step * shape[1] + member
    inside_cell, inside_seq = cell[inside], seq[inside].astype(float)
    np.minimum.at(first.ravel(), inside_cell, inside_seq)
    np.maximum.at(last.ravel(), inside_cell, inside_seq)
    first[np.isinf(first)] = last[np.isinf(last)] = np.nan
    # A counter that is ahead of its siblings' is so at both ends of a step; a loss moves one.
    early = quantile(first - median(first, axis=1)[:, None], 0.15, axis=0)
    late = -quantile(median(last, axis=1)[:, None] - last, 0.15, axis=0)
    ahead = filled(np.where(early > 0, early, np.minimum(late, 0)), 0)
    first, last = first - ahead, last - ahead
    opening = quantile(first, 0.1, axis=1)
    strides = np.where(np.diff(numbers) == 1, np.diff(opening), np.nan)
    is_seen = ~np.isnan(opening)
    is_live = np.append(np.diff(numbers) == 1, True) | is_seen
    if np.sum(~np.isnan(strides)) < 2 or is_seen.sum() < 0.55 * is_live.sum():
        return np.full(len(seq), -1), 0, np.zeros(shape[0], bool)
    values, counts = np.unique(strides[~np.isnan(strides)], return_counts=True)
    turns = max(int(values[counts.argmax()]), 1)
    base = opening - numbers * turns
    smooth = base.copy()
    smooth[is_seen] = rolling_median(base[is_seen], 5)
    # No operation of a step comes before its first.
    base = np.where(base < smooth, _unless_it_overflows(base, smooth, last, numbers, turns), smooth)
    base += numbers * turns
    is_off = (first < base[:, None]) | (last >= base[:, None] + turns)
    fits = inside & ~is_off.ravel()[cell]
    turn = np.where(fits, seq - ahead[member] - filled(base, 0)[step], -1).astype(np.int64)
    return turn, turns, is_off.sum(axis=1) > np.sum(~np.isnan(first), axis=1) / 2


def _unless_it_overflows(
    base: Floats, smooth: Floats, last: Floats, numbers: Ints, turns: int
) -> Floats:
    return np.where(quantile(last, 0.9, axis=1) < base + (numbers + 1) * turns, base, smooth)


def _slots(series: Series, kind: int, turn: Ints, bulk_bytes: int) -> list[Slot]:
    """At each turn, the operation and peer that most records have."""
    alike = Buckets(turn, series.op.to_physical().to_numpy(), series.peer)
    firsts, size_bytes = alike.firsts, alike.highest(series.size_bytes)
    ops, turns, peers = (
        series.op.gather(firsts).to_list(),
        turn[firsts].tolist(),
        series.peer[firsts].tolist(),
    )
    usual = {turns[at]: at for at in order_by(turn[firsts], alike.sizes).tolist() if turns[at] >= 0}
    return [
        Slot(
            kind,
            ops[at],
            turns[at],
            None if peers[at] < 0 else peers[at],
            bool(size_bytes[at] >= bulk_bytes),
        )
        for at in usual.values()
    ]


def sample(values: Floats) -> Floats:
    """By slot, at most a few hundred of the pairs of step and member, evenly spread."""
    steps, _, members = values.shape
    at = np.arange(steps * members)
    if len(at) > _SAMPLE:
        at = np.random.default_rng(0).choice(len(at), _SAMPLE, replace=False)
    return values[at // members, :, at % members].T


def _in_order(start_s: Floats) -> Ints:
    """Sorted by typical start; neighbours are then compared where one rank recorded both."""
    seen_s = sample(start_s)
    order = np.argsort(filled(median(seen_s, axis=1), mean(mean(start_s, 2), 0)), kind="stable")
    calm = 0
    for sweep in range(_MAX_SWEEPS):
        at = np.arange(sweep % 2, len(order) - 1, 2)
        apart_s = seen_s[order[at + 1]] - seen_s[order[at]]
        at = at[ratio(np.sum(apart_s < 0, axis=1), np.sum(~np.isnan(apart_s), axis=1)) > 0.5]
        order[at], order[at + 1] = order[at + 1], order[at]
        calm = 0 if len(at) else calm + 1
        if calm == 2:
            break
    return order


def _after_strays(start_s: Floats, cuts: _Cuts, member: Ints, at_s: Floats) -> Flags:
    steps, slots, members = start_s.shape
    step = _step_of(cuts, member, at_s)
    inside = (step >= 0) & (step < steps)
    step, member, at_s = step[inside], member[inside], at_s[inside]
    chosen = np.unique(step * members + member, return_index=True)[1]
    # One stray for each step and member would miss a second place, so all are used when few.
    if len(step) * slots <= 4 * start_s.size:
        chosen = np.arange(len(step))
    is_later = start_s[step[chosen], :, member[chosen]] >= at_s[chosen, None] - cuts.jitter_s
    hit = np.zeros(start_s.shape, bool)
    hit[step[chosen], is_later.argmax(axis=1), member[chosen]] = is_later.any(axis=1)
    return np.asarray(hit.mean(axis=2) >= 0.2)
