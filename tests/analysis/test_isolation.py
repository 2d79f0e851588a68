"""Jobs that share a folder, and inputs that grouping cannot cope with."""

import json

import pytest
from in_memory import facts_of

from flopledger.analytics import pipeline
from flopledger.analytics.assembly import scheduler
from flopledger.analytics.assembly.side_by_side import separate_jobs
from flopledger.analytics.assembly.telemetry import Piece
from flopledger.app.analysis.analyst import Analyst
from flopledger.core.facts import JOB_EVENTS, STREAMS
from flopledger.core.results import JOBS
from flopledger.sql.store import open_store

from support import T0, event, run, write_events


def traces(comm, start_s, end_s, size=2, linked=()):
    span_us = ((T0 + start_s) * 10**6, (T0 + end_s) * 10**6)
    mark, comms = f"{size:08} {comm}", (comm, *linked)
    return [
        Piece(hash((comm, rank)), "collectives", "n1", None, *span_us, mark, comms, 0.3)
        for rank in range(size)
    ]


@pytest.mark.parametrize(
    ("others", "sizes"),
    [
        (traces("b", 400, 1500), [2, 2]),
        (traces("b", 0, 1000, size=4), [2, 4]),
        (traces("b", 400, 1500) + traces("c", 1100, 2000), [4, 2]),
        (traces("b", 5, 1003), [4]),
        (traces("b", 400, 1500, linked=["a"]), [4]),
        (traces("b", 1100, 2000), [4]),
    ],
    ids=["other times", "another size", "one restarts", "two stages", "linked", "a restart"],
)
def test_traces_in_one_folder(others, sizes):
    assert [len(job) for job in separate_jobs(traces("a", 0, 1000) + others)] == sizes


def test_a_job_that_breaks_grouping_keeps_its_results_and_stops_no_other(store, monkeypatch):
    reconcile = scheduler.reconcile

    def fails_on_13_gpus(attempts):
        if any(attempt.allocated_gpus == 13 and attempt.has_ended for attempt in attempts):
            raise ZeroDivisionError
        return reconcile(attempts)

    def after(events):
        facts = facts_of(events)
        opened.write_facts({JOB_EVENTS: facts[JOB_EVENTS]}, facts[STREAMS])
        failed = analyst.run_pass().failed
        return failed, dict(opened.read_view(JOBS)["job_id", "state"].rows())

    sizes = {"a": 1, "b": 13, "c": 2, "d": 13, "e": 3}
    with open_store(str(store), create=True) as opened:
        analyst = Analyst(opened)
        monkeypatch.setattr(scheduler, "reconcile", fails_on_13_gpus)
        after([event("start", 0, job=job, gpus=gpus) for job, gpus in sizes.items()])
        failed, states = after([event("end", 9, job=job, state="FAILED") for job in sizes])
        assert failed == {"b": "ZeroDivisionError()", "d": "ZeroDivisionError()"}
        assert states == {"a": "FAILED", "b": None, "c": "FAILED", "d": None, "e": "FAILED"}
        monkeypatch.undo()
        failed, states = after([event("submit", 0, job="f")])
    assert (failed, states["b"], states["d"]) == ({}, "FAILED", "FAILED")


def test_a_report_leaves_out_the_job_that_breaks_its_analysis(tmp_path, monkeypatch, caplog):
    def analyse_job(job, *more, real=pipeline.analyse_job):
        return 1 / 0 if job.job_id == "bad" else real(job, *more)

    monkeypatch.setattr(pipeline, "analyse_job", analyse_job)
    events = [event("start", 0, job=job, gpus=1) for job in ("bad", "good")]
    result = run("report", write_events(tmp_path / "events.csv", events), "--json")
    assert [job["job_id"] for job in json.loads(result.stdout)["jobs"]] == ["good"]
    assert "'bad' was left out" in caplog.text + result.stderr
