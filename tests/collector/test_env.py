import csv
import os
import subprocess
from pathlib import Path

import pytest

from flopledger.core.gpu_fields import GPU_FIELDS, XID_COUNT, meaning, short_name

from support import run


def job_environment(tmp_path, *flags, **slurm):
    """What a trainer sees after the printed lines, in a strict shell."""
    script = f"set -euo pipefail\n{run('env', *flags).stdout}\nprintf '\\0'; env -0"
    env = {"PATH": os.environ["PATH"], **slurm}
    done = subprocess.run(["bash", "-c", script], env=env, cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    return dict(pair.split("=", 1) for pair in done.stdout.decode().split("\0")[1:-1])


def test_the_lines_turn_on_both_sources_and_make_their_folders(tmp_path):
    traces = tmp_path / "traces"
    seen = job_environment(
        tmp_path, "--trace-dir", f"{traces}/", SLURM_JOB_ID="4821", SLURM_RESTART_COUNT="2"
    )
    assert seen["NCCL_INSPECTOR_ENABLE"] == seen["NCCL_INSPECTOR_DUMP_VERBOSE"] == "1"
    assert seen["NCCL_INSPECTOR_DUMP_THREAD_INTERVAL_MICROSECONDS"] == "500"
    assert seen["NCCL_INSPECTOR_DUMP_DIR"] == f"{traces}/nccl-inspector-4821"
    assert seen["TORCH_NCCL_DUMP_ON_TIMEOUT"] == "1"
    dumps = tmp_path / "flight-recorder-4821" / "restart-2"
    assert seen["TORCH_FR_DUMP_TEMP_FILE"] == f"{dumps}/nccl_trace_rank_"
    assert dumps.is_dir()
    assert (traces / "nccl-inspector-4821").is_dir()


def test_a_folders_name_stays_text_and_slurm_is_not_needed(tmp_path):
    folder = tmp_path / "it's $(touch ran) `touch ran` {a} 100%"
    flags = [word for flag in ("trace", "log", "dump") for word in (f"--{flag}-dir", folder)]
    seen = job_environment(tmp_path, *flags, "--inspector-plugin", "a b;c.so")
    assert Path(seen["NCCL_INSPECTOR_DUMP_DIR"]).parent == folder
    assert Path(seen["TORCH_FR_DUMP_TEMP_FILE"]).parents[2] == folder
    assert seen["NCCL_PROFILER_PLUGIN"] == "a b;c.so"
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize(
    ("flag", "value", "cause"),
    [
        ("--trace-dir", "traces", "absolute path"),
        ("--log-dir", "/a\necho b", "control character"),
        ("--inspector-plugin", "", "is empty"),
        ("--dump-interval-us", "0", "range"),
    ],
)
def test_a_bad_value_is_named(flag, value, cause):
    result = run("env", flag, value)
    assert (result.exit_code, result.stdout) == (2, "")
    assert flag in result.stderr
    assert cause in result.stderr


def test_the_counters_file_turns_on_every_stored_field():
    folder = Path(run("env", "--collector-dir").stdout.strip())
    lines = (folder / "dcgm-counters.csv").read_text().splitlines()
    rows = [row for row in csv.reader(lines) if row]
    # dcgm-exporter refuses a file whose rows differ in length.
    assert {len(row) for row in rows} == {3}
    names = [name for name, kind, _ in rows if name[0] != "#" and kind.strip() != "label"]
    columns = [
        "recent_xid" if short_name(n) == XID_COUNT else meaning(n).field.column for n in names
    ]
    assert sorted(columns) == sorted(field.column for field in GPU_FIELDS)
