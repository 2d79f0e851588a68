"""Find the columns of a table of steps that stay high, beyond what chance and variety explain."""

import math
from typing import NamedTuple

import numpy as np

from flopledger.analytics.stragglers.rhythm import MIN_STEPS
from flopledger.analytics.stragglers.robust import Floats, highest_z, median, quantile, sigma

MIN_Z = 6
_MIN_COLUMNS_FOR_SPREAD = 6
# The chance that a healthy job has a suspect, allowed to each of the tests.
_MAX_LUCK = 1e-3
_MAX_FAST_SHARE = 0.2
# In variances of one step: a likelihood ratio of about 50.
_RAMP_MARGIN = 8


class Stretch(NamedTuple):
    column: int
    first: int
    last: int
    level: float
    z: float


def noise(excess: Floats) -> float:
    """Differences between neighbouring steps measure it, whatever a column's level."""
    return max(sigma(np.diff(excess, axis=0)) / math.sqrt(2), 1e-4)


def stretches(excess: Floats, floor: float) -> list[Stretch]:
    """`excess` is each column's share above its like, by step. At most one stretch a column."""
    steps, columns = excess.shape
    jitter = noise(excess)
    # Capped, so that a few long pauses do not pass for a lasting level.
    cap = np.maximum(np.nan_to_num(quantile(excess, 0.75, axis=0)), 4 * floor)
    allowance = np.maximum(floor / 2, np.minimum(cap / 4, jitter))
    gain = np.nan_to_num(np.minimum(excess, cap) - allowance)
    sums = np.concatenate([np.zeros((1, columns)), np.cumsum(gain, axis=0)])
    rises = sums - np.minimum.accumulate(sums)
    lasts = steps - rises[::-1].argmax(axis=0)
    found = []
    limits: dict[tuple[int, int], float] = {}
    for column in np.flatnonzero(rises.max(axis=0) >= max(MIN_STEPS * floor / 2, 5 * jitter)):
        last = int(lasts[column])
        first = int(sums[: last + 1, column].argmin())
        own = excess[first:last, column]
        own = own[~np.isnan(own)]
        if len(own) < MIN_STEPS:
            continue
        level = min(float(own.mean()), float(np.median(own)))
        z = level * math.sqrt(len(own)) / jitter
        if level < floor or z < MIN_Z:
            continue
        # Pauses come in some of the steps, and leave the rest as fast as any.
        if np.mean(own < min(level / 3, level - 2.5 * jitter)) > _MAX_FAST_SHARE:
            continue
        if (first, last) not in limits:
            limits[first, last] = _healthy_limit(excess, first, last)
        if level >= limits[first, last]:
            found.append(Stretch(int(column), first, last, level, z))
    others = excess.copy()
    for stretch in found:
        others[stretch.first : stretch.last, stretch.column] = np.nan
    ordered = np.sort(others[~np.isnan(others)])
    return [stretch for stretch in found if not _could_be_luck(stretch, excess, ordered)]


def _healthy_limit(excess: Floats, first: int, last: int) -> float:
    """Healthy GPUs differ a little for good, and among thousands some differ most."""
    levels = median(excess[first:last], axis=0)
    columns = int(np.sum(~np.isnan(levels)))
    if columns < _MIN_COLUMNS_FOR_SPREAD:
        return 0.0
    # Where half of them are slow, as one host of two, only the fast ones show the spread.
    of_the_fast = 2 * float(quantile(levels, 0.45) - np.nanmin(levels))
    tries = columns * len(excess) / (last - first)
    return highest_z(tries, _MAX_LUCK) * min(sigma(levels), of_the_fast)


def _could_be_luck(stretch: Stretch, excess: Floats, others: Floats) -> bool:
    """Where pauses or long batches fall at random, some column has a run of them."""
    own = excess[stretch.first : stretch.last, stretch.column]
    held, high = int(np.sum(~np.isnan(own))), int(np.sum(own >= stretch.level * 0.6))
    beyond = len(others) - np.searchsorted(others, stretch.level * 0.6)
    rest = np.delete(excess[:, stretch.column], np.s_[stretch.first : stretch.last])
    own_chance = np.sum(rest >= stretch.level * 0.8) / (len(rest) + 1)
    chance = max((float(beyond) + 1) / (len(others) + 2), float(own_chance))
    tries = excess.shape[1] * (len(excess) - (stretch.last - stretch.first) + 1)
    return bool(binomial_tail(high, held, chance) * tries > _MAX_LUCK)


def binomial_tail(least: int, tries: int, chance: float) -> float:
    if least <= tries * chance:
        return 1.0
    counts = np.arange(least, tries + 1)
    ways = [
        math.lgamma(tries + 1) - math.lgamma(n + 1) - math.lgamma(tries - n + 1) for n in counts
    ]
    logs = ways + counts * math.log(chance) + (tries - counts) * math.log1p(-chance)
    return float(np.exp(logs).sum())


def ramp_start(excess: Floats, steps: Floats) -> int | None:
    """Where a column began to climb, if a steady climb fits it far better than one jump does."""
    seen = np.flatnonzero(~np.isnan(excess))
    values, at = excess[seen].astype(float), steps[seen]
    count = len(values)
    if count < 2 * MIN_STEPS:
        return None
    centred = values - values.mean()
    total, before = float(centred @ centred), np.arange(1, count)
    jump_error = total - float(np.max(np.cumsum(centred)[:-1] ** 2 * count / before / before[::-1]))
    best, least = None, jump_error / (1 + _RAMP_MARGIN / count)
    for start in np.unique(np.linspace(0, count - 1.5 * MIN_STEPS, 16).astype(int)):
        ramp = np.maximum(at - at[start], 0)
        ramp = ramp - ramp.mean()
        rise = float(ramp @ centred)
        error = total - rise**2 / float(ramp @ ramp)
        if rise > 0 and error < least and error < total / 3:
            best, least = int(seen[start]), error
    return best
