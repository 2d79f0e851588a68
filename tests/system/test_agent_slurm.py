"""The agent between a real Slurm and a real service."""

import os
import subprocess
import sys

import pytest
from scheduler_support import read_facts

from flopledger.core.facts import ALLOCATIONS, JOB_EVENTS

from agent_support import agent_command, agent_once
from daemons import daemon, wait_for
from live import FLOPLEDGER, Service
from slurm_cluster import NODE, slurm_cluster
from support import report, write

pytestmark = pytest.mark.system

TRAINER = """
import time
from flopledger.simulator.formats.megatron_log import MegatronLog

log = MegatronLog(batch=64, last_step=8)
log.launch(time.time(), 4)
for step in range(1, 9):
    time.sleep(1)
    log.step(step, time.time(), 1)
    print(*log.lines, sep="\\n", flush=True)
    log.lines.clear()
"""


@pytest.fixture(scope="module")
def slurm():
    with slurm_cluster() as cluster:
        yield cluster


def until(path):
    return f"while [ ! -e {path} ]; do sleep 0.2; done"


def submit(slurm, script, *flags):
    return slurm.run("sbatch", "--parsable", *flags, "--wrap", script)


def await_states(slurm, job, *states):
    wait_for(f"job {job} to be {states}", lambda: slurm.states(job) == list(states))


def test_a_requeued_job_is_one_job_with_two_attempts(slurm, store, tmp_path):
    done, state_dir = tmp_path / "done", tmp_path / "agent"
    neighbour = submit(slurm, until(done), "--gres=gpu:1")
    job = submit(slurm, until(done), "--gres=gpu:2", "-J", "a|b\nc", "--comment", "x|y team=vision")
    submit(slurm, "true")  # with no GPU, it is left out
    with Service(store, write_token="hush-hush-hush-hush") as service:

        def agent(status=0):
            # A zone far from UTC must change nothing.
            environment = slurm.environment | {"TZ": "Asia/Kolkata", "SACCT_FORMAT": "JobID"}
            return agent_once(service, state_dir, environment=environment, status=status)

        await_states(slurm, job, "RUNNING")
        agent()
        assert service.rows(f"SELECT state, gpus, team FROM jobs WHERE job_id = '{job}'") == [
            {"state": "RUNNING", "gpus": 2, "team": "vision"}
        ]

        service.stop()
        slurm.run("scontrol", "update", f"NodeName={NODE}", "State=DRAIN", "Reason=xid | 79")
        slurm.run("scontrol", "requeue", job)
        wait_for("the requeue", lambda: slurm.run("squeue", "-hj", job, "-o", "%T") == "PENDING")
        said = agent(status=1)
        assert ("cannot reach the service" in said, service.write_token in said) == (True, False)
        slurm.run("scontrol", "update", f"NodeName={NODE}", "State=RESUME")
        slurm.run("scontrol", "update", f"JobId={job}", "StartTime=now")
        await_states(slurm, job, "REQUEUED", "RUNNING")
        agent(status=1)
        done.touch()
        array = submit(slurm, "sleep 1", "--gres=gpu:h100:1", "--array=0-1")
        await_states(slurm, job, "REQUEUED", "COMPLETED")
        await_states(slurm, array, "COMPLETED", "COMPLETED")
        service.start()
        agent()

        jobs_query = "SELECT job_id, state, attempts, gpus, gpu_hours FROM jobs ORDER BY job_id"
        jobs = {row.pop("job_id"): row for row in service.rows(jobs_query)}
        assert set(jobs) == {neighbour, job, f"{array}_0", f"{array}_1"}
        billed_s = sum(map(int, slurm.run("sacct", "-nXDPj", job, "-o", "ElapsedRaw").split()))
        hours = pytest.approx(2 * billed_s / 3600)
        assert jobs[job] == {"state": "COMPLETED", "attempts": 2, "gpus": 2, "gpu_hours": hours}
        events = service.rows("SELECT * FROM job_events FINAL ORDER BY time")
        starts = [e for e in events if (e["job"], e["event"]) == (job, "start")]
        assert [start["gpu_indices"] for start in starts] == [f"{NODE}:1-2"] * 2
        assert [(e["event"], e["hosts"], e["reason"]) for e in events if not e["job"]] == [
            (name, NODE, "xid | 79") for name in ("node_down", "node_up")
        ]

        assert service.rows(
            "SELECT kind, host, gpus, gpu_model FROM places WHERE kind != 'node'"
        ) == [{"kind": "slurm_node", "host": NODE, "gpus": 4, "gpu_model": "h100"}]

        # Neither an agent that starts afresh nor a saved file adds anything.
        agent_once(service, tmp_path / "afresh", environment=slurm.environment)
        fields = "Cluster,JobID,State,Submit,Start,End,ElapsedRaw,NodeList,AllocTRES"
        saved = write(tmp_path / "sacct", slurm.run("sacct", "-XDPj", job, "-o", fields) + "\n")
        imported = subprocess.run(
            [*FLOPLEDGER, "import", "--store", store, saved],
            env=os.environ | {"FLOPLEDGER_WRITE_TOKEN": service.write_token},
            capture_output=True,
        )
        assert imported.returncode == 0, imported.stderr
        assert {row.pop("job_id"): row for row in service.rows(jobs_query)} == jobs


def test_a_tenants_log_joins_its_job(slurm, store, tmp_path):
    script = write(tmp_path / "train.py", TRAINER)
    job = submit(slurm, f"{sys.executable} {script}", "--gres=gpu:4", "-o", tmp_path / "train.out")
    with Service(store) as service:
        command = agent_command(
            service, tmp_path / "agent", "--tenant", "--poll-interval-s=0.5", "--tz=UTC"
        )
        with daemon(command, tmp_path / "agent.log", os.environ | slurm.environment) as agent:
            query = f"SELECT state, attempts, gpus, steps FROM jobs WHERE job_id LIKE '%{job}%'"
            whole = [{"state": "COMPLETED", "attempts": 1, "gpus": 4, "steps": 8}]
            wait_for("the job's steps", lambda: service.rows(query) == whole, 60)
        assert agent.returncode == 0
        assert service.rows("SELECT job_id FROM jobs WHERE steps > 0") == [{"job_id": job}]


def test_every_layout_of_the_real_tools_says_the_same(slurm, tmp_path):
    name = 'a|b, "c" d=e'
    failed = submit(slurm, "sleep 2; exit 3", "--gres=gpu:2", "-J", name)
    array = submit(slurm, "srun sleep 1", "--gres=gpu:h100:1", "--array=10-11")
    await_states(slurm, failed, "FAILED")
    await_states(slurm, array, "COMPLETED", "COMPLETED")
    slurm.run("scontrol", "update", f"NodeName={NODE}", "State=DRAIN", "Reason=xid 79, rack=2")
    fields = "JobID,JobName,User,State,Submit,Start,End,Elapsed,ExitCode,NodeList,AllocTRES%70"
    sacct = ("sacct", "-j", f"{failed},{array}", "-o", fields)
    layouts = [(*sacct, *flags) for flags in (["-P"], ["-p"], ["-nP"], [], ["-n"], ["--json"])]
    layouts += [(*sacct, "-P", f"--delimiter={mark}") for mark in (",", "\t", "xSEPx")]
    layouts += [("scontrol", *flags, "show", "job") for flags in ([], ["-o"], ["-d"])]
    layouts += [("squeue", "--states=all", "--json")]
    nodes = [("scontrol", *flags, "show", "node") for flags in ([], ["-o"])]
    nodes += [("sinfo", *flags) for flags in (["-R"], ["-Rl"], ["-No", "%all"], ["--json"])]
    try:
        saved = {one: slurm.run(*one) + "\n" for one in (*layouts, *nodes)}
    finally:
        slurm.run("scontrol", "update", f"NodeName={NODE}", "State=RESUME")

    def rows(command, table):
        frames, reading = read_facts(write(tmp_path / "saved", saved[command]), fields)
        assert reading.skipped == 0, command
        return frames[table].to_dicts()

    billed = slurm.run("sacct", "-nXPj", f"{failed},{array}", "-o", "JobID,ElapsedRaw").split()
    billed_s = {job: int(seconds) for job, seconds in (line.split("|") for line in billed)}
    expected = {job: (seconds, 1, "COMPLETED", 0, NODE) for job, seconds in billed_s.items()}
    expected[failed] = (billed_s[failed], 2, "FAILED", 3, NODE)
    for command in layouts:
        found = {
            job: tuple(row[k] for k in ("elapsed_s", "gpus", "state", "exit_code", "hosts"))
            for row in rows(command, ALLOCATIONS)
            for job in {row["job"], row["raw_id"]} & expected.keys()
        }
        if "--json" in command and command[0] == "sacct":  # 22.05's has 0 for every exit code
            found[failed] = (*found[failed][:3], found[failed][3] or 3, NODE)
        assert found == expected, command
    for command in nodes:
        downs = [row for row in rows(command, JOB_EVENTS) if row["event"] == "node_down"]
        assert [(row["hosts"], row["reason"]) for row in downs] == [(NODE, "xid 79, rack=2")], (
            command
        )

    # All of them at once are still each job once.
    for at, command in enumerate(layouts):
        write(tmp_path / "all" / str(at), saved[command])
    jobs = {job["job_id"]: job for job in report(tmp_path / "all", "--columns", fields)["jobs"]}
    assert {job: round(jobs[job]["gpu_hours"] * 3600) for job in expected} == {
        job: seconds * gpus for job, (seconds, gpus, *_) in expected.items()
    }
