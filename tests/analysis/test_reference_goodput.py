"""Runs on which Google's ml-goodput-measurement 0.3.0 was measured, and published formulas."""

import pytest
from in_memory import run_of

from flopledger.analytics.advice import failure_model

from support import event, per_gpu, steps


def restart(at_s=200):
    return event("end", at_s, state="NODE_FAIL"), event("start", at_s)


def hung_in(step, last):
    slow = event("step", step * 10 + 610, step=step, duration_s=610)
    return *steps(0, step - 1, 0), slow, *steps(step + 1, last, step * 10 + 610)


def paused(kind, seconds):
    pause = event(kind, 50 + seconds, duration_s=seconds)
    return *steps(0, 4, 0), pause, *steps(5, 9, 50 + seconds)


REDONE = (*steps(0, 7, 0), *restart(), *steps(5, 9, 230))
ORDINARY = {
    "start-up": (steps(0, 9, 20), 120, 83.3333),
    "a slow first step": ((*steps(0, 0, 0, 60), *steps(1, 9, 60)), 150, 66.6667),
    "steps redone": (REDONE, 280, 35.7143),
    "with a restore": ((*REDONE, event("restore", 230, duration_s=30)), 280, 35.7143),
    "none redone": ((*steps(0, 4, 0), *restart(), *steps(5, 9, 230)), 280, 35.7143),
    "a save": (paused("checkpoint", 15), 115, 86.9565),
    "an evaluation": (paused("eval", 30), 130, 76.9231),
}
QUIRKS = {
    "a restart from step 0": (
        (*steps(0, 7, 0), *restart(), *steps(0, 9, 200)),
        300,
        {"productive": 100, "lost_work": 80, "stall": 120},
    ),
    "a hang in step 49": (hung_in(49, 99), 1600, {"productive": 1000, "stall": 600}),
    "a hang in the last step": (hung_in(9, 9), 700, {"productive": 100, "stall": 600}),
    "a hang in step 4": (hung_in(4, 9), 700, {"productive": 100, "stall": 600}),
    "the last of ten steps logged": (steps(0, 99, 0)[9::10], 1000, {"productive": 1000}),
    "the first of ten logged": (steps(0, 99, 0)[::10], 1000, {"productive": 910, "unknown": 90}),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_run_has_googles_goodput(name):
    events, end_s, percent = ORDINARY[name]
    job = run_of(*events, end_s=end_s)
    assert round(job["goodput"] * 100, 4) == round(job["runtime_goodput"] * 100, 4) == percent


@pytest.mark.parametrize("name", QUIRKS)
def test_a_run_that_misleads_it_has_the_true_ledger(name):
    events, end_s, ledger = QUIRKS[name]
    job = run_of(*events, end_s=end_s)
    assert per_gpu(job) == ledger
    assert job["goodput"] == pytest.approx(
        ledger["productive"] / (end_s - ledger.get("unknown", 0))
    )


def test_a_day_with_three_interruptions():
    """Each loses 20 minutes of steps, queues for 15 and restores for 10."""
    events, at_s, done = [event("submit", 0)], 0, 0
    for _ in range(3):
        events += steps(done + 1, done + 32, at_s, 600)
        at_s, done = at_s + 32 * 600, done + 30
        events += [event("end", at_s, state="NODE_FAIL"), event("start", at_s + 900)]
        events.append(event("restore", at_s := at_s + 1500, duration_s=600))
    last = event("step", 86_400, step=done + 41, duration_s=300)
    job = run_of(*events, *steps(done + 1, done + 40, at_s, 600), last, end_s=86_400)
    figures = [round(job[name], 6) for name in ("scheduling_goodput", "runtime_goodput", "ettr")]
    assert figures == [0.96875, 0.935484, 0.90625]


def test_metas_time_to_failure_and_expected_ettr():
    def mttf_h(nodes):
        return failure_model.mean_time_to_failure(nodes, 0.0065 / 24)

    assert [mttf_h(n) for n in (2048, 16_384, 128)] == pytest.approx([1.8029, 0.2254, 28.846], 2e-4)
    ettrs = [failure_model.expected_ettr(mttf_h(2000) * 60, 5, minutes) for minutes in (60, 5)]
    assert [round(ettr, 5) for ettr in ettrs] == [0.68403, 0.93229]


def test_youngs_and_dalys_intervals():
    assert round(failure_model.young_interval(5, 108), 3) == 32.863
    assert round(failure_model.daly_interval(5, 108), 3) == 29.615
