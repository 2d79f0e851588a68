"""Jobs that are running at a given moment, each with a different thing already wrong."""

import math
from dataclasses import replace

from flopledger.simulator.cluster import Cluster
from flopledger.simulator.faults import Fault
from flopledger.simulator.history import History
from flopledger.simulator.job import Job
from flopledger.simulator.lifecycle import simulate
from flopledger.simulator.recording import Recording
from flopledger.simulator.scenarios import named_layout
from flopledger.simulator.scheduler import Scheduler

LIVE = Recording(("inspector", "trainer_log", "events", "dcgm", "kernel_log"), scrape_s=15)
_HEAD_START_S = 600
_TRACED_HEAD_START_S = 240
_STARTUP_S = 60
_STEP_S = 6
# Layout, GPUs, fault, its size, and how many seconds before the moment it began.
_JOBS = (
    ("tp", 32, "slow_rank", 0.3, _HEAD_START_S),
    ("tp", 32, "slow_link", 6, _HEAD_START_S),
    ("pp", 16, "stage_imbalance", 0.4, _HEAD_START_S),
    ("fsdp", 16, None, None, 0),
    ("dp", 16, "hang", None, 200),
    ("dp", 16, "gpu_fault", None, 200),
    ("ddp", 8, "diverged", None, 300),
)


def showcase(now_s: float, seed: int = 0, length_s: float = 3600) -> History:
    cluster = Cluster(sum(gpus for _, gpus, *_ in _JOBS) // 8 + 1, name="live", host_prefix="live-")
    scheduler, runs = Scheduler(cluster, spares=1), []
    submit_s = math.floor(now_s) - _HEAD_START_S - _STARTUP_S
    for number, (layout, gpus, kind, size, ago_s) in enumerate(_JOBS):
        job = Job(
            named_layout(layout, gpus),
            steps=1,
            seed=seed * len(_JOBS) + number,
            step_s=_STEP_S,
            checkpoint_every=50,
            # A second showcase in one store must not continue the first one's jobs.
            job_id=submit_s % 10**7 * 10 + number,
            name=kind or "healthy",
            user=f"user{number + 1:02}",
            submit_s=submit_s,
            queue_s=0,
            startup_s=_STARTUP_S,
            checkpoint_s=8,
        )
        step_s = float(simulate(job).attempts[0].launch.seconds()[0])
        steps = math.ceil((_HEAD_START_S + length_s) / step_s)
        step = int((_HEAD_START_S - ago_s) / step_s) + 1
        # A slowed job is fewer steps along by then.
        traced = range(int((_HEAD_START_S - _TRACED_HEAD_START_S) / step_s / 1.4), steps + 1)
        faults = (Fault(kind, size, step=step),) if kind else ()
        job = replace(job, steps=steps, faults=faults, traced=(traced,))
        runs.append(simulate(job, scheduler))
    return History.of(*runs)
