"""Open the ClickHouse behind a store: embedded in a folder, or a server at a URL."""

import fcntl
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import clickhouse_connect
from clickhouse_connect.driver.binding import quote_identifier
from clickhouse_connect.driver.client import Client
from clickhouse_connect.driver.exceptions import ClickHouseError

from flopledger.core.errors import StoreError
from flopledger.sql import schema

DATABASE = "flopledger"
MARKER_FILE = "flopledger-store.json"
_ENGINE_FOLDER = "clickhouse"
_SETTINGS = {"max_partitions_per_insert_block": 0, "max_memory_usage": 8 * 2**30}


def is_url(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def public_name(location: str) -> str:
    """The location without its password or query, for messages."""
    if not is_url(location):
        return location
    url = urlsplit(location)
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"


@contextmanager
def clickhouse_errors(context: str) -> Iterator[None]:
    try:
        yield
    except (ClickHouseError, OSError) as error:
        cause = str(error).split("DB::Exception: ")[-1]
        raise StoreError(f"{context}: {re.sub(r' [(]version .*', '', cause).strip()}") from None


@contextmanager
def connect(location: str, *, create: bool) -> Iterator[Client]:
    """A client on the store's database, migrated to the current format."""
    opener = _server(location) if is_url(location) else _embedded(Path(location), create)
    name = public_name(location)
    with opener as (client, database):
        try:
            with clickhouse_errors(f"cannot open the store {name}"):
                if not client.command(f"EXISTS DATABASE {quote_identifier(database)}"):
                    if not create:
                        raise _no_store(name)
                    client.command(f"CREATE DATABASE IF NOT EXISTS {quote_identifier(database)}")
                client.database = database
                schema.migrate(client, name)
            yield client
        finally:
            client.close()


def _no_store(name: str) -> StoreError:
    return StoreError(f"there is no store at {name}; `flopledger import PATH` makes one")


@contextmanager
def _server(location: str) -> Iterator[tuple[Client, str]]:
    try:
        url = urlsplit(location)
        with clickhouse_errors(f"cannot reach the store {public_name(location)}"):
            client = clickhouse_connect.get_client(
                dsn=url._replace(path="").geturl(), settings=dict(_SETTINGS)
            )
    except ValueError:
        raise StoreError("the store's URL is not of the form http://HOST:PORT/DATABASE") from None
    yield client, url.path.strip("/") or DATABASE


@contextmanager
def _embedded(folder: Path, create: bool) -> Iterator[tuple[Client, str]]:
    marker = folder / MARKER_FILE
    context = f"cannot open the store {folder}"
    if "?" in str(folder.resolve()):
        raise StoreError(f"{context}: the engine reads a '?' in its path as the start of options")
    with clickhouse_errors(context):
        # Starting the engine writes to its folder, so the version is also kept outside it.
        found = _marked_version(marker) if marker.exists() else None
        if found is None and not create:
            raise _no_store(str(folder))
        schema.refuse_newer(found or 0, str(folder))
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / "lock").open("a")
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StoreError(f"the store {folder} is in use by another process") from None
        with clickhouse_errors(context):
            if found != schema.format_version():
                draft = marker.with_suffix(".new")
                draft.write_text(json.dumps({"format": schema.format_version()}) + "\n")
                draft.replace(marker)
            client = clickhouse_connect.get_client(
                interface="chdb", path=str(folder / _ENGINE_FOLDER), settings=dict(_SETTINGS)
            )
        yield client, DATABASE


def _marked_version(marker: Path) -> int:
    try:
        return int(json.loads(marker.read_bytes())["format"])
    except (ValueError, KeyError, TypeError):
        raise StoreError(f"{marker} is damaged: it should state the store's format") from None
