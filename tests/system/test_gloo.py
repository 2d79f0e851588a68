"""Real PyTorch processes on Gloo, judged from their traces alone and from their dumps alone."""

import os
import subprocess
from pathlib import Path

import pytest

from storeless import analysed
from support import only_job

pytestmark = pytest.mark.system
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
PYTHON = CACHE / "flopledger-ci" / "torch" / "bin" / "python"
PLANTED = {
    "healthy": [],
    "slow_rank": [("slow_rank", [2])],
    "pauses": [("pauses", [1])],
    "hang": [("hang", [3])],
    "mismatch": [("hang", [3])],
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    if not PYTHON.exists():
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f"PyTorch is not at {PYTHON}; .ci/install-torch puts it there")
    folder = tmp_path_factory.mktemp("gloo")
    # Other tests would give a rank real pauses. Without the right to go first, nice only warns.
    job = Path(__file__).with_name("gloo_job.py")
    command = ["nice", "-n", "-15", PYTHON, job, folder, *PLANTED]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    return folder


@pytest.mark.parametrize("source", ["traces", "dumps", ""], ids=["traces", "dumps", "both"])
@pytest.mark.parametrize("scenario", PLANTED)
def test_what_was_planted_is_found_and_nobody_else_is_blamed(runs, scenario, source):
    # Only grouping the two folders into one job needs a store.
    job = analysed(runs / scenario / source) if source else only_job(runs / scenario)
    # A busy machine really does stall all four at times, which is a finding that blames nobody.
    blaming = [f for f in job["findings"] if f["ranks"] or f["hosts"] or f["kind"] == "hang"]
    assert [(f["kind"], f["ranks"]) for f in blaming] == PLANTED[scenario]
    assert (job["ranks"], job["gpu_hours"] > 0) == (4, True)
    assert all(("mismatched" in f["summary"]) == (scenario == "mismatch") for f in blaming)
