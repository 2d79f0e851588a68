"""The pages' way to the store's views, and the stretch of time that they are asked about."""

from dataclasses import dataclass
from datetime import UTC, date, datetime
from functools import cached_property
from typing import Any

import polars as pl

from flopledger.core.errors import InputError
from flopledger.dashboards.blocks import Row
from flopledger.dashboards.wording import UNKNOWN, number
from flopledger.sql.capacity import Capacity, find_capacity
from flopledger.sql.store import Store

_FIRST, _LAST = datetime(1970, 1, 1, tzinfo=UTC), datetime(2100, 1, 1, tzinfo=UTC)
_SIGNS = {"USD": "$", "EUR": "€", "GBP": "£"}


class Views:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._answers: dict[str, pl.DataFrame] = {}
        self._capacity: Capacity | None = None

    def rows(self, sql: str, **parameters: Any) -> list[Row]:
        """Parameters are written `%(name)s`, and quoted by the driver.

        The parts of a page share what they ask alike, until `forget`.
        """
        if (question := repr((sql, parameters))) not in self._answers:
            self._answers[question] = self.store.frame(sql, parameters)
        return self._answers[question].to_dicts()

    def forget(self) -> None:
        self._answers.clear()
        self._capacity = None

    def one(self, sql: str, **parameters: Any) -> Row:
        """The first row, or an empty one."""
        return next(iter(self.rows(sql, **parameters)), {})

    @property
    def capacity(self) -> Capacity:
        """All parts of a page draw on the same copy."""
        self._capacity = self._capacity or find_capacity(self.store)
        return self._capacity

    def is_empty(self) -> bool:
        return not self.rows("SELECT 1 FROM streams LIMIT 1")

    @cached_property
    def is_live(self) -> bool:
        """Something other than files has reported to the store."""
        return bool(self.rows("SELECT 1 FROM streams WHERE is_live LIMIT 1"))

    @cached_property
    def currencies(self) -> list[str]:
        named = self.rows("SELECT DISTINCT currency FROM contracts WHERE currency IS NOT NULL")
        return sorted({_SIGNS.get(code, code) for code in (str(row["currency"]) for row in named)})

    @property
    def currency(self) -> str:
        """A sign, or a code and a space. Blank when the prices name none, or several."""
        sign = self.currencies[0] if len(self.currencies) == 1 else ""
        return f"{sign} " if len(sign) > 1 else sign

    def money(self, amount: float | None) -> str:
        if amount is None:
            return UNKNOWN
        text = f"{amount:,.0f}" if amount >= 1000 else f"{amount:,.2f}"
        return self.currency + (number(amount) if 0 < amount < 0.01 else text)


@dataclass(frozen=True)
class Window:
    start: datetime | None = None
    end: datetime | None = None
    """Exclusive."""

    @classmethod
    def parse(cls, start: str | None, end: str | None) -> "Window":
        window = cls(_moment(start), _moment(end))
        if window.start and window.end and window.end <= window.start:
            raise InputError("the time range in this link ends before it starts")
        return window

    def __bool__(self) -> bool:
        return bool(self.start or self.end)

    @property
    def parameters(self) -> dict[str, str | None]:
        """As a link holds it."""
        texts = (
            f"{m:%Y-%m-%dT%H:%M:%S}".removesuffix("T00:00:00") if m else None
            for m in (self.start, self.end)
        )
        return dict(zip(("from", "to"), texts, strict=True))

    @property
    def seconds(self) -> tuple[float, float]:
        return (self.start or _FIRST).timestamp(), (self.end or _LAST).timestamp()

    def holds(self, column: str) -> str:
        """SQL: the time in `column` is inside. What has no date is only in the whole of time."""
        return self.touches(column, column)

    def touches(self, start: str, end: str) -> str:
        first_s, last_s = self.seconds
        if not self:
            return "1"
        return (
            f"(toFloat64(coalesce({end}, {start})) >= {first_s} AND toFloat64({start}) < {last_s})"
        )

    def has_day(self, column: str = "day") -> str:
        first_s, last_s = self.seconds
        start = f"toFloat64(toDateTime({column}, 'UTC'))"
        return f"({start} + 86400 > {first_s} AND {start} < {last_s})" if self else "1"


def _moment(text: str | None) -> datetime | None:
    if not text:
        return None
    try:
        moment = datetime.fromisoformat(text)
        moment = moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise InputError(f"{text[:40]!r} in this link is not a time such as 2026-05-01") from None
    return min(max(moment, _FIRST), _LAST)


def midnight(day: date) -> datetime:
    return datetime(day.year, day.month, day.day, tzinfo=UTC)
