"""A job to simulate."""

import math
from dataclasses import dataclass, field

from flopledger.simulator.cluster import H100, Hardware
from flopledger.simulator.faults import Fault
from flopledger.simulator.layout import Layout
from flopledger.simulator.models import SEQ_LEN, Model, model_for

# The share of the peak that a GPU reaches while it computes.
KERNEL_EFFICIENCY = 0.5


@dataclass(frozen=True)
class Job:
    layout: Layout = field(default_factory=Layout)
    steps: int = 30
    faults: tuple[Fault, ...] = ()
    seed: int = 0
    hardware: Hardware = H100
    step_s: float = 4.0
    """What to aim for; microbatches are whole sequences."""
    noise: float = 1.0
    """A multiple of the measured noise."""
    traced: tuple[range, ...] | None = None
    """The steps whose operations are simulated and written; all if None."""
    checkpoint_every: int | None = None
    restarts: int = 20
    job_id: int = 1000
    name: str = "simulated"
    user: str = "user01"
    team: str = "simulated"
    submit_s: float = 1_790_000_000
    queue_s: float = 240
    startup_s: float = 95
    warm_up_s: float = 0
    restore_s: float = 24
    checkpoint_s: float = 31
    teardown_s: float = 12
    timeout_s: float = 600

    def __post_init__(self) -> None:
        if self.steps < 1 and [fault.kind for fault in self.faults] != ["idle_gpus"]:
            raise ValueError("a job with no steps can only hold its GPUs: plant idle_gpus alone")
        if not 0 <= self.noise < math.inf:
            raise ValueError(f"noise is {self.noise}, not a multiple of the measured noise")
        for fault in self.faults:
            if reason := self._obstacle(fault):
                raise ValueError(f"{fault.kind} cannot be planted: {reason}")

    @property
    def model(self) -> Model:
        return model_for(self.layout)

    @property
    def hosts(self) -> int:
        return -(-self.layout.ranks // self.hardware.gpus_per_host)

    @property
    def sequence_s(self) -> float:
        """One rank's compute for one sequence, forward and backward."""
        flops = SEQ_LEN * self.model.flops_per_token / self.layout.replica_ranks
        return flops / (self.hardware.peak_flops * KERNEL_EFFICIENCY)

    @property
    def microbatch_size(self) -> int:
        return max(round(self.step_s / self._slots / self.sequence_s), 1)

    @property
    def global_batch(self) -> int:
        return self.microbatch_size * self.layout.microbatches * self.layout.data

    @property
    def compute_step_s(self) -> float:
        """A step without communication, noise or faults."""
        return self._slots * self.microbatch_size * self.sequence_s

    @property
    def _slots(self) -> int:
        return self.layout.microbatches + self.layout.pipeline - 1

    def _obstacle(self, fault: Fault) -> str | None:
        layout = self.layout
        if fault.rank is not None and not 0 <= fault.rank < layout.ranks:
            return f"rank {fault.rank} is not among the job's {layout.ranks}"
        if fault.step > max(self.steps, 1):
            return f"step {fault.step} is past the job's {self.steps}"
        if fault.kind == "stage_imbalance" and layout.pipeline == 1:
            return "the job has no pipeline"
        if fault.kind == "stage_imbalance" and not fault.amount < layout.pipeline - 1:
            return "the other stages would be left with no work"
        if fault.kind == "expert_imbalance" and not fault.amount < layout.expert - 1:
            return f"it needs expert groups of more than {fault.amount + 1:g} ranks"
        if fault.kind == "placement":
            if fault.step > 1 or fault.last_step:
                return "it holds for a whole attempt, and takes no steps"
            if max(layout.tensor, layout.expert) == 1:
                return "the job has no tensor or expert groups"
            if self.hosts <= self.hardware.hosts_per_domain:
                return "the job fits in one NVLink domain"
        return None
