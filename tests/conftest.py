import os
import uuid
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import clickhouse_connect
import pytest
from clickhouse_connect.driver.binding import format_str

from flopledger.app import comparing, reporting
from flopledger.sql import engine

from scratch_store import ScratchStore

TEST_SERVER = os.environ.get("FLOPLEDGER_TEST_SERVER")
# Workers take whole files in order. One of these taken last would run on alone.
LONGEST = ("dashboard", "server_store", "collector_service", "sdk_torch", "alerts", "agent_slurm")


def pytest_collection_modifyitems(items):
    places = {f"test_{name}": place for place, name in enumerate(LONGEST)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


@pytest.fixture(autouse=True)
def _private_default_store(tmp_path_factory, monkeypatch):
    """No test may touch the store or settings of whoever runs it."""
    for name in ("FLOPLEDGER_STORE", "FLOPLEDGER_CONFIG"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.getbasetemp() / "no-config"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data-home")))


@pytest.fixture(autouse=True, scope="session")
def _one_scratch_store():
    with closing(ScratchStore()) as scratch, pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine, "running", scratch.make_way)
        for module in (comparing, reporting):
            patch.setattr(module, "temporary_store", scratch.emptied)
        yield


@contextmanager
def _new_store(tmp_path_factory, server):
    if not server:
        yield tmp_path_factory.mktemp("stores") / "store"
        return
    database, url = f"flopledger_test_{uuid.uuid4().hex}", urlsplit(server)
    yield url._replace(path=f"/{database}").geturl()
    with closing(clickhouse_connect.get_client(dsn=url._replace(path="").geturl())) as client:
        cluster = os.environ.get("FLOPLEDGER_STORE_CLUSTER")
        everywhere = f" ON CLUSTER {format_str(cluster)}" if cluster else ""
        client.command(f"DROP DATABASE IF EXISTS {database}{everywhere} SYNC")


@pytest.fixture
def store(request, tmp_path_factory):
    """Where a new store can be made: a folder, or a database on FLOPLEDGER_TEST_SERVER."""
    server = None if request.node.get_closest_marker("embedded") else TEST_SERVER
    with _new_store(tmp_path_factory, server) as location:
        yield location


@pytest.fixture(scope="module")
def module_store(tmp_path_factory):
    with _new_store(tmp_path_factory, TEST_SERVER) as location:
        yield location
