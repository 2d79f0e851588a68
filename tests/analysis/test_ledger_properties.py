"""What holds for any events at all."""

import random

import polars as pl
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from in_memory import facts_of
from polars.testing import assert_frame_equal

from flopledger.analytics.pipeline import analyse
from flopledger.analytics.window import Window, in_window
from flopledger.app.analysis.analyst import Analyst
from flopledger.core.facts import JOB_EVENTS, STREAMS
from flopledger.core.results import ATTEMPTS, LEDGER, LEDGER_PERIODS
from flopledger.sql.store import open_store

from support import T0, event, steps

pytestmark = pytest.mark.system

KINDS = ["submit", "start", "end", *["step"] * 6, "checkpoint", "restore", "eval", "data_wait"]
STATES = [None, "COMPLETED", "FAILED", "PREEMPTED"]
ACCOUNT = ["job_id", "attempt", "entry", "charged_to"]
EVENTS = st.builds(
    event,
    st.sampled_from(KINDS),
    st.integers(0, 400),
    step=st.none() | st.integers(0, 30),
    duration_s=st.none() | st.integers(0, 90),
    loss=st.sampled_from([None, 2, "nan"]),
    state=st.sampled_from(STATES),
    gpus=st.sampled_from([3, 3, 3, 5]),
)


def key_of(one):
    return one["job"], one["time"], one["event"], one["step"]


def assert_same_sums(these, those):
    sums = (rows.group_by(ACCOUNT).agg(pl.sum("gpu_seconds")) for rows in (these, those))
    assert_frame_equal(*sums, check_row_order=False, abs_tol=1e-5, rel_tol=0)


# Shrinking a failure takes minutes, and the events are few already.
@settings(max_examples=60, deadline=None, derandomize=True, database=None, phases=[Phase.generate])
@given(st.lists(EVENTS, min_size=8, max_size=25, unique_by=key_of), st.integers(0, 400))
def test_the_ledger_adds_up_in_any_order_and_over_any_windows(events, cut_s):
    results = analyse(facts_of(events))
    ledger, periods = results[LEDGER], results[LEDGER_PERIODS]
    assert (ledger["gpu_seconds"] > 0).all()
    assert (periods["gpu_seconds"] > 0).all()
    assert (ledger["charged_to"].is_null() == (ledger["entry"] == "productive")).all()
    assert ledger["gpu_seconds"].sum() == pytest.approx(results[ATTEMPTS]["gpu_hours"].sum() * 3600)
    assert_same_sums(periods, ledger)
    cut_us = (T0 + cut_s) * 10**6
    halves = (in_window(results, Window(*edges)) for edges in ((0, cut_us), (cut_us, 2 * cut_us)))
    assert_same_sums(pl.concat(half[LEDGER] for half in halves), ledger)
    assert ledger.equals(analyse(facts_of(events[::-1]))[LEDGER])


def test_repeats_and_batches_change_nothing_in_a_store(store):
    draw = random.Random(5)
    drawn = (
        event(
            draw.choice(KINDS),
            draw.randrange(400),
            job=f"j{draw.randrange(12)}",
            step=draw.choice([None, draw.randrange(30)]),
            duration_s=draw.choice([None, draw.randrange(90)]),
            state=draw.choice(STATES),
            gpus=3,
        )
        for _ in range(250)
    )
    events = list({key_of(one): one for one in drawn}.values())
    sent = draw.sample(events * 2, 2 * len(events))
    with open_store(str(store), create=True) as opened:
        analyst = Analyst(opened)
        for batch in (sent[:40], sent[40:300], sent[300:]):
            facts = facts_of(batch)
            opened.write_facts({JOB_EVENTS: facts[JOB_EVENTS]}, facts[STREAMS])
            assert analyst.run_pass().failed == {}
        stored = opened.read_view(LEDGER)
    assert stored["job_id"].n_unique() == 12
    assert_same_sums(stored, analyse(facts_of(events))[LEDGER])


def test_a_wait_in_every_step_is_pooled_and_a_hang_among_them_is_not():
    work = [*steps(1, 1000, 0, 4), *steps(1001, 2000, 4300, 4)]
    waits = [event("data_wait", one["time"] - T0, duration_s=1) for one in work]
    results = analyse(facts_of([event("start", 0, gpus=2), *work, *waits]))
    assert len(results[LEDGER_PERIODS]) < 60
    assert_same_sums(results[LEDGER_PERIODS], results[LEDGER])
    hung = in_window(results, Window((T0 + 4100) * 10**6, (T0 + 4200) * 10**6))[LEDGER]
    assert hung.select("entry", "gpu_seconds").rows() == [("stall", pytest.approx(200))]
