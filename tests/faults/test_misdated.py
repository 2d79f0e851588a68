"""A host whose clock is years off, beside one whose clock is right."""

import json
import time
from contextlib import ExitStack, closing

import pytest
from in_memory import job_from
from prometheus_client import CollectorRegistry

from flopledger.app import reporting
from flopledger.app.analysis.analyst import Analyst
from flopledger.ingest.formats import FORMATS
from flopledger.ingest.otlp import dates
from flopledger.ingest.otlp.committer import Committer
from flopledger.ingest.otlp.receiver import Receiver

from live import events_request, line_records, logs_request, metrics_request, point
from samples import inspector_line, megatron
from support import T0, event, has_note, per_gpu, steps, worked_example

YEAR_S = 365 * 86_400
AHEAD_S, UNSET_S = round(time.time()) - T0 + 5 * YEAR_S, -26 * YEAR_S


def utilisation(*times_s):
    return metrics_request(
        [point("DCGM_FI_DEV_GPU_UTIL", T0 + s, 90.0, gpu="0") for s in times_s], "n1"
    )


def test_misdated_records_are_refused_alone_and_leave_the_ledgers_as_they_are():
    log = megatron(last=9)
    log.step(10, T0 + AHEAD_S, 10)
    traced = [json.loads(inspector_line(0, seq)) for seq in (*range(20), 20, 21)]
    for record, off_s in zip(traced[-2:], (AHEAD_S, UNSET_S), strict=True):
        record["metadata"]["dump_timestamp_us"] += off_s * 10**6
    started = [event("start", 0, gpus=8, hosts="n9"), *steps(1, 20, 0)]
    requests = [
        (utilisation(0, AHEAD_S, 10, UNSET_S, -4 * YEAR_S), 2),
        (events_request(started), 0),
        (events_request([*steps(21, 21, AHEAD_S), *steps(22, 22, -4 * YEAR_S)]), 1),
        (logs_request(line_records("/logs/train.out", log.lines, T0 + 200), "n2"), 1),
        (logs_request(line_records("/traced/0.log", map(json.dumps, traced), T0 + 200), "n1"), 2),
    ]
    with ExitStack() as parts:
        store = parts.enter_context(reporting.temporary_store())
        committer = parts.enter_context(closing(Committer(store)))
        trainers = [found for found in FORMATS if found.parse_line]
        receiver = Receiver(
            committer, CollectorRegistry(), token=None, trainers=trainers, zone="UTC"
        )
        parts.callback(receiver.close)
        sent = [
            receiver.export(receiver.signals[at > 0], request.SerializeToString())
            for at, (request, _) in enumerate(requests)
        ]
        rejected = [one.result(60).rejected for one in sent]
        assert rejected == [{"bad_time": n} if n else {} for _, n in requests]
        assert Analyst(store).run_pass((T0 + 200) * 10**6).failed == {}
        lasted = "SELECT job_id, dateDiff('second', start, end) FROM jobs ORDER BY job_id"
        assert store.frame(lasted).rows() == [("j", 200), ("train", 200)]
        assert store.frame("SELECT count() FROM collectives").item() == 20
        longest = "SELECT max(dateDiff('second', start, end)) FROM changes"
        assert store.frame(longest).item() < 86_400


@pytest.mark.parametrize("off_s", [-5 * YEAR_S, 5 * YEAR_S])
@pytest.mark.parametrize("name", ["step", "checkpoint"])
def test_a_stray_event_changes_no_figure(name, off_s):
    job = job_from([*worked_example(), event(name, off_s, step=77, duration_s=10)])
    assert per_gpu(job) == per_gpu(job_from(worked_example()))
    assert has_note(job, "in 1 of its events")


def test_a_stray_start_and_end_still_say_what_the_job_was():
    edges = event("start", UNSET_S, gpus=8), event("end", 5 * YEAR_S, state="COMPLETED")
    job = job_from([*edges, *steps(1, 20, 0)])
    assert (job["gpus"], job["state"], per_gpu(job)) == (8, "COMPLETED", {"productive": 200})


def test_a_long_allocation_and_a_name_used_again_are_no_strays():
    held = job_from([event("start", 0, gpus=1), event("end", 2 * YEAR_S)])
    assert held["gpu_hours"] == 2 * YEAR_S / 3600
    again = [event("start", 2 * YEAR_S, gpus=8), *steps(51, 52, 2 * YEAR_S)]
    assert job_from([*worked_example(), *again])["attempts"] == 3


@pytest.mark.parametrize("is_from_the_start", [False, True])
def test_our_own_clock_going_back_refuses_nothing(monkeypatch, is_from_the_start):
    now_us = time.time_ns() // 1000
    monkeypatch.setattr(time, "time_ns", lambda: 10**18)
    if is_from_the_start:
        monkeypatch.setattr(dates, "_STARTED_NS", 10**18)
    assert dates.latest_us() > now_us
