"""How attempts are told apart, why each ended, and who pays."""

import polars as pl
import pytest
from in_memory import job_from, of_attempts, run_of

from flopledger.analytics.assembly.model import Attempt, Authority
from flopledger.analytics.ledger.activity import collective_activity
from flopledger.analytics.ledger.bookkeeper import Activity, Terms, attempt_ledger
from flopledger.core.failures import read_error
from flopledger.core.results import Party
from flopledger.simulator.formats.megatron_log import MegatronLog, stamp

from support import T0, event, per_gpu, steps, worked_example

TRACEBACK = "Traceback (most recent call last):"
WATCHDOG = (
    "[rank3]:[E522 02:56:01.1 ProcessGroupNCCL.cpp:616] [Rank 3] Watchdog caught collective "
    "operation timeout: WorkNCCL(SeqNum=9, Timeout(ms)=600000) ran for 600000 milliseconds "
    "before timing out."
)
PEER_GONE = "[rank1]: RuntimeError: [pair.cc:534] Connection closed by peer [10.0.0.2]:4410"
NO_MEMORY = "[rank0]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"


def cancelled(at_s, why):
    when = stamp(T0 + at_s, "%Y-%m-%dT%H:%M:%S")
    return f"slurmstepd: error: *** JOB 4711 ON n1 CANCELLED AT {when} DUE TO {why} ***"


def trained(first=1, last=10, from_s=0, gpus=8):
    log = MegatronLog(batch=8, last_step=100)
    log.launch(T0 + from_s, gpus)
    for n, step in enumerate(range(first, last + 1), 1):
        log.step(step, T0 + from_s + 10 * n, 10)
    return log.lines


def test_the_worked_examples_attempts_and_charges():
    job = job_from(worked_example())
    columns = ("cause", "charged_to", "is_interruption", "queue_s", "detection_s", "repeated_steps")
    assert of_attempts(job, *columns) == [
        ("node_failure", "provider", True, 100, 300, 10),
        ("completed", None, False, 120, None, 0),
    ]
    # The provider's: the stall, the lost steps, and the second start-up and restore.
    each_gpu = {party: seconds / 8 for party, seconds in job["charged"].items()}
    assert each_gpu == {"provider": 460, "platform": 0, "user": 110, "unknown": 0}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (
            "3: [default1]:RuntimeError: CUDA error: uncorrectable ECC error encountered",
            "hardware_error",
        ),
        (NO_MEMORY, "out_of_memory"),
        ("slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.", "out_of_memory"),
        ("[CUDA ERROR] at file train.cu:9:", "cuda_error"),
        ("OSError: [Errno 28] No space left on device", "storage_error"),
        (WATCHDOG, "watchdog"),
        ("  torch.AcceleratorError: CUDA error: device-side assert triggered", "program_error"),
        ("n7: [rank2]: ValueError: bad shape", "program_error"),
        ("AssertionError", "program_error"),
        ("RuntimeError: CUDA error: an illegal memory access was encountered", "cuda_error"),
        (PEER_GONE, "network_error"),
        ("KeyboardInterrupt", "cancelled"),
        ("Fatal Python error: Segmentation fault", "crash"),
        ("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ", None),
        ('    raise ValueError("bad shape")', None),
        ("UserWarning: lower the batch size to avoid CUDA out of memory", None),
        ("step: 10  loss: 7.1  memory: 27.87GiB(88.88%)", None),
    ],
)
def test_an_errors_words(line, cause):
    assert (read_error(line) or [None])[0] == cause


def test_a_url_in_an_error_loses_its_secrets():
    line = "ValueError: no file at https://me:pw@data.example/a.bin?Signature=abc today"
    assert read_error(line)[1] == "ValueError: no file at https://data.example/a.bin today"


@pytest.mark.parametrize("in_stderr", [False, True])
@pytest.mark.parametrize(
    ("lines", "ending"),
    [
        ([PEER_GONE, NO_MEMORY, WATCHDOG], ("out_of_memory", "user", 600)),
        ([WATCHDOG, PEER_GONE], ("watchdog", "unknown", 600)),
        (
            [PEER_GONE, "KeyError: 'x'", cancelled(104, "TASK FAILURE")],
            ("program_error", "user", 4),
        ),
        ([PEER_GONE, cancelled(105, "PREEMPTION")], ("preempted", "platform", 5)),
        ([PEER_GONE, cancelled(105, "TIME LIMIT")], ("time_limit", "user", 5)),
        ([cancelled(4000, "TIME LIMIT"), PEER_GONE], ("time_limit", "unknown", 3900)),
        ([NO_MEMORY, cancelled(4000, "TIME LIMIT")], ("out_of_memory", "user", 3900)),
        ([PEER_GONE, cancelled(400, "NODE FAILURE")], ("node_failure", "provider", 300)),
    ],
)
def test_the_root_cause_is_told_from_what_it_set_off(lines, ending, in_stderr):
    logs = {"a.out": trained(), "a.err": lines} if in_stderr else {"a.out": trained() + lines}
    assert of_attempts(job_from(logs=logs), "cause", "charged_to", "detection_s") == [ending]


def test_an_error_that_training_survived_is_no_cause():
    early = ["ImportError: no apex", f"{stamp(T0 + 5)} INFO carrying on"]
    logs = {"a.out": trained(), "a.err": [*early, "srun: error: n1: task 0: Killed"]}
    assert of_attempts(job_from(logs=logs), "cause") == [("crash",)]


def test_a_shared_error_stream_gives_each_attempt_its_own_cause():
    errors = [NO_MEMORY, cancelled(110, "TASK FAILURE"), WATCHDOG, cancelled(1700, "TASK FAILURE")]
    job = job_from(logs={"a.out": trained() + trained(6, 15, 1000), "a.err": errors})
    assert of_attempts(job, "cause", "repeated_steps") == [("out_of_memory", 5), ("watchdog", 0)]


def test_an_error_stream_alone_explains_a_scheduled_job():
    held = [event("start", 0, job="4711", gpus=8), event("end", 50, job="4711", state="FAILED")]
    job = job_from(held, {"slurm-4711.err": [TRACEBACK, NO_MEMORY]})
    assert of_attempts(job, "cause") == [("out_of_memory",)]
    assert job["goodput"] is None
    assert "running out of memory" in job["verdict"]


def test_an_end_events_reason_names_the_cause():
    job = run_of(*steps(1, 5, 0), event("end", 60, state="FAILED", reason="Xid 79 on n3"))
    assert of_attempts(job, "cause", "cause_detail") == [("xid", "Xid 79 on n3")]


def test_a_restart_with_no_start_event_keeps_its_gpus():
    job = run_of(*steps(1, 20, 0), *steps(11, 15, 260), end_s=310)
    assert per_gpu(job) == {"productive": 150, "lost_work": 100, "stall": 60}


def test_steps_after_an_end_are_another_attempt():
    job = run_of(*steps(1, 20, 0), event("end", 200, state="FAILED"), *steps(11, 15, 260))
    assert (job["attempts"], job["repeated_steps"]) == (2, 10)


def test_steps_that_carry_on_across_a_requeue_are_billed_once():
    held = [
        one
        for start_s, end_s, state in ((0, 105, "PREEMPTED"), (300, 420, "COMPLETED"))
        for one in (
            event("start", start_s, gpus=2, allocation=start_s + 1),
            event("end", end_s, state=state, allocation=start_s + 1),
        )
    ]
    job = job_from([*held, *steps(1, 10, 0), *steps(11, 20, 320)])
    assert of_attempts(job, "first_step", "last_step") == [(1, 10), (11, 20)]
    assert per_gpu(job) == {"productive": 200, "stall": 5, "startup": 20}


def test_an_elastic_resize_is_billed_and_paced_at_each_size():
    job = run_of(*steps(1, 20, 0, gpus=8), *steps(21, 40, 230, 20, gpus=4), end_s=630, gpus=8)
    assert of_attempts(job, "gpus", "cause", "is_interruption") == [
        (8, "resized", False),
        (4, "completed", False),
    ]
    assert (job["ledger"]["productive"], job["charged"]["platform"]) == (3200, 8 * 30)
    assert job["findings"] == []


def test_a_run_may_be_named_after_its_first_job():
    first = [event("start", 0, gpus=2), *steps(1, 9, 0), event("end", 90, state="TIMEOUT")]
    again = [event("submit", 100, run="j"), event("start", 400, gpus=2), *steps(6, 9, 400)]
    job = job_from([*first, *(one | {"job": "k"} for one in again)])
    assert of_attempts(job, "queue_s", "repeated_steps") == [(None, 4), (300, 0)]


@pytest.mark.parametrize(("late_s", "checkpoint"), [(0, None), (2, 2), (45, 45)])
def test_a_save_among_sparse_steps_costs_what_they_were_late_by(late_s, checkpoint):
    logged = [*steps(1, 30, 0)[9::10], *steps(31, 60, 300 + late_s)[9::10]]
    job = run_of(*logged, event("checkpoint", 345, duration_s=45), end_s=600 + late_s)
    assert (per_gpu(job)["productive"], per_gpu(job).get("checkpoint")) == (600, checkpoint)


@pytest.mark.parametrize(("end_s", "remaining_s"), [(None, 80 * 15), (700, None)])
def test_the_finish_is_at_the_pace_since_the_first_step(end_s, remaining_s):
    pause = event("eval", 500, duration_s=100)
    work = *steps(1, 10, 300, total_steps=20 if end_s else 100), pause, *steps(11, 20, 500)
    job = run_of(*work, end_s=end_s)
    assert job["remaining_s"] == (remaining_s and pytest.approx(remaining_s))
    when = stamp(T0 + 600 + 1200, "%Y-%m-%dT%H:%M:%SZ")
    assert job["expected_end"] == (remaining_s and when)


def traced_ledger(times_s, end_s, state, is_unbroken=True):
    second = 10**6
    records = pl.DataFrame({"time_us": [(T0 + s) * second for s in times_s]}).with_columns(
        seq=pl.row_index(),
        duration_us=0,
        is_p2p=False,
        **{name: pl.lit("x") for name in ("process", "comm", "op")},
    )
    activity = collective_activity(records, is_unbroken=is_unbroken)
    launched_us = records["time_us"].to_list()[:is_unbroken]
    attempt = Attempt(T0 * second, (T0 + end_s) * second, Authority.SCHEDULER, state=state)
    terms = Terms(1, 1, False, Party.USER, None)
    ledger = attempt_ledger(attempt, None, Activity(activity, launched_us=launched_us), terms)
    return {entry: us / second for entry, us in ledger.by_entry().items()}


def test_collectives_show_start_up_a_hang_and_the_wait_for_the_end():
    times_s = [*range(50, 151, 2), *range(450, 551, 2)]
    assert traced_ledger(times_s, 1150, "FAILED") == {
        "startup": 50,
        "productive": 200,
        "stall": 900,
    }
    assert traced_ledger(times_s, 1150, "FAILED", False) == {"productive": 200, "unknown": 950}


def test_long_steps_are_no_stall_and_the_time_after_an_excerpt_is_unknown():
    ledger = traced_ledger(range(50, 951, 90), 9000, "COMPLETED")
    assert ledger == {"startup": 50, "productive": 900, "unknown": 8050}
