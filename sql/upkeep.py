"""Roll telemetry up by the hour, and note how much room it takes."""

import json

from flopledger.core.errors import StoreError
from flopledger.core.facts import GPU_SAMPLES
from flopledger.sql.clauses import time_sql
from flopledger.sql.following import LATE_COMMIT_US, resumed_us, settle_clock
from flopledger.sql.publishing import read_state, write_state
from flopledger.sql.store import Store

_ROLLED_UP_STATE = "rolled_up_us"
_ROW_SIZES_STATE = "row_sizes"


def roll_up(store: Store) -> None:
    """Recompute each hour that has gained a sample since the last time."""
    stored_us = int(read_state(store).get(_ROLLED_UP_STATE, 0))
    since_us = resumed_us(stored_us, settle_clock(store)) - LATE_COMMIT_US
    touched = store.frame(
        "SELECT intDiv(toUnixTimestamp64Second(start), 3600) AS first, "
        "intDiv(toUnixTimestamp64Second(end), 3600) AS last, "
        "toUnixTimestamp64Micro(max(received)) AS latest_us "
        f"FROM changes WHERE received >= {time_sql(since_us)} "
        f"AND source = '{GPU_SAMPLES.name}' AND end > 0 GROUP BY first, last ORDER BY first"
    )
    if touched.is_empty():
        return
    stretches: list[list[int]] = []
    for first, last, _ in touched.iter_rows():
        if stretches and first <= stretches[-1][1] + 1:
            stretches[-1][1] = max(stretches[-1][1], last)
        else:
            stretches.append([first, last])
    for first, last in stretches:
        store.command(
            "INSERT INTO gpu_rollups SELECT gpu, toStartOfHour(assumeNotNull(time)) AS hour, "
            "count(), avg(util), avg(tensor_active), avg(power_w), avg(sm_clock_mhz), "
            "max(gpu_temp_c) "
            f"FROM gpu_metrics WHERE time >= toDateTime({first * 3600}) "
            f"AND time < toDateTime({(last + 1) * 3600}) GROUP BY gpu, hour"
        )
    write_state(store, _ROLLED_UP_STATE, touched["latest_us"].max())


def row_sizes(store: Store) -> dict[str, float]:
    """Bytes on disk for a row of each table. Through the SQL port, the last ones recorded."""
    try:
        sizes = store.frame(
            "SELECT table, sum(bytes_on_disk) / sum(rows) FROM system.parts "
            "WHERE active AND rows > 0 AND database = currentDatabase() GROUP BY table"
        )
    except StoreError:
        sizes = None
    if sizes is None or sizes.is_empty():
        return dict(json.loads(read_state(store).get(_ROW_SIZES_STATE, "{}")))
    return {name.removesuffix("_local"): size for name, size in sizes.iter_rows()}


def record_row_sizes(store: Store) -> None:
    write_state(store, _ROW_SIZES_STATE, json.dumps(row_sizes(store)))
