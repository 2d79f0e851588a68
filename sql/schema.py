"""Bring a store's tables up to this program's format."""

import re
from functools import cache
from importlib import resources

from clickhouse_connect.driver.binding import quote_identifier
from clickhouse_connect.driver.client import Client

from flopledger.core.errors import StoreError


@cache
def migrations() -> dict[int, str]:
    files = resources.files("flopledger.sql.migrations").iterdir()
    return {
        int(file.name.partition("_")[0]): file.read_text(encoding="utf-8")
        for file in sorted(files, key=lambda file: file.name)
        if file.name.endswith(".sql")
    }


def format_version() -> int:
    return max(migrations())


def refuse_newer(found: int, store_name: str) -> None:
    if found > format_version():
        raise StoreError(
            f"the store {store_name} has format {found}, and this flopledger reads formats up to "
            f"{format_version()}. Upgrade flopledger; the store was not changed."
        )


def use_database(client: Client, database: str, *, create: bool, cluster: str | None) -> bool:
    """False when it is not there and may not be made."""
    if not client.command(f"EXISTS DATABASE {quote_identifier(database)}"):
        if not create:
            return False
        client.command(f"CREATE DATABASE IF NOT EXISTS {quote_identifier(database)}")
    client.database = database
    return True


def migrate(client: Client, store_name: str, cluster: str | None = None) -> None:
    """Every statement can be run twice, so a migration that was cut short is simply run again."""
    applied = 0
    if client.command("EXISTS TABLE schema_migrations"):
        applied = int(client.raw_query("SELECT max(version) FROM schema_migrations", fmt="TSV"))
    refuse_newer(applied, store_name)
    if not applied:
        client.command(
            "CREATE TABLE IF NOT EXISTS schema_migrations (version UInt32) "
            "ENGINE = ReplacingMergeTree ORDER BY version"
        )
    for version, script in migrations().items():
        if version > applied:
            for statement in _statements(script):
                client.command(statement)
            client.command(f"INSERT INTO schema_migrations VALUES ({version})")


def _statements(script: str) -> list[str]:
    code = re.sub(r"(?m)^--.*$", "", script)
    return [text.strip() for text in re.split(r"(?m);$", code) if text.strip()]
