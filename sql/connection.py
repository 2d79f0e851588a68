"""Open the ClickHouse behind a store: embedded in a folder, or a server at a URL."""

import json
import os
import re
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import unquote, urlsplit

import clickhouse_connect
from clickhouse_connect.driver.client import Client as Client
from clickhouse_connect.driver.exceptions import ClickHouseError
from clickhouse_connect.driver.httputil import get_pool_manager

from flopledger.core.errors import DiskFullError, StoreError
from flopledger.sql import engine, schema, server
from flopledger.sql.folder import MARKER_FILE as MARKER_FILE
from flopledger.sql.folder import Service as Service
from flopledger.sql.folder import announce_service as announce_service
from flopledger.sql.folder import hold
from flopledger.sql.folder import running_service as running_service

DATABASE = "flopledger"
CLUSTER_VARIABLE = "FLOPLEDGER_STORE_CLUSTER"
ENGINE_FOLDER = "clickhouse"
RESTORING_FOLDER = "restoring"
# Keys travel in a query's text, and a fleet's are more than the usual 256 KiB.
_SETTINGS = {"max_partitions_per_insert_block": 0, "max_query_size": 16 * 2**20}
_DISK_FULL = re.compile(r"\(NOT_ENOUGH_SPACE\)|No space left on device|Disk quota exceeded")


class _Clients:
    """Those of one open store. They close with it: any one of them keeps the engine running."""

    def __init__(self, make: Callable[[], Client], database: str) -> None:
        self._make = make
        self._database = database
        self._made: weakref.WeakSet[Client] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._is_closed = False

    def another(self) -> Client:
        with self._lock:
            if self._is_closed:
                raise StoreError("the store has been closed")
            client = self._make()
            self._made.add(client)
        client.database = self._database
        return client

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for client in list(self._made):
                client.close()


_open_stores: dict[str, list[_Clients]] = {}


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
        if _DISK_FULL.search(str(error)):
            raise DiskFullError(f"{context}: its disk is full") from None
        raise StoreError(f"{context}: {re.sub(r' [(]version .*', '', cause).strip()}") from None


@contextmanager
def connect(
    location: str,
    *,
    create: bool,
    cluster: str | None = None,
    memory_mb: int | None = None,
    is_bare: bool = False,
) -> Iterator[Client]:
    """A client on the store's database, migrated to the current format.

    On a folder that `serve` holds, the client goes through its SQL port and can only read.
    `cluster` matters when the tables are made; `memory_mb` caps the embedded engine.
    A database that `is_bare` is not migrated, so a new one has no tables.
    """
    name = public_name(location)
    if cluster and not is_url(location):
        raise StoreError(f"a cluster needs the URL of one of its servers, and {name} is a folder")
    with ExitStack() as stack:
        with clickhouse_errors(f"cannot open the store {name}"):
            database, service = DATABASE, None
            if is_url(location):
                make, database = _server(location)
                cluster = cluster or os.environ.get(CLUSTER_VARIABLE)
            elif (service := running_service(location)) and service.sql_url:
                make = partial(service_client, service)
            else:
                make = stack.enter_context(_embedded(Path(location), create, memory_mb, is_bare))
            clients = stack.enter_context(closing(_Clients(make, database)))
            client = clients.another()
            if not service:
                server.refuse_older(client, name)
                client.database = None
                if not schema.use_database(client, database, create=create, cluster=cluster):
                    raise _no_store(name)
                if not is_bare:
                    schema.migrate(client, name, cluster)
        openings = _open_stores.setdefault(_key(location), [])
        openings.append(clients)
        stack.callback(openings.remove, clients)
        yield client


def another_client(location: str) -> Client:
    """A further connection, for another thread, to a store that this process has open."""
    openings = _open_stores.get(_key(location))
    if not openings:
        raise StoreError(f"the store {public_name(location)} is not open")
    with clickhouse_errors(f"cannot reach the store {public_name(location)}"):
        return openings[0].another()


def _key(location: str) -> str:
    return location if is_url(location) else str(Path(location).resolve())


def require_store(folder: Path) -> None:
    if not (folder / MARKER_FILE).exists():
        raise _no_store(str(folder))


def _no_store(name: str) -> StoreError:
    return StoreError(
        f"there is no store at {name}; `flopledger import PATH` or `flopledger serve` makes one, "
        "and --store or FLOPLEDGER_STORE names another"
    )


def _server(location: str) -> tuple[Callable[[], Client], str]:
    malformed = StoreError("the store's URL is not of the form http://HOST:PORT/DATABASE")
    try:
        url = urlsplit(location)
    except ValueError:
        raise malformed from None

    def make() -> Client:
        try:
            with clickhouse_errors(f"cannot reach the store {public_name(location)}"):
                # With no session, requests may overlap and may go to any server behind a balancer.
                client = clickhouse_connect.get_client(
                    dsn=url._replace(path="").geturl(),
                    interface=url.scheme,
                    autogenerate_session_id=False,
                )
        except ValueError:
            raise malformed from None
        for setting, value in (_SETTINGS | server.SETTINGS).items():
            if may_set(client, setting):
                client.set_client_setting(setting, value)
        return client

    return make, unquote(url.path.strip("/")) or DATABASE


def may_set(client: Client, setting: str) -> bool:
    """False for a read-only login, whose settings are the server's to choose."""
    known = client.server_settings.get(setting)
    return known is not None and not known.readonly


def service_client(service: Service) -> Client:
    return clickhouse_connect.get_client(
        dsn=service.sql_url,
        interface=urlsplit(service.sql_url or "").scheme,  # the client guesses it from the port
        username="default",
        password=service.read_token or "",
        autogenerate_session_id=False,
        # A pool of its own keeps the token away from a proxy named in the environment.
        pool_mgr=get_pool_manager(ca_cert=service.ca_file),
    )


@contextmanager
def _embedded(
    folder: Path, create: bool, memory_mb: int | None, is_bare: bool
) -> Iterator[Callable[[], Client]]:
    marker = folder / MARKER_FILE
    if "?" in str(folder.resolve()):
        raise StoreError(
            f"cannot open the store {folder}: "
            "the engine reads a '?' in its path as the start of options"
        )
    memory_bytes = engine.memory_cap_bytes(memory_mb)
    # Starting the engine writes to its folder, so the version is also kept outside it.
    found = _marked_version(marker) if marker.exists() else None
    if (folder / RESTORING_FOLDER).is_dir() and not (folder / ENGINE_FOLDER).exists():
        raise StoreError(f"a restore into {folder} has not finished; wait for it, or run it again")
    if found is None and not create:
        raise _no_store(str(folder))
    schema.refuse_newer(found or 0, str(folder))
    folder.mkdir(parents=True, exist_ok=True)
    with hold(folder):
        if found is None or (found != schema.format_version() and not is_bare):
            draft = marker.with_suffix(".new")
            with draft.open("w") as file:
                file.write(json.dumps({"format": schema.format_version()}) + "\n")
                file.flush()
                os.fsync(file.fileno())  # or a loss of power could leave it empty
            draft.replace(marker)
        path = (folder / ENGINE_FOLDER).resolve()
        with engine.running(path, memory_bytes):
            yield lambda: clickhouse_connect.get_client(
                interface="chdb", path=str(path), settings=dict(_SETTINGS)
            )


def _marked_version(marker: Path) -> int:
    try:
        return int(json.loads(marker.read_bytes())["format"])
    except (ValueError, KeyError, TypeError):
        raise StoreError(f"{marker} is damaged: it should state the store's format") from None
