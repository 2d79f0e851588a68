import random

import pytest
from in_memory import run_of

from support import (
    T0,
    event,
    has_note,
    only_job,
    per_gpu,
    steps,
    worked_example,
    write,
    write_events,
)

WORKED_LEDGER = {
    "productive": 500,
    "startup": 90,
    "restore": 30,
    "checkpoint": 40,
    "lost_work": 100,
    "stall": 300,
    "teardown": 10,
}


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_the_worked_example(tmp_path, suffix):
    job = only_job(write_events(tmp_path / f"events{suffix}", worked_example()))
    assert per_gpu(job) == WORKED_LEDGER
    figures = [
        round(job[name], 4) for name in ("goodput", "scheduling_goodput", "ettr", "coverage")
    ]
    assert figures == [0.4673, 0.8295, 0.3876, 1]
    assert (job["attempts"], job["steps"], job["repeated_steps"]) == (2, 60, 10)
    assert job["gpu_hours"] == pytest.approx(8 * 1070 / 3600)


@pytest.mark.parametrize("seed", range(3))
def test_the_worked_example_shuffled_split_and_sent_twice(tmp_path, seed):
    events = worked_example() * 2
    random.Random(seed).shuffle(events)
    write_events(tmp_path / "a.csv", events[:50])
    write_events(tmp_path / "b.jsonl", events[50:])
    assert per_gpu(only_job(tmp_path)) == WORKED_LEDGER


def test_the_excess_of_warm_up_steps_is_startup():
    job = run_of(*steps(1, 1, 0, 60), *steps(2, 2, 60, 15), *steps(3, 10, 75), end_s=155)
    assert per_gpu(job) == {"productive": 100, "startup": 55}


@pytest.mark.parametrize("hung", [5, 10])
@pytest.mark.parametrize("reported_s", [10, 610])
def test_a_hung_steps_excess_is_a_stall(hung, reported_s):
    slow = event("step", hung * 10 + 600, step=hung, duration_s=reported_s)
    job = run_of(*steps(1, hung - 1, 0), slow, *steps(hung + 1, 10, hung * 10 + 600), end_s=700)
    assert per_gpu(job) == {"productive": 100, "stall": 600}


def test_sparse_logging_loses_nothing():
    job = run_of(*steps(1, 100, 0, tokens=500)[9::10], end_s=1000)
    assert (per_gpu(job), job["steps"], job["tokens_per_s"]) == ({"productive": 1000}, 100, 50)


def test_a_lasting_change_of_pace_is_no_stall():
    job = run_of(*steps(1, 60, 0, 5), *steps(61, 100, 300, 40), end_s=1900)
    assert per_gpu(job) == {"productive": 1900}


def test_a_long_crawl_that_ends_is_a_stall():
    job = run_of(*steps(1, 30, 0), *steps(31, 45, 300, 300), *steps(46, 80, 4800), end_s=5150)
    assert per_gpu(job) == {"productive": 800, "stall": 4350}


def test_a_gap_outside_the_trainers_timer_is_a_stall_though_steps_are_long():
    job = run_of(*steps(1, 20, 0, 100), *steps(21, 40, 2150, 100), end_s=4150)
    assert per_gpu(job) == {"productive": 4000, "stall": 150}


def test_a_save_in_the_background_costs_only_its_blocking_start():
    save = event("checkpoint", 200, duration_s=100, step=10)
    job = run_of(*steps(1, 10, 0), save, *steps(11, 30, 104), end_s=304)
    assert per_gpu(job) == {"productive": 300, "checkpoint": 4}


def test_a_short_attempt_on_fewer_gpus_has_its_own_pace():
    resize = event("end", 200, state="PREEMPTED"), event("start", 300, gpus=1)
    job = run_of(*steps(1, 20, 0), *resize, *steps(21, 22, 300, 20), end_s=340)
    assert per_gpu(job) == {"productive": 220}


def test_an_attempt_that_was_cut_off_keeps_only_its_checkpoint():
    first = *steps(1, 20, 0), event("checkpoint", 100, step=10)
    job = run_of(*first, event("start", 300), end_s=350, state="FAILED")
    assert per_gpu(job) == {"productive": 100, "lost_work": 100, "startup": 50}


def test_a_tail_that_may_hold_unlogged_steps_is_pointed_out():
    assert has_note(run_of(*steps(0, 99, 0)[::10], end_s=1000), "up to 90 s")


def test_steps_with_no_durations():
    events = [event("step", 30 + 10 * n, step=n) for n in range(1, 6)]
    assert per_gpu(run_of(*events, end_s=80)) == {"productive": 50, "startup": 30}


def test_gaps_between_unnumbered_steps_are_unknown():
    job = run_of(*(event("step", 10 + 100 * n, duration_s=10) for n in range(3)), end_s=210)
    assert (per_gpu(job), job["goodput"]) == ({"productive": 30, "unknown": 180}, 1)


def test_phases_inside_steps_and_inside_each_other_count_once():
    job = run_of(
        *steps(1, 5, 0, tokens=100),
        event("data_wait", 23, duration_s=3),
        event("eval", 80, duration_s=30),
        event("checkpoint", 70, duration_s=10),
        *steps(6, 10, 80, tokens=100),
        end_s=130,
    )
    assert per_gpu(job) == {"productive": 97, "data_wait": 3, "eval": 20, "checkpoint": 10}
    assert (job["runtime_goodput"], job["tokens_per_s"]) == (pytest.approx(100 / 130), 10)


def test_a_resume_proves_a_checkpoint():
    restart = event("end", 200, state="NODE_FAIL"), event("start", 200)
    job = run_of(*steps(0, 7, 0), *restart, *steps(5, 9, 230), end_s=280)
    assert per_gpu(job) == {"productive": 100, "lost_work": 30, "stall": 120, "startup": 30}


def test_a_failure_loses_the_steps_past_the_last_checkpoint():
    job = run_of(*steps(1, 10, 0), event("checkpoint", 60, step=6), end_s=100, state="TIMEOUT")
    assert (per_gpu(job), job["repeated_steps"]) == ({"productive": 60, "lost_work": 40}, 0)


def test_an_attempt_with_no_end_lasts_to_its_last_evidence():
    job = run_of(*steps(1, 10, 20))
    assert (per_gpu(job), job["state"]) == ({"productive": 100, "startup": 20}, None)


def test_an_attempt_that_dies_before_its_first_step_is_startup():
    restart = event("end", 40, state="FAILED"), event("start", 50)
    assert per_gpu(run_of(*restart, *steps(1, 5, 50), end_s=100)) == {
        "productive": 50,
        "startup": 40,
    }


def test_only_a_lasting_nan_loses_work():
    losses = [2, "nan", 2, 2, "nan", "nan"]
    job = run_of(
        *(step | {"loss": x} for step, x in zip(steps(1, 6, 0), losses, strict=True)), end_s=60
    )
    assert per_gpu(job) == {"productive": 40, "lost_work": 20}
    assert has_note(job, "from step 5")


def test_counters_tell_idle_from_busy_and_a_gap_from_both(tmp_path):
    write_events(tmp_path / "e.csv", [event("start", 0, gpus=1, hosts="n1"), event("end", 1000)])
    unused = [*range(100, 130, 10), *range(200, 300, 10)]
    rows = [
        f"{T0 + s},n1.example,0,{0 if s in unused else 95}\n"
        for s in range(0, 1001, 10)
        if not 400 < s < 600
    ]
    write(tmp_path / "far" / "away" / "gpu.csv", "time,host,gpu,gpu_util_pct\n" + "".join(rows))
    job = only_job(tmp_path)
    assert per_gpu(job) == {"productive": 700, "idle": 100, "unknown": 200}
    assert (job["goodput"], job["goodput_source"], job["coverage"]) == (0.875, "counters", 0.8)


def test_counters_of_a_shared_host_are_not_credited_to_one_job(tmp_path):
    write_events(tmp_path / "e.csv", [event("start", 0, gpus=1, hosts="n1"), event("end", 100)])
    rows = [f"{T0 + s},n1,{gpu},95\n" for s in range(0, 101, 10) for gpu in range(2)]
    write(tmp_path / "gpu.csv", "time,host,gpu,gpu_util_pct\n" + "".join(rows))
    job = only_job(tmp_path)
    assert (job["goodput"], per_gpu(job)) == (None, {"unknown": 100})
