"""The inventory of hosts."""

from collections.abc import Iterable

import polars as pl

from flopledger.simulator.cluster import Cluster


def rows(clusters: Iterable[Cluster]) -> pl.DataFrame:
    return pl.DataFrame(
        {
            "host": name,
            "rack": cluster.rack(host),
            "switch": cluster.switch(host),
            "nvlink_domain": cluster.domain(host),
            "gpus": cluster.hardware.gpus_per_host,
            "gpu_model": cluster.hardware.name,
            "cluster": cluster.name,
        }
        for cluster in clusters
        for host, name in enumerate(cluster.host_names)
    )
