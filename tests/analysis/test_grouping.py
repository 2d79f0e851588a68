import shutil

import pytest

from flopledger.simulator.formats.flight_recorder import recorder_entry, write_dump
from flopledger.simulator.formats.megatron_log import stamp

from samples import inspector_line, megatron
from support import T0, blamed, has_note, only_job, per_gpu, report, run, write


def sacct(path, *jobs, gpus=8):
    rows = [
        f"{job}|{state}|{T0 + start_s}|{T0 + end_s}|{hosts}|gres/gpu={gpus}\n"
        for job, state, start_s, end_s, hosts in jobs
    ]
    return write(path, "JobID|State|Start|End|NodeList|AllocTRES\n" + "".join(rows))


def trace(folder):
    return write(folder / "n1-pid70.log", "".join(inspector_line(0, 60 + n) for n in range(5)))


def attempts(*arguments):
    return {job["job_id"]: job["attempts"] for job in report(*arguments)["jobs"]}


def test_logs_that_continue_one_another_are_one_job(tmp_path):
    megatron(1, 10).write(tmp_path / "z.log")
    megatron(8, 20, from_s=1000).write(tmp_path / "a.log")
    job = only_job(tmp_path)
    assert (job["job_id"], job["attempts"], job["repeated_steps"]) == ("z", 2, 3)


@pytest.mark.parametrize(
    "second",
    [
        {"first": 1, "from_s": 1000},
        {"first": 11, "from_s": 1000, "num_layers": 16},
        {"first": 500, "from_s": 1000},
        {"first": 5, "from_s": 30},
    ],
    ids=["run-again", "other-model", "far-ahead", "at-the-same-time"],
)
def test_other_logs_are_separate_jobs(tmp_path, second):
    megatron(planned=10).write(tmp_path / "a.log")
    megatron(last=second["first"] + 5, **second).write(tmp_path / "b.log")
    assert attempts(tmp_path) == {"a": 1, "b": 1}
    assert attempts(tmp_path, "--job", "mine") == {"mine": 2}


def test_a_copy_of_a_log_adds_nothing(tmp_path):
    shutil.copy(megatron().write(tmp_path / "a.log"), tmp_path / "copy.log")
    job = only_job(tmp_path)
    assert (job["steps"], len(job["inputs"])) == (10, 2)


def test_a_log_that_grew_replaces_itself_and_one_overwritten_does_not(tmp_path, store):
    for log in (megatron(last=5), megatron(planned=10), megatron(last=7, from_s=5000)):
        run("import", log.write(tmp_path / "train.log"), "--store", store)
    assert sorted(job["steps"] for job in report("--store", store)["jobs"]) == [7, 10]


def test_logs_of_one_name_in_two_folders_get_distinct_ids(tmp_path):
    for n in (1, 2):
        megatron(from_s=n, num_layers=n).write(tmp_path / f"run{n}" / "train.log")
    assert attempts(tmp_path) == {"run1/train": 1, "run2/train": 1}


@pytest.mark.parametrize("name", ["logs/slurm-4711.out", "4711/train.log", "train.log"])
def test_a_log_joins_its_allocation_by_id_or_by_size_and_time(tmp_path, name):
    sacct(tmp_path / "acct", (4711, "COMPLETED", -40, 170, "n1"), (4712, "FAILED", 900, 990, "n1"))
    megatron().write(tmp_path / name)
    joined, other = report(tmp_path)["jobs"]
    assert per_gpu(joined) == {"productive": 100, "startup": 100, "teardown": 10}
    assert (joined["job_id"], other["steps"]) == ("4711", None)


def test_a_log_that_two_allocations_could_have_held_joins_neither(tmp_path):
    sacct(tmp_path / "acct", (4711, "COMPLETED", 0, 170, "n1"), (4712, "COMPLETED", 0, 170, "n2"))
    megatron().write(tmp_path / "train.log")
    assert set(attempts(tmp_path)) == {"4711", "4712", "train"}


def test_continuing_logs_join_their_resubmissions(tmp_path):
    sacct(tmp_path / "acct", (101, "TIMEOUT", 0, 160, "n1"), (102, "COMPLETED", 900, 1060, "n1"))
    megatron(1, 10).write(tmp_path / "slurm-101.out")
    megatron(9, 18, from_s=900).write(tmp_path / "slurm-102.out")
    assert attempts(tmp_path) == {"101": 2}


def test_restarts_inside_one_allocation_divide_it(tmp_path):
    sacct(tmp_path / "acct", (4711, "COMPLETED", 0, 400, "n1"))
    megatron(9, 18, from_s=240, log=megatron(1, 10)).write(tmp_path / "slurm-4711.out")
    job = only_job(tmp_path)
    assert per_gpu(job) == {
        "productive": 180,
        "lost_work": 20,
        "stall": 80,
        "startup": 100,
        "restore": 20,
    }


def test_a_log_in_another_zone_is_not_billed_twice_and_tz_lines_it_up(tmp_path):
    sacct(tmp_path / "acct", (4711, "COMPLETED", 0, 160, "n1"))
    megatron(from_s=9 * 3600).write(tmp_path / "slurm-4711.out")
    job = only_job(tmp_path)
    assert per_gpu(job) == {"productive": 100, "unknown": 60}
    assert has_note(job, "pass --tz")
    assert per_gpu(only_job(tmp_path, "--tz", "Asia/Tokyo")) == {"productive": 100, "startup": 60}


def test_gpus_that_the_trainer_did_not_use_are_not_productive(tmp_path):
    sacct(tmp_path / "acct", (4711, "COMPLETED", 0, 160, "n[1-2]"), gpus=16)
    megatron().write(tmp_path / "slurm-4711.out")
    assert per_gpu(only_job(tmp_path)) == {"productive": 50, "startup": 30, "unknown": 80}


def test_a_crash_in_a_job_that_slurm_calls_completed(tmp_path):
    sacct(tmp_path / "acct", (4711, "COMPLETED", 0, 200, "n1"))
    log = megatron()
    log.lines += ["CUDA out of memory", stamp(T0 + 200, "%a %b %d %H:%M:%S UTC %Y")]
    log.write(tmp_path / "slurm-4711.out")
    assert only_job(tmp_path)["state"] == "FAILED"


def test_a_trace_joins_by_host_and_time(tmp_path):
    sacct(
        tmp_path / "a" / "acct", (4711, "FAILED", 0, 100, "n2"), (4712, "FAILED", 0, 100, "n[0-1]")
    )
    trace(tmp_path / "b" / "c" / "d")
    assert [job["collectives"] for job in report(tmp_path)["jobs"]] == [None, 5]


@pytest.mark.parametrize(("logs", "traces"), [("", ""), ("", "nccl"), ("logs", "nccl")])
def test_a_trace_joins_the_job_beside_it(tmp_path, logs, traces):
    megatron().write(tmp_path / logs / "train.log")
    trace(tmp_path / traces)
    assert only_job(tmp_path)["collectives"] == 5


def test_a_trace_from_another_time_in_another_folder_is_its_own_job(tmp_path):
    megatron(from_s=10**6).write(tmp_path / "logs" / "train.log")
    trace(tmp_path / "nccl")
    assert attempts(tmp_path) == {"nccl": 1, "train": 1}


def test_a_folder_for_each_host_is_still_one_job(tmp_path):
    for rank in range(2):
        lines = "".join(inspector_line(rank, seq) for seq in range(5))
        write(tmp_path / "traced" / f"n{rank}" / "trace.log", lines)
        pending = [recorder_entry("0", 1, T0 + 10**6)] * rank
        write_dump(tmp_path / "hung" / f"n{rank}" / f"dump_{rank}", {"0": range(2)}, pending)
    hung, traced = report(tmp_path)["jobs"]
    assert (traced["job_id"], traced["collective_coverage"]) == ("traced", 1)
    assert (hung["job_id"], blamed(hung, "hang"), hung["gpu_hours"]) == ("hung", [0], None)
