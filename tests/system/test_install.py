"""The product runs once installed, far from its checkout."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from live import Demo, Service, events_request
from support import ROOT, worked_example, write_events

pytestmark = pytest.mark.system

# It links the dependencies from its cache, where pip would take minutes to unpack them.
UV = Path(sys.executable).with_name("uv")
FOLDERS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]


def call(*command, cwd):
    kept = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=kept, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def commit_of_the_working_tree(copy):
    listed = call("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in (name for name in listed.splitlines() if (ROOT / name).is_file()):
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name)
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for step in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        call("git", *step, cwd=copy)
    return copy


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(folder): path.read_bytes() for path in files}


def install(requirement, folder, repository):
    """Its `flopledger`, once every file of the packaged folders is known to be there."""
    call(UV, "venv", "--python", sys.executable, folder, cwd=folder.parent)
    python = folder / "bin" / "python"
    call(UV, "pip", "install", "--python", python, requirement, cwd=folder)
    (site,) = folder.glob("lib/*/site-packages")
    for package, source in FOLDERS.items():
        installed, written = (
            contents(site.joinpath(*package.split("."))),
            contents(repository / source),
        )
        assert installed.keys() == written.keys()
        assert installed == written
        assert not (site / Path(source).name).exists()
    assert list(site.glob("flopledger-*.dist-info/licenses/LICENSE"))
    return python.with_name("flopledger")


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installs")
    repository = commit_of_the_working_tree(folder / "repository")
    # uv builds the wheel from the source distribution.
    call(UV, "build", "--python", sys.executable, "--out-dir", "dist", repository, cwd=folder)
    (wheel,) = folder.glob("dist/*.whl")
    installed = {
        "wheel": install(wheel, folder / "wheel", repository),
        "git": install(f"git+{repository.as_uri()}", folder / "git", repository),
    }
    shutil.rmtree(repository)
    yield installed
    shutil.rmtree(folder)


@pytest.fixture
def command(request, commands, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setattr(Service, "program", [str(commands[request.param])])
    return commands[request.param]


@pytest.mark.parametrize("command", ["wheel", "git"], indirect=True)
def test_report(command, tmp_path):
    events = write_events(tmp_path / "events.csv", worked_example())
    output = call(command, "report", "--json", events, cwd=tmp_path)
    assert round(json.loads(output)["jobs"][0]["goodput"], 4) == 0.4673


# The two installs hold the same files, so each of the slow commands runs from one.
@pytest.mark.parametrize("command", ["git"], indirect=True)
def test_serve(command, tmp_path):
    with Service(tmp_path / "store") as service:
        service.send(events_request(worked_example()))
        assert service.rows("SELECT round(goodput, 4) AS g FROM jobs") == [{"g": 0.4673}]


@pytest.mark.parametrize("command", ["wheel"], indirect=True)
def test_demo(command, tmp_path):
    with Demo(tmp_path / "store") as demo:
        (week,) = demo.rows_now("SELECT sum(slurm_gpu_hours) AS hours FROM reconciliation_daily")
        assert week["hours"] > 0
        assert demo.get(demo.dashboard_url).status == 200
