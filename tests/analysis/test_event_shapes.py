"""Event tables as trainers and schedulers really write them."""

import pytest

from support import event, only_job, per_gpu, steps, write_events


@pytest.fixture
def job_of(tmp_path):
    return lambda *events: only_job(
        write_events(tmp_path / "e.csv", [event("start", 0, gpus=2), *events])
    )


def end(at_s, state="COMPLETED"):
    return event("end", at_s, state=state)


def test_a_duration_that_covers_the_logging_interval(job_of):
    rows = (event("step", 100 * n, step=10 * n, duration_s=100) for n in range(1, 11))
    job = job_of(*rows, end(1000, "finished"))
    assert (per_gpu(job), job["steps"], job["median_step_s"]) == ({"productive": 1000}, 100, 10)


def test_a_restore_proves_its_checkpoint(job_of):
    again = event("start", 200), event("restore", 230, duration_s=30, step=15), end(230, "FAILED")
    job = job_of(*steps(1, 20, 0), end(200, "FAILED"), *again)
    assert per_gpu(job) == {"productive": 150, "lost_work": 50, "restore": 30}


def test_a_sparse_resume_starts_from_the_known_checkpoint(job_of):
    first = *steps(1, 50, 0)[9::10], event("checkpoint", 350, step=35), end(500, "NODE_FAIL")
    job = job_of(*first, event("start", 700), *steps(36, 100, 850)[4::10], end(1500))
    assert per_gpu(job) == {"productive": 1000, "lost_work": 150, "startup": 150}


def test_hosts_and_clocks_that_are_seconds_apart(job_of):
    job = job_of(event("start", 3), *steps(1, 10, 0), end(99))
    assert (job["attempts"], job["steps"], per_gpu(job)) == (1, 10, {"productive": 99})


def test_a_counter_that_leaps_ran_no_extra_steps(job_of):
    assert job_of(*steps(1, 10, 0), *steps(101, 110, 100), end(200))["steps"] == 20


def test_a_passing_slowdown_in_sparse_rows_is_no_stall_but_one_long_row_is(job_of):
    lengths_s = [*[100] * 12, 180, 180, 180, *[100] * 12, 180, *[100] * 3]
    rows = [event("step", sum(lengths_s[:n]), step=10 * n) for n in range(1, len(lengths_s) + 1)]
    assert per_gpu(job_of(*rows, end(sum(lengths_s))))["stall"] == 80
