"""The SDK installs from its folder alone, and reports on the oldest versions that it allows."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from live import Service, free_ports
from support import ROOT

pytestmark = pytest.mark.system

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
OLDEST_PYTHON = CACHE / "flopledger-ci" / "oldest-python" / "bin" / "python"
UV = Path(sys.executable).with_name("uv")
TRAINER = """
import sys, flopledger_sdk
with flopledger_sdk.Run(sys.argv[1], model="llama3-8b", seq_len=8192) as run:
    for step, _ in enumerate(run.watch(range(5))):
        with run.step(step, tokens=8192):
            run.loss(2.5)
"""


def call(*command, cwd, **settings):
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "OTEL_"))}
    done = subprocess.run(command, cwd=cwd, env=kept | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_at_the_lower_bounds_over_http_and_grpc(tmp_path):
    if not OLDEST_PYTHON.exists():
        reason = f"there is no {OLDEST_PYTHON}; .ci/install-torch puts it there"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    project = tomllib.loads((ROOT / "sdk" / "pyproject.toml").read_text())["project"]
    assert all(name.startswith("opentelemetry-") for name in project["dependencies"])
    shutil.copytree(
        ROOT / "sdk", tmp_path / "sdk", ignore=shutil.ignore_patterns("*.egg-info", "build")
    )
    python = tmp_path / "env" / "bin" / "python"
    call(UV, "venv", "--python", OLDEST_PYTHON, "env", cwd=tmp_path)
    needed = [*project["dependencies"], *project["optional-dependencies"]["grpc"]]
    lowest = [one.partition(",")[0].replace(">=", "==") for one in needed]
    call(UV, "pip", "install", "--python", python, "./sdk[grpc]", *lowest, cwd=tmp_path)
    shutil.rmtree(tmp_path / "sdk")
    version = call(python, "-V", cwd=tmp_path).stdout.split()[1]
    assert version.startswith(project["requires-python"].removeprefix(">=") + ".")

    with Service(tmp_path / "store") as service:
        ways = {
            "grpc": {
                "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
                "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{service.grpc_address}",
            },
            "http": {"FLOPLEDGER_ENDPOINT": service.otlp_url},
        }
        for name, settings in ways.items():
            assert call(python, "-c", TRAINER, name, cwd=tmp_path, **settings).stderr == ""
        rows = service.rows(
            "SELECT job_id, steps, flops_per_token > 4e10 AS big FROM jobs ORDER BY 1"
        )
    assert rows == [{"job_id": name, "steps": 5, "big": 1} for name in ways]

    # These versions retry for a minute, and log each try.
    dead = {"FLOPLEDGER_ENDPOINT": f"127.0.0.1:{free_ports(1)[0]}"}
    errors = call("timeout", "20", python, "-c", TRAINER, "r", cwd=tmp_path, **dead).stderr
    assert len(errors.splitlines()) == 1
    shutil.rmtree(tmp_path / "env")
