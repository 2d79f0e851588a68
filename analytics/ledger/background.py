"""Tell a save that blocked training from one that ran beside it."""

import numpy as np

from flopledger.analytics.assembly.model import Attempt, Phase
from flopledger.core.results import Entry

# Steps vary by themselves, so a row of many can hide a save that is this share of it.
_NOISE_SHARE = 0.1


def blocking_phases(attempt: Attempt) -> list[Phase]:
    """The attempt's phases, with each background save cut to the time that it did block."""
    saves = [p for p in attempt.phases if p.entry == Entry.CHECKPOINT and p.end_us > p.start_us]
    if not saves or attempt.steps.is_empty() or attempt.steps["end_us"].has_nulls():
        return attempt.phases
    rows = _Rows(attempt, saves)
    cut = {save: save._replace(end_us=rows.blocked_until_us(save)) for save in saves}
    return [cut.get(phase, phase) for phase in attempt.phases]


class _Rows:
    def __init__(self, attempt: Attempt, saves: list[Phase]) -> None:
        self._starts_us, self._ends_us, self._counts = (
            attempt.steps[name].to_numpy() for name in ("start_us", "end_us", "count")
        )
        self._lengths_us = self._ends_us - self._starts_us
        is_clear = np.ones(len(self._counts), bool)
        for save in saves:
            is_clear[self._touched_by(save)] = False
        self._clear = np.flatnonzero(is_clear)

    def _touched_by(self, save: Phase) -> slice:
        first = self._ends_us.searchsorted(save.start_us, "right")
        return slice(int(first), int(self._starts_us.searchsorted(save.end_us)))

    def _usual_us(self, rows: slice | np.ndarray) -> int:
        each_us = self._lengths_us[rows] // self._counts[rows]
        return int(np.quantile(each_us, 0.5, method="lower"))

    def blocked_until_us(self, save: Phase) -> int:
        touched = self._touched_by(save)
        first = self._starts_us.searchsorted(save.start_us)
        last = self._ends_us.searchsorted(save.end_us, "right")
        if last - first >= 2:
            # Whole steps ran through it, so it blocked only as it began.
            at = touched.start
            excess_us = self._lengths_us[at] - self._usual_us(slice(first, last)) * self._counts[at]
            return int(min(save.start_us + max(excess_us, 0), self._ends_us[at]))
        is_among_steps = self._starts_us[0] <= save.start_us and save.end_us <= self._ends_us[-1]
        if not is_among_steps or not len(self._clear) or touched.start >= touched.stop:
            return save.end_us
        # With sparse logging no step is seen inside it, but the steps took no longer for it.
        near = int(self._clear.searchsorted(touched.start))
        usual_us = self._usual_us(self._clear[max(near - 5, 0) : near + 5])
        work_us = usual_us * int(self._counts[touched].sum())
        span_us = int(self._ends_us[touched.stop - 1] - self._starts_us[touched.start])
        excess_us = max(span_us - work_us, 0)
        if save.end_us - save.start_us - excess_us >= max(usual_us, _NOISE_SHARE * work_us):
            return save.start_us + excess_us
        return save.end_us
