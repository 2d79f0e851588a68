"""Hands out whole hosts in order of request, and keeps a few as spares for restarts."""

from typing import NamedTuple

import numpy as np

from flopledger.simulator.arrays import Ints
from flopledger.simulator.cluster import Cluster


class Outage(NamedTuple):
    host: int
    start_s: float
    end_s: float
    reason: str


class Scheduler:
    def __init__(self, cluster: Cluster, spares: int = 0) -> None:
        self.cluster = cluster
        self.outages: list[Outage] = []
        self._free_s = np.zeros(cluster.hosts)
        self._regular = cluster.hosts - spares

    def offer(self, count: int, earliest_s: float) -> tuple[float, Ints]:
        """When and where a new job would start."""
        if count > self._regular:
            raise ValueError(f"the job needs {count} hosts, and the cluster has {self._regular}")
        free_s = self._free_s[: self._regular]
        start_s = max(float(np.sort(free_s)[count - 1]), earliest_s)
        return float(np.ceil(start_s)), np.flatnonzero(free_s <= start_s)[:count]

    def offer_again(self, hosts: Ints, earliest_s: float) -> tuple[float, Ints]:
        """A requeued job keeps its hosts, and spares stand in for those that are down."""
        up = hosts[self._free_s[hosts] <= earliest_s]
        others = np.setdiff1d(np.arange(self.cluster.hosts), up)[::-1]
        by_readiness = np.argsort(np.maximum(self._free_s[others], earliest_s), kind="stable")
        chosen = np.sort(np.concatenate([up, others[by_readiness[: len(hosts) - len(up)]]]))
        return float(np.ceil(max(self._free_s[chosen].max(), earliest_s))), chosen

    def hold(self, hosts: Ints, until_s: float) -> None:
        self._free_s[hosts] = until_s

    def take_down(self, outage: Outage) -> None:
        self.outages.append(outage)
        self._free_s[outage.host] = max(self._free_s[outage.host], outage.end_s)
