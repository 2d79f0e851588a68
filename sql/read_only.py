"""Run a user's query so that it changes nothing, stays inside the store, and costs little."""

import re
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import BinaryIO, cast

from clickhouse_connect.driver.binding import format_str, quote_identifier
from clickhouse_connect.driver.client import Client
from clickhouse_connect.driver.exceptions import ClickHouseError
from urllib3.exceptions import HTTPError

from flopledger.sql import guard
from flopledger.sql.connection import may_set
from flopledger.sql.limits import Limits, QueryError, refusal

NETWORK_ERROR = 210
TOO_MANY_ROWS_OR_BYTES = 396
_FIXED_SETTINGS = {
    # A result that was cut short must not pass for the whole.
    "result_overflow_mode": "throw",
    "timeout_overflow_mode": "throw",
    # clickhouse-connect asks for compression only when it finds this on.
    "enable_http_compression": "1",
}


@dataclass(frozen=True)
class Answer:
    body: bytes
    output_format: str


@dataclass(frozen=True)
class _Escaped:
    """A parameter's value that is already in ClickHouse's text form, and must pass unchanged."""

    text: str

    def __str__(self) -> str:
        return self.text


def text_parameters(query: str, values: Mapping[str, str]) -> dict[str, str]:
    """ClickHouse reads escapes in a text parameter. An array or a tuple has its own quoting."""
    escapes = str.maketrans({"\\": "\\\\", "\t": "\\t", "\n": "\\n"})
    texts = set(re.findall(r"\{\s*(\w+)\s*:\s*String\s*\}", query))
    return {name: v.translate(escapes) if name in texts else v for name, v in values.items()}


class Reader:
    """Safe to share among threads. `client` keeps its own settings and rights."""

    def __init__(self, client: Client, limits: Limits) -> None:
        self._client = client
        self._limits = limits
        self._is_embedded = client.uri.startswith("chdb://")
        self.database = client.database or ""

    def run(
        self,
        sql: str,
        default_format: str,
        parameters: Mapping[str, str] | None = None,
        settings: Mapping[str, str] | None = None,
    ) -> Answer:
        with _query_errors():
            printed = self._client.raw_query(
                "SELECT formatQuerySingleLine({sql:String})", {"sql": sql}, fmt="RawBLOB"
            ).decode(errors="replace")
            checked = guard.check(printed, parameters or {}, self._names())
            output_format = checked.output_format or default_format
            guard.check_format(output_format)
            chosen = self._limits.settings({**(settings or {}), **checked.settings})
            run = self._on_the_engine if self._is_embedded else self._on_the_server
            body = run(checked, output_format, {**chosen, **_FIXED_SETTINGS, "readonly": "1"})
        if len(body) > self._limits.result_bytes:
            raise QueryError(
                f"the query failed: its result is over the limit of {self._limits.result_mb} MB",
                TOO_MANY_ROWS_OR_BYTES,
            )
        return Answer(body, output_format)

    def _on_the_engine(
        self, checked: guard.Checked, output_format: str, settings: dict[str, str]
    ) -> bytes:
        import chdb

        # `readonly` cannot be taken back, so each query has a connection of its own.
        with closing(chdb.connect(self._client.uri.removeprefix("chdb://"))) as connection:
            connection.query(f"USE {quote_identifier(self.database)}")
            verdict = connection._conn.classify_query(checked.text)
            if (verdict["query_class"].name, verdict["statement_count"]) != ("READ_ONLY", 1):
                raise refusal("it does more than read")
            changes = ", ".join(f"{name} = {format_str(value)}" for name, value in settings.items())
            connection.query(f"SET {changes}")
            result = connection._conn.query(
                f"{checked.text} FORMAT {output_format}", "TSV", params=checked.parameters
            )
            return bytes(result.get_memview().view()[: self._limits.result_bytes + 1])

    def _on_the_server(
        self, checked: guard.Checked, output_format: str, settings: dict[str, str]
    ) -> bytes:
        allowed = {name: value for name, value in settings.items() if may_set(self._client, name)}
        stream = self._client.raw_stream(
            checked.text,
            {name: _Escaped(value) for name, value in checked.parameters.items()},
            # Otherwise an error can come after the status line, as part of the result.
            settings={**allowed, "wait_end_of_query": "1"},
            fmt=output_format,
        )
        with closing(cast(BinaryIO, stream)) as output:
            return output.read(self._limits.result_bytes + 1)

    def _names(self) -> guard.Names:
        # A server can gain a database at any time. The embedded engine is ours alone.
        others = self._first_databases if self._is_embedded else self._other_databases()
        return guard.Names(*self._functions, others | {"system", "information_schema"})

    def _other_databases(self) -> frozenset[str]:
        return self._list("databases", "WHERE name != currentDatabase()")

    @cached_property
    def _first_databases(self) -> frozenset[str]:
        return self._other_databases()

    @cached_property
    def _functions(self) -> tuple[frozenset[str], frozenset[str]]:
        return self._list("table_functions"), self._list("functions")

    def _list(self, system_table: str, condition: str = "") -> frozenset[str]:
        sql = f"SELECT name FROM system.{system_table} {condition}"
        names = self._client.raw_query(sql, fmt="TSVRaw")
        return frozenset(names.decode(errors="replace").lower().splitlines())


@contextmanager
def _query_errors() -> Iterator[None]:
    try:
        yield
    except (ClickHouseError, HTTPError, RuntimeError, OSError) as error:
        code = re.search(r"Code: (\d+)", str(error))
        if not code:
            # The driver's message would show the server's address to whoever asked.
            raise QueryError("the query failed: the store does not answer", NETWORK_ERROR) from None
        cause = str(error).split("DB::Exception: ")[-1]
        cause = re.sub(r"(?s):? In scope SELECT formatQuery.*| \((version|for url) .*", "", cause)
        cause = cause.strip()
        # A SQL port's own message has the opening already.
        message = cause if cause.startswith("the query ") else f"the query failed: {cause}"
        raise QueryError(message, int(code[1])) from None
