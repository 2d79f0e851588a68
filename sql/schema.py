"""Bring a store's tables and views up to this program's format."""

import re
from functools import cache
from importlib import resources

from clickhouse_connect.driver.binding import quote_identifier
from clickhouse_connect.driver.client import Client

from flopledger.core.errors import StoreError
from flopledger.sql import views
from flopledger.sql.cluster import Cluster

_VERSIONS_TABLE = (
    "CREATE TABLE IF NOT EXISTS schema_migrations (version UInt32) "
    "ENGINE = ReplacingMergeTree ORDER BY version"
)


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
    name = quote_identifier(database)
    if not client.command(f"EXISTS DATABASE {name}"):
        if not create:
            return False
        alone = f"CREATE DATABASE IF NOT EXISTS {name}"
        client.command(Cluster(cluster, database).create_database() if cluster else alone)
    client.database = database
    return True


def migrate(client: Client, store_name: str, cluster: str | None = None) -> None:
    """Every statement can be run twice, so a migration that was cut short is simply run again."""
    applied, layout = 0, Cluster(cluster, client.database or "") if cluster else None
    if client.command("EXISTS TABLE schema_migrations"):
        applied = int(client.raw_query("SELECT max(version) FROM schema_migrations", fmt="TSV"))
        refuse_newer(applied, store_name)
        found = _cluster_of(client)
        if layout and layout != found:
            made_for = f"the cluster {found.name!r}" if found else "one server"
            raise StoreError(
                f"the store {store_name} was made for {made_for}, not for the cluster "
                f"{cluster!r}. Name another database in its URL to start a store there."
            )
        layout = found
    for statement in pending_statements(applied, layout):
        client.command(statement)


def pending_statements(applied: int, cluster: Cluster | None) -> list[str]:
    statements = [] if applied else [_VERSIONS_TABLE]
    for version, script in migrations().items():
        if version > applied:
            statements += _statements(script)
            # Before the last version is recorded, so that a kill cannot leave the old views.
            if version == format_version():
                statements += views.definitions().values()
            statements.append(f"INSERT INTO schema_migrations VALUES ({version})")
    return (
        [one for text in statements for one in cluster.statements(text)] if cluster else statements
    )


def execute(client: Client, statement: str) -> None:
    """Change the store with a statement written for one server, be it on one or on a cluster."""
    cluster = _cluster_of(client)
    for one in cluster.statements(statement) if cluster else [statement]:
        client.command(one)


def _cluster_of(client: Client) -> Cluster | None:
    """The tables themselves say, so only the process that makes them has to be told."""
    if client.uri.startswith("chdb://"):
        return None
    name = client.raw_query(
        "SELECT extract(engine_full, '^Distributed[(]''([^'']+)') FROM system.tables "
        "WHERE database = currentDatabase() AND name = 'schema_migrations'",
        fmt="RawBLOB",
    )
    return Cluster(name.decode(), client.database or "") if name else None


def _statements(script: str) -> list[str]:
    code = re.sub(r"(?m)^--.*$", "", script)
    return [text.strip() for text in re.split(r"(?m);$", code) if text.strip()]
