"""Arithmetic on stretches of time, in integer microseconds."""

from collections.abc import Iterable

import numpy as np
import polars as pl
from numpy.typing import NDArray

Span = tuple[int, int]


def merged(spans: Iterable[Span]) -> list[Span]:
    """The same time, as sorted spans that do not touch."""
    union: list[Span] = []
    for start_us, end_us in sorted(spans):
        if union and start_us <= union[-1][1]:
            union[-1] = (union[-1][0], max(union[-1][1], end_us))
        elif end_us > start_us:
            union.append((start_us, end_us))
    return union


def length_within(spans: Iterable[Span], start_us: int, end_us: int) -> int:
    return sum(max(min(end, end_us) - max(start, start_us), 0) for start, end in merged(spans))


def overlap_us(rows: pl.DataFrame, spans: Iterable[Span]) -> pl.Series:
    """For each row's `start_us` to `end_us`, how much of it the spans cover."""
    union = merged(spans)
    if not union:
        return pl.zeros(len(rows), pl.Int64, eager=True)
    starts = pl.Series([start for start, _ in union])
    lengths = pl.Series([end - start for start, end in union])
    before = lengths.cum_sum() - lengths

    def covered_until(times_us: pl.Series) -> pl.Series:
        at = (starts.search_sorted(times_us, "right").cast(pl.Int64) - 1).clip(0)
        inside = pl.min_horizontal((times_us - starts.gather(at)).clip(0), lengths.gather(at))
        return before.gather(at) + pl.select(inside).to_series()

    return covered_until(rows["end_us"]) - covered_until(rows["start_us"])


def after_free_time(
    starts_us: NDArray[np.int64], free_us: NDArray[np.int64], spans: Iterable[Span]
) -> NDArray[np.int64]:
    """When `free_us` of time outside the spans has passed since each start."""
    if not (union := merged(spans)):
        return starts_us + free_us
    begins_us, ends_us = np.array(union).T
    before_us = np.concatenate([[0], (ends_us - begins_us).cumsum()])
    at = begins_us.searchsorted(starts_us, "right")
    still_to_come_us = np.where(at > 0, (ends_us[at - 1] - starts_us).clip(0), 0)
    # On a clock that stands still during the spans.
    target_us = starts_us - before_us[at] + still_to_come_us + free_us
    return np.asarray(target_us + before_us[(begins_us - before_us[:-1]).searchsorted(target_us)])
