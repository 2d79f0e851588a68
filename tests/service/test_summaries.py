"""Summaries made piece by piece, on their threads, against one analysis of the same records."""

import random
import threading
import time
from contextlib import closing

import polars as pl
import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from polars.testing import assert_frame_equal

from flopledger.analytics.segments import book
from flopledger.app.analysis import job_books, loop, recent_samples, redoing, summariser, turns
from flopledger.app.analysis.analyst import Analyst, analyse_all
from flopledger.app.analysis.messages import STORED
from flopledger.app.analysis.redoing import Pace
from flopledger.app.analysis.summariser import Summariser
from flopledger.core.errors import StoreError
from flopledger.core.facts import GPU_DEVICES, GPU_SAMPLES, STREAMS
from flopledger.core.health import GPU_SIGNALS
from flopledger.core.results import ATTEMPTS, FINDINGS, JOB_METRICS, JOBS, LEDGER
from flopledger.ingest.formats import FORMATS
from flopledger.ingest.otlp.committer import Committer
from flopledger.ingest.otlp.logs import read_logs
from flopledger.ingest.otlp.metrics import read_metrics
from flopledger.simulator.faults import Fault
from flopledger.simulator.history import History
from flopledger.simulator.job import Job
from flopledger.simulator.layout import Layout
from flopledger.simulator.lifecycle import simulate
from flopledger.simulator.otlp import Collectors
from flopledger.simulator.recording import Recording
from flopledger.sql import fleet_health
from flopledger.sql.connection import another_client
from flopledger.sql.store import Store, open_store

from live import (
    attributes,
    events_request,
    line_records,
    logs_request,
    metrics_request,
    point,
    wait_for,
)
from samples import megatron
from support import T0, event, steps

pytestmark = pytest.mark.system

TRAINERS = [found for found in FORMATS if found.parse_line]
ORDERS = {
    JOBS: ["job_id"],
    ATTEMPTS: ["job_id", "attempt"],
    LEDGER: ["job_id", "attempt", "entry"],
    FINDINGS: ["job_id", "kind", "summary"],
    JOB_METRICS: ["job_id", "metric", "time"],
}


class Live:
    """The service's analysis, with its threads, and with the clock passed in."""

    def __init__(self, location, store):
        self.store, self.committer, self.summariser = store, Committer(store), None
        self.connect = lambda: Store(another_client(location))
        self._lanes = self.connect(), self.connect()
        self.restart()

    def restart(self):
        if self.summariser:
            self.summariser.close()
        self.summariser = Summariser(self.store, self._lanes)
        self.analyst = Analyst(self.store, summariser=self.summariser)

    def close(self):
        self.summariser.close()
        self.committer.close()

    def send(self, *requests):
        batches = (
            read_logs(one, TRAINERS, "UTC") if hasattr(one, "resource_logs") else read_metrics(one)
            for one in requests
        )
        for done in [self.committer.submit(batch) for batch in batches]:
            done.result()

    def power(self, times_s, watts):
        readings = [point("DCGM_FI_DEV_POWER_USAGE", T0 + s, watts, gpu="0") for s in times_s]
        readings += [point("DCGM_FI_DEV_GPU_UTIL", T0 + s, 90.0, gpu="0") for s in times_s]
        self.send(metrics_request(readings, "n1"))

    def run_pass(self, now_s, *, is_awaited=False):
        pace = Pace(time.monotonic() + 60, is_awaited=is_awaited)
        return self.analyst.run_pass(round(now_s * 1e6), pace)

    def settle(self, now_s):
        wait_for(
            lambda: not self.run_pass(now_s, is_awaited=True).behind, "the summaries", every_s=0
        )

    def job(self):
        (job,) = self.store.read_view(JOBS).to_dicts()
        return job

    def assert_is_as_one_analysis(self):
        whole = analyse_all(self.store)
        for view, order in ORDERS.items():
            own = whole[view].filter(pl.col("job_id").is_not_null())
            stored = self.store.read_view(view).filter(pl.col("job_id").is_not_null())
            assert_frame_equal(stored.sort(order), own.sort(order), rel_tol=1e-9)


@pytest.fixture
def live(store):
    with (
        open_store(str(store), create=True) as opened,
        closing(Live(str(store), opened)) as running,
    ):
        yield running


def pieces_of(formats, count):
    """A job of 20 minutes whose rank 5 is slow and hot: each piece's end, and its requests."""
    layout, slow = Layout(tensor=2, data=4, microbatches=1, blocks=1), Fault("slow_rank", 0.25, 5)
    history = History.of(simulate(Job(layout, 80, (slow,), step_s=12, submit_s=T0)))
    collectors = Collectors(history, Recording(formats, scrape_s=10))
    kinds = {"/v1/logs": ExportLogsServiceRequest, "/v1/metrics": ExportMetricsServiceRequest}
    length_s = (history.end_s + 1 - T0) / count
    for at in range(count):
        span_s = T0 + at * length_s, T0 + (at + 1) * length_s
        yield span_s[1], [kinds[p].FromString(body) for p, body in collectors.requests(*span_s)]


@pytest.mark.parametrize("has_log", [True, False])
def test_late_and_repeated_records_and_a_restart_change_nothing(live, monkeypatch, has_log):
    monkeypatch.setattr(book, "ENOUGH_RECORDS", 1)
    formats = ("inspector", "dcgm", "sacct", *["trainer_log"] * has_log)
    chance, late, sent = random.Random(1), [], []
    for at, (now_s, requests) in enumerate(pieces_of(formats, 6)):
        # The second piece's telemetry comes last of all, and the fourth's after the restart.
        if at in (1, 3):
            late.append(requests)
            requests = []
        live.send(
            *requests, *chance.sample(sent, min(len(sent), 2)), *((at == 5 and late.pop()) or ())
        )
        sent += requests
        assert live.run_pass(now_s).failed == {}
        if at == 3:
            live.restart()
    live.settle(now_s)
    before = live.job()
    live.send(*late.pop())
    live.settle(now_s + 15)

    job, findings = live.job(), live.store.read_view(FINDINGS)
    assert job["collectives"] > before["collectives"]
    assert job["energy_kwh"] > 0
    assert findings.filter(kind="slow_rank")["ranks"].to_list() == [[5]]
    live.assert_is_as_one_analysis()

    # Judged whole, as files are.
    monkeypatch.setattr(book, "ENOUGH_RECORDS", 10**9)
    whole = analyse_all(live.store)
    ours, theirs = (
        f.filter(kind="slow_rank").row(0, named=True) for f in (findings, whole[FINDINGS])
    )
    assert (ours["ranks"], ours["hosts"]) == (theirs["ranks"], theirs["hosts"])
    assert ours["cost_gpu_hours"] == pytest.approx(theirs["cost_gpu_hours"], rel=0.03)
    exact = ("collectives", "collective_coverage", "ranks", "gpu_hours", "energy_kwh")
    assert [job[name] for name in exact] == pytest.approx(whole[JOBS].select(exact).row(0))


def test_health_signals_sifted_in_pieces_are_those_sifted_at_once(live):
    def scrapes(times_s):
        return metrics_request(
            [
                point(name, T0 + s, value, gpu=str(gpu))
                for s in times_s
                for gpu in range(4)
                # One GPU goes silent, and another's error is reported only now and then.
                if gpu != 3 or not 600 <= s < 1200
                for name, value in (
                    ("DCGM_FI_DEV_GPU_UTIL", 90.0),
                    *[("DCGM_FI_DEV_XID_ERRORS", 79.0 * (s > 400))] * (gpu == 1 and s % 480 == 0),
                )
            ],
            "n1",
        )

    def signals():
        found = fleet_health.read_signals_between(live.store, 0, 2**60)
        return found.sort("gpu", "time", "name", "value")

    for from_s in (0, 300, 900, 1200, 1500, 600, 300, 1800):
        live.send(scrapes(range(from_s, from_s + 300, 30)))
        live.run_pass(T0 + 2100)
    in_pieces = signals()
    live.store.command(f"TRUNCATE TABLE {GPU_SIGNALS.name}")
    analyse_all(live.store, is_new=True)
    assert {"silent", "heard", "xid"} <= set(in_pieces["name"])
    assert_frame_equal(in_pieces, signals())


def held(live, end_s=None, steps_until_s=0):
    events = [event("start", 0, gpus=1, hosts="n1"), *steps(1, steps_until_s // 10, 0)]
    events += [event("end", end_s, state="COMPLETED")] if end_s else []
    live.send(events_request([one | {"job": "a"} for one in events]))


@pytest.fixture
def gate(monkeypatch):
    """Summaries of samples wait until it is set, and then raise its `error`, if it has one."""
    opened, real = threading.Event(), recent_samples.RecentSamples.batches
    opened.error = None

    def batches(*arguments):
        assert opened.wait(60)
        if opened.error:
            raise opened.error
        return real(*arguments)

    monkeypatch.setattr(recent_samples.RecentSamples, "batches", batches)
    monkeypatch.setattr(redoing, "_GRACE_S", 0.05)
    monkeypatch.setattr(summariser, "_RESTS", 0)
    opened.set()
    yield opened
    opened.set()


def test_a_summary_that_fails_loses_no_samples_and_holds_up_no_step(live, gate):
    held(live, steps_until_s=900)
    live.power(range(0, 901, 10), 300.0)
    live.settle(T0 + 905)
    before_kwh = live.job()["energy_kwh"]

    gate.error = StoreError("the query ran out of memory")
    live.power(range(5, 300, 10), 600.0)
    held(live, steps_until_s=920)
    outcome = live.run_pass(T0 + 925, is_awaited=True)
    assert "out of memory" in outcome.failed["a"]
    assert live.job()["steps"] == 92

    gate.error = None
    held(live, 920)
    live.settle(T0 + 940)
    assert live.job()["energy_kwh"] > 1.1 * before_kwh
    live.assert_is_as_one_analysis()


@pytest.mark.parametrize("has_results", [True, False])
def test_a_finished_job_whose_summary_was_cut_short_is_redone_after_a_restart(
    live, gate, has_results
):
    held(live, 100)
    live.power(range(0, 51, 10), 300.0)
    if has_results:
        live.settle(T0 + 200)
    gate.clear()
    live.power(range(60, 101, 10), 600.0)
    assert list(live.run_pass(T0 + 215).behind) == ["a"]
    gate.set()
    live.restart()
    live.settle(T0 + 230)
    assert live.job()["energy_kwh"] == pytest.approx(100 * (6 * 300 + 5 * 600) / 11 / 3.6e6)


def test_a_files_samples_count_when_its_stream_comes_a_pass_later(live):
    held(live, 100)
    live.power(range(0, 101, 20), 300.0)
    live.settle(T0 + 110)
    samples = live.store.read_table(GPU_SAMPLES).with_columns(
        stream=pl.lit(7, pl.UInt64), time=pl.col("time").dt.offset_by("10s"), power_w=600.0, xid=79
    )
    devices = live.store.read_table(GPU_DEVICES).with_columns(stream=pl.lit(7, pl.UInt64))
    facts = {GPU_SAMPLES: GPU_SAMPLES.conform(samples), GPU_DEVICES: devices}
    live.store.write_facts(facts, STREAMS.empty())
    live.settle(T0 + 115)
    file = {"stream": 7, "path": "/a/gpus.csv", "folder": "/a", "format": "dcgm_table"}
    live.store.write_facts({}, STREAMS.from_rows([file | {"options": "{}", "imported": 1}]))
    live.settle(T0 + 120)
    assert live.job()["energy_kwh"] == pytest.approx(100 * (6 * 300 + 5 * 600) / 11 / 3.6e6)
    assert 79 in fleet_health.read_signals(live.store)["value"].to_list()


def test_passes_go_on_while_a_caller_waits_for_a_summary(live, gate, monkeypatch):
    monkeypatch.setattr(loop, "_LEAST_BUDGET_S", 0.1)
    held(live, 100)
    live.power(range(0, 101, 10), 360.0)
    gate.clear()
    passes, answers = threading.Semaphore(0), []
    analysis = loop.AnalysisLoop(
        live.connect, (0, 1), 0.1, lambda message: message == STORED and passes.release()
    )
    caller = threading.Thread(target=lambda: answers.append((analysis.catch_up(), live.job())))
    caller.start()
    analysis.start()
    try:
        assert all(passes.acquire(timeout=30) for _ in range(3))
        assert not answers
    finally:
        gate.set()
        caller.join()
        analysis.stop()
    ((is_whole, job),) = answers
    assert is_whole
    assert job["energy_kwh"] == pytest.approx(0.01)


def test_news_from_a_clock_that_was_never_set_has_few_stand_ins():
    keeper = job_books.TraceKeeper()
    keeper._news_us = [(0, T0 * 10**6)]
    assert len(keeper.stand_ins_us(is_under_way=False)) < 10**6


@pytest.mark.parametrize("source", ["log", "events"])
def test_long_jobs_take_turns_and_one_that_stops_is_seen_at_once(live, monkeypatch, source):
    monkeypatch.setattr(turns, "LONG_ROWS", 5)
    monkeypatch.setattr(turns, "_READING_SHARE", 0)

    def run_to(last_steps, now_s):
        """Step n ends at 60 + 10 n s."""
        requests = []
        for name, last in last_steps.items():
            start = event("start", 0, gpus=8, hosts=name)
            own = [start, *(steps(1, last, 60) if source == "events" else ())]
            requests.append(events_request([one | {"job": name} for one in own]))
            if source == "log":
                named = {"flopledger.job": name}
                lines = line_records(f"/{name}", megatron(last=last).lines, T0 + now_s, **named)
                requests.append(logs_request(lines, name))
        beat = {"attributes": attributes({"flopledger.heartbeat": "true"})}
        beat["observedTimeUnixNano"] = (T0 + now_s) * 10**9
        live.send(*requests, *(logs_request([beat], host) for host in "abcd"))
        assert live.run_pass(T0 + now_s).failed == {}
        jobs = live.store.read_view(JOBS).sort("job_id")
        return jobs["steps"].to_list(), jobs.drop_nulls("stalled_since")["job_id"].to_list()

    assert run_to(dict.fromkeys("abcd", 20), 261) == ([20] * 4, [])
    for turn in range(1, 5):
        counts, stalled = run_to(dict.fromkeys("abcd", 20 + 2 * turn), 261 + 20 * turn)
        assert (sorted(counts), stalled) == ([20, 20, 20, 22, 24, 26, 28][turn - 1 : turn + 3], [])
    # Its next turn is four passes away.
    stops = "abcd"[counts.index(28)]
    run_to(dict.fromkeys("abcd", 30), 361)
    for last, now_s in ((32, 381), (34, 401)):
        counts, stalled = run_to(dict.fromkeys(set("abcd") - {stops}, last), now_s)
    assert (counts["abcd".index(stops)], stalled) == (30, [stops])
