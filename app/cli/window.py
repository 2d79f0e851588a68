"""The flags `--since` and `--until`, and lengths of time."""

import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

import click

from flopledger.core.errors import InputError
from flopledger.ingest.parsing.times import LATEST_US, TimeReader

F = TypeVar("F", bound=Callable[..., Any])

_LENGTH = re.compile(r"(\d{1,9}(\.\d{1,9})?[smhdw])+", re.ASCII)
_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
# As epoch seconds these would be in 1970, so they are a year, a bare date or a length.
_TOO_SHORT = re.compile(r"\d{1,8}")


def window_flags(command: F) -> F:
    since = click.option(
        "--since",
        metavar="TIME",
        help="Count GPU time only from this date or time, or from as long ago as 90m, 24h or 7d.",
    )
    until = click.option("--until", metavar="TIME", help="Count GPU time only up to this time.")
    return since(until(command))


def window_from(since: str | None, until: str | None, zone: str | None) -> tuple[int, int] | None:
    return None if since is None and until is None else span_from(since, until, zone)


def span_from(since: str | None, until: str | None, zone: str | None) -> tuple[int, int]:
    since_us = 0 if since is None else _time_us(since, "--since", zone)
    until_us = LATEST_US if until is None else _time_us(until, "--until", zone)
    if since_us >= until_us:
        raise click.UsageError("--since must be earlier than --until")
    return since_us, until_us


def length_s(text: str) -> float | None:
    """Of a text such as 90m or 1h30m."""
    if not _LENGTH.fullmatch(text):
        return None
    return sum(float(n) * _UNITS_S[unit] for n, unit in re.findall(r"([\d.]+)(\w)", text))


def _time_us(text: str, flag: str, zone: str | None) -> int:
    if (ago_s := length_s(text)) is not None:
        return max(time.time_ns() // 1000 - round(ago_s * 1e6), 0)
    try:
        if not _TOO_SHORT.fullmatch(text):
            return TimeReader(zone).epoch_us(text)
    except InputError:
        pass
    reason = f"{text!r:.60} is not a time such as 2026-05-01, 2026-05-01T08:00:00Z or 24h"
    raise click.BadParameter(reason, param_hint=flag)
