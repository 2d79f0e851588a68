"""How long transfers take. A ring moves at the pace of its slowest link."""

import math

import numpy as np

from flopledger.simulator.arrays import Floats, Ints
from flopledger.simulator.cluster import Seats
from flopledger.simulator.layout import Role

_NVLINK_LATENCY_S = 5e-6
_NIC_LATENCY_S = 15e-6


class Network:
    """`link` is [step, rank]: how many times longer transfers through a rank's NIC take.

    In a job within one NVLink domain it applies to the rank's NVLink instead.
    """

    def __init__(self, seats: Seats, link: Floats) -> None:
        hardware = seats.cluster.hardware
        self._domains = seats.domains
        one_domain = bool((self._domains == self._domains[0]).all())
        self._nic_byte_s = link / hardware.nic_bytes_s
        self._nvlink_byte_s = (link if one_domain else np.ones_like(link)) / hardware.nvlink_bytes_s
        self._rings: dict[tuple[Role, int, int], tuple[Floats, Floats]] = {}

    def collective_s(self, role: Role, ranks: Ints, op: str, size_bytes: int) -> Floats:
        """[step, outer, 1, inner], for `ranks` shaped [outer, member, inner].

        `size_bytes` is as Inspector states it: one rank's share of a gather or scatter.
        """
        key = (role, int(ranks.flat[0]), ranks.size)
        if key not in self._rings:
            self._rings[key] = self._ring(ranks)
        latency_s, byte_s = self._rings[key]
        if op == "AllReduce":
            hops, moved = 2 * math.log2(role.size), 2 * size_bytes * (role.size - 1) / role.size
        else:
            hops, moved = role.size - 1, size_bytes * (role.size - 1)
        return np.asarray(hops * latency_s + moved * byte_s)

    def message_s(self, senders: Ints, receivers: Ints, size_bytes: float | Floats) -> Floats:
        """[step, pair]."""
        far = self._domains[senders] != self._domains[receivers]
        nic, nvlink = (
            np.maximum(byte_s[:, senders], byte_s[:, receivers])
            for byte_s in (self._nic_byte_s, self._nvlink_byte_s)
        )
        near_s = _NVLINK_LATENCY_S + size_bytes * nvlink
        return np.where(far, _NIC_LATENCY_S + size_bytes * nic, near_s)

    def rivals(self, ranks: Ints, peers: Ints) -> Floats:
        """How many of an all-to-all's messages share each one's link; `peers` is [turn, rank]."""
        far = self._domains[ranks] != self._domains[peers]
        return np.asarray(np.where(far, far.sum(axis=0), (~far).sum(axis=0)), np.float64)

    def _ring(self, ranks: Ints) -> tuple[Floats, Floats]:
        domains = self._domains[ranks]
        groups = np.arange(ranks[:, 0].size).reshape(len(ranks), 1, -1)
        _, inverse, counts = np.unique(
            groups * (domains.max() + 1) + domains, return_inverse=True, return_counts=True
        )
        # NCCL runs a ring through the NIC of each member in a domain, with equal shares.
        nics = counts[inverse].reshape(ranks.shape).min(axis=1, keepdims=True)
        far = nics < ranks.shape[1]
        nvlink = self._nvlink_byte_s[:, ranks].max(axis=2, keepdims=True)
        nic = self._nic_byte_s[:, ranks].max(axis=2, keepdims=True) / nics
        latency_s = np.where(far, _NIC_LATENCY_S, _NVLINK_LATENCY_S)
        return latency_s, np.where(far, np.maximum(nic, nvlink), nvlink)
