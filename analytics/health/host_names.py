"""Which node a GPU or a file belongs to."""

import re
from collections.abc import Collection

import polars as pl

from flopledger.core.host_columns import short_hosts

_NO_HOST = r"(?i)^(localhost(\..*)?|127\.[\d.]+|\[::1\]|0\.0\.0\.0|)$"
_MAX_PIECES = 41


def gpu_places(devices: pl.DataFrame) -> pl.DataFrame:
    """Each GPU's short `host` and its `index`, from GPU_DEVICES."""
    host = pl.when(~pl.col("host").str.contains(_NO_HOST)).then(short_hosts(pl.col("host")))
    return devices.group_by("gpu").agg(pl.col("index").max(), host=host.max()).sort("gpu")


def host_in_path(path: str, known: Collection[str]) -> str | None:
    """The longest known short name in a file's name, or else in that of one of its two folders."""
    for part in reversed(path.lower().split("/")[-3:]):
        pieces = re.split(r"([-_. ])", part)[:_MAX_PIECES]
        runs = (
            "".join(pieces[first:last])
            for first in range(0, len(pieces), 2)
            for last in range(first + 1, len(pieces) + 1, 2)
        )
        if found := [name for name in runs if name in known]:
            return max(found, key=len)
    return None
