import os
import subprocess
import sys
import time

import pytest

from flopledger.ingest.collector import trim_traces
from flopledger.ingest.collector.trim_traces import HEAD_BYTES, trim

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="GPU nodes run Linux")
MIB = 2**20
DAY_S = 86_400


def trace(path, mib, age_s=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"x" * (mib * MIB))
    os.utime(path, (time.time() - age_s,) * 2)
    return path


def used_mib(path):
    return round(path.stat().st_blocks * 512 / MIB, 1)


def test_nothing_is_freed_within_the_budget(tmp_path):
    files = [trace(tmp_path / f"a-pid{n}.log", 1, age_s=n * 3600) for n in range(3)]
    assert trim(tmp_path, None, 3 * MIB, DAY_S) == []
    assert not any(b"\0" in file.read_bytes() for file in files)


def test_running_jobs_share_the_budget_and_keep_their_first_block_and_newest_lines(tmp_path):
    small, large, larger = (trace(tmp_path / "j" / f"a-pid{mib}.log", mib) for mib in (1, 4, 6))
    ended = trace(tmp_path / "k" / "a-pid9.log", 2, age_s=3600)
    modified_ns = ended.stat().st_mtime_ns
    assert trim(tmp_path, "a", 5 * MIB, DAY_S) == []
    assert [used_mib(file) for file in (small, large, larger, ended)] == [1, 2, 2, 0]
    assert larger.read_bytes() == b"x" * HEAD_BYTES + bytes(4 * MIB - HEAD_BYTES) + b"x" * 2 * MIB
    assert ended.stat().st_mtime_ns == modified_ns


def test_the_oldest_ended_job_goes_first(tmp_path):
    older, newer = (trace(tmp_path / f"a-pid{age_s}.log", 1, age_s) for age_s in (7200, 3600))
    trim(tmp_path, None, MIB, DAY_S)
    assert (used_mib(older), used_mib(newer)) == (0, 1)


def test_old_traces_and_then_their_folders_are_deleted(tmp_path):
    old = trace(tmp_path / "nccl-inspector-1" / "a.example.org-pid1.log", 1, age_s=2 * DAY_S)
    trim(tmp_path, "a", 9 * MIB, DAY_S)
    assert not old.exists()
    (tmp_path / "checkpoints").mkdir()
    for folder in tmp_path.iterdir():
        os.utime(folder, (0, 0))
    (tmp_path / "nccl-inspector-2").mkdir()
    trim(tmp_path, "a", 9 * MIB, DAY_S)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoints", "nccl-inspector-2"]


@pytest.mark.parametrize("age_s", [0, 2 * DAY_S])
def test_other_files_other_hosts_and_links_are_left_alone(tmp_path, age_s):
    folder = tmp_path / "traces"
    names = ("traces/slurm-1.a.out", "traces/ab-pid1.log", "outside/a-pid1.log", "outside/hard")
    others = [trace(tmp_path / name, 1, age_s) for name in names]
    (folder / "a-pid2.log").symlink_to(others[2])
    (folder / "a-pid3.log").hardlink_to(others[3])
    (folder / "linked").symlink_to(tmp_path / "outside")
    os.mkfifo(folder / "a-pid4.log")
    assert trim(folder, "a", 1, DAY_S) == []
    assert [used_mib(file) for file in others] == [1] * 4


def test_a_copy_runs_without_the_package(tmp_path):
    def call(*arguments):
        command = [sys.executable, "-I", "-S", trim_traces.__file__, *arguments]
        return subprocess.run(command, capture_output=True, text=True)

    file = trace(tmp_path / "a-pid1.log", 3)
    assert call(tmp_path, "--budget-mib=1").returncode == 0
    assert used_mib(file) == 1
    assert "absent is not a folder" in call(tmp_path / "absent").stderr
    assert "0 is not a positive number" in call(tmp_path, "--keep-days=0").stderr
