"""The pages' way to the store's views."""

from functools import cached_property
from typing import Any

import polars as pl

from flopledger.dashboards.blocks import Row
from flopledger.dashboards.wording import UNKNOWN, number
from flopledger.sql.capacity import Capacity, find_capacity
from flopledger.sql.store import Store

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
