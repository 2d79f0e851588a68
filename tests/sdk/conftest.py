import os

import pytest

from flopledger_sdk import _warnings

LAUNCHERS = ("OTEL_", "SLURM", "FLOPLEDGER_ENDPOINT", "TORCHELASTIC_", "OMPI_", "PMI_", "CUDA_")


@pytest.fixture(autouse=True)
def runs_folder(monkeypatch, tmp_path):
    """No launcher, no service, and a folder for the SDK's files."""
    for name in list(os.environ):
        if name.startswith(LAUNCHERS) or name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("FLOPLEDGER_DIR", str(tmp_path / "runs"))
    monkeypatch.setattr(_warnings, "_said", set())
    return tmp_path / "runs"
