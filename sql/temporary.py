"""A store that lasts for one command. Its tables and views are made when first used.

A report uses a handful of them, and making them all would take longer than the report.
"""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, cast

import polars as pl
from clickhouse_connect.driver.exceptions import ClickHouseError

from flopledger.core.frames import Table
from flopledger.sql import schema
from flopledger.sql.connection import Client, connect
from flopledger.sql.store import Store

_MAKES = re.compile(r"CREATE (?:OR REPLACE )?(TABLE|VIEW) (?:IF NOT EXISTS )?(\w+)")
_USES = re.compile(r"\b(?:FROM|JOIN|INTO|TABLE|TO)\s+`?(\w+)")
# Nothing here outlives the process, so nothing need reach the disk.
_FSYNC = re.compile(r"\b(fsync_\w+) = 1")


@dataclass(frozen=True)
class _Statement:
    text: str
    makes: str | None
    is_table: bool
    uses: frozenset[str]


@cache
def _statements() -> list[_Statement]:
    found = []
    for text in schema.pending_statements(0, None):
        made = _MAKES.match(text)
        name, is_table = (made[2], made[1] == "TABLE") if made else (None, False)
        uses = frozenset(_USES.findall(text))
        found.append(_Statement(_FSYNC.sub(r"\1 = 0", text), name, is_table, uses))
    return found


class _LazyClient:
    """Makes what a statement names before it passes the statement on."""

    def __init__(self, client: Client) -> None:
        self.pending = list(_statements())
        self._client = client

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def raw_insert(self, table: str, *arguments: Any, **settings: Any) -> Any:
        self._make({table})
        return self._client.raw_insert(table, *arguments, **settings)

    def raw_query(self, sql: str, *arguments: Any, **settings: Any) -> Any:
        return self._run("raw_query", sql, *arguments, **settings)

    def command(self, sql: str, *arguments: Any, **settings: Any) -> Any:
        return self._run("command", sql, *arguments, **settings)

    def _run(self, method: str, sql: str, *arguments: Any, **settings: Any) -> Any:
        try:
            self._make(set(_USES.findall(sql)))
            return getattr(self._client, method)(sql, *arguments, **settings)
        except ClickHouseError as error:
            if "UNKNOWN_TABLE" not in str(error):
                raise
        # It names a table in a way that `_USES` does not see.
        self._execute(self.pending[:])
        return getattr(self._client, method)(sql, *arguments, **settings)

    def _make(self, names: set[str]) -> None:
        needed: list[_Statement] = []
        while True:
            # What makes nothing, such as a materialized view, goes with the tables that it uses.
            wider = [
                one
                for one in self.pending
                if (one.makes in names if one.makes else not names.isdisjoint(one.uses))
            ]
            if len(wider) == len(needed):
                return self._execute(needed)
            needed, names = wider, names.union(*(one.uses for one in wider))

    def _execute(self, statements: list[_Statement]) -> None:
        for statement in statements:
            self._client.command(statement.text)
            self.pending.remove(statement)


class TemporaryStore(Store):
    def __init__(self, client: Client) -> None:
        """`client` is on an empty database."""
        self._lazy = _LazyClient(client)
        super().__init__(cast(Client, self._lazy))

    def _note_imports(self, files: pl.DataFrame, *, is_finished: bool) -> None:
        """No later import will come."""

    def _after_earlier_imports(self, streams: pl.DataFrame) -> pl.DataFrame:
        return streams

    def select(self, table: Table, clauses: str, **parameters: Any) -> pl.DataFrame:
        if any(one.is_table and one.makes == table.name for one in self._lazy.pending):
            return table.empty()
        return super().select(table, clauses, **parameters)


@contextmanager
def temporary_store() -> Iterator[Store]:
    with (
        tempfile.TemporaryDirectory(prefix="flopledger-") as folder,
        connect(folder, create=True, is_bare=True) as client,
    ):
        yield TemporaryStore(client)
