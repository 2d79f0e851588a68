"""Days of a fleet on two providers: many users' jobs, hardware that fails, planted incidents."""

from collections import deque
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from flopledger.simulator.arrays import generator
from flopledger.simulator.cluster import H100, Cluster
from flopledger.simulator.faults import SLOWING, Fault
from flopledger.simulator.history import History
from flopledger.simulator.job import Job
from flopledger.simulator.kinds import KINDS
from flopledger.simulator.lifecycle import simulate
from flopledger.simulator.recording import Recording
from flopledger.simulator.run import Run
from flopledger.simulator.scenarios import LAYOUTS, layouts_for, named_layout
from flopledger.simulator.scheduler import Scheduler

DAY_S = 86_400
SPARSE = Recording(
    ("inspector", "flight_recorder", "events", "dcgm", "kernel_log", "inventory"),
    lost_share=0.01,
    skew_s=0.005,
    scrape_s=7200,
    log_every=10,
)


class _Provider(NamedTuple):
    name: str
    share: float
    failures_per_host_day: float
    is_troubled: bool
    """It has a lemon node, and a shell that someone forgot."""


# The rates are those of Meta's two research clusters: 2.34 and 6.50 in 1,000 node-days.
_PROVIDERS = (_Provider("a", 5 / 8, 2.34e-3, False), _Provider("b", 3 / 8, 6.5e-3, True))
_TEAMS = ("pretraining", "post-training", "multimodal", "research", "evals", "safety")
_USERS_IN_A_TEAM = 6
_LARGEST_SHARE = 0.45
_SPARE_SHARE = 0.02
_MEDIAN_HOURS = 5
_MOST_GPUS_TRACED = 64
_LEAST_HOURS_PLANTED = 2
_WINDOW_STEPS = 30
_HEALTHY_TRACED = 0.04
_PLANTED = tuple(kind for kind in KINDS if kind not in ("gpu_fault", "lemon_node"))
_SEEN_IN_TRACES = (*(kind for kind in SLOWING if kind != "slowdown"), "hang")
_SIZES = {"slow_rank": 0.3, "drift": 0.4, "slow_link": 6, "idle_gpus": 7200}


def fleet(
    seed: int = 0, gpus: int = 4096, days: float = 7, end_s: float = 1_790_000_000
) -> History:
    """On each provider, each kind of incident is planted once, as far as there are jobs for it."""
    start_s, runs = end_s - days * DAY_S, []
    hosts = gpus // H100.gpus_per_host
    if hosts < 4 or gpus % H100.gpus_per_host:
        raise ValueError(f"a fleet needs 32 GPUs or more, in hosts of {H100.gpus_per_host}")
    first = min(round(hosts * _PROVIDERS[0].share), hosts - 2)
    for number, (provider, own) in enumerate(zip(_PROVIDERS, (first, hosts - first), strict=True)):
        runs += _Workload(seed, provider, own, 1_000_000 * (number + 1), start_s, end_s).runs()
    return History(sorted(runs, key=lambda run: run.attempts[0].start_s), start_s, end_s)


class _Workload:
    """One provider's queue, which is never empty for long."""

    def __init__(
        self,
        seed: int,
        provider: _Provider,
        hosts: int,
        first_id: int,
        start_s: float,
        end_s: float,
    ) -> None:
        self._provider, self._next_id = provider, first_id
        self._start_s, self._end_s = start_s, end_s
        self._chance = chance = generator(seed, "fleet", provider.name)
        name = provider.name
        cluster = Cluster(hosts, H100, f"site-{name}", f"provider-{name}", f"{name}-gpu-")
        spares = max(round(hosts * _SPARE_SHARE), 1)
        self._scheduler = Scheduler(cluster, spares)
        self._lemon = int(chance.integers(hosts - spares)) if provider.is_troubled else None
        largest = max(cluster.gpus * _LARGEST_SHARE, 8)
        self._sizes = 2 ** np.arange(3, int(np.log2(largest)) + 1)
        times_s = np.sort(chance.uniform(start_s, start_s + 0.8 * (end_s - start_s), len(_PLANTED)))
        self._due = deque(zip(times_s.tolist(), chance.permutation(_PLANTED).tolist(), strict=True))

    def runs(self) -> list[Run]:
        runs, now_s = [], self._start_s
        while now_s < self._end_s:
            kind = self._due.popleft()[1] if self._due and self._due[0][0] <= now_s else None
            job = self._job(kind)
            # Small jobs fill the gaps, and the queue moves on when the next host comes free.
            start_s, hosts = self._scheduler.offer(job.hosts, now_s + job.queue_s)
            waited_s = self._chance.exponential(300 * job.hosts**0.5)
            job = replace(job, submit_s=max(start_s - job.queue_s - waited_s, self._start_s))
            if start_s < self._end_s:
                job = self._with_failures(job, hosts.tolist())
                runs.append(simulate(job, self._scheduler, (start_s, hosts)))
            now_s = start_s - job.queue_s + 1
        return runs

    def _job(self, kind: str | None) -> Job:
        chance, sizes = self._chance, self._sizes
        weights = sizes**-0.35
        gpus = int(chance.choice(sizes, p=weights / weights.sum()))
        hours = float(chance.lognormal(np.log(_MEDIAN_HOURS), 0.7)) * (gpus / 64) ** 0.15
        hours = min(hours, (self._end_s - self._start_s) / 3600 / 4)
        if kind:
            gpus = int(min(chance.choice((32, _MOST_GPUS_TRACED)), sizes[-1]))
            hours = min(max(hours, _LEAST_HOURS_PLANTED), 2 * _MEDIAN_HOURS)
        names = [name for name in layouts_for(kind) if gpus % LAYOUTS[name].replica_ranks == 0]
        team = int(chance.choice(len(_TEAMS), p=_team_odds(gpus)))
        self._next_id += 1
        job = Job(
            named_layout(str(chance.choice(names)), gpus),
            seed=int(chance.integers(2**31)),
            step_s=float(chance.uniform(8, 20)),
            job_id=self._next_id,
            name=f"{_TEAMS[team]}-{self._next_id % 1000}",
            user=f"user{team * _USERS_IN_A_TEAM + chance.integers(_USERS_IN_A_TEAM) + 1:02}",
            team=_TEAMS[team],
            queue_s=float(chance.integers(30, 240)),
            startup_s=float(chance.uniform(60, 180)) + gpus / 8,
            warm_up_s=float(chance.uniform(10, 60)),
            restore_s=float(chance.uniform(20, 90)),
            checkpoint_s=float(chance.uniform(15, 70)),
        )
        steps = max(round(hours * 3600 / job.compute_step_s, -1), 4 * _WINDOW_STEPS)
        every = max(round(chance.choice((0.25, 0.5, 1, 2)) * 3600 / job.compute_step_s, -1), 10)
        job = replace(job, steps=int(steps), checkpoint_every=int(every), traced=())
        if kind and not (kind == "placement" and job.hosts == 1):
            return self._with_incident(job, kind)
        if gpus <= _MOST_GPUS_TRACED and chance.random() < _HEALTHY_TRACED:
            return replace(job, traced=(_window(job.steps // 2),))
        return job

    def _with_incident(self, job: Job, kind: str) -> Job:
        if kind == "idle_gpus" and self._provider.is_troubled:
            return replace(job, steps=0, faults=(Fault(kind, _SIZES[kind]),), name="bash")
        step = int(job.steps * self._chance.uniform(0.3, 0.6))
        fault, traced = Fault(kind, _SIZES.get(kind), step=step), [_window(step)]
        if kind in ("placement", "stage_imbalance", "sequence_imbalance", "expert_imbalance"):
            fault = replace(fault, step=1)
        elif kind == "hang":
            traced = [range(step - _WINDOW_STEPS, step + 1)]
        elif kind == "drift":
            traced += map(_window, ((step + job.steps) // 2, job.steps - _WINDOW_STEPS))
        elif kind in SLOWING:
            # It passes, so that there is a recovery to see too.
            last = step + (job.steps - step) * 2 // 3
            fault = replace(fault, last_step=last)
            traced += map(_window, (step - _WINDOW_STEPS, last - _WINDOW_STEPS // 2))
        return replace(
            job, faults=(fault,), traced=tuple(traced) if kind in _SEEN_IN_TRACES else ()
        )

    def _with_failures(self, job: Job, hosts: list[int]) -> Job:
        chance, faults = self._chance, list(job.faults)
        host_days = job.hosts * job.steps * job.compute_step_s / DAY_S
        for _ in range(chance.poisson(host_days * self._provider.failures_per_host_day)):
            faults.append(Fault("gpu_fault", step=int(chance.integers(2, job.steps))))
        if self._lemon in hosts and not job.faults and chance.random() < 0.6:
            rank = hosts.index(self._lemon) * H100.gpus_per_host
            faults.append(Fault("lemon_node", 1, rank, int(chance.integers(2, job.steps))))
        return replace(job, faults=tuple(faults))


def _window(first_step: int) -> range:
    return range(first_step, first_step + _WINDOW_STEPS)


def _team_odds(gpus: int) -> list[float]:
    """The earlier teams run the larger jobs."""
    odds = (gpus / 48) ** -(np.arange(len(_TEAMS)) / 3)
    return list(odds / odds.sum())
