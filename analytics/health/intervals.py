"""Exact 95% intervals, for a count of failures and for a median."""

import math
from collections.abc import Sequence

_TAIL = 0.025
# Loading SciPy takes longer than the report on one job, so a few failures are done without it.
_FEW = 20


def poisson_interval(count: int) -> tuple[float, float]:
    """Garwood's exact 95% interval for the mean."""
    if count <= _FEW:
        return _mean_at(count - 1, 1 - _TAIL) if count else 0, _mean_at(count, _TAIL)
    from scipy.special import gammaincinv

    return float(gammaincinv(count, _TAIL)), float(gammaincinv(count + 1, 1 - _TAIL))


def _mean_at(count: int, chance: float) -> float:
    """The Poisson mean that gives `count` or fewer with that chance, by bisection."""
    low, high = 0.0, 3.0 * count + 10
    for _ in range(60):
        mean = (low + high) / 2
        at_most = math.exp(-mean) * sum(mean**k / math.factorial(k) for k in range(count + 1))
        low, high = (mean, high) if at_most > chance else (low, mean)
    return low


def median_interval(ordered: Sequence[float]) -> tuple[float | None, float | None]:
    """The order statistics that hold the median 95% of the time, whatever the distribution."""
    if 0.5 ** len(ordered) > _TAIL:
        return None, None
    from scipy.special import bdtr

    outside = int((bdtr(range(len(ordered)), len(ordered), 0.5) <= _TAIL).sum()) - 1
    return ordered[outside], ordered[-1 - outside]
