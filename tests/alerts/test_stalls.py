"""When a silence is a stall. Requests pass through the real parsers; the clock is passed in."""

import gzip
import time
from collections import defaultdict

import polars as pl
import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from flopledger.analytics.assembly.evidence import Evidence
from flopledger.analytics.assembly.grouping import assemble_jobs
from flopledger.analytics.assembly.running import Present
from flopledger.analytics.assembly.telemetry import find_pieces
from flopledger.analytics.pipeline import result_of
from flopledger.analytics.progress.hearing import Hearing
from flopledger.analytics.progress.stretches import watch_progress
from flopledger.core.facts import COLLECTIVES, GPU_DEVICES, JOB_EVENTS, LOG_FACTS, STREAMS
from flopledger.core.frames import with_epoch_us
from flopledger.core.options import Options
from flopledger.ingest.agent.logs import Logs
from flopledger.ingest.agent.state import open_state
from flopledger.ingest.formats import FORMATS
from flopledger.ingest.otlp.logs import read_logs
from flopledger.simulator.formats.megatron_log import MegatronLog
from flopledger.sql.spans_and_changes import changes_of, spans_of

from alert_support import us
from live import attributes, events_request, line_records, logs_request
from samples import inspector_line, megatron
from support import T0, event, steps, write

TRAINERS = [found for found in FORMATS if found.parse_line]


class Listener:
    """The service's view of one job, kept in memory."""

    def __init__(self, hosts="n1", start_s=0):
        self.hearing, self.facts, self.streams = Hearing(), defaultdict(list), {}
        if hosts:
            self.events(start_s, [event("start", start_s, gpus=8, hosts=hosts)])

    def send(self, at_s, request):
        batch = read_logs(request, TRAINERS, "UTC")
        facts = {table: pl.concat(frames) for table, frames in batch.facts.items()}
        for table, frame in facts.items():
            self.facts[table].append(frame)
        self.streams |= batch.streams
        changes = with_epoch_us(changes_of(facts, batch.heard_us.items()))
        self.hearing.take(changes.with_columns(received_us=us(at_s)), us(at_s))

    def events(self, at_s, events):
        self.send(at_s, events_request(events))

    def lines(self, at_s, lines, path="/logs/a.out", observed_s=None):
        records = line_records(path, lines, T0 + (observed_s or at_s), **{"flopledger.job": "j"})
        self.send(at_s, logs_request(records, "n1"))

    def beat(self, at_s, hosts=("n1",), **more):
        """Twice, so that the senders have not just come back from a break."""
        named = {f"flopledger.{key}": value for key, value in {"heartbeat": 1, **more}.items()}
        for sent_s in (at_s - 15, at_s):
            records = [
                {
                    "observedTimeUnixNano": us(sent_s) * 1000,
                    "attributes": attributes(named | {"host.name": host}),
                }
                for host in hosts
            ]
            self.send(sent_s, logs_request(records))

    def _job(self, at_s):
        def table(one):
            return pl.concat([one.empty(), *self.facts[one]]).unique(maintain_order=True)

        evidence, present = Evidence(), Present(us(at_s), self.hearing)
        evidence.set_streams(
            STREAMS.from_rows([{"imported": 0} | s for s in self.streams.values()])
        )
        evidence.set_logs(table(LOG_FACTS))
        evidence.set_events(table(JOB_EVENTS))
        traces = table(COLLECTIVES)
        pieces = find_pieces(
            spans_of({COLLECTIVES: traces}).with_columns(gpu=pl.lit("")), GPU_DEVICES.empty()
        )
        (job,) = assemble_jobs(evidence, pieces, present)
        return job, evidence.streams, sorted(set(traces["time"].dt.epoch("us"))), present

    def stretches(self, at_s):
        return watch_progress(*self._job(at_s))

    def silence(self, at_s, hosts=("n1",), **more):
        if hosts:
            self.beat(at_s, hosts, **more)
        return self.stretches(at_s)[-1]["silence"]

    def result(self, at_s):
        job, streams, _, present = self._job(at_s)
        return result_of(job, {}, streams, Options(), present)


def after(events, **more):
    """A job that has just sent these, and the time of the last."""
    listener, at_s = Listener(**more), max(one["time"] for one in events) - T0
    listener.events(at_s, events)
    return listener, at_s


def with_pauses(kind, pause_s, every, last):
    events, at_s = [], 60
    for step in range(1, last + 1):
        at_s += 2
        events.append(event("step", at_s, step=step, duration_s=2))
        if step % every == 0 and step < last:
            at_s += pause_s
            events += [event(kind, at_s, duration_s=pause_s, step=step)] if kind else []
    return events


@pytest.mark.parametrize(
    ("events", "allowed_s", "reason"),
    [
        (steps(1, 40, 60, 2), 30, "its steps"),
        (steps(1, 40, 60, 100), 300, "its steps"),
        (steps(1, 400, 60, 2)[19::20][:-1], 120, "its steps"),
        (steps(1, 2, 60, 2), 1800, "start-up"),
        (steps(1, 500, 60, 2), 606, "a checkpoint or evaluation"),
        (with_pauses("checkpoint", 100, 30, 77), 156, "a checkpoint"),
        (with_pauses("eval", 400, 30, 120), 606, "an evaluation"),
        (with_pauses("eval", 400, 30, 111), 30, "its steps"),
        (with_pauses(None, 98, 30, 120), 156, "earlier pauses"),
        (with_pauses(None, 3000, 31, 57), 30, "its steps"),
    ],
)
def test_a_job_is_allowed_what_its_own_past_explains(events, allowed_s, reason):
    listener, at_s = after(events)
    assert listener.silence(at_s + allowed_s - 1) is None
    assert listener.silence(at_s + allowed_s) == "stalled"
    assert listener.stretches(at_s + allowed_s)[-1]["allowed_for"] == reason


def test_a_first_pause_is_a_stall_in_history_too_and_its_repeats_are_not():
    listener, at_s = after(with_pauses("eval", 100, 30, 200))
    assert [(row["silence"], row["step"]) for row in listener.stretches(at_s)] == [
        ("stalled", 30),
        (None, 200),
    ]


def test_lost_steps_are_no_stall():
    every = steps(1, 200, 60, 2)
    listener, at_s = after(every[:50] + every[150:])
    assert [row["silence"] for row in listener.stretches(at_s)] == ["unheard", None]


def test_a_restart_is_allowed_its_start_up_and_a_job_that_reports_no_steps_never_stalls():
    again = [event("end", 200, state="NODE_FAIL"), event("start", 300, gpus=8, hosts="n1")]
    listener, _ = after([*steps(1, 40, 60, 2), *again])
    assert [listener.silence(at_s) for at_s in (2099, 2100)] == [None, "stalled"]
    unwatched = Listener()
    unwatched.beat(90_000)
    assert unwatched.stretches(90_000) == []


def test_a_first_checkpoint_is_allowed_for_when_the_trainer_says_that_it_has_begun():
    listener, at_s = after(steps(1, 40, 60, 2))
    assert listener.silence(at_s + 300, job="j", phase="checkpoint") is None
    assert listener.silence(at_s + 606, job="j", phase="checkpoint") == "stalled"

    logged, log = Listener(), megatron()
    log.save(10, 200)
    begun = log.lines[: next(n for n, line in enumerate(log.lines) if "saving" in line) + 1]
    logged.lines(161, begun)
    assert [logged.silence(at_s) for at_s in (400, 800)] == [None, "stalled"]


@pytest.mark.parametrize(("every", "silence"), [(10, None), (7, "stalled")])
def test_a_first_evaluation_is_allowed_for_where_the_log_states_its_interval(every, silence):
    listener = Listener()
    listener.lines(160, megatron(eval_interval=every).lines)
    assert listener.silence(400) == silence


def test_a_run_that_has_reached_its_last_step_is_given_an_hour_to_leave():
    listener = Listener()
    listener.lines(160, megatron(planned=10).lines)
    assert [listener.silence(at_s) for at_s in (3700, 3800)] == [None, "stalled"]


def test_a_trainer_whose_allocation_has_ended_is_not_still_running():
    held = [event("start", 0, gpus=8, hosts="n1"), event("end", 150, state="COMPLETED")]
    listener, _ = after(
        [*(one | {"allocation": "j"} for one in held), *steps(1, 40, 60, 2)], hosts=None
    )
    assert [listener.silence(at_s) for at_s in (200, 3000)] == [None, None]
    assert [row["state"] for row in listener.result(3000).attempts] == ["COMPLETED"]


def test_a_collector_that_dies_is_no_stall_and_takes_one_back_to_unknown():
    listener, at_s = after(steps(1, 40, 60, 2))
    listener.beat(at_s)
    assert [listener.silence(at_s + s, ()) for s in (30, 89, 90)] == [None, None, "unheard"]
    assert listener.silence(at_s + 500) == "stalled"
    stalled, unheard = (listener.result(at_s + s) for s in (500, 600))
    entries = [
        {row["entry"]: row["gpu_seconds"] for row in one.ledger} for one in (stalled, unheard)
    ]
    assert (stalled.job["stalled_since"], entries[0]["stall"]) == (us(at_s), 8 * 500)
    assert (unheard.job.get("stalled_since"), entries[1]["unknown"]) == (None, 8 * 600)


def test_after_an_outage_metrics_that_come_before_the_steps_are_no_stall():
    listener, at_s = after(steps(1, 40, 60, 2))
    listener.beat(at_s)
    record = {
        "observedTimeUnixNano": us(at_s + 600) * 1000,
        "attributes": attributes({"flopledger.heartbeat": 1}),
    }
    listener.send(at_s + 600, logs_request([record], "n1"))
    assert [listener.silence(at_s + s, ()) for s in (600, 614, 615)] == [None, None, "stalled"]


def test_one_dead_node_does_not_hide_the_hang_and_is_named():
    listener, at_s = after(steps(1, 40, 60, 2), hosts="n[1-4]")
    listener.beat(at_s, ["n1", "n2", "n3", "n4"])
    assert listener.silence(at_s + 100, ["n1", "n2"]) == "unheard"
    assert listener.silence(at_s + 100, ["n1", "n2", "n4"]) == "stalled"
    assert listener.stretches(at_s + 100)[-1]["silent_hosts"] == ["n3"]


def test_a_backlog_of_collectives_is_no_stall_until_it_has_drained():
    listener = Listener()

    def arrive(at_s, seconds):
        lines = [inspector_line(0, second) for second in seconds]
        listener.lines(at_s, lines, "/t/n1-pid70.log", seconds[-1])
        return listener.silence(at_s + 150)

    assert [arrive(2000 + 160 * n, range(100 * n + 1, 100 * n + 101)) for n in range(3)] == [
        None
    ] * 3
    assert listener.silence(2320 + 200) == "stalled"
    assert listener.stretches(2520)[-1]["end"] == us(300)


def test_collectives_that_go_on_are_progress_while_the_steps_rest():
    listener, at_s = after(steps(1, 40, 60, 2))
    lines = [inspector_line(0, second) for second in range(at_s, at_s + 300, 5)]
    listener.lines(at_s + 295, lines, "/t/n1-pid70.log")
    assert [listener.silence(at_s + s) for s in (320, 325)] == [None, "stalled"]


@pytest.mark.parametrize(("burst_s", "behind_s"), [(100, 0), (20, 7 * 3600)])
def test_a_log_that_is_buffered_or_in_another_zone_is_no_stall(burst_s, behind_s):
    listener, log, step = Listener(start_s=-behind_s), MegatronLog(batch=64, last_step=9999), 0
    log.launch(T0 - behind_s, 8)
    log.mark("before the start of training step", T0 - behind_s + 1)
    for at_s in range(burst_s, 4 * burst_s + 1, burst_s):
        while 2 * step + 3 <= at_s:
            step += 1
            log.step(step, T0 - behind_s + 2 * step + 1, 2)
        listener.lines(at_s, log.lines)
    assert listener.silence(5 * burst_s) is None
    assert listener.silence(7 * burst_s) == "stalled"


def test_a_followed_job_stalls_while_the_agent_can_read_its_log(tmp_path, monkeypatch):
    path, listener = (
        write(tmp_path / "train.out", "\n".join(megatron().lines) + "\n"),
        Listener(None),
    )

    def silence_after_polls(state, at_s):
        for poll_s in (at_s - 15, at_s):
            monkeypatch.setattr(time, "time_ns", lambda now_s=poll_s: us(now_s) * 1000)
            Logs(state, [], lambda: {str(path): "j"}, "UTC").poll()
            while oldest := state.oldest():
                body = gzip.decompress(oldest[1].body)
                listener.send(poll_s, ExportLogsServiceRequest.FromString(body))
                state.delivered(oldest[0])
        return listener.silence(at_s, ())

    with open_state(tmp_path / "agent") as state:
        assert [silence_after_polls(state, at_s) for at_s in (175, 300)] == [None, "stalled"]
        path.unlink()
        assert silence_after_polls(state, 500) == "unheard"
