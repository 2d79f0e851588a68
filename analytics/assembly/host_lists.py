"""`expand_hosts`, for a column. Host lists are many, but the ranges in them are few."""

import polars as pl

from flopledger.core.frames import TEXT
from flopledger.core.hosts import HOSTLIST_ITEM, ONE_RANGE_LIST, expand_hosts


def expanded(hostlists: pl.Series) -> pl.Series:
    item = pl.col("item")
    halves = item.str.strip_suffix("]").str.split_exact("[", 1).struct
    is_plain = item.str.contains(ONE_RANGE_LIST)
    lists = hostlists.rename("list").to_frame()
    distinct = lists.unique().with_row_index("at")
    ranges = (
        distinct.select("at", item=pl.col("list").str.extract_all(HOSTLIST_ITEM))
        .explode("item")
        .drop_nulls()
        .select(
            "at",
            stem=pl.when(is_plain).then(halves[0]),
            item=pl.when(is_plain).then(halves[1].str.split(",")).otherwise(pl.concat_list(item)),
        )
        .explode("item")
        .select("at", item=pl.coalesce(pl.col("stem") + "[" + item + "]", item))
    )
    known = ranges["item"].unique()
    hosts = pl.DataFrame(
        [(one, host) for one in known for host in expand_hosts(one)],
        {"item": TEXT, "hosts": TEXT},
        orient="row",
    )
    by_list = (
        ranges.join(hosts, on="item", maintain_order="left_right")
        .set_sorted("at")
        .group_by("at")
        .agg("hosts")
        .join(distinct, on="at")
    )
    found = lists.join(by_list, on="list", how="left", maintain_order="left")
    return found["hosts"].fill_null([])
