import pytest


@pytest.fixture(autouse=True)
def _private_default_store(tmp_path_factory, monkeypatch):
    """No test may touch the store or settings of whoever runs it."""
    for name in ("FLOPLEDGER_STORE", "FLOPLEDGER_CONFIG"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.getbasetemp() / "no-config"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data-home")))


@pytest.fixture
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("stores") / "store"
