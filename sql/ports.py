"""Read the port counters of some hosts over a stretch of time."""

from collections.abc import Collection

import polars as pl

from flopledger.core.frames import US_PER_S
from flopledger.core.traces import PORT_SAMPLES
from flopledger.sql.store import Store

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
        "WHERE host IN %(hosts)s AND stream IN (SELECT stream FROM streams) AND "
        f"(page != 0 OR toUnixTimestamp64Micro(time) BETWEEN {int(first_us)} AND {int(last_us)}) "
        "GROUP BY host, device, port, counter, page, "
        f"intDiv(toUnixTimestamp64Micro(time), {int(bucket_us)}))"
    )
    ordered = sorted(hosts)
    parts = (
        store.frame(query, {"hosts": ordered[at : at + _HOSTS_IN_A_QUERY]})
        for at in range(0, len(ordered), _HOSTS_IN_A_QUERY)
    )
    return pl.concat([PORT_SAMPLES.empty(), *map(PORT_SAMPLES.conform, parts)])
