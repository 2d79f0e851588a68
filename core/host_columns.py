"""What `core.hosts` does, for a column. Its lists are many, but the ranges in them are few."""

import polars as pl

from flopledger.core.frames import TEXT
from flopledger.core.hosts import HOSTLIST_ITEM, expand_hosts

_ONE_RANGE_LIST = r"^[^\[\]]*\[[0-9,-]+\]$"


def host_ranges(lists: pl.Series) -> tuple[pl.Series, pl.DataFrame]:
    """The distinct ranges, each a host list itself, and the places of each `list` and `range`.

    `a[1,3-4],b` has a[1], a[3-4] and b. The places are in the order of the lists, and within them.
    """
    item, stem, number = map(pl.col, ("item", "stem", "number"))
    halves, codes = pl.col("halves").struct, pl.Categorical(pl.Categories.random())
    split = item.str.strip_suffix("]").str.split_exact("[", 1)
    parts = (
        lists.str.extract_all(HOSTLIST_ITEM)
        .to_frame("item")
        .with_row_index("list")
        .explode("item")
        .drop_nulls()
        .with_columns(halves=pl.when(item.str.contains(_ONE_RANGE_LIST)).then(split))
        .select(
            "list",
            stem=pl.coalesce(halves[0], item).cast(codes),
            number=halves[1].str.split(",").cast(pl.List(codes)),
        )
        .explode("number")
    )
    # Each range is spelled once, and not for each use.
    key = stem.to_physical().cast(pl.Int64) * 2**32 + number.to_physical().fill_null(2**32 - 1)
    parts = parts.with_columns(key=key)
    known = parts.unique("key").cast({"stem": TEXT, "number": TEXT})
    ranges = known.select(pl.coalesce(stem + "[" + number + "]", stem)).to_series()
    places = known.select("key").with_row_index("range")
    uses = parts.select("list", "key").join(places, "key", maintain_order="left")
    return ranges, uses.drop("key")


def expand_host_lists(hostlists: pl.Series) -> pl.Series:
    """`expand_hosts`, for a column."""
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


def short_hosts(name: pl.Expr) -> pl.Expr:
    """`short_host`, for a column."""
    label = name.str.extract(r"^([^.]*)")
    return pl.when(label.str.contains(r"^\d+$")).then(name).otherwise(label.str.to_lowercase())
