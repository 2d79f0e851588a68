"""What has been arriving, what was turned away, and how fast the store grows."""

import polars as pl

from flopledger.core.facts import FACT_TABLES, GPU_DEVICES, SPANS
from flopledger.core.frames import S_PER_DAY
from flopledger.sql.following import LATE_COMMIT_US
from flopledger.sql.store import Store
from flopledger.sql.upkeep import row_sizes
from flopledger.sql.views import short_host_sql

_RATE_WINDOW_S = 3600
_MIN_RATE_WINDOW_S = 20
_UNNOTED = (
    "SELECT stream, received FROM changes WHERE received >= "
    "(SELECT max(received) FROM arrivals WHERE received <= now64(6)) "
    f"- toIntervalMicrosecond({LATE_COMMIT_US})"
)
_IS_THE_JOBS = (
    "path IN (SELECT arrayJoin(inputs) FROM jobs WHERE job_id = %(job)s) "
    f"OR format = 'kernel_log' AND {short_host_sql('host')} IN (SELECT {short_host_sql('held')} "
    "FROM attempts ARRAY JOIN hosts AS held WHERE job_id = %(job)s)"
)
_ONE_ROW_FOR_EACH_GPU = (SPANS, GPU_DEVICES)


def stream_ages(store: Store, job_id: str | None = None) -> pl.DataFrame:
    """By format and host, the `streams` and the seconds since anything of them arrived.

    With a job, only its own streams and the kernel logs of its hosts.
    """
    is_wanted = "1" if job_id is None else _IS_THE_JOBS
    return store.frame(
        "SELECT toString(format) AS format, host, is_live, toInt64(count()) AS streams, "
        "dateDiff('second', max(greatest(imported, c.latest)), now()) AS age_s "
        "FROM streams AS s FINAL LEFT JOIN (SELECT stream, max(received) AS latest FROM "
        f"(SELECT stream, received FROM arrivals FINAL UNION ALL {_UNNOTED}) GROUP BY stream) AS c "
        f"USING stream WHERE {is_wanted} GROUP BY format, host, is_live",
        {"job": job_id},
    )


def note_arrivals(store: Store) -> None:
    """So that `stream_ages` need not read all the changes, of which a day brings millions."""
    store.command(
        f"INSERT INTO arrivals SELECT stream, max(received) FROM ({_UNNOTED}) GROUP BY stream"
    )


def recent_rejections(store: Store) -> pl.DataFrame:
    return store.frame(
        "SELECT toString(cause) AS cause, sum(records) AS records, "
        "argMax(example, received) AS example FROM rejections "
        "WHERE received > now() - INTERVAL 1 DAY GROUP BY cause ORDER BY records DESC, cause"
    )


def daily_growth_bytes(store: Store) -> dict[str, float]:
    """By table, at the last hour's rate of live data. Empty while there is too little to tell."""
    live = (
        f"received > now() - {_RATE_WINDOW_S} "
        "AND stream IN (SELECT stream FROM streams WHERE is_live)"
    )
    watched_s = store.frame(
        "SELECT if(count() = 0, 0, dateDiff('second', min(received), now())) "
        f"FROM changes WHERE {live}"
    ).item()
    if watched_s < _MIN_RATE_WINDOW_S:
        return {}
    sizes = row_sizes(store)
    growth = {}
    for table in (table for table in FACT_TABLES if table not in _ONE_ROW_FOR_EACH_GPU):
        rows = store.frame(f"SELECT count() FROM {table.name} WHERE {live}").item()
        if rows and table.name in sizes:
            growth[table.name] = rows / watched_s * S_PER_DAY * sizes[table.name]
    return growth
