"""Which pod held which GPU on which node, from an exporter's labels."""

import polars as pl

from flopledger.core.frames import INT, US_PER_DAY
from flopledger.core.place_facts import PLACE_FACTS, Named

# These stand in for a node's name where the exporter does not know it.
_NOT_A_NODE = r"(dcgm|metrics)-exporter|^localhost|^[0-9.]+$|^\["


def pod_places(seen: pl.DataFrame) -> pl.DataFrame:
    """From the devices of each sample. A stay is a day, so that each scrape lengthens one row."""
    pods = seen.filter(
        pl.col("holder").str.contains("/", literal=True), ~pl.col("host").str.contains(_NOT_A_NODE)
    )
    if pods.is_empty():
        return PLACE_FACTS.empty()
    time_us = pl.when(pl.col("page") == 0).then(pl.col("time").cast(INT))
    stays = (
        pods.select("gpu", "host", pod="holder", time=time_us)
        .group_by("gpu", "host", "pod", stay=pl.col("time") // US_PER_DAY)
        .agg(start=pl.col("time").min(), end=pl.col("time").max())
        .with_columns(kind=pl.lit(Named.POD), name=pl.col("pod").str.split("/").list.last())
    )
    nodes = stays.group_by(name="host").agg(pl.col("gpu").min(), kind=pl.lit(Named.KUBERNETES_NODE))
    return pl.concat([PLACE_FACTS.conform(stays), PLACE_FACTS.conform(nodes)])


def joined_places(parts: list[pl.DataFrame]) -> pl.DataFrame:
    """The `pod_places` of all the samples, from those of each part."""
    places = pl.concat(parts)
    stay = pl.col("start").cast(INT) // US_PER_DAY
    stays = (
        places.filter(kind=Named.POD)
        .group_by("kind", "name", "gpu", "host", "pod", stay=stay)
        .agg(pl.col("start").min(), pl.col("end").max())
    )
    nodes = places.filter(kind=Named.KUBERNETES_NODE).group_by("kind", "name").agg(pl.min("gpu"))
    return pl.concat([PLACE_FACTS.conform(stays), PLACE_FACTS.conform(nodes)])
