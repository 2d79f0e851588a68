"""A stretch of time out of the large tables, with no more columns than the analysis uses."""

from collections.abc import Collection, Iterator, Sequence

import polars as pl

from flopledger.core.frames import INT, US_PER_S, Table, with_epoch_us
from flopledger.core.results import GPU_METRICS
from flopledger.sql.clauses import during, in_chunks
from flopledger.sql.store import Store

_KEYS_IN_A_QUERY = 2000
_KEY_CHARS_IN_A_QUERY = 100_000
# A stream is at most 20 digits.
_STREAMS_IN_A_QUERY = 8192
_SECONDS = Table("seconds", {"time_us": INT, "records": INT})
_WINDOWS = Table("windows", {"window_us": INT, "samples": INT})


def read_samples(
    store: Store, columns: Sequence[str], gpus: Collection[str] | None, first_us: int, last_us: int
) -> pl.DataFrame:
    """Of the view `gpu_metrics`. It may hold other GPUs than those asked for."""
    table = Table(GPU_METRICS.name, {n: GPU_METRICS.columns[n] for n in ("gpu", "time", *columns)})
    among, keys = _among(gpus)
    clauses = f"WHERE {during(first_us, last_us)} AND {among}"
    return with_epoch_us(store.select(table, clauses, keys=keys))


def count_samples(
    store: Store, gpus: Collection[str], first_us: int, last_us: int, window_us: int
) -> pl.DataFrame:
    """By window, about as many as `read_samples` would give."""
    among, keys = _among(gpus)
    sql = (
        f"SELECT intDiv(toUnixTimestamp64Micro(time), {int(window_us)}) * {int(window_us)} "
        "AS window_us, count() AS samples FROM gpu_samples "
        f"WHERE {during(first_us, last_us)} AND {among} "
        "GROUP BY window_us ORDER BY window_us"
    )
    return _WINDOWS.conform(store.frame(sql, {"keys": keys}))


def _among(gpus: Collection[str] | None) -> tuple[str, list[str]]:
    """For many GPUs, one pass over the stretch costs less than their lookups."""
    if gpus is None or len(gpus) > _KEYS_IN_A_QUERY or sum(map(len, gpus)) > _KEY_CHARS_IN_A_QUERY:
        return "1", []
    return "gpu IN %(keys)s", sorted(gpus)


def read_traced_seconds(
    store: Store, streams: Collection[int], first_us: int, last_us: int
) -> pl.DataFrame:
    """For each second with a collective of those streams, the last one and their number."""

    def parts() -> Iterator[pl.DataFrame]:
        for some in in_chunks(sorted(streams), _STREAMS_IN_A_QUERY):
            keys = ",".join(map(str, some))
            sql = (
                "SELECT max(toUnixTimestamp64Micro(time)) AS time_us, count() AS records "
                f"FROM collectives FINAL WHERE {during(first_us, last_us)} AND stream IN ({keys}) "
                f"GROUP BY intDiv(toUnixTimestamp64Micro(time), {US_PER_S})"
            )
            yield _SECONDS.conform(store.frame(sql))

    return (
        pl.concat([_SECONDS.empty(), *parts()])
        .group_by(second=pl.col("time_us") // US_PER_S)
        .agg(pl.col("time_us").max(), pl.col("records").sum())
        .drop("second")
    )
