"""Run a user's query so that it changes nothing."""

import re

from clickhouse_connect.driver.client import Client

from flopledger.core.errors import StoreError
from flopledger.sql.connection import clickhouse_errors

_READING_STATEMENT = re.compile(r"\(*(SELECT|WITH|SHOW|DESCRIBE|EXPLAIN|EXISTS)\b")
_QUOTED = re.compile(r"'(?:[^'\\]|\\.)*'|`(?:[^`\\]|\\.)*`")


def run_read_only(client: Client, sql: str, output_format: str) -> tuple[bytes, str]:
    """The output and its format, since a FORMAT clause wins. The client stays read-only."""
    if not re.fullmatch(r"\w+", output_format):
        raise StoreError(f"{output_format!r} is not the name of a ClickHouse format")
    with clickhouse_errors("the query failed"):
        # The engine's own rendering is one statement, with no comments and one spelling of each
        # keyword. It is checked because `readonly` still lets the embedded engine write files.
        statement = client.query(
            "SELECT formatQuerySingleLine({sql:String})", parameters={"sql": sql}
        ).result_rows[0][0]
        code = _QUOTED.sub("''", statement)
        if not _READING_STATEMENT.match(code) or "INTO OUTFILE" in code:
            raise StoreError("the query was refused: `flopledger sql` only reads")
        if client.get_client_setting("readonly") != "1":
            client.set_client_setting("readonly", 1)
        if clause := re.search(r" FORMAT `?(\w+)`?( SETTINGS [^()]*)?$", statement):
            return client.raw_query(statement), clause[1]
        return client.raw_query(statement, fmt=output_format), output_format
