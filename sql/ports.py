"""Read the port counters of some hosts over a stretch of time."""

from collections.abc import Collection

import polars as pl

from flopledger.core.frames import US_PER_S
from flopledger.core.traces import PORT_SAMPLES
from flopledger.sql.clauses import in_chunks
from flopledger.sql.store import COMMITTED, Store

# A rise is seen between two scrapes, so those just outside the stretch are needed too.
_MARGIN_US = 600 * US_PER_S
_BUCKETS = 24
_HOSTS_IN_A_QUERY = 500


def read_ports(store: Store, hosts: Collection[str], start_us: int, end_us: int) -> pl.DataFrame:
    """Thinned to the first and last sample of each part of the stretch. Undated pages are kept."""
    first_us, last_us = max(start_us - _MARGIN_US, 1), end_us + _MARGIN_US
    bucket_us = max((end_us - start_us) // _BUCKETS, US_PER_S)
    query = (
        "SELECT DISTINCT host, device, port, counter, page, edge.1 AS time, edge.2 AS value FROM ("
        "SELECT host, device, port, counter, page, "
        "arrayJoin([min((time, value)), max((time, value))]) AS edge FROM port_samples "
        f"WHERE host IN %(hosts)s AND {COMMITTED} AND "
        f"(page != 0 OR toUnixTimestamp64Micro(time) BETWEEN {int(first_us)} AND {int(last_us)}) "
        "GROUP BY host, device, port, counter, page, "
        f"intDiv(toUnixTimestamp64Micro(time), {int(bucket_us)}))"
    )
    chunks = in_chunks(sorted(hosts), _HOSTS_IN_A_QUERY)
    parts = (store.frame(query, {"hosts": some}) for some in chunks)
    return pl.concat([PORT_SAMPLES.empty(), *map(PORT_SAMPLES.conform, parts)])
