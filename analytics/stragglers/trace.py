"""What the verdicts are drawn from, whichever format it was read from."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from flopledger.analytics.stragglers.layout import Role
from flopledger.analytics.stragglers.robust import (
    Flags,
    Floats,
    Groups,
    Ints,
    filled,
    median,
    ratio,
)
from flopledger.core.frames import US_PER_S

_MAX_GUESS = 3


@dataclass
class Stage:
    """Ranks that run the same program."""

    members: Ints
    work_s: Floats
    """By step, slot and member: own work before each operation, or NaN."""
    wait_s: Floats
    """By step and member."""
    loads_data: Flags
    """By slot: a batch may be fetched in it."""
    holds_experts: Flags
    """By slot: it lies between a dispatch of tokens and their return."""
    updates: Flags
    """By slot: it lies between steps, where the optimizer runs."""
    mates: Groups | None = None
    """Tensor groups, whose ranks get the same data and wait for the same others."""
    replicas: list[Groups] = field(default_factory=list)
    """Each way in which the members form data-parallel groups."""
    hides_waits: bool = False
    """Some waiting is not recorded, and is counted in `work_s`."""
    hides_gathers: bool = False
    """That waiting is for other replicas, so one that is late lengthens the work of all."""
    overlaps: bool = False
    """Transfers run beside compute, so `work_s` is partly inferred."""

    @cached_property
    def usual_s(self) -> Floats:
        """By slot, a typical rank's work in a typical step."""
        return filled(median(median(self.work_s, axis=0), axis=1), 0)

    @cached_property
    def whole_s(self) -> Floats:
        """`work_s`, with each lost value guessed from the rank's mates, or its other slots."""
        work_s = self.work_s
        own_s = filled(median(work_s, axis=0), self.usual_s[:, None])
        relative = ratio(work_s, own_s)
        is_long = self.usual_s >= self.usual_s.mean() / 4
        guesses = [median(relative[:, is_long], axis=1)[:, None], 1]
        if self.mates is not None:
            guesses.insert(0, median(self.mates.split(relative), axis=-1)[..., self.mates.of])
        guess = filled(relative, *guesses).clip(0, _MAX_GUESS)
        return filled(work_s, own_s * guess).astype(np.float32)


@dataclass
class Link:
    """The transfers of one kind of group in one stage."""

    role: Role
    op: str
    stage: int
    groups: list[Ints]
    """The processes of each."""
    transfer_s: Floats
    """By step and group."""
    size_bytes: Floats
    """Likewise; 0 if unknown."""
    operations: int
    is_whole: Flags
    """By group: every member has records, so waiting is not mistaken for transfer."""
    exposed_share: float = 1.0
    """Of its transfers, the part that no compute runs beside."""


@dataclass(frozen=True)
class World:
    """The job as it was, or as it might have been."""

    work_s: tuple[Floats, ...]
    """By stage."""
    link_factors: tuple[Floats | float, ...]
    """By link: what its transfers are multiplied by."""

    def with_work(self, changed: dict[int, Floats]) -> "World":
        return replace(self, work_s=tuple(changed.get(s, w) for s, w in enumerate(self.work_s)))


Saving = Callable[[World, World], Floats]
"""By step, how much sooner it ends in the second world than in the first."""


@dataclass
class Trace:
    processes: pl.DataFrame
    """`process`, `host`, `pid`, `rank`, `gpu_index`, `stage`, `replica` and the groups."""
    stages: list[Stage]
    links: list[Link]
    steps: Ints
    """Their numbers, which skip what was not sampled or not regular."""
    step_s: Floats
    end_us: Ints | None
    """When each step ended, in a trace with dates."""
    saving: Saving
    shows_pipeline: bool
    """Its stages' waits for one another are recorded."""
    is_exact: bool = True
    """Savings come from a replay of every operation, which matched the real step times."""
    trusts_clocks: bool = False
    records_all: bool = True
    """Its source leaves out no kind of operation, as the Inspector's early versions do."""
    ideal_slowdown: float | None = None
    notes: list[str] = field(default_factory=list)

    @cached_property
    def world(self) -> World:
        return World(tuple(stage.whole_s for stage in self.stages), (1.0,) * len(self.links))

    @property
    def ends_us(self) -> Ints:
        assert self.end_us is not None
        return self.end_us

    @property
    def starts_us(self) -> Ints:
        return self.ends_us - np.round(self.step_s * US_PER_S).astype(np.int64)

    @cached_property
    def hosts(self) -> NDArray[Any]:
        return self.processes["host"].to_numpy()

    @cached_property
    def seats(self) -> Ints:
        """Each process's GPU, or else its place on its host: launchers deal them out in order."""
        seat = pl.coalesce("gpu_index", pl.int_range(pl.len()).over("host"))
        return self.processes.select(seat).to_series().to_numpy()

    @property
    def is_blind(self) -> bool:
        """Unrecorded waiting looks like work, and no tensor group tells the two apart."""
        return any(stage.hides_waits and stage.mates is None for stage in self.stages)

    @cached_property
    def usual_step_s(self) -> float:
        return float(median(self.step_s))
