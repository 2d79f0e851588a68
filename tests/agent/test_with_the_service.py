"""The agent's files and stalls, against a real service."""

import os
import sys
import time

import pytest

from flopledger.simulator.example import write_example

from agent_support import agent_once
from live import Service, events_request, line_records, logs_request
from samples import megatron, ras_snapshot
from support import T0, blamed, only_job, write

pytestmark = pytest.mark.system


def running(job, start_s, **more):
    return {"job": job, "event": "start", "time": start_s, "allocation": job, "gpus": 8, **more}


def test_dumps_join_the_job_that_their_folder_names(store, tmp_path):
    write_example(tmp_path / "example")
    (folder,) = {path.parent for path in (tmp_path / "example").rglob("*rank*") if is_dump(path)}
    dumps = tmp_path / "flight-recorder-7001" / "restart-0"
    dumps.parent.mkdir()
    for path in folder.rename(dumps).iterdir():
        os.utime(path, (time.time() - 60,) * 2)
    with Service(store, write_token="hush-hush-hush-hush") as service:
        service.send(events_request([running("7001", T0)]))
        agent_once(service, tmp_path / "agent", "--no-slurm", "--watch", tmp_path / "flight-*")
        found = service.rows("SELECT job_id, ranks FROM findings WHERE kind = 'hang'")
    ranks = blamed(only_job(dumps), "hang")
    assert ranks
    assert found == [{"job_id": "7001", "ranks": ranks}]


def is_dump(path):
    return path.is_file() and b"pg_config" in path.read_bytes()[: 2**18]


def test_a_stalled_jobs_snapshot_is_stored_and_makes_no_job(store, tmp_path):
    began_s = int(time.time()) - 1000
    lines = megatron(from_s=began_s - T0).lines
    # NCCL is not here, so this stands for ncclras.
    script = write(tmp_path / "ras.py", f"print({ras_snapshot(missing=[1])!r})")
    impatient = '[[alert_rule]]\nname = "JobStalled"\nmin_s = 5\ngaps = 0.5\n'
    with Service(store, "--config", write(tmp_path / "settings.toml", impatient)) as service:
        service.send(events_request([running("7_3", began_s, hosts="n1", raw_id="12")]))
        named = {"flopledger.job": "12"}
        service.send(logs_request(line_records("/runs/train.out", lines, **named), host="n1"))
        service.catch_up()
        agent_once(
            service, tmp_path / "agent", "--no-slurm", f"--ncclras={sys.executable} {script}"
        )
        ranks = service.rows("SELECT state FROM ras_ranks ORDER BY comm_rank")
        assert [rank["state"] for rank in ranks] == ["running", "unresponsive"]
        assert service.rows("SELECT job_id, steps FROM jobs") == [{"job_id": "7_3", "steps": 10}]


def test_running_jobs_of_one_run_all_last_until_now(store):
    now_s = int(time.time())
    with Service(store) as service:
        tasks = [running(f"7_{n}", now_s - 3600 * n, run="sweep") for n in (1, 2)]
        service.send(events_request(tasks))
        (job,) = service.rows("SELECT gpu_hours FROM jobs")
    assert 8 * 3 <= job["gpu_hours"] <= 8 * 3 + 16 * (time.time() - now_s) / 3600
