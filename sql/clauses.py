"""Pieces of the queries that this program writes."""

from collections.abc import Iterator
from typing import TypeVar

T = TypeVar("T")


def time_sql(time_us: int) -> str:
    return f"fromUnixTimestamp64Micro(toInt64({int(time_us)}))"


def during(first_us: int, last_us: int) -> str:
    """Both ends count."""
    return f"time BETWEEN {time_sql(first_us)} AND {time_sql(last_us)}"


def in_chunks(keys: list[T], most: int) -> Iterator[list[T]]:
    """Keys travel in a query's text, which a login that cannot raise the limit holds to 256 KiB."""
    return (keys[at : at + most] for at in range(0, len(keys), most))
