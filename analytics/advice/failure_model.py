"""What failures and checkpoints are expected to cost. All times are in one unit, whichever."""

import math


def mean_time_to_failure(units: float, failures_per_unit_time: float) -> float:
    """A job fails when any of its nodes or GPUs does (arXiv 2410.21680)."""
    return 1 / (units * failures_per_unit_time)


def expected_ettr(mttf: float, restart: float, interval: float, save: float = 0) -> float:
    """Each failure costs a restart and half an interval. Meta's formula has saves that are free."""
    return 1 - (restart + interval / 2) / mttf - save / interval


def young_interval(save: float, mttf: float) -> float:
    """The interval at which `expected_ettr` is highest."""
    return math.sqrt(2 * save * mttf)


def daly_interval(save: float, mttf: float) -> float:
    """The same, allowing for failures during a save or the redoing of lost steps."""
    if save >= 2 * mttf:
        return mttf
    ratio = save / (2 * mttf)
    return young_interval(save, mttf) * (1 + math.sqrt(ratio) / 3 + ratio / 9) - save
