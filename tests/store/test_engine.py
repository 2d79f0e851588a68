import pytest
from clickhouse_connect.driver.exceptions import DatabaseError

from flopledger.core.errors import StoreError
from flopledger.sql.connection import another_client, connect

from support import run, write


def test_the_engine_is_capped_and_has_no_way_out(tmp_path, monkeypatch):
    """Even the store's own connection: this layer holds if a query gets past the guard."""
    monkeypatch.setenv("FLOPLEDGER_ENGINE_MEMORY_MB", "4000")
    location, mine = str(tmp_path / "a & <b>%41"), write(tmp_path / "mine.txt", "private")
    with connect(location, create=True):
        client = another_client(location)
        assert client.command("SELECT count() FROM jobs") == 0
        cap = "SELECT value FROM system.server_settings WHERE name = 'max_server_memory_usage'"
        assert client.command(cap) == 4000 * 2**20
        with pytest.raises(DatabaseError, match="ACCESS_DENIED"):
            client.command(f"SELECT * FROM file('{mine}', LineAsString)")
    assert not client.ping()
    with pytest.raises(StoreError, match="not open"):
        another_client(location)


def test_a_bad_memory_cap_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("FLOPLEDGER_ENGINE_MEMORY_MB", "2GB")
    assert "FLOPLEDGER_ENGINE_MEMORY_MB is '2GB'" in run("report", "--store", tmp_path).stderr
