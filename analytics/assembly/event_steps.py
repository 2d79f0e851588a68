"""One attempt's step events to step rows, however sparsely they were logged."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import median_low
from typing import Any

from flopledger.core.frames import US_PER_S

Event = dict[str, Any]


def began_us(event: Event) -> int:
    return int(event["time_us"] - round((event["duration_s"] or 0) * US_PER_S))


def step_rows(
    steps: list[Event], start_us: int | None, checkpoints: Sequence[int], is_numbered: bool
) -> list[dict[str, Any]]:
    """`checkpoints` are the steps that the attempt may have resumed from."""
    if not steps:
        return []
    strides = [later["step"] - earlier["step"] for earlier, later in pairwise(steps)]
    gaps_us = [later["time_us"] - earlier["time_us"] for earlier, later in pairwise(steps)]
    usual_us = median_low([gap // n for gap, n in zip(gaps_us, strides, strict=True)] or [0])
    stride = median_low(strides or [1])
    steps = _timed_by_the_step(steps, [stride, *strides], usual_us)
    first = steps[0]
    first_us = first["time_us"] - began_us(first) or usual_us

    # A sparse table's first row stands for the steps before it too, as far as they fit.
    resumed = max((step for step in checkpoints if step < first["step"]), default=None)
    since = first["step"] - (resumed or 0)
    counts_from_0 = resumed is None and since + 1 == stride
    first_count = min(stride, since + counts_from_0)
    if start_us is not None and usual_us:
        first_count = min(first_count, 1 + (first["time_us"] - first_us - start_us) // usual_us)
    counts = [
        max(first_count, 1),
        *(_that_fit(n, gap, usual_us) for n, gap in zip(strides, gaps_us, strict=True)),
    ]

    rows = []
    cursor_us = first["time_us"] - first_us - usual_us * (counts[0] - 1)
    if start_us is not None:
        cursor_us = max(cursor_us, start_us)
    for step, count in zip(steps, counts, strict=True):
        if not is_numbered and step["duration_s"] is not None:
            # With no numbers, a gap may hide any number of steps, and stays unknown.
            cursor_us = max(cursor_us, began_us(step))
        rows.append(
            {
                "step": step["step"],
                "count": count,
                "start_us": cursor_us,
                "end_us": step["time_us"],
                "reported_s": step["duration_s"],
                "tokens": None if step["tokens"] is None else step["tokens"] * count,
                "loss": step["loss"],
            }
        )
        cursor_us = step["time_us"]
    return rows


def _timed_by_the_step(steps: list[Event], strides: list[int], usual_us: int) -> list[Event]:
    """A sparse table may time its whole logging interval, which no single step could fit."""
    durations_s = [step["duration_s"] for step in steps if step["duration_s"]]
    if (
        strides[0] == 1
        or not usual_us
        or median_low(durations_s or [0]) * US_PER_S < 1.5 * usual_us
    ):
        return steps
    return [
        step | {"duration_s": step["duration_s"] and step["duration_s"] / stride}
        for step, stride in zip(steps, strides, strict=True)
    ]


def _that_fit(stride: int, gap_us: int, usual_us: int) -> int:
    """A counter that leaps further than the time allows has skipped those steps, not run them."""
    if usual_us and stride * usual_us > 4 * gap_us:
        return max(min(round(gap_us / usual_us), stride), 1)
    return stride
