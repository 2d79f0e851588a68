import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flopledger.analytics.pipeline import analyse
from flopledger.core.facts import FACT_TABLES, JOB_EVENTS, STREAMS
from flopledger.core.results import ATTEMPTS, GPU_METRICS, LEDGER
from flopledger.ingest.formats.event_table import parse_event
from flopledger.ingest.parsing.times import TimeReader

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


@pytest.fixture
def job_of(tmp_path):
    def job(*events, end_s=None, state="COMPLETED"):
        ending = [] if end_s is None else [event("end", end_s, state=state)]
        table = [event("start", 0, gpus=2), *events, *ending]
        return only_job(write_events(tmp_path / "events.csv", table))

    return job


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


def test_the_excess_of_warm_up_steps_is_startup(job_of):
    job = job_of(*steps(1, 1, 0, 60), *steps(2, 2, 60, 15), *steps(3, 10, 75), end_s=155)
    assert per_gpu(job) == {"productive": 100, "startup": 55}


@pytest.mark.parametrize("hung", [5, 10])
@pytest.mark.parametrize("reported_s", [10, 610])
def test_a_hung_steps_excess_is_a_stall(job_of, hung, reported_s):
    slow = event("step", hung * 10 + 600, step=hung, duration_s=reported_s)
    job = job_of(*steps(1, hung - 1, 0), slow, *steps(hung + 1, 10, hung * 10 + 600), end_s=700)
    assert per_gpu(job) == {"productive": 100, "stall": 600}


def test_sparse_logging_loses_nothing(job_of):
    job = job_of(*steps(1, 100, 0, tokens=500)[9::10], end_s=1000)
    assert (per_gpu(job), job["steps"], job["tokens_per_s"]) == ({"productive": 1000}, 100, 50)


def test_a_lasting_change_of_pace_is_no_stall(job_of):
    job = job_of(*steps(1, 60, 0, 5), *steps(61, 100, 300, 40), end_s=1900)
    assert per_gpu(job) == {"productive": 1900}


def test_a_long_crawl_that_ends_is_a_stall(job_of):
    job = job_of(*steps(1, 30, 0), *steps(31, 45, 300, 300), *steps(46, 80, 4800), end_s=5150)
    assert per_gpu(job) == {"productive": 800, "stall": 4350}


def test_a_gap_outside_the_trainers_timer_is_a_stall_though_steps_are_long(job_of):
    job = job_of(*steps(1, 20, 0, 100), *steps(21, 40, 2150, 100), end_s=4150)
    assert per_gpu(job) == {"productive": 4000, "stall": 150}


def test_a_save_in_the_background_costs_only_its_blocking_start(job_of):
    save = event("checkpoint", 200, duration_s=100, step=10)
    job = job_of(*steps(1, 10, 0), save, *steps(11, 30, 104), end_s=304)
    assert per_gpu(job) == {"productive": 300, "checkpoint": 4}


def test_a_short_attempt_on_fewer_gpus_has_its_own_pace(job_of):
    resize = event("end", 200, state="PREEMPTED"), event("start", 300, gpus=1)
    job = job_of(*steps(1, 20, 0), *resize, *steps(21, 22, 300, 20), end_s=340)
    assert per_gpu(job) == {"productive": 220}


def test_an_attempt_that_was_cut_off_keeps_only_its_checkpoint(job_of):
    first = *steps(1, 20, 0), event("checkpoint", 100, step=10)
    job = job_of(*first, event("start", 300), end_s=350, state="FAILED")
    assert per_gpu(job) == {"productive": 100, "lost_work": 100, "startup": 50}


def test_a_tail_that_may_hold_unlogged_steps_is_pointed_out(job_of):
    assert has_note(job_of(*steps(0, 99, 0)[::10], end_s=1000), "up to 90 s")


def test_steps_with_no_durations(job_of):
    events = [event("step", 30 + 10 * n, step=n) for n in range(1, 6)]
    assert per_gpu(job_of(*events, end_s=80)) == {"productive": 50, "startup": 30}


def test_gaps_between_unnumbered_steps_are_unknown(job_of):
    job = job_of(*(event("step", 10 + 100 * n, duration_s=10) for n in range(3)), end_s=210)
    assert (per_gpu(job), job["goodput"]) == ({"productive": 30, "unknown": 180}, 1)


def test_phases_inside_steps_and_inside_each_other_count_once(job_of):
    job = job_of(
        *steps(1, 5, 0, tokens=100),
        event("data_wait", 23, duration_s=3),
        event("eval", 80, duration_s=30),
        event("checkpoint", 70, duration_s=10),
        *steps(6, 10, 80, tokens=100),
        end_s=130,
    )
    assert per_gpu(job) == {"productive": 97, "data_wait": 3, "eval": 20, "checkpoint": 10}
    assert (job["runtime_goodput"], job["tokens_per_s"]) == (pytest.approx(100 / 130), 10)


def test_a_resume_proves_a_checkpoint(job_of):
    restart = event("end", 200, state="NODE_FAIL"), event("start", 200)
    job = job_of(*steps(0, 7, 0), *restart, *steps(5, 9, 230), end_s=280)
    assert per_gpu(job) == {"productive": 100, "lost_work": 30, "stall": 120, "startup": 30}


def test_a_failure_loses_the_steps_past_the_last_checkpoint(job_of):
    job = job_of(*steps(1, 10, 0), event("checkpoint", 60, step=6), end_s=100, state="TIMEOUT")
    assert (per_gpu(job), job["repeated_steps"]) == ({"productive": 60, "lost_work": 40}, 0)


def test_an_attempt_with_no_end_lasts_to_its_last_evidence(job_of):
    job = job_of(*steps(1, 10, 20))
    assert (per_gpu(job), job["state"]) == ({"productive": 100, "startup": 20}, None)


def test_an_attempt_that_dies_before_its_first_step_is_startup(job_of):
    restart = event("end", 40, state="FAILED"), event("start", 50)
    assert per_gpu(job_of(*restart, *steps(1, 5, 50), end_s=100)) == {
        "productive": 50,
        "startup": 40,
    }


def test_only_a_lasting_nan_loses_work(job_of):
    losses = [2, "nan", 2, 2, "nan", "nan"]
    job = job_of(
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


_KINDS = ["submit", "start", "end", *["step"] * 6, "checkpoint", "restore", "eval", "data_wait"]
_EVENTS = st.builds(
    event,
    st.sampled_from(_KINDS),
    st.integers(0, 400),
    step=st.none() | st.integers(0, 30),
    duration_s=st.none() | st.integers(0, 90),
    state=st.sampled_from([None, "COMPLETED", "FAILED"]),
    gpus=st.just(3),
)


def _analysed(events):
    rows = [parse_event(one, TimeReader()) | {"stream": 1} for one in events]
    stream = {"stream": 1, "path": "/e", "folder": "/", "format": "event_table", "options": "{}"}
    facts = {table: table.empty() for table in (*FACT_TABLES, GPU_METRICS)}
    return analyse(
        facts | {JOB_EVENTS: JOB_EVENTS.from_rows(rows), STREAMS: STREAMS.from_rows([stream])}
    )


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(
    st.lists(
        _EVENTS, min_size=1, max_size=25, unique_by=lambda e: (e["time"], e["event"], e["step"])
    )
)
def test_any_events_give_a_ledger_that_adds_up_in_any_order(events):
    results = _analysed(events)
    ledger = results[LEDGER]
    assert (ledger["gpu_seconds"] > 0).all()
    assert ledger["gpu_seconds"].sum() == pytest.approx(results[ATTEMPTS]["gpu_hours"].sum() * 3600)
    assert ledger.equals(_analysed(events[::-1])[LEDGER])
