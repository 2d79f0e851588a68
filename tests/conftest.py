import pytest


@pytest.fixture(autouse=True)
def _private_default_store(tmp_path_factory, monkeypatch):
    """No test may touch the store of whoever runs it."""
    monkeypatch.delenv("FLOPLEDGER_STORE", raising=False)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data-home")))


@pytest.fixture
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("stores") / "store"
