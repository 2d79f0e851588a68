"""Order statistics over arrays in which NaN is a lost record."""

from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Flags = NDArray[np.bool_]

_MAD_TO_SIGMA = 1.4826


def quantile(values: Floats, share: float, axis: int | None = None) -> Floats:
    """The lower one, so always a value that was seen. NaN where none was."""
    ordered = np.sort(values, axis=axis)
    axis = axis or 0
    if not ordered.shape[axis]:
        return np.full(np.delete(ordered.shape, axis), np.nan)
    seen = np.sum(~np.isnan(ordered), axis=axis, keepdims=True)
    at = (np.maximum(seen - 1, 0) * share).astype(np.int64)
    return np.take_along_axis(ordered, at, axis).squeeze(axis)


def median(values: Floats, axis: int | None = None) -> Floats:
    return quantile(values, 0.5, axis)


def mean(values: Floats, axis: int | None = None) -> Floats:
    return ratio(np.nansum(values, axis=axis), np.sum(~np.isnan(values), axis=axis))


def ratio(above: Any, below: Any) -> Floats:
    """NaN where there is nothing to divide by."""
    with np.errstate(invalid="ignore"):
        return np.asarray(above / np.where(np.asarray(below) > 0, below, np.nan))


def sigma(values: Floats) -> float:
    """A standard deviation that outliers do not move; 0 with no values."""
    return float(np.nan_to_num(_MAD_TO_SIGMA * median(np.abs(values - median(values)))))


def highest_z(tries: float, chance: float) -> float:
    """The score that the largest of so many normal values passes only by this chance."""
    return -NormalDist().inv_cdf(chance / max(tries, 1))


def median_of_others(values: Floats) -> Floats:
    """For each item of the last axis, the median of the rest."""
    ordered = np.sort(values, axis=-1)
    last = values.shape[-1] - 1
    others = np.sum(~np.isnan(values), axis=-1, keepdims=True) - 1

    def among_others(at: Ints) -> Floats:
        here, above = (np.take_along_axis(ordered, np.clip(at + n, 0, last), -1) for n in (0, 1))
        return np.where(values <= here, above, here)

    middle = (among_others((others - 1) // 2) + among_others(others // 2)) / 2
    return np.where(others > 0, middle, np.nan)


def rolling_median(values: Floats, width: int) -> Floats:
    """Along the first axis, centred, and narrower at the ends."""
    pad = np.full((width // 2, *values.shape[1:]), np.nan, values.dtype)
    padded = np.concatenate([pad, values, pad])
    return median(np.lib.stride_tricks.sliding_window_view(padded, width, axis=0), -1)


def filled(values: Floats, *fallbacks: Any) -> Floats:
    for fallback in fallbacks:
        values = np.where(np.isnan(values), fallback, values)
    return values


class Groups:
    """A partition of the last axis of arrays, given as a label for each item."""

    def __init__(self, labels: Ints) -> None:
        self.labels, self.of, self.sizes = np.unique(
            labels, return_inverse=True, return_counts=True
        )
        order = np.argsort(self.of, kind="stable")
        columns = np.arange(self.sizes.max())
        self.is_member: Flags = columns < self.sizes[:, None]
        firsts = np.cumsum(self.sizes) - self.sizes
        self.members: Ints = order[firsts[:, None] + columns * self.is_member]
        """A row for each group; a short one is padded with its first member."""
        self._column = np.empty_like(order)
        self._column[order] = np.arange(len(order)) - firsts[self.of[order]]

    def __len__(self) -> int:
        return len(self.sizes)

    def split(self, values: Floats) -> Floats:
        """The last axis becomes two: group, and member."""
        return np.where(self.is_member, values.take(self.members, axis=-1), np.nan)

    def highest(self, values: Floats) -> Floats:
        return self._reduced(np.fmax, values)

    def lowest(self, values: Floats) -> Floats:
        return self._reduced(np.fmin, values)

    def _reduced(self, how: np.ufunc, values: Floats) -> Floats:
        # NumPy is slow along a short last axis.
        if len(self) > self.members.shape[1]:
            return np.asarray(how.reduce(values.take(self.members.T, axis=-1), axis=-2))
        return np.asarray(how.reduce(values.take(self.members, axis=-1), axis=-1))

    def median_of_others(self, values: Floats) -> Floats:
        return median_of_others(self.split(values))[..., self.of, self._column]

    def with_item(self, item: int) -> Ints:
        group = self.of[item]
        return self.members[group, : self.sizes[group]]
