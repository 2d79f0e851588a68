"""What happened to a simulated job."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from flopledger.simulator.arrays import Floats, Ints
from flopledger.simulator.cluster import Cluster
from flopledger.simulator.conditions import NEVER_S, Planted
from flopledger.simulator.job import Job
from flopledger.simulator.launch import Launch
from flopledger.simulator.scheduler import Scheduler


class Phase(NamedTuple):
    entry: str
    start_s: float
    end_s: float
    step: int = 0


class Failure(NamedTuple):
    planted: Planted
    state: str
    hangs: bool
    """Whether the other ranks wait for the watchdog."""
    xid: int | None = None


@dataclass(eq=False)
class Attempt:
    launch: Launch
    hosts: Ints
    submit_s: float
    start_s: float
    end_s: float
    step_ends_s: Floats
    phases: list[Phase]
    """All but the steps, in order."""
    failure: Failure | None

    @property
    def state(self) -> str:
        return self.failure.state if self.failure else "COMPLETED"

    @property
    def stopped_s(self) -> float:
        """When the last step, or the checkpoint after it, was done."""
        return next(p.start_s for p in self.phases if p.entry in ("stall", "idle", "teardown"))

    @cached_property
    def step_starts_s(self) -> Floats:
        return self.step_ends_s - self.launch.seconds()

    @property
    def has_traced_hang(self) -> bool:
        traced, step = self.launch.job.traced, self.launch.last_step + 1
        hangs = self.failure is not None and self.failure.hangs
        return hangs and (traced is None or any(step in span for span in traced))

    @cached_property
    def batches(self) -> list[tuple[float, float]]:
        """The span of each batch of traced steps, and last that of a hung step."""
        places = (steps - self.launch.first_step for steps in self.launch.traced)
        spans = [(self.step_starts_s[own[0]], self.step_ends_s[own[-1]]) for own in places]
        return spans + [(self.stopped_s, self.end_s)] * self.has_traced_hang

    def batch(self, number: int) -> pl.DataFrame:
        """Its finished operations."""
        if number == len(self.launch.traced):
            return self.hung_step().filter(pl.col("end_s") < self.stopped_s + NEVER_S)
        steps = self.launch.traced[number]
        return self.launch.operations(steps, self.step_starts_s[steps - self.launch.first_step])

    def operations(self) -> Iterator[pl.DataFrame]:
        return map(self.batch, range(len(self.batches)))

    def hung_step(self) -> pl.DataFrame:
        """What never starts or ends does so NEVER_S late."""
        assert self.failure
        steps, began_s = np.array([self.launch.last_step + 1]), np.array([self.stopped_s])
        return self.launch.operations(steps, began_s, self.failure.planted)


@dataclass(eq=False)
class Run:
    job: Job
    scheduler: Scheduler
    attempts: list[Attempt]

    @property
    def cluster(self) -> Cluster:
        return self.scheduler.cluster

    @cached_property
    def diverged_at(self) -> int | None:
        return min((f.step for f in self.job.faults if f.kind == "diverged"), default=None)

    def first_run_of(self, step: int) -> tuple[Attempt, float] | None:
        """The attempt that first finished a step, and when that step began."""
        for attempt in self.attempts:
            if attempt.launch.first_step <= step <= attempt.launch.last_step:
                return attempt, float(attempt.step_starts_s[step - attempt.launch.first_step])
        return None

    @cached_property
    def silences(self) -> list[tuple[Attempt, float, float]]:
        """When the attempt's hosts sent nothing."""
        gaps = (fault for fault in self.job.faults if fault.kind == "telemetry_gap")
        found = ((self.first_run_of(fault.step), fault.amount) for fault in gaps)
        return [(at[0], at[1], min(at[1] + length_s, at[0].end_s)) for at, length_s in found if at]
