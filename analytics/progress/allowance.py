"""How long a silence a job's own past explains. Only what came before the silence counts."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from flopledger.analytics.settings import whole_setting
from flopledger.core.frames import US_PER_S
from flopledger.core.patience import Patience
from flopledger.core.results import Entry

RECENT_GAPS = 20
WARM_UP_BEATS = 3
_RECENT_PAUSES = 10
_MARGIN = 1.5
_UNNAMED = "earlier pauses"
_ENOUGH_FOR_A_SCHEDULE = 3


class Allowance(NamedTuple):
    length_us: int
    reason: str


class Position(NamedTuple):
    """Where in training a silence began."""

    step: int | None
    stride: int
    recent_gaps_us: Sequence[int]
    is_starting: bool
    is_announced: bool
    """The trainer said that a pause had begun."""

    @property
    def usual_us(self) -> int:
        """The longest gap but one, so that a single hang is not the rhythm."""
        return sorted(self.recent_gaps_us)[-2:][0] if self.recent_gaps_us else 0


class Rhythm:
    """Learns a job's pauses and start-ups, over all its attempts."""

    def __init__(self, patience: Patience) -> None:
        self._patience = patience
        self._startup_us = 0
        self._pauses: dict[str, deque[tuple[int | None, int]]] = defaultdict(
            lambda: deque(maxlen=_RECENT_PAUSES)
        )

    def learn(self, position: Position, gap_us: int, phase: Entry | None) -> None:
        if position.is_starting:
            self._startup_us = max(self._startup_us, gap_us)
        elif phase or gap_us > 2 * position.usual_us:
            self._pauses[phase or _UNNAMED].append((position.step, gap_us))

    def allowance(self, position: Position, settings: Mapping[str, str]) -> Allowance:
        patience = self._patience
        base_us = round(patience.gaps * position.usual_us)
        pause_us = _us(patience.pause_s)
        choices = [Allowance(max(_us(patience.min_s), base_us), "its steps")]
        if position.is_starting:
            startup_us = max(_us(patience.startup_s), round(_MARGIN * self._startup_us))
            choices.append(Allowance(startup_us, "start-up"))
        if position.is_announced or _is_planned(position, settings):
            choices.append(Allowance(base_us + pause_us, "a checkpoint or evaluation"))
        total_steps = whole_setting(settings, "total_steps", digits=15)
        if total_steps and total_steps < (position.step or 0) + position.stride:
            choices.append(Allowance(2 * _us(patience.startup_s), "the end of training"))
        for kind, pauses in self._pauses.items():
            lengths_us = sorted(length_us for _, length_us in pauses)
            steps = [step for step, _ in pauses]
            if kind == Entry.CHECKPOINT:  # a signal can ask for one at any step
                longest_us, reason = lengths_us[-1], "a checkpoint"
            elif not _may_be_due(position, steps):
                continue
            elif kind == Entry.EVAL:
                longest_us, reason = lengths_us[-1], "an evaluation"
            elif len(pauses) > 1 or _reaches_a_multiple(position, steps[0] or 0):
                # These may have been hangs, so one alone is no habit, and none excuses much.
                longest_us, reason = min(lengths_us[-2:][0], pause_us), _UNNAMED
            else:
                continue
            choices.append(Allowance(base_us + round(_MARGIN * longest_us), reason))
        return max(choices, key=lambda choice: choice.length_us)


def _us(seconds: float) -> int:
    return round(seconds * US_PER_S)


def _reaches_a_multiple(position: Position, period: int) -> bool:
    """Whether one lies from this logged step up to the next."""
    return period > 1 and position.step is not None and -position.step % period < position.stride


def _is_planned(position: Position, settings: Mapping[str, str]) -> bool:
    if not position.step:
        return False
    periods = [whole_setting(settings, name) or 0 for name in ("eval_interval", "save_interval")]
    # Where no setting says so, a run's first evaluation or save comes at a round step.
    is_round = position.step % 250 == 0 and len(str(position.step).rstrip("0")) <= 2
    return is_round or any(_reaches_a_multiple(position, period) for period in periods)


def _may_be_due(position: Position, steps: Sequence[int | None]) -> bool:
    known = sorted({step for step in steps if step is not None})
    if position.step is None or len(known) < _ENOUGH_FOR_A_SCHEDULE:
        return True
    earlier = [step for step in known if step < position.step]
    spacing = min(later - step for step, later in pairwise(known))
    return not earlier or position.step + position.stride - earlier[-1] > 0.9 * spacing
