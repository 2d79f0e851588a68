"""Convert columns of text, and keep the first fault of each row. Nothing here loops over rows."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import polars as pl

from flopledger.core.errors import InputError
from flopledger.core.frames import INT, TEXT, US_PER_S
from flopledger.core.hosts import HOSTLIST_ITEM, MAX_HOSTS, ONE_RANGE_LIST, expand_hosts
from flopledger.ingest.parsing.times import TimeReader

_STANDARD_TIME = r"^[0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9]{2}:[0-5][0-9]:[0-5][0-9]$"


def converted(
    texts: pl.Series, convert: Callable[[str], Any], schema: Mapping[str, pl.DataType]
) -> pl.DataFrame:
    """A row for each text: the tuple that `convert` gives, or else its error as `fault`."""
    rows = []
    for text in texts.drop_nulls().unique():
        try:
            rows.append((text, *convert(text), None))
        except InputError as error:
            rows.append((text, *[None] * len(schema), str(error)))
    known = pl.DataFrame(rows, {"text": TEXT, **schema, "fault": TEXT}, orient="row")
    if known.is_empty():
        return known.drop("text").clear(len(texts))
    every = texts.rename("text").to_frame()
    return every.join(known, on="text", how="left", maintain_order="left").drop("text")


def times_us(texts: pl.Series, clock: TimeReader) -> pl.DataFrame:
    """`us` and `fault`. Zones change their offset on the hour, so each hour is looked up once."""
    text = pl.col("text")
    is_standard, is_epoch = text.str.contains(_STANDARD_TIME), text.str.contains(r"^[1-3][0-9]{9}$")
    minutes, seconds = (text.str.slice(at, 2).cast(INT, strict=False) for at in (14, 17))
    parts = (
        texts.rename("text")
        .to_frame()
        .select(
            whole=pl.when(is_standard)
            .then(text.str.slice(0, 13) + ":00:00")
            .when(is_epoch)
            .then(pl.lit("0"))
            .otherwise(text),
            rest_s=pl.when(is_standard)
            .then(minutes * 60 + seconds)
            .when(is_epoch)
            .then(text.cast(INT, strict=False))
            .otherwise(0),
        )
    )

    def read(one: str) -> tuple[int]:
        if one != "0" and re.fullmatch(r"\d{1,8}([.,]\d*)?", one):
            raise InputError(f"{one!r} is too small for epoch seconds; is it a spreadsheet's day?")
        return (clock.epoch_us(one),)

    found = converted(parts["whole"], read, {"us": INT})
    return found.with_columns(pl.col("us") + parts["rest_s"] * US_PER_S)


def duration_s(text: pl.Expr) -> pl.Expr:
    """From `[days-][hours:]minutes:seconds`; null for anything else, such as UNLIMITED."""
    pattern = r"^(?:([0-9]{1,5})-)?(?:([0-9]{1,5}):)?([0-9]{1,2}):([0-9]{2})(?:\.[0-9]+)?$"
    parts = text.str.extract_groups(pattern).struct
    days, hours, minutes, seconds = (parts[n].cast(INT) for n in range(4))
    return ((days.fill_null(0) * 24 + hours.fill_null(0)) * 60 + minutes) * 60 + seconds


def once_each(texts: pl.Series, convert: pl.Expr) -> pl.Series:
    """`convert`, of the column `text`, for a column that repeats a few values."""
    distinct = texts.unique().rename("text").to_frame()
    values = distinct.lazy().select(convert).collect().to_series()
    if texts.is_empty():
        return values
    return texts.replace_strict(distinct["text"], values, return_dtype=values.dtype)


def hosts_in(hostlists: pl.Series) -> tuple[set[str], dict[str, str]]:
    """Every host, and the fault of each bad list. Lists are many, but their ranges are few."""
    lists = hostlists.drop_nulls().unique().rename("list").to_frame().with_row_index("at")
    item = pl.col("item")
    items = lists.select("at", item=pl.col("list").str.extract_all(HOSTLIST_ITEM)).explode("item")
    is_plain = item.str.contains(ONE_RANGE_LIST)
    halves = item.str.strip_suffix("]").str.split_exact("[", 1).struct
    plain = items.filter(is_plain).select("at", stem=halves[0], item=halves[1].str.split(","))
    plain = plain.explode("item").select("at", item=pl.col("stem") + "[" + item + "]")
    ranges = pl.concat([plain, items.filter(~is_plain)])
    hosts: set[str] = set()

    def size(one: str) -> tuple[int]:
        hosts.update(own := expand_hosts(one))
        if len(hosts) > MAX_HOSTS:
            hosts.difference_update(own)
        return (len(own),)

    sizes = converted(ranges["item"], size, {"size": INT}).with_columns(ranges["at"])
    totals = sizes.group_by("at").agg(pl.col("size").sum(), pl.col("fault").count())
    totals = lists.join(totals, on="at", how="left")
    is_unbalanced = pl.col("list").str.replace_all(HOSTLIST_ITEM, "").str.contains(r"[^, \t]")
    suspect = totals.filter((pl.col("size") > MAX_HOSTS) | (pl.col("fault") > 0) | is_unbalanced)
    faults = {}
    for hostlist in suspect["list"]:
        try:
            expand_hosts(hostlist)
        except InputError as error:
            faults[hostlist] = str(error)
    return hosts, faults
