"""The product runs once installed, far from its checkout."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, worked_example, write_events

pytestmark = pytest.mark.system

# It links the dependencies from its cache, where pip would take minutes to unpack them.
UV = Path(sys.executable).with_name("uv")


def call(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def repository(tmp_path):
    """The working tree as a commit, with none of its build products."""
    copy = tmp_path / "repository"
    listed = call("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in (name for name in listed.splitlines() if (ROOT / name).is_file()):
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name)
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for step in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        call("git", *step, cwd=copy)
    return copy


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_report_runs_after_an_install(tmp_path, repository, source):
    call(UV, "venv", "--python", sys.executable, "env", cwd=tmp_path)
    python = tmp_path / "env" / "bin" / "python"
    requirement = f"git+{repository.as_uri()}"
    if source == "wheel":
        build = "-m", "pip", "wheel", "--no-deps", "-w", "wheels", repository
        call(sys.executable, *build, cwd=tmp_path)
        (requirement,) = (tmp_path / "wheels").iterdir()
    call(UV, "pip", "install", "--python", python, requirement, cwd=tmp_path)
    shutil.rmtree(repository)

    events = write_events(tmp_path / "events.csv", worked_example())
    output = call(python.with_name("flopledger"), "report", "--json", events, cwd=tmp_path)
    assert round(json.loads(output)["jobs"][0]["goodput"], 4) == 0.4673
    bare = "import importlib.util as u; print(u.find_spec('ingest'), u.find_spec('sql'))"
    assert call(python, "-c", bare, cwd=tmp_path) == "None None\n"
    shutil.rmtree(tmp_path / "env")
