"""Convert columns of text, and keep the first fault of each row. Nothing here loops over rows."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import polars as pl

from flopledger.core.errors import InputError
from flopledger.core.frames import INT, S_PER_HOUR, TEXT, US_PER_S
from flopledger.core.host_columns import host_ranges
from flopledger.core.hosts import HOSTLIST_ITEM, MAX_HOSTS, count_hosts, expand_hosts
from flopledger.ingest.parsing.times import TimeReader

_STANDARD_TIME = r"^[0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9]{2}:[0-5][0-9]:[0-5][0-9]$"
_LAYOUTS = ("%Y-%m-%dT%H:%M:%S", "%Y-%m-%d %H:%M:%S")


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
    local_s = _local_s(texts)
    hours = local_s // S_PER_HOUR
    known = hours.drop_nulls().unique()
    spelled = pl.from_epoch(known * S_PER_HOUR).dt.to_string(_LAYOUTS[0])
    starts = _unusual_times_us(spelled, clock)["us"]
    by_hour = hours.replace_strict(known, starts, default=None, return_dtype=INT)
    us = by_hour + local_s % S_PER_HOUR * US_PER_S
    found = pl.DataFrame({"us": us}).with_columns(fault=pl.lit(None, TEXT))
    if len(at := (us.is_null() & texts.is_not_null()).arg_true()):
        others = _unusual_times_us(texts.gather(at), clock)
        return pl.DataFrame(column.scatter(at, others[column.name]) for column in found)
    return found


def _local_s(texts: pl.Series) -> pl.Series:
    """The seconds that the clock showed, for times in Slurm's own layout."""
    standard = pl.select(pl.when(texts.str.contains(_STANDARD_TIME)).then(texts)).to_series()
    local_s = pl.repeat(None, len(texts), dtype=INT, eager=True)
    for layout in _LAYOUTS:
        if local_s.count() < standard.count():
            times = standard.str.to_datetime(layout, strict=False, cache=False)
            local_s = local_s.fill_null(times.dt.epoch("s"))
    return local_s


def _unusual_times_us(texts: pl.Series, clock: TimeReader) -> pl.DataFrame:
    def read(one: str) -> tuple[int]:
        if one != "0" and re.fullmatch(r"\d{1,8}([.,]\d*)?", one):
            raise InputError(f"{one!r} is too small for epoch seconds; is it a spreadsheet's day?")
        return (clock.epoch_us(one),)

    is_epoch = pl.lit(texts.str.contains(r"^[1-3][0-9]{9}$"))
    found = converted(pl.select(pl.when(~is_epoch).then(texts)).to_series(), read, {"us": INT})
    epoch_us = texts.cast(INT, strict=False) * US_PER_S
    return found.with_columns(us=pl.when(is_epoch).then(epoch_us).otherwise("us"))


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
    lists = hostlists.drop_nulls().unique()
    ranges, uses = host_ranges(lists)
    hosts: set[str] = set()

    def size(one: str) -> tuple[int]:
        if len(hosts) + (count := count_hosts(one)) <= MAX_HOSTS:
            hosts.update(expand_hosts(one))
        return (count,)

    sizes = converted(ranges, size, {"size": INT})["size"].fill_null(MAX_HOSTS + 1)
    totals = np.bincount(uses["list"], sizes.gather(uses["range"]), minlength=len(lists))
    is_unbalanced = lists.str.replace_all(HOSTLIST_ITEM, "").str.contains(r"[^, \t]")
    faults = {}
    for hostlist in lists.filter(is_unbalanced | pl.Series(totals > MAX_HOSTS)):
        try:
            count_hosts(hostlist)
        except InputError as error:
            faults[hostlist] = str(error)
    return hosts, faults
