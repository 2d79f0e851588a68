"""What can be planted in a job."""

import math
from dataclasses import dataclass
from typing import NamedTuple


class Kind(NamedTuple):
    size: float
    """The default."""
    meaning: str


KINDS = {
    "slow_rank": Kind(0.2, "one GPU's compute takes this share longer"),
    "pauses": Kind(0.3, "one process stops for this share of a step, in three steps of ten"),
    "slow_link": Kind(3, "transfers through one NIC take this share longer"),
    "drift": Kind(0.2, "one GPU slows steadily, until its compute takes this share longer"),
    "stage_imbalance": Kind(0.3, "one stage has this share more work"),
    "sequence_imbalance": Kind(0.2, "the standard deviation of a microbatch's log cost"),
    "expert_imbalance": Kind(0.5, "one rank of each expert group gets this share more tokens"),
    "data_stall": Kind(0.5, "loaders wait up to this share of a step, in three steps of ten"),
    "placement": Kind(1, "tensor and expert groups are split over two NVLink domains"),
    "slowdown": Kind(0.2, "every GPU's compute takes this share longer"),
    "hang": Kind(1, "one process stops, and the others wait until the watchdog ends the job"),
    "gpu_fault": Kind(1, "a GPU falls off the bus, and its host is replaced"),
    "lemon_node": Kind(3, "one host fails this many times, and is put back each time"),
    "crash_loop": Kind(4, "this many attempts in a row run out of memory"),
    "preemption": Kind(1, "the scheduler takes the GPUs away, and requeues the job"),
    "diverged": Kind(1, "the loss becomes NaN for good"),
    "idle_gpus": Kind(1800, "the job holds its GPUs for this many seconds after its last step"),
    "telemetry_gap": Kind(900, "the job's hosts send nothing for this many seconds"),
}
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
