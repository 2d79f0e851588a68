"""What is recorded of a simulation, and how well."""

from dataclasses import dataclass

import numpy as np

from flopledger.simulator.arrays import Floats, generator
from flopledger.simulator.cluster import Cluster

FORMATS = (
    "inspector",
    "flight_recorder",
    "trainer_log",
    "sacct",
    "events",
    "dcgm",
    "kernel_log",
    "inventory",
)
NCCL_VERSIONS = ("2.30", "2.28")


@dataclass(frozen=True)
class Recording:
    formats: tuple[str, ...] = FORMATS
    lost_share: float = 0.0
    """Of Inspector's records, each lost on its own."""
    skew_s: float = 0.0
    """The standard deviation of the hosts' clocks."""
    nccl: str = "2.30"
    """2.28 records no sends or receives, and keeps one record a communicator between dumps."""
    verbose: bool = False
    min_size_bytes: int = 0
    """As `flopledger env` sets it. NCCL 2.30's own default is 8192."""
    dump_interval_us: int = 500
    scrape_s: int = 30
    has_steady_scrapes: bool = False
    """With sparse scrapes, a host that ever idles or goes silent is scraped closely all the time.
    Otherwise the end of each spell of close scrapes looks like a lost collector."""
    log_every: int = 1
    seed: int = 0

    def __post_init__(self) -> None:
        if unknown := set(self.formats) - set(FORMATS):
            raise ValueError(f"{min(unknown)!r} is not one of {', '.join(FORMATS)}")
        if not (0 <= self.lost_share < 1 and 0 <= self.skew_s < np.inf):
            raise ValueError(
                "the share of records lost and the clocks' skew must be numbers from 0"
            )
        if self.nccl not in NCCL_VERSIONS:
            raise ValueError(f"NCCL {self.nccl} is not one of {', '.join(NCCL_VERSIONS)}")

    def clock_errors_s(self, cluster: Cluster) -> Floats:
        """By host."""
        errors = generator(self.seed, cluster.name, "clocks").normal(size=cluster.hosts)
        return np.asarray(errors * self.skew_s)
