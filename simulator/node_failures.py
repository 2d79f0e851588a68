"""Months of a scheduler's attempts on a fleet whose nodes fail, with or without lemons.

It has what misleads a count of failures: first-fit placement, so that neighbours share their jobs
and low numbers work harder; requeues onto the same nodes; and users whose broken sweeps fail fast.
"""

import heapq
import math
import random
from dataclasses import dataclass
from typing import NamedTuple

_DAY_S = 86_400
_SIZES, _SIZE_WEIGHTS = (1, 2, 4, 8, 16, 32), (40, 15, 15, 15, 10, 5)
_USERS = 12
_SWEEP_JOBS = 25
_REPAIR_S = 2 * 3600


@dataclass(frozen=True)
class Plan:
    seed: int
    nodes: int = 128
    days: float = 30
    failures_per_node_day: float = 0.0065
    """What Meta reports of one of its research clusters."""
    lemons: int = 0
    lemon_factor: float = 30
    """How many times as often a lemon fails."""
    traced: float = 0.0
    """The share of node failures whose record names the node."""
    failure_state: str = "NODE_FAIL"


class Attempt(NamedTuple):
    job: str
    user: str
    hosts: list[str]
    start_s: float
    end_s: float
    state: str
    failed_node: str | None


def attempts(plan: Plan) -> tuple[list[Attempt], list[str]]:
    """The attempts in order of their start, and the lemons."""
    chance = random.Random(plan.seed)
    names = [f"n{number:04}" for number in range(plan.nodes)]
    lemons = sorted(chance.sample(names, plan.lemons))
    rates = {
        name: plan.failures_per_node_day / _DAY_S * (plan.lemon_factor if name in lemons else 1)
        for name in names
    }
    bug_rates = [chance.uniform(0.02, 0.4) for _ in range(_USERS)]
    free, busy = list(names), list[tuple[float, str]]()
    ran: list[Attempt] = []
    queue: list[tuple[str, int, int, bool]] = []
    now_s = 0.0
    while now_s < plan.days * _DAY_S:
        if not queue:
            user, is_sweep = chance.randrange(_USERS), chance.random() < 0.01
            size = 1 if is_sweep else min(chance.choices(_SIZES, _SIZE_WEIGHTS)[0], plan.nodes // 2)
            count = _SWEEP_JOBS if is_sweep else 1
            queue = [(f"{len(ran)}_{n}", user, size, is_sweep) for n in range(count)]
        job, user, size, is_broken = queue.pop()
        while len(free) < size or (busy and busy[0][0] <= now_s):
            freed_s, name = heapq.heappop(busy)
            now_s = max(now_s, freed_s)
            heapq.heappush(free, name)
        hosts = [heapq.heappop(free) for _ in range(size)]
        length_s, state = chance.lognormvariate(math.log(5 * 3600), 1), "COMPLETED"
        if is_broken or chance.random() < bug_rates[user]:
            length_s, state = 40 if is_broken else length_s * chance.random() ** 3, "FAILED"
        lasts_s, culprit = min((chance.expovariate(rates[host]), host) for host in hosts)
        has_failed = lasts_s < length_s
        if has_failed:
            length_s, state = lasts_s, plan.failure_state
            queue.append((job, user, size, is_broken))
        named = culprit if has_failed and chance.random() < plan.traced else None
        ran.append(Attempt(job, f"u{user}", hosts, now_s, now_s + length_s, state, named))
        for host in hosts:
            repair_s = _REPAIR_S if has_failed and host == culprit else 0
            heapq.heappush(busy, (now_s + length_s + repair_s, host))
    return ran, lemons
