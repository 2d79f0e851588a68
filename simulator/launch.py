"""One launch of the trainer: how long its steps take, with and without each fault."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
import polars as pl

from flopledger.simulator.arrays import Floats, Ints, generator
from flopledger.simulator.cluster import Seats
from flopledger.simulator.conditions import Conditions, Planted
from flopledger.simulator.job import Job
from flopledger.simulator.operations import Operation, to_frame
from flopledger.simulator.schedule import run_steps

_RANK_STEPS_AT_ONCE = 2**15
_MAX_STEPS_AT_ONCE = 64
_STAND_INS = 32
_NEAREST = 4


@dataclass(frozen=True, eq=False)
class Launch:
    job: Job
    attempt: int
    plain_seats: Seats
    first_step: int
    last_step: int
    planted: tuple[Planted, ...]

    @cached_property
    def steps(self) -> Ints:
        return np.arange(self.first_step, self.last_step + 1)

    @cached_property
    def seats(self) -> Seats:
        misplaced = any(one.fault.kind == "placement" for one in self.planted)
        return self.plain_seats.interleaved() if misplaced else self.plain_seats

    @cached_property
    def traced(self) -> list[Ints]:
        """The steps whose operations are written, in the batches in which they are run."""
        at_once = min(max(_RANK_STEPS_AT_ONCE // self.job.layout.ranks, 1), _MAX_STEPS_AT_ONCE)
        steps = self.steps[self._is_traced]
        runs = np.split(steps, np.flatnonzero(np.diff(steps) > 1) + 1)
        return [run[i : i + at_once] for run in runs for i in range(0, len(run), at_once)]

    def seconds(self, without: Callable[[Planted], bool] = lambda one: False) -> Floats:
        """Of each step. The noise is the same whichever faults are left out."""
        kept = tuple(one for one in self.planted if not without(one))
        if kept not in self._timings:
            seconds = np.empty(len(self.steps))
            for steps in self.traced:
                seconds[steps - self.first_step] = self._run(steps, kept)
            for steps in self._untraced_stretches():
                stand_ins, choices = self._stand_ins(steps)
                seconds[steps - self.first_step] = self._run(stand_ins, kept)[choices]
            self._timings[kept] = seconds
        return self._timings[kept]

    @cached_property
    def noiseless_step_s(self) -> float:
        job, steps = replace(self.job, noise=0), np.array([self.first_step])
        return float(run_steps(job, Conditions(job, self.plain_seats, 0, steps, ()))[0])

    def operations(self, steps: Ints, began_s: Floats, *also: Planted) -> pl.DataFrame:
        """For a batch of `traced`, or for the step in which `also` stops a rank."""
        record: list[Operation] = []
        self._run(steps, self.planted + also, record)
        return to_frame(record, began_s, steps - self.first_step)

    @cached_property
    def _timings(self) -> dict[tuple[Planted, ...], Floats]:
        return {}

    @cached_property
    def _is_traced(self) -> np.ndarray:
        traced = np.full(len(self.steps), self.job.traced is None)
        for span in self.job.traced or ():
            traced |= (self.steps >= span.start) & (self.steps < span.stop)
        return traced

    def _run(
        self, steps: Ints, planted: tuple[Planted, ...], record: list[Operation] | None = None
    ) -> Floats:
        conditions = Conditions(self.job, self.plain_seats, self.attempt, steps, planted)
        return run_steps(self.job, conditions, record)

    def _untraced_stretches(self) -> list[Ints]:
        """Cut wherever a fault begins or ends."""
        faults = [one.fault for one in self.planted]
        cuts = {0, self.last_step + 1, *(fault.step for fault in faults)}
        cuts |= {fault.last_step + 1 for fault in faults if fault.last_step}
        steps = self.steps[~self._is_traced]
        stretches = (steps[(steps >= a) & (steps < b)] for a, b in pairwise(sorted(cuts)))
        return [stretch for stretch in stretches if len(stretch)]

    def _stand_ins(self, steps: Ints) -> tuple[Ints, Ints]:
        """A long stretch takes its times from a few steps, each step from one of the nearest."""
        if len(steps) <= _STAND_INS:
            return steps, np.arange(len(steps))
        chance = generator(self.job.seed, self.attempt, int(steps[0]), "stand-ins")
        nearest = np.arange(len(steps)) * _STAND_INS // len(steps)
        drifting = any(one.fault.kind == "drift" for one in self.planted)
        spread = _NEAREST if drifting else _STAND_INS
        choices = nearest // spread * spread + chance.integers(spread, size=len(steps))
        return steps[np.linspace(0, len(steps) - 1, _STAND_INS).astype(np.int64)], choices
