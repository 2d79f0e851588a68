"""A job from submission to its last end: launches, checkpoints, failures and restarts."""

import math

import numpy as np

from flopledger.simulator.arrays import Floats, Ints
from flopledger.simulator.cluster import Cluster, Seats
from flopledger.simulator.conditions import Planted, reach
from flopledger.simulator.faults import FATAL, SLOWING
from flopledger.simulator.job import Job
from flopledger.simulator.launch import Launch
from flopledger.simulator.run import Attempt, Failure, Phase, Run
from flopledger.simulator.scheduler import Outage, Scheduler

_REPAIR_S = 6 * 3600
_REBOOT_S = 200
_CRASH_S = 15
_STEPS_BEFORE_CRASHING_AGAIN = 2
_IN_HARDWARE = ("slow_rank", "slow_link", "drift", "lemon_node")
_LEMON_XIDS = (48, 119, 74, 95)
# The attempt's state, and whether the other ranks wait for the watchdog.
_ENDINGS = {
    "hang": ("FAILED", True),
    "gpu_fault": ("NODE_FAIL", True),
    "lemon_node": ("NODE_FAIL", False),
    "crash_loop": ("FAILED", False),
    "preemption": ("PREEMPTED", False),
}


def simulate(
    job: Job, scheduler: Scheduler | None = None, offer: tuple[float, Ints] | None = None
) -> Run:
    """By default on a cluster that just fits the job, and as soon as the scheduler can."""
    if scheduler is None:
        spares = sum(fault.kind == "gpu_fault" for fault in job.faults)
        scheduler = Scheduler(Cluster(job.hosts + spares, job.hardware), spares)
    run, faults = Run(job, scheduler, []), _Faults(job)
    submit_s, saved = float(math.ceil(job.submit_s)), 0
    start_s, hosts = offer or scheduler.offer(job.hosts, submit_s + job.queue_s)
    while True:
        number = len(run.attempts) + 1
        seats = Seats.in_order(scheduler.cluster, hosts, job.layout.ranks)
        slowing, failure, last_step = faults.of_attempt(number, seats, saved)
        launch = Launch(job, number, seats, saved + 1, last_step, slowing)
        step_ends_s, phases = _timeline(launch, start_s, failure)
        end_s = phases[-1].end_s
        run.attempts.append(
            Attempt(launch, hosts, submit_s, start_s, end_s, step_ends_s, phases, failure)
        )
        scheduler.hold(hosts, end_s)
        if failure and failure.xid:
            host = int(launch.seats.hosts[failure.planted.ranks[0]])
            down_s = _REPAIR_S if failure.hangs else min(_REBOOT_S, job.queue_s)
            scheduler.take_down(Outage(host, end_s, end_s + down_s, f"GPU Xid {failure.xid}"))
        if not failure or number > job.restarts:
            return run
        saved = max((p.step for p in phases if p.entry == "checkpoint"), default=saved)
        submit_s = end_s
        start_s, hosts = scheduler.offer_again(hosts, submit_s + job.queue_s)


class _Faults:
    """Remembers which GPUs the faults are in, and how often each has ended an attempt."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._gpus: dict[int, Ints] = {}
        self._strikes = [0] * len(job.faults)

    def of_attempt(
        self, attempt: int, seats: Seats, saved: int
    ) -> tuple[tuple[Planted, ...], Failure | None, int]:
        """What slows it, what ends it, and its last finished step."""
        due = [(n, fault) for n, fault in enumerate(self._job.faults) if fault.attempt <= attempt]
        if any(fault.kind == "placement" for _, fault in due):
            seats = seats.interleaved()
        found = (Planted(fault, n, self._ranks(n, seats)) for n, fault in due)
        planted = [one for one in found if len(one.ranks)]
        slowing = tuple(one for one in planted if one.fault.kind in SLOWING)
        strikes = [
            (step, one) for one in planted if (step := self._next_strike(one, saved)) is not None
        ]
        if not strikes:
            return slowing, None, self._job.steps
        step, one = min(strikes, key=lambda strike: strike[0])
        lemon_xid = _LEMON_XIDS[self._strikes[one.number] % len(_LEMON_XIDS)]
        xids = {"gpu_fault": 79, "lemon_node": lemon_xid}
        self._strikes[one.number] += 1
        return slowing, Failure(one, *_ENDINGS[one.fault.kind], xids.get(one.fault.kind)), step - 1

    def _ranks(self, number: int, seats: Seats) -> Ints:
        fault = self._job.faults[number]
        if number in self._gpus:
            return np.flatnonzero(np.isin(seats.gpus, self._gpus[number]))
        ranks = reach(self._job, fault, number, seats)
        if fault.kind in _IN_HARDWARE:
            self._gpus[number] = seats.gpus[ranks]
        return ranks

    def _next_strike(self, planted: Planted, saved: int) -> int | None:
        fault, done = planted.fault, self._strikes[planted.number]
        times = fault.amount if fault.kind in ("lemon_node", "crash_loop") else 1
        if fault.kind not in FATAL or done >= times:
            return None
        if fault.kind == "crash_loop" and done:
            return min(saved + 1 + _STEPS_BEFORE_CRASHING_AGAIN, fault.step)
        left = (fault.last_step or self._job.steps) - fault.step
        return max(fault.step + int(left * done / math.ceil(times)), saved + 1)


def _timeline(
    launch: Launch, start_s: float, failure: Failure | None
) -> tuple[Floats, list[Phase]]:
    job, steps, phases = launch.job, launch.steps, []

    def add(entry: str, from_s: float, length_s: float, step: int = 0) -> float:
        phases.append(Phase(entry, from_s, from_s + length_s, step))
        return from_s + length_s

    idle_s = sum(fault.amount for fault in job.faults if fault.kind == "idle_gpus")
    if not job.steps:
        return np.empty(0), [Phase("idle", start_s, start_s + math.ceil(idle_s))]
    now_s = add("startup", start_s, job.startup_s)
    if launch.first_step > 1:
        now_s = add("restore", now_s, job.restore_s, launch.first_step - 1)
    if len(steps) and job.warm_up_s:
        now_s = add("warm_up", now_s, job.warm_up_s)
    saves = np.zeros(len(steps), bool)
    if job.checkpoint_every:
        saves = (steps % job.checkpoint_every == 0) | (steps == job.steps)
    lengths_s = launch.seconds() + saves * job.checkpoint_s
    ends_s = now_s + np.cumsum(lengths_s) - saves * job.checkpoint_s
    for step, end_s in zip(steps[saves].tolist(), ends_s[saves].tolist(), strict=True):
        add("checkpoint", end_s, job.checkpoint_s, step)
    now_s += float(lengths_s.sum())
    if failure:
        entry = "stall"
        length_s = job.timeout_s + job.compute_step_s if failure.hangs else _CRASH_S
    else:
        entry, length_s = "teardown", job.teardown_s + idle_s
    # Schedulers keep whole seconds.
    phases.append(Phase(entry, now_s, float(math.ceil(now_s + length_s))))
    return ends_s, phases
