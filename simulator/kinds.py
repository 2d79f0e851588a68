"""The kinds of fault. `--help` reads this, so it imports nothing heavy."""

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
    "stage_imbalance": Kind(0.3, "one stage has this share more work, which the others lose"),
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
