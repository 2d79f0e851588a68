"""What has been arriving, what was turned away, and how fast the store grows."""

import polars as pl

from flopledger.core.facts import FACT_TABLES, GPU_DEVICES, SPANS
from flopledger.sql.store import Store
from flopledger.sql.upkeep import row_sizes

_RATE_WINDOW_S = 3600
_MIN_RATE_WINDOW_S = 20
_S_PER_DAY = 86_400
_ONE_ROW_FOR_EACH_GPU = (SPANS, GPU_DEVICES)


def stream_ages(store: Store) -> pl.DataFrame:
    """Each stream, and the seconds since anything of it arrived."""
    return store.frame(
        "SELECT path, toString(format) AS format, host, is_live, "
        "dateDiff('second', greatest(imported, c.latest), now()) AS age_s "
        "FROM streams AS s FINAL LEFT JOIN "
        "(SELECT stream, max(received) AS latest FROM changes GROUP BY stream) AS c USING stream"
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
            growth[table.name] = rows / watched_s * _S_PER_DAY * sizes[table.name]
    return growth
