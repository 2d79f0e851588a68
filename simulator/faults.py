"""What can be planted in a job."""

import math
from dataclasses import dataclass

import numpy as np

from flopledger.simulator.arrays import Floats, Ints
from flopledger.simulator.kinds import KINDS

STRAGGLERS = ("slow_rank", "pauses", "slow_link", "drift")
IMBALANCES = ("stage_imbalance", "sequence_imbalance", "expert_imbalance")
SLOWING = (*STRAGGLERS, *IMBALANCES, "data_stall", "placement", "slowdown")
FATAL = ("hang", "gpu_fault", "lemon_node", "crash_loop", "preemption")
SCOPES = ("rank", "host", "rack", "job")


@dataclass(frozen=True)
class Fault:
    kind: str
    size: float | None = None
    """See KINDS."""
    rank: int | None = None
    """Drawn from the seed if None. For `stage_imbalance`, a rank of the stage; the last if None."""
    step: int = 1
    """The first step that it touches."""
    last_step: int | None = None
    scope: str = "rank"
    """A straggler's reach: `rank` alone, or all that share its `host`, `rack` or `job`."""
    attempt: int = 1
    """The first attempt that it touches. Slow hardware then stays where it is; pauses follow."""

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise ValueError(f"{self.kind!r} is no fault; the kinds are {', '.join(KINDS)}")
        if self.scope not in SCOPES:
            raise ValueError(f"scope is {self.scope!r}, not one of {', '.join(SCOPES)}")
        if not (math.isfinite(self.amount) and self.amount > 0):
            raise ValueError(f"the size of {self.kind} is {self.size}, and must be above 0")
        if self.step < 1 or self.attempt < 1:
            raise ValueError(f"the step and attempt of {self.kind} count from 1")
        if self.last_step is not None and self.last_step < self.step:
            raise ValueError(f"{self.kind} ends at step {self.last_step}, before it begins")

    @property
    def amount(self) -> float:
        return KINDS[self.kind].size if self.size is None else self.size

    def size_at(self, steps: Ints, job_steps: int) -> Floats:
        last = self.last_step or job_steps
        grown = (steps - self.step) / max(last - self.step, 1) if self.kind == "drift" else 1.0
        return np.where((steps >= self.step) & (steps <= last), self.amount * grown, 0.0)
