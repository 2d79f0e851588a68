"""A scheduler's events beside a trainer's events and saved sacct files."""

import pytest

from flopledger.core.errors import InputError
from flopledger.core.hosts import expand_gpu_indices

from support import T0, event, only_job, per_gpu, report, steps, write, write_events


def attempt(submit_s, start_s, end_s, state, job="7", **more):
    common = {"job": job, "cluster": "c", "allocation": f"{job}@{submit_s}", **more}
    events = [event("submit", submit_s, **common), event("start", start_s, gpus=8, **common)]
    return [*events, event("end", end_s, state=state, **common)] if end_s else events


REQUEUED = [*attempt(0, 100, 1000, "REQUEUED"), *attempt(1000, 1900, 3700, "COMPLETED")]


def sacct(path, shift_s=0, columns="Submit|Start|End|Elapsed"):
    lines = [f"JobID|State|AllocTRES|{columns}"]
    for state, *times_s in (("REQUEUED", 0, 100, 1000), ("COMPLETED", 1000, 1900, 3700)):
        cells = dict(
            zip(("Submit", "Start", "End"), (T0 + t + shift_s for t in times_s), strict=True)
        )
        cells["Elapsed"] = f"00:{(times_s[2] - times_s[1]) // 60}:00"
        lines.append(f"7|{state}|gres/gpu=8|" + "|".join(str(cells[c]) for c in columns.split("|")))
    return write(path, "\n".join(lines) + "\n")


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"shift_s": 19_800},
        {"shift_s": -3600, "columns": "Start|End"},
        {"columns": "Submit|Elapsed"},
    ],
)
def test_a_job_from_the_agent_and_from_a_file_counts_once(tmp_path, how):
    job = only_job(write_events(tmp_path / "e.jsonl", REQUEUED), sacct(tmp_path / "sacct", **how))
    assert (job["attempts"], job["state"], job["gpu_hours"]) == (2, "COMPLETED", pytest.approx(6))


def test_a_file_completes_what_the_agent_missed(tmp_path):
    events = write_events(tmp_path / "e.jsonl", attempt(1000, 1900, None, None))
    job = only_job(events, sacct(tmp_path / "sacct"))
    assert (job["attempts"], job["state"], job["gpu_hours"]) == (2, "COMPLETED", pytest.approx(6))


def test_an_attempt_of_no_length_has_ended(tmp_path):
    events = [*attempt(0, 5, 5, "NODE_FAIL"), *attempt(5, 5, 50, "COMPLETED")]
    job = only_job(write_events(tmp_path / "e.jsonl", events))
    assert (job["attempts"], job["state"], per_gpu(job)) == (2, "COMPLETED", {"unknown": 45})


def test_array_tasks_of_one_run_that_start_together_all_count(tmp_path):
    events = [e for n in (0, 1) for e in attempt(0, 100, 1000, "COMPLETED", f"7_{n}", run="r")]
    assert only_job(write_events(tmp_path / "e.jsonl", events))["gpu_hours"] == pytest.approx(4)


def test_a_trainers_own_start_and_end_lie_inside_the_schedulers(tmp_path):
    own = [event("start", 130, "12"), *steps(1, 20, 160, job="12"), event("end", 365, "12")]
    events = [*attempt(0, 100, 370, "COMPLETED", "7_3", raw_id="12"), *own]
    job = only_job(write_events(tmp_path / "e.jsonl", events))
    assert (job["job_id"], job["attempts"]) == ("7_3", 1)
    assert per_gpu(job) == {"startup": 60, "productive": 200, "teardown": 10}


def test_a_running_attempt_holds_steps_that_begin_hours_later(tmp_path):
    events = [*attempt(0, 100, None, None), *steps(1, 20, 9000, job="7")]
    (job,) = report(write_events(tmp_path / "e.jsonl", events))["jobs"]
    assert (job["attempts"], job["state"], sum(per_gpu(job).values())) == (1, "RUNNING", 9100)


def test_gpu_indices():
    assert expand_gpu_indices("N[1-2].x:0-1;b:0,7") == {"n1": {0, 1}, "n2": {0, 1}, "b": {0, 7}}
    with pytest.raises(InputError, match="gpu_indices"):
        expand_gpu_indices("0-3")
