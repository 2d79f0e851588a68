"""Hosts, racks and NVLink domains, and where each rank sits among them."""

import hashlib
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np

from flopledger.simulator.arrays import Ints


@dataclass(frozen=True)
class Hardware:
    """Bandwidths are what NCCL reaches, below the links' ratings."""

    name: str
    product: str
    peak_flops: float
    nvlink_bytes_s: float
    nic_bytes_s: float
    gpus_per_host: int
    hosts_per_domain: int
    hosts_per_rack: int
    max_power_w: float
    max_clock_mhz: float


H100 = Hardware("h100", "NVIDIA H100 80GB HBM3", 989e12, 360e9, 45e9, 8, 1, 4, 700, 1980)
GB200 = Hardware("gb200", "NVIDIA GB200", 2500e12, 700e9, 45e9, 4, 16, 16, 1200, 2062)
HARDWARE = {hardware.name: hardware for hardware in (H100, GB200)}
_RACKS_PER_SWITCH = 8
_PCI_BUSES = (0x18, 0x2A, 0x3A, 0x5D, 0x9A, 0xAB, 0xBA, 0xDB)


@dataclass(frozen=True)
class Cluster:
    """Hosts are numbered from 0, and GPUs through all hosts. Each GPU has one NIC."""

    hosts: int
    hardware: Hardware = H100
    name: str = "simulated"
    provider: str = "simulated"
    host_prefix: str = "gpu-"

    @property
    def gpus(self) -> int:
        return self.hosts * self.hardware.gpus_per_host

    @cached_property
    def host_names(self) -> list[str]:
        return [self.host_prefix + self._number(host) for host in range(self.hosts)]

    def host_list(self, hosts: Iterable[int]) -> str:
        """In Slurm's notation."""
        ordered = sorted(set(hosts))
        if len(ordered) == 1:
            return self.host_names[ordered[0]]
        runs = (
            [h for _, h in run] for _, run in groupby(enumerate(ordered), lambda p: p[1] - p[0])
        )
        parts = ("-".join(map(self._number, sorted({run[0], run[-1]}))) for run in runs)
        return f"{self.host_prefix}[{','.join(parts)}]"

    def rack(self, host: int) -> str:
        return f"{self.name}-rack{host // self.hardware.hosts_per_rack + 1}"

    def switch(self, host: int) -> str:
        return f"{self.name}-leaf{host // self.hardware.hosts_per_rack // _RACKS_PER_SWITCH + 1}"

    def domain(self, host: int) -> str:
        return f"{self.name}-nvl{host // self.hardware.hosts_per_domain + 1}"

    def gpu_uuid(self, gpu: int) -> str:
        digest = hashlib.sha256(f"{self.name}/{self.host_prefix}/{gpu}".encode()).digest()
        return f"GPU-{uuid.UUID(bytes=digest[:16])}"

    def pci_bus(self, gpu: int) -> int:
        return _PCI_BUSES[gpu % self.hardware.gpus_per_host]

    def _number(self, host: int) -> str:
        return str(host + 1).zfill(max(len(str(self.hosts)), 2))


@dataclass(frozen=True, eq=False)
class Seats:
    """The GPU of each rank."""

    cluster: Cluster
    gpus: Ints

    @classmethod
    def in_order(cls, cluster: Cluster, hosts: Ints, ranks: int) -> "Seats":
        per_host = cluster.hardware.gpus_per_host
        return cls(cluster, (hosts[:, None] * per_host + np.arange(per_host)).ravel()[:ranks])

    @property
    def hosts(self) -> Ints:
        return self.gpus // self.cluster.hardware.gpus_per_host

    @property
    def domains(self) -> Ints:
        return self.hosts // self.cluster.hardware.hosts_per_domain

    def interleaved(self) -> "Seats":
        """Deals ranks in turn to the two halves of the hosts, as a cyclic distribution does."""
        paired = len(self.gpus) // 2 * 2
        dealt = self.gpus[:paired].reshape(2, -1).T.ravel()
        return Seats(self.cluster, np.concatenate([dealt, self.gpus[paired:]]))
