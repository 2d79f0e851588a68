"""What noise and faults do to each rank in a batch of steps."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from flopledger.simulator import noise
from flopledger.simulator.arrays import Floats, Ints, generator
from flopledger.simulator.cluster import Seats
from flopledger.simulator.faults import Fault
from flopledger.simulator.job import Job

NEVER_S = 1e7
"""So long a pause that it stands for a rank that has stopped."""
_SHARE_OF_STEPS = 0.3
# Not measured: the traces have no experts. Routers that balance their load stay within a few %.
_ROUTING_SD = 0.03
_LOAD_S = 0.002


@dataclass(frozen=True, eq=False)
class Planted:
    """A fault in one attempt."""

    fault: Fault
    number: int
    ranks: Ints


class Conditions:
    """Arrays are [step, rank], and `batch` is [step, replica, microbatch]."""

    def __init__(
        self, job: Job, seats: Seats, attempt: int, steps: Ints, planted: Iterable[Planted]
    ) -> None:
        self._job, self._steps = job, steps
        self._key = (job.seed, attempt, int(steps[0]), len(steps))
        layout, scale = job.layout, job.noise
        shape = (len(steps), layout.ranks)
        self.chance = chance = generator(*self._key, "noise")
        cluster = seats.cluster
        silicon = noise.GPU.factors(generator(job.seed, "silicon"), (cluster.gpus,), scale)
        self.pace = (
            silicon[seats.gpus]
            * noise.STEP.factors(chance, (len(steps), 1), scale)
            * noise.GPU_STEP.factors(chance, shape, scale)
        )
        self.batch = noise.BATCH.factors(
            chance, (len(steps), layout.data, layout.microbatches), scale
        )
        self.tokens = np.ones(shape)
        if layout.expert > 1:
            self.tokens = np.exp(chance.normal(0, _ROUTING_SD * scale, shape))
        self.link = np.ones(shape)
        self.load_s = np.full(shape, _LOAD_S)
        self.pause_s = np.zeros(shape)
        self.pause_in = np.zeros(shape, np.int64)
        """Which of the step's forward blocks holds the pause."""
        self.seats = seats
        for one in planted:
            self._plant(one)
        groups = self.tokens.reshape(len(steps), -1, layout.expert)
        self.tokens = (groups / groups.mean(axis=2, keepdims=True)).reshape(shape)

    def _plant(self, planted: Planted) -> None:
        job, layout, fault, ranks = self._job, self._job.layout, planted.fault, planted.ranks
        chance = generator(*self._key, "fault", planted.number)
        size = fault.size_at(self._steps, job.steps)[:, None]
        own = (len(self._steps), len(ranks))
        forward_blocks = layout.microbatches * layout.blocks
        match fault.kind:
            case "slow_rank" | "drift" | "slowdown":
                self.pace[:, ranks] *= 1 + size
            case "stage_imbalance":
                self.pace *= _shifted(size, ranks, layout.ranks)
            case "slow_link":
                self.link[:, ranks] *= 1 + size
            case "pauses":
                lengths_s = size * job.compute_step_s * chance.lognormal(0, 0.15, own)
                self.pause_s[:, ranks] += lengths_s * (chance.random(own) < _SHARE_OF_STEPS)
                self.pause_in[:, ranks] = chance.integers(forward_blocks, size=own)
            case "sequence_imbalance":
                sd = size[:, :, None]
                self.batch *= np.exp(sd * chance.normal(size=self.batch.shape) - sd**2 / 2)
            case "expert_imbalance":
                self.tokens *= _shifted(size, ranks, layout.ranks)
            case "data_stall":
                stalled = chance.random(size.shape) < _SHARE_OF_STEPS
                waits = chance.uniform(0.2, 1, (len(self._steps), layout.data))
                replicas = ranks % layout.stage_ranks // (layout.tensor * layout.context)
                self.load_s[:, ranks] += size * stalled * job.compute_step_s * waits[:, replicas]
            case "placement":
                self.seats = self.seats.interleaved()
            case _:  # a failure that stops these ranks
                self.pause_s[:, ranks] = NEVER_S
                self.pause_in[:, ranks] = chance.integers(forward_blocks, size=own)


def _shifted(size: Floats, ranks: Ints, count: int) -> Floats:
    """Factors that move work to `ranks` from all the others."""
    gains = np.isin(np.arange(count), ranks)
    return 1 + size * np.where(gains, 1, -len(ranks) / (count - len(ranks)))


def reach(job: Job, fault: Fault, number: int, seats: Seats) -> Ints:
    """The ranks that a fault touches."""
    layout, chance = job.layout, generator(job.seed, "where", number)
    ranks = np.arange(layout.ranks)
    stages = ranks // layout.stage_ranks
    rank = int(chance.integers(layout.ranks)) if fault.rank is None else fault.rank
    racks = seats.hosts // seats.cluster.hardware.hosts_per_rack
    match fault.kind, fault.scope:
        case "stage_imbalance", _:
            touched = stages == stages[-1 if fault.rank is None else rank]
        case "expert_imbalance", _:
            # Replicas of a stage hold the same experts, so the same one is popular in each.
            popular = chance.integers(layout.expert, size=layout.pipeline)
            touched = ranks % layout.expert == popular[stages]
        case "data_stall", _:
            touched = (stages == 0) | (stages == layout.pipeline - 1)
        case ("slowdown" | "sequence_imbalance" | "placement", _) | (_, "job"):
            touched = ranks >= 0
        case _, "rack":
            touched = racks == racks[rank]
        case _, "host":
            touched = seats.hosts == seats.hosts[rank]
        case _:
            touched = ranks == rank
    return np.flatnonzero(touched)
