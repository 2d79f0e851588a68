"""What went wrong in other tools that read schedulers' records. Each test names its report."""

import re

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from scheduler_samples import T0, at, condition, controller_job, listed, pod, pytorch_job
from scheduler_support import Files

from flopledger.core.facts import ALLOCATIONS, JOB_EVENTS
from flopledger.ingest.otlp.logs import read_logs

from support import event, only_job, per_gpu, steps, write, write_events

JOB = "ml/llm-abcdef01"


def test_a_pipe_in_a_name_or_a_folder_loses_no_job_silently(tmp_path):
    """eth-cscs/firecrest-v2#148"""
    last = "JobID|State|Elapsed|AllocTRES|JobName\n1|FAILED|01:00|gres/gpu=1|a|b\n"
    two = "JobID|JobName|State|WorkDir|Elapsed|AllocTRES\n2|a|b|FAILED|/x|y|02:00|gres/gpu=1\n"
    # Either field could own the surplus, and the user would differ.
    unclear = "JobID|JobName|User|WorkDir|Elapsed\n3|a|b|c|d|03:00\n4|a|b|c|04:00\n"
    files = Files(tmp_path, last, two, unclear)
    assert [attempts[0][2] for attempts in files.held.values()] == [60, 120, 240]
    assert files.facts[ALLOCATIONS]["name"][0] == "a|b"
    assert re.match(r"skipped line 2: .*sacct --delimiter", files.warnings[0])


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)], ids=["within", "last"])
def test_a_newline_in_the_submit_line_is_one_record(tmp_path, order):
    """troycomi/reportseff#63"""
    rows = [("JobID", "SubmitLine", "Elapsed", "AllocTRES")]
    rows += [(job, "sbatch --wrap='a\n\nb c'", "01:00", "gres/gpu=2") for job in "12"]
    files = Files(tmp_path, "".join("|".join(row[at] for at in order) + "\n" for row in rows))
    assert files.held == {job: [(None, 2, 60)] for job in "12"}
    assert not any("skipped" in warning for warning in files.warnings)


def test_every_run_of_a_requeued_job_is_billed(tmp_path):
    """troycomi/reportseff#25"""
    rows = [
        f"7|{state}|{T0 + n * 3600}|{T0 + n * 3600}|1800|gres/gpu=4\n"
        for n, state in enumerate(("PREEMPTED", "NODE_FAIL", "COMPLETED"))
    ]
    path = write(tmp_path / "a", "JobID|State|Submit|Start|ElapsedRaw|AllocTRES\n" + "".join(rows))
    job = only_job(path)
    assert (job["attempts"], job["gpu_hours"], job["state"]) == (3, 6, "COMPLETED")


def test_a_time_with_no_offset_is_in_the_clusters_zone_and_never_zero(tmp_path):
    """ceems-dev/ceems#432"""
    text = (
        f"JobID|State|Start|End|Elapsed\n1|RUNNING|{at(0, '')}|Unknown|01:00\n2|FAILED|0|0|01:00\n"
    )
    rows = Files(tmp_path, text, zone="Asia/Kolkata").facts[ALLOCATIONS]
    assert rows["start"].dt.epoch("s").to_list() == [T0 - 19_800, None]
    assert rows["end"].to_list() == [None, None]


def test_a_typed_gpu_entry_counts_alone_and_never_twice(tmp_path):
    """PrincetonUniversity/jobstats#53"""
    entries = ("gres/gpu:a100=2", "gres/gpu:a100=2,gres/gpu=2", "gres/gpu:a100=2,gres/gpu:h100=1")
    rows = "".join(f"{job}|01:00|cpu=1,{tres}\n" for job, tres in enumerate(entries, 1))
    held = Files(tmp_path, "JobID|Elapsed|AllocTRES\n" + rows).held
    assert [attempts[0][1] for attempts in held.values()] == [2, 2, 3]


def test_untracked_gpus_come_from_the_gres_detail_or_stay_unknown(tmp_path):
    """skypilot-org/skypilot#10319"""
    accounted = f"JobID|State|Start|Elapsed|AllocTRES\n7|FAILED|{at(10, '')}|02:00:00|cpu=8\n"
    alone = Files(tmp_path, accounted)
    assert alone.held == {"7": [("FAILED", None, 7200)]}
    assert "AccountingStorageTRES" in alone.warnings[0]
    assert Files(tmp_path, accounted, controller_job()).held == {"7": [("FAILED", 4, 7200)]}


@pytest.mark.parametrize("job", ["123456_[9201-10000%500]", "123456_[1,3,5-9:2]", "123456_[1-3,7,"])
def test_a_waiting_array_is_pending_with_no_time(tmp_path, job):
    """ycrc/seff-array#15"""
    text = f"JobID|State|Start|Elapsed|AllocTRES\n{job}|PENDING|Unknown|00:00:00|gres/gpu=1\n"
    (found,) = Files(tmp_path, text).jobs
    assert (found.job_id, found.settings["state"], found.attempts) == (job, "PENDING", [])


def test_pods_deleted_at_the_backoff_limit_end_with_their_owner(tmp_path):
    """kubeflow/trainer#3419"""
    running = listed(pod("w-0", "a"), pod("w-1", "b"), pytorch_job(condition("Running", 20)))
    failed = listed(pytorch_job(condition("Failed", 610, "BackoffLimitExceeded")))
    files = Files(tmp_path, running, failed)
    assert files.held == {JOB: [("FAILED", 16, 600)]}
    assert files.attempt.signs[0].detail == "BackoffLimitExceeded"


def test_a_pod_that_stays_terminating_does_not_stay_productive(tmp_path):
    """kubeflow/trainer#2072"""
    lost = [condition("DisruptionTarget", 400, "DeletionByTaintManager")]
    stuck = pod("w-0", "a", conditions=lost, deletionTimestamp=at(430))
    write(tmp_path / "saved", listed(stuck, pytorch_job(condition("Restarting", 90_000))))
    write_events(tmp_path / "steps.csv", [*steps(1, 9, 10, job=JOB), event("checkpoint", 100, JOB)])
    job = only_job(tmp_path)
    assert (job["state"], per_gpu(job)) == ("NODE_FAIL", {"productive": 90, "stall": 330})


def _fill(target, value):
    if isinstance(value, dict):
        target.kvlist_value.SetInParent()
        for key, inner in value.items():
            _fill(target.kvlist_value.values.add(key=key).value, inner)
    elif isinstance(value, list):
        for inner in value:
            _fill(target.array_value.values.add(), inner)
    else:
        kinds = {str: "string_value", int: "int_value", bool: "bool_value"}
        setattr(target, kinds[type(value)], value)


def test_objects_that_a_receiver_sends_again_add_nothing():
    """open-telemetry/opentelemetry-collector-contrib#24805"""

    def rows(seen_s, *bodies):
        request = ExportLogsServiceRequest()
        records = request.resource_logs.add().scope_logs.add().log_records
        for body in bodies:
            record = records.add(observed_time_unix_nano=(T0 + seen_s) * 10**9)
            record.attributes.add(key="k8s.resource.name").value.string_value = "pods"
            _fill(record.body, body)
        batch = read_logs(request, [], None)
        assert not batch.rejected
        return {row for frame in batch.facts[JOB_EVENTS] for row in frame.rows()}

    running, done = pod("w-0", "a"), pod("w-0", "a", end_s=500)
    first = rows(20, running) | rows(501, {"type": "MODIFIED", "object": done})
    assert len(first) == 3
    assert rows(9000, {"type": "ADDED", "object": done}, running, done) == first
