"""Whether two sets of step times differ by more than they vary."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

# One run cannot show how much the next would differ, on other nodes or on another day.
SINGLE_RUN_NOISE = 0.01
# Neighbouring steps are alike, so a run counts as this many observations at most.
_BLOCKS = 10
MIN_STEPS = 3
# Student's t at 95%, two-sided, by degrees of freedom.
_T_95 = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.20, 2.18, 2.16, 2.14, 2.13)

Runs = Sequence[Sequence[float]]
Average = Callable[[Sequence[float]], float]


class Difference(NamedTuple):
    change: float
    """0.1 is a tenth more time than the baseline."""
    noise: float | None
    """Half the width of the change's 95% interval; None with too few steps to tell."""
    is_within_noise: bool | None


def typical(runs: Runs, average: Average) -> float:
    """Each run counts once, however long it was."""
    return statistics.fmean(map(average, runs))


def difference(baseline: Runs, other: Runs, average: Average) -> Difference:
    """Welch's test, on runs where a side has several and otherwise on stretches of its one run."""
    change = typical(other, average) / typical(baseline, average) - 1
    sides = [_observations(runs, average) for runs in (baseline, other)]
    if not all(sides):
        return Difference(change, None, None)
    variances = [statistics.variance(map(math.log, side)) / len(side) for side in sides]
    noise = 0.0
    if total := sum(variances):
        spread = sum(v**2 / (len(side) - 1) for v, side in zip(variances, sides, strict=True))
        freedom = min(max(int(total**2 / spread), 1), len(_T_95))
        noise = _T_95[freedom - 1] * math.sqrt(total)
    if min(len(baseline), len(other)) == 1:
        noise = max(noise, SINGLE_RUN_NOISE)
    return Difference(change, noise, abs(math.log1p(change)) <= noise + 1e-9)


def _observations(runs: Runs, average: Average) -> list[float]:
    if len(runs) > 1:
        return [average(run) for run in runs]
    (steps,) = runs
    if len(steps) < MIN_STEPS:
        return []
    blocks = min(_BLOCKS, len(steps))
    edges = [len(steps) * n // blocks for n in range(blocks + 1)]
    return [average(steps[edges[n] : edges[n + 1]]) for n in range(blocks)]
