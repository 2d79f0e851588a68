"""The SDK in real PyTorch runs: the torchrun example sent to `serve`, and the two callbacks."""

import ast
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from live import Service, wait_for
from support import ROOT, blamed, only_job, per_gpu, report

pytestmark = pytest.mark.system

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
PYTHON = CACHE / "flopledger-ci" / "torch" / "bin" / "python"
EXAMPLE = ROOT / "examples" / "torchrun"
TORCHRUN = [PYTHON, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
TORCHRUN += ["--nproc-per-node=4"]
BLAMING = "SELECT kind, ranks FROM findings WHERE job_id = '{}' AND notEmpty(ranks)"


@pytest.fixture(scope="module", autouse=True)
def _needs_torch():
    if not PYTHON.parents[1].joinpath("added").exists():
        reason = f"PyTorch and Lightning are not at {PYTHON}; .ci/install-torch puts them there"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("sdk") / "store", write_token="w-token") as running:
        yield running


def environment(**more):
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "OTEL_", "SLURM"))}
    return kept | {"PYTHONPATH": str(ROOT / "sdk"), "GLOO_SOCKET_IFNAME": "lo"} | more


@contextmanager
def torchrun(service, folder, name, *flags, restarts=0):
    launcher = [*TORCHRUN, f"--max-restarts={restarts}", EXAMPLE / "train.py"]
    settings = {"FLOPLEDGER_ENDPOINT": service.otlp_url, "FLOPLEDGER_WRITE_TOKEN": "w-token"}
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            [*launcher, "--name", name, "--folder", folder, *map(str, flags)],
            env=environment(FLOPLEDGER_DIR=str(folder / "runs"), **settings),
            stdout=log,
            stderr=log,
        )
    try:
        yield process
    finally:
        process.send_signal(signal.SIGTERM)
        process.wait(60)


def train(service, folder, name, *flags, restarts=0):
    with torchrun(service, folder, name, *flags, restarts=restarts) as process:
        assert process.wait(400) == 0, (folder / "log").read_text()


def check_against_its_own_clock(service, folder, name, record_property, *slow_rank):
    command = [sys.executable, EXAMPLE / "own_clock.py", folder, *slow_rank]
    own = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    query = (
        f"SELECT entry, sum(gpu_seconds) / 4 AS s FROM ledger WHERE job_id = '{name}' GROUP BY 1"
    )
    ledger = {row["entry"]: row["s"] for row in service.rows(query)}
    errors = {
        entry: abs(ledger.get(entry, 0) - own["ledger"].get(entry, 0)) / own["length_s"]
        for entry in ledger.keys() | own["ledger"].keys()
    }
    record_property("largest_error", max(errors.values()))
    assert max(errors.values()) < 0.02, (ledger, own)
    return own, ledger


def test_a_slow_rank_a_checkpoint_a_kill_and_a_resume(service, tmp_path, record_property):
    flags = "--steps", 28, "--save-every", 14, "--slow-rank", 2, "--kill-at", 20
    train(service, tmp_path, "faulty", *flags, restarts=1)
    own, ledger = check_against_its_own_clock(service, tmp_path, "faulty", record_property, "2")
    (job,) = service.rows("SELECT * FROM jobs WHERE job_id = 'faulty'")
    assert (job["state"], job["attempts"], job["gpus"], job["steps"]) == ("COMPLETED", 2, 4, 33)
    assert job["repeated_steps"] == own["repeated_steps"] == 5
    assert service.rows(BLAMING.format("faulty")) == [{"kind": "slow_rank", "ranks": [2]}]
    # So that leaving out any of these would have been seen.
    planted = ("checkpoint", "straggler", "lost_work", "startup", "productive")
    assert min(ledger[entry] for entry in planted) > 1
    assert "flopledger:" not in (tmp_path / "log").read_text()

    from_files = only_job(tmp_path / "runs", "--gpu", "H100")
    # The killed rank's last record can reach its file and not the service.
    assert per_gpu(from_files) == pytest.approx(ledger, abs=0.01 * own["length_s"])
    assert from_files["flops_per_token"] == 6 * (2 * (12 * 32**2 + 16 * 32) + 32 * 64)
    assert from_files["mfu"] > 0


def test_the_same_run_with_no_fault_blames_nobody(service, tmp_path, record_property):
    train(service, tmp_path, "healthy", "--steps", 28, "--save-every", 14)
    _, ledger = check_against_its_own_clock(service, tmp_path, "healthy", record_property)
    assert service.rows(BLAMING.format("healthy")) == []
    assert ledger.keys().isdisjoint(("straggler", "lost_work", "stall"))
    # It could have told.
    assert service.rows("SELECT slowdown FROM jobs WHERE job_id = 'healthy'") == [{"slowdown": 1}]


def test_a_hung_rank_is_named_with_its_stack_before_the_timeout(service, tmp_path, record_property):
    timeout_s = 60
    query = "SELECT ranks, evidence FROM findings WHERE job_id = 'hung' AND kind = 'hang'"
    with torchrun(service, tmp_path, "hung", "--hang-at", 12, "--timeout-s", timeout_s) as process:

        def named():
            assert process.poll() is None, (tmp_path / "log").read_text()
            time.sleep(0.5)
            return [row for row in service.rows(query) if row["ranks"]]

        (finding,) = wait_for(named, "the hang", 300)
        last_line = (tmp_path / "0-1.clock").read_text().splitlines()[-1]
        named_after_s = time.time() - json.loads(last_line)["end_s"]
    record_property("named_after_s", named_after_s)
    assert named_after_s < timeout_s
    assert finding["ranks"] == [1]
    assert finding["evidence"][-1].endswith("in wait_for_a_lost_file: time.sleep(3600)")
    # The ranks that wait inside Gloo still die of torchrun's SIGTERM, and say so first.
    states = service.rows(
        "SELECT DISTINCT reason FROM trainer_ranks WHERE run = 'hung' AND rank = 1"
    )
    assert states == [{"reason": "SIGTERM"}]
    assert service.rows(query)[0]["ranks"] == [1]


def test_among_several_groups_the_slow_rank_is_named_and_not_its_victims(tmp_path):
    command = [*TORCHRUN, Path(__file__).with_name("sdk_groups.py")]
    done = subprocess.run(
        command, env=environment(), cwd=tmp_path, capture_output=True, text=True, timeout=400
    )
    assert (done.returncode, "flopledger:" in done.stderr) == (0, False), done.stderr
    job = only_job(tmp_path / "flopledger-runs")
    assert (job["attempts"], job["steps"], job["collectives"]) == (1, 24, 24 * 6)
    assert blamed(job, "slow_rank") == [2]
    assert per_gpu(job)["straggler"] == pytest.approx(24 * 0.3, rel=0.3)


@pytest.fixture(scope="module")
def with_callbacks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("callbacks")
    done = subprocess.run(
        [PYTHON, Path(__file__).with_name("sdk_trainers.py"), folder],
        env=environment(FLOPLEDGER_DIR=str(folder / "runs"), HF_HUB_OFFLINE="1"),
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr
    assert "flopledger:" not in done.stderr
    jobs = {job["job_id"]: job for job in report(folder / "runs", "--gpu", "H100")["jobs"]}
    return folder, jobs, ast.literal_eval(done.stdout.rpartition("\nlosses ")[2])


@pytest.mark.parametrize("name", ["hf", "lightning"])
def test_a_callback_in_its_real_trainer(with_callbacks, name):
    folder, jobs, losses = with_callbacks
    job, ledger = jobs[name], per_gpu(jobs[name])
    assert (job["state"], job["attempts"], job["steps"], job["repeated_steps"]) == (
        "COMPLETED",
        2,
        6,
        0,
    )
    assert job["flops_per_token"] == 6 * (2 * (12 * 32**2 + 16 * 32) + 32 * 64)
    assert job["mfu"] > 0
    # What was slept in each: 3 saves, 3 evaluations of 8 samples, 6 steps of 2 batches of 2.
    slept_s = {"checkpoint": 3 * 0.3, "eval": 3 * 0.21, "data_wait": 0.3, "productive": 6 * 0.1}
    assert [entry for entry, least_s in slept_s.items() if ledger[entry] < least_s] == []

    texts = [file.read_text() for file in sorted(folder.glob(f"runs/{name}/*"))]
    rows = [
        row
        for record in map(json.loads, "".join(texts).splitlines())
        for row in zip(
            *(record.get("rows", {}).get(k, ()) for k in ("kind", "step", "value")), strict=True
        )
    ]
    assert [row[1:] for row in rows if row[0] == "step"] == [(n, 64) for n in range(1, 7)]
    # Lightning saves step 4 again as it resumes.
    assert {step for kind, step, _ in rows if kind == "checkpoint"} == {2, 4, 6}
    assert [step for kind, step, _ in rows if kind == "restore"] == [4]
    assert [value for kind, _, value in rows if kind == "loss"] == pytest.approx(losses[name])
