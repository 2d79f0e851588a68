"""`expand_hosts`, for a column."""

import polars as pl

from flopledger.core.frames import TEXT
from flopledger.core.host_ranges import host_ranges
from flopledger.core.hosts import expand_hosts


def expanded(hostlists: pl.Series) -> pl.Series:
    lists = hostlists.unique().to_frame("text").with_row_index("list")
    ranges, uses = host_ranges(lists["text"])
    hosts = pl.DataFrame(
        [(at, host) for at, one in enumerate(ranges) for host in expand_hosts(one)],
        {"range": uses["range"].dtype, "hosts": TEXT},
        orient="row",
    )
    by_list = (
        uses.join(hosts, on="range", maintain_order="left_right")
        .set_sorted("list")
        .group_by("list")
        .agg("hosts")
        .join(lists, on="list")
    )
    found = hostlists.to_frame("text").join(by_list, on="text", how="left", maintain_order="left")
    return found["hosts"].fill_null([])
