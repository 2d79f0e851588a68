"""Rows of PLACE_FACTS, in the form in which `core.places` looks them up."""

import zlib
from typing import NamedTuple

import polars as pl

from flopledger.core.frames import US_PER_S, with_epoch_us
from flopledger.core.place_facts import PLACE_FACTS

# A pod that telemetry showed is taken to be there for a few scrapes on either side.
SLACK_US = 300 * US_PER_S
FOREVER_US = 2**62


class Row(NamedTuple):
    kind: str
    name: str
    host: str
    start_us: int
    end_us: int
    cluster: str | None
    pod: str | None
    rack: str | None
    switch: str | None
    nvlink_domain: str | None
    gpus: int | None
    gpu_model: str | None
    gpu: str | None
    gpu_index: int | None
    pid: int | None

    def mark(self) -> int:
        """A digest of all but its times."""
        return zlib.crc32(repr(self._replace(start_us=0, end_us=0)).encode())

    def distance_us(self, time_us: int) -> int:
        return max(self.start_us - time_us, time_us - self.end_us, 0)


def row_columns(facts: pl.DataFrame) -> pl.DataFrame:
    frame = with_epoch_us(PLACE_FACTS.conform(facts)).with_columns(
        pl.col("cluster", "pod", "gpu", "rack", "switch", "nvlink_domain").replace("", None),
        pl.col("start_us").fill_null(-FOREVER_US),
        pl.col("end_us").fill_null(FOREVER_US),
        host=pl.coalesce(pl.col("host").replace("", None), "name"),
    )
    return frame.select(Row._fields)


def in_order_of_import(facts: pl.DataFrame, streams: pl.DataFrame) -> pl.DataFrame:
    """Of two rows that start together, the later one wins."""
    rows = facts.join(streams.select("stream", "imported"), on="stream", how="left")
    return rows.sort("imported", *PLACE_FACTS.columns)
