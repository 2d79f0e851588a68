"""What was planted and what it cost, to hold a report against. No input file carries it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from flopledger.simulator.arrays import Floats, Ints
from flopledger.simulator.conditions import Planted
from flopledger.simulator.faults import STRAGGLERS
from flopledger.simulator.history import History
from flopledger.simulator.run import Attempt, Run


@dataclass(frozen=True)
class Incident:
    kind: str
    job_id: str
    attempt: int
    start_s: float
    end_s: float
    size: float | None = None
    slowdown: float | None = None
    """While it lasted: step time over that of the same steps and noise without it."""
    ranks: list[int] = field(default_factory=list)
    """Those at fault, and their `hosts` and `gpus`. Empty where no rank is."""
    hosts: list[str] = field(default_factory=list)
    gpus: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Truth:
    job_id: str
    layout: str
    gpus: int
    state: str
    attempts: int
    start_s: float
    end_s: float
    steps: int
    repeated_steps: int
    ledger: dict[str, float]
    """GPU-seconds."""
    slowdown: float | None
    """The time of all steps over that of the same steps and noise without any fault."""
    slowdown_with_noise: float | None
    """The same over steps with neither faults nor noise."""
    incidents: list[Incident]


def truth_of(run: Run) -> Truth:
    launches = [attempt.launch for attempt in run.attempts]
    steps = np.concatenate([launch.steps for launch in launches])
    seconds = sum(float(launch.seconds().sum()) for launch in launches)
    healthy_s = sum(float(launch.seconds(lambda one: True).sum()) for launch in launches)
    noiseless_s = sum(launch.noiseless_step_s * len(launch.steps) for launch in launches)
    return Truth(
        job_id=str(run.job.job_id),
        layout=str(run.job.layout),
        gpus=run.job.layout.ranks,
        state=run.attempts[-1].state,
        attempts=len(run.attempts),
        start_s=run.attempts[0].start_s,
        end_s=run.attempts[-1].end_s,
        steps=len(steps),
        repeated_steps=len(steps) - len(np.unique(steps)),
        ledger={entry: s * run.job.layout.ranks for entry, s in _ledger_s(run).items() if s > 0},
        slowdown=seconds / healthy_s if seconds else None,
        slowdown_with_noise=seconds / noiseless_s if seconds else None,
        incidents=sorted(_incidents(run), key=lambda incident: incident.start_s),
    )


def incidents_of(history: History) -> list[Incident]:
    """Those that began before the history's end. They may last beyond it."""
    found = (one for run in history.runs for one in _incidents(run) if one.start_s < history.end_s)
    return sorted(found, key=lambda incident: incident.start_s)


def document(history: History) -> dict[str, Any]:
    """As JSON. A job that is still running at the end has no ledger yet."""
    ended = (run for run in history.runs if run.attempts[-1].end_s < history.end_s)
    jobs = [vars(truth_of(run)) for run in ended]
    return {
        "start_s": history.start_s,
        "end_s": history.end_s,
        "jobs": [{key: value for key, value in job.items() if key != "incidents"} for job in jobs],
        "incidents": list(map(asdict, incidents_of(history))),
    }


def _ledger_s(run: Run) -> dict[str, float]:
    ledger: dict[str, float] = defaultdict(float)
    for attempt in run.attempts:
        launch = attempt.launch
        for phase in attempt.phases:
            ledger[phase.entry.replace("warm_up", "startup")] += phase.end_s - phase.start_s
        saves = [phase.step for phase in attempt.phases if phase.entry == "checkpoint"]
        kept = launch.steps <= (max(saves, default=0) if attempt.failure else launch.last_step)
        if run.diverged_at:
            kept &= launch.steps < run.diverged_at
        all_s = launch.seconds()
        paced_s = launch.seconds(lambda one: one.fault.kind in STRAGGLERS)
        fed_s = launch.seconds(lambda one: one.fault.kind in (*STRAGGLERS, "data_stall"))
        ledger["lost_work"] += float(all_s[~kept].sum())
        ledger["straggler"] += float((all_s - paced_s)[kept].sum())
        ledger["data_wait"] += float((paced_s - fed_s)[kept].sum())
        ledger["productive"] += float(fed_s[kept].sum())
    return ledger


def _incidents(run: Run) -> Iterator[Incident]:
    job_id = str(run.job.job_id)
    for number, attempt in enumerate(run.attempts, 1):
        for planted in attempt.launch.planted:
            yield from _slowing(attempt, planted)
        if failure := attempt.failure:
            kind = failure.planted.fault.kind
            blames = failure.hangs or failure.xid
            culprits = _culprits(attempt, failure.planted.ranks) if blames else ()
            span = (attempt.stopped_s, attempt.end_s)
            yield Incident(kind, job_id, number, *span, None, None, *culprits)
        elif any(fault.kind == "idle_gpus" for fault in run.job.faults):
            yield Incident("idle_gpus", job_id, number, attempt.stopped_s, attempt.end_s)
    if run.diverged_at and (first := run.first_run_of(run.diverged_at)):
        attempt, start_s = first
        yield Incident("diverged", job_id, attempt.launch.attempt, start_s, run.attempts[-1].end_s)
    for attempt, start_s, end_s in run.silences:
        hosts = [run.cluster.host_names[host] for host in attempt.hosts]
        yield Incident("telemetry_gap", job_id, attempt.launch.attempt, start_s, end_s, hosts=hosts)


def _slowing(attempt: Attempt, planted: Planted) -> Iterator[Incident]:
    launch, fault = attempt.launch, planted.fault
    during = (launch.steps >= fault.step) & (launch.steps <= (fault.last_step or launch.last_step))
    if not during.any():
        return
    without_s: Floats = launch.seconds(lambda one: one is planted)
    yield Incident(
        fault.kind,
        str(launch.job.job_id),
        launch.attempt,
        float(attempt.step_starts_s[during][0]),
        float(attempt.step_ends_s[during][-1]),
        fault.amount,
        float(launch.seconds()[during].sum() / without_s[during].sum()),
        *(_culprits(attempt, planted.ranks) if fault.kind in STRAGGLERS else ()),
    )


def _culprits(attempt: Attempt, ranks: Ints) -> tuple[list[int], list[str], list[str]]:
    seats = attempt.launch.seats
    hosts = [seats.cluster.host_names[host] for host in np.unique(seats.hosts[ranks])]
    return ranks.tolist(), hosts, [seats.cluster.gpu_uuid(gpu) for gpu in seats.gpus[ranks]]
