"""A stretch of time out of the large tables, with no more columns than the analysis uses."""

from collections.abc import Collection, Iterator, Sequence

import polars as pl

from flopledger.core.frames import INT, US_PER_S, Table, with_epoch_us
from flopledger.core.results import GPU_METRICS
from flopledger.sql.store import Store

_KEYS_IN_A_QUERY = 2000
# A stream is at most 20 digits, and ClickHouse limits a query's text to 256 KiB.
_STREAMS_IN_A_QUERY = 8192
_DURING = (
    "time BETWEEN fromUnixTimestamp64Micro(toInt64(%(first_us)s)) "
    "AND fromUnixTimestamp64Micro(toInt64(%(last_us)s))"
)
_SECONDS = Table("seconds", {"time_us": INT, "records": INT})
_WINDOWS = Table("windows", {"window_us": INT, "samples": INT})


def read_samples(
    store: Store, columns: Sequence[str], gpus: Collection[str] | None, first_us: int, last_us: int
) -> pl.DataFrame:
    """Of the view `gpu_metrics`. It may hold other GPUs than those asked for."""
    table = Table(GPU_METRICS.name, {n: GPU_METRICS.columns[n] for n in ("gpu", "time", *columns)})
    among, keys = _among(gpus)
    stretch = {"first_us": first_us, "last_us": last_us}
    return with_epoch_us(store.select(table, f"WHERE {_DURING} AND {among}", keys=keys, **stretch))


def count_samples(
    store: Store, gpus: Collection[str], first_us: int, last_us: int, window_us: int
) -> pl.DataFrame:
    """By window, about as many as `read_samples` would give."""
    among, keys = _among(gpus)
    sql = (
        f"SELECT intDiv(toUnixTimestamp64Micro(time), {int(window_us)}) * {int(window_us)} "
        f"AS window_us, count() AS samples FROM gpu_samples WHERE {_DURING} AND {among} "
        "GROUP BY window_us ORDER BY window_us"
    )
    parameters = {"keys": keys, "first_us": first_us, "last_us": last_us}
    return _WINDOWS.conform(store.frame(sql, parameters))


def _among(gpus: Collection[str] | None) -> tuple[str, list[str]]:
    """For many GPUs, one pass over the stretch costs less than their lookups."""
    if gpus is None or len(gpus) > _KEYS_IN_A_QUERY or sum(map(len, gpus)) > 100_000:
        return "1", []
    return "gpu IN %(keys)s", sorted(gpus)


def read_traced_seconds(
    store: Store, streams: Collection[int], first_us: int, last_us: int
) -> pl.DataFrame:
    """For each second with a collective of those streams, the last one and their number."""

    def parts() -> Iterator[pl.DataFrame]:
        ordered = sorted(streams)
        for at in range(0, len(ordered), _STREAMS_IN_A_QUERY):
            keys = ",".join(map(str, ordered[at : at + _STREAMS_IN_A_QUERY]))
            sql = (
                "SELECT max(toUnixTimestamp64Micro(time)) AS time_us, count() AS records "
                f"FROM collectives FINAL WHERE {_DURING} AND stream IN ({keys}) "
                f"GROUP BY intDiv(toUnixTimestamp64Micro(time), {US_PER_S})"
            )
            yield _SECONDS.conform(store.frame(sql, {"first_us": first_us, "last_us": last_us}))

    return (
        pl.concat([_SECONDS.empty(), *parts()])
        .group_by(second=pl.col("time_us") // US_PER_S)
        .agg(pl.col("time_us").max(), pl.col("records").sum())
        .drop("second")
    )
