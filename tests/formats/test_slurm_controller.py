"""scontrol, sinfo and Slurm's JSON."""

import json
import os

import pytest
import yaml
from scheduler_samples import T0, accounted_job, at, controller_job, controller_node
from scheduler_support import Files, read_facts

from flopledger.core.errors import InputError
from flopledger.ingest.formats import detect
from flopledger.ingest.source import Source

from samples import TEXT_SAMPLES
from support import write


def one_line(record):
    return " ".join(record.split()) + "\n"


@pytest.mark.parametrize("layout", [str, one_line])
def test_a_running_job_lasts_its_run_time_and_not_to_its_forecast(tmp_path, layout):
    files = Files(tmp_path, layout(controller_job(name="lr=3 Account=other")))
    assert files.held == {"7": [("RUNNING", 4, 3600)]}
    assert files.attempt.gpu_indices == {"n1": {0, 3}, "n2": {0, 3}}
    assert files.jobs[0].settings.items() >= {
        ("team", "nlp"),
        ("user", "u1"),
        ("gpu_model", "h100"),
    }


def test_a_waiting_jobs_start_is_a_forecast(tmp_path):
    waiting = controller_job(state="PENDING").replace("   NodeList=n[1-2]", "   NodeList=(null)")
    assert Files(tmp_path, waiting).held == {"7": []}


@pytest.mark.parametrize(
    ("asked", "gpus"),
    [
        ("TresPerNode=gres:gpu:a100:4", 8),
        ("TresPerNode=gres/gpu", 2),
        ("Gres=gpu:2", 4),
        ("TresPerJob=gres/gpu:3", 3),
        ("TresPerTask=cpu=4,gres/gpu=1", 2),
        ("TresPerNode=gres/gpumem:80", 0),
    ],
)
def test_without_details_the_request_gives_the_count(tmp_path, asked, gpus):
    text = controller_job(gres="").replace("Command=/runs/a.sh", asked)
    assert Files(tmp_path, text).attempt.allocated_gpus == gpus


def test_the_controller_and_accounting_tell_of_one_task(tmp_path):
    running = controller_job("12", ids="ArrayJobId=9 ArrayTaskId=3 ")
    ended = f"Cluster|JobID|State|Start|End\nc|9_3|FAILED|{at(10, '')}|{at(7210, '')}\n"
    files = Files(tmp_path, running, ended)
    assert files.held == {"9_3": [("FAILED", 4, 7200)]}
    assert files.attempt.gpu_indices["n2"] == {0, 3}


def test_the_completion_log(tmp_path):
    line = (
        "JobId=7 UserId=u1(1001) GroupId=u1(1001) Name=my run JobState=TIMEOUT Partition=a "
        f"TimeLimit=60 StartTime={at(0, '')} EndTime={at(3610, '')} NodeList=n1 NodeCnt=1 "
        "Tres=cpu=8,gres/gpu=2 Cluster=c ExitCode=0:15\n"
    )
    assert Files(tmp_path, line).held == {"7": [("TIMEOUT", 2, 3610)]}


def test_a_log_that_prints_its_own_record_is_still_a_log(tmp_path):
    path = write(tmp_path / "out", controller_job() * 9 + TEXT_SAMPLES["megatron"])
    assert detect(Source(path)).name == "megatron"


def numbered(value):
    return {"set": value is not None, "infinite": False, "number": value or 0}


OLD = accounted_job(
    12,
    state={"current": "FAILED"},
    array={"job_id": 9, "task_id": 0},
    exit_code={"status": "SIGNALED", "signal": {"signal_id": 9}},
)
NEW = accounted_job(
    12,
    state={"current": ["FAILED"]},
    array={"job_id": 9, "task_id": numbered(0)},
    het={"job_id": 0, "job_offset": numbered(None)},
    exit_code={"return_code": numbered(None), "signal": {"id": numbered(9)}},
)


@pytest.mark.parametrize("job", [OLD, NEW], ids=["21.08", "23.11"])
@pytest.mark.parametrize(
    "save",
    [
        lambda job: json.dumps({"jobs": [job]}),
        lambda job: "sacct: warning: old\n" + json.dumps({"jobs": [job]}, indent=2) * 2,
        lambda job: f"{json.dumps(job)}\n",
        lambda job: json.dumps([job]),
        lambda job: yaml.safe_dump({"jobs": [job]}),
    ],
    ids=["reply", "replies", "lines", "array", "yaml"],
)
def test_accounting_json(tmp_path, job, save):
    files = Files(tmp_path, save(job))
    assert files.held == {"9_0": [("FAILED", 4, 7200)]}
    assert files.attempt.signs[0].detail == "signal 9 (SIGKILL)"


def test_controller_json_counts_neither_a_forecast_nor_a_suspension(tmp_path):
    job = {"job_id": 7, "job_state": ["RUNNING"], "nodes": "w[1,0]", "pre_sus_time": 50}
    job |= {"start_time": numbered(T0), "suspend_time": T0 + 900, "end_time": T0 + 9999}
    job["gres_detail"] = ["gpu:1(IDX:5)", "gpu:2(IDX:0-1)"]
    files = Files(tmp_path, json.dumps({"jobs": [job], "last_update": numbered(T0 + 1000)}))
    assert files.held == {"7": [("RUNNING", 3, 150)]}
    assert files.attempt.gpu_indices == {"w1": {5}, "w0": {0, 1}}


def test_slurms_own_error_is_passed_on(tmp_path):
    reply = {"meta": {}, "jobs": [], "errors": [{"description": "Invalid job id"}]}
    with pytest.raises(InputError, match="Slurm answered with an error: Invalid job id"):
        Files(tmp_path, json.dumps(reply))


SINCE = at(50, "")
REASON = "xid 79, State=bad"
GROUP = {"nodes": {"nodes": ["n1"]}, "node": {"state": ["MIXED", "DRAIN"]}}
NODE = {"name": "n1", "real_memory": 1, "reason": REASON, "reason_changed_at": T0 + 50}
DRAINED = {
    "scontrol": controller_node("n1", "MIXED+DRAIN", REASON, 50) + controller_node("n2"),
    "one line": one_line(controller_node("n1", "DOWN*", REASON, 50)),
    "reasons": f"REASON  USER  TIMESTAMP  NODELIST\n{REASON} root {SINCE} n1\n",
    "spaces": f"NODELIST STATE TIMESTAMP REASON\nn1 drng {SINCE} {REASON}\nn2 idle~ Unknown none\n",
    "pipes": "HOSTNAMES|REASON|STATE|TIMESTAMP\n" + f"n1|{REASON}|drained*|{SINCE}\n" * 2,
    "21.08": json.dumps({"nodes": [NODE | {"state": "idle", "state_flags": ["DRAIN"]}]}),
    "sinfo": json.dumps({"sinfo": [GROUP | {"reason": {"description": REASON, "time": T0 + 50}}]}),
}


@pytest.mark.parametrize("layout", DRAINED)
def test_a_node_is_down_from_its_reasons_time(tmp_path, layout):
    files = Files(tmp_path, DRAINED[layout])
    assert (files.node_events("node_down", T0), files.warnings) == ([("n1", REASON, 50)], [])


def test_other_text_under_a_table_makes_no_node(tmp_path):
    files = Files(tmp_path, DRAINED["spaces"] + "Setting a new trigger for this\n")
    assert files.warnings == ["skipped line 4: 'a' is not a node's state"]


def test_a_snapshot_with_no_time_says_what_dated_it(tmp_path):
    text = "PARTITION AVAIL TIMELIMIT NODES STATE NODELIST\na* up infinite 2 down* n[1-2]\n"
    path = write(tmp_path / "sinfo", text + "b up infinite 0 n/a\n")
    os.utime(path, (T0, T0))
    frames, reading = read_facts(path)
    (events,) = (frame for table, frame in frames.items() if table.name == "job_events")
    assert (events["hosts"].to_list(), set(events["time"].dt.epoch("s"))) == (["n1", "n2"], {T0})
    assert ["last changed" in warning for warning in reading.warnings()] == [True]


@pytest.mark.parametrize(
    ("gres", "gpus"),
    [
        ("gpu:h100:8(S:0-1)", 8),
        ("gpu:a100:2(S:0,1),gpu:v100:1,shard:gpu:16", 3),
        ("gpu:4(S:0", 4),
        ("(null)", 0),
        ("gpu:nvidia_h100_80", None),
    ],
)
def test_a_nodes_gpus(tmp_path, gres, gpus):
    assert Files(tmp_path, f"NODELIST GRES\nn[1-2] {gres}\n").places.locate("n2").gpus == gpus
