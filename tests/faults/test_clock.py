"""A clock that jumps. Here the store is given the rows that such a clock leaves behind."""

import time
from contextlib import closing

import polars as pl
import pytest

from flopledger.alerts.incidents import Tracker
from flopledger.alerts.outbox import Outbox
from flopledger.alerts.settings import read_settings
from flopledger.alerts.symptoms import Condition, Subject
from flopledger.alerts.transport import Reply
from flopledger.analytics.progress.hearing import Hearing
from flopledger.app import reporting
from flopledger.app.analysis.analyst import Analyst
from flopledger.core.facts import CHANGES, GPU_SAMPLES, HEARD
from flopledger.core.frames import with_epoch_us
from flopledger.ingest.otlp.committer import Committer
from flopledger.ingest.otlp.logs import read_logs
from flopledger.sql import expiry, following, publishing

from alert_support import notice, us
from live import events_request
from support import T0, event, only_job, run, steps, worked_example, write_events

DAY_S, YEAR_S = 86_400, 365 * 86_400
SETTINGS = read_settings(receivers=[{"type": "slack", "url": "http://127.0.0.1/"}])


@pytest.fixture
def scratch():
    with reporting.temporary_store() as store:
        yield store


def change(store, job, ahead_s):
    received_us = time.time_ns() // 1000 + ahead_s * 10**6
    row = {"write": received_us, "source": "job_events", "stream": 1, "job": job}
    store.insert(CHANGES.name, CHANGES.from_rows([row | {"received": received_us}]))


def test_changes_are_news_once_when_the_clock_is_set_back(scratch):
    def news(follower, stored_us=0):
        follower.acted_on(changes := follower.unseen(stored_us))
        return sorted(changes["job"])

    follower = following.Follower(scratch)
    change(scratch, "before", -5)
    assert news(follower) == ["before"]
    change(scratch, "while ahead", YEAR_S)
    follower.followed_us = stored_us = time.time_ns() // 1000 + YEAR_S * 10**6
    change(scratch, "after", -1)
    assert news(follower) == ["after", "while ahead"]
    assert news(follower) == []
    assert news(following.Follower(scratch), stored_us) == ["after", "before", "while ahead"]


def test_newer_results_win_and_older_ones_go_though_their_run_is_a_year_ahead(scratch, monkeypatch):
    def steps_after(events):
        with closing(Committer(scratch)) as committer:
            committer.submit(read_logs(events_request(events), (), None)).result()
        Analyst(scratch).run_pass()
        return scratch.frame("SELECT steps FROM jobs").item()

    with monkeypatch.context() as ahead:
        ahead.setattr(publishing, "next_run", lambda after: time.time_ns() + YEAR_S * 10**9)
        assert steps_after([event("start", 0, gpus=1), *steps(1, 2, 0)]) == 2
    assert steps_after(steps(3, 3, 20)) == 3
    latest = publishing.latest_run(scratch)
    assert publishing.next_run(latest) != publishing.next_run(latest), "a killed run's rows"
    monkeypatch.setattr(publishing, "_KEEP_UNPOINTED_NS", 0)
    publishing.drop_replaced_results(scratch)
    assert scratch.frame("SELECT steps FROM result_jobs").rows() == [(3,)]


@pytest.mark.system
def test_a_later_import_wins_over_one_made_while_the_clock_was_ahead(store, tmp_path, monkeypatch):
    events = write_events(tmp_path / "events.csv", worked_example())
    with monkeypatch.context() as ahead:
        ahead.setattr(time, "time_ns", lambda now_ns=time.time_ns: now_ns() + YEAR_S * 10**9)
        run("import", events, "--store", store, "--price", 1)
    run("import", events, "--store", store, "--price", 2)
    job = only_job("--store", store)
    assert job["cost"] == pytest.approx(2 * job["gpu_hours"])


def test_expiry_counts_the_days_served_and_not_those_jumped(scratch):
    first = T0 // DAY_S
    expiry.set_retention(scratch, 2)

    def kept_after(day, *, gains=True):
        if gains:
            sample = {"stream": 1, "gpu": str(day), "time": T0 * 10**6, "page": 0, "slice": ""}
            received = pl.lit((first + day) * DAY_S + 5, pl.UInt32)
            rows = GPU_SAMPLES.from_rows([sample]).with_columns(received=received)
            scratch.insert(GPU_SAMPLES.name, rows)
        expiry.expire(scratch, first + day)
        return sorted(map(int, scratch.frame("SELECT DISTINCT gpu FROM gpu_samples")["gpu"]))

    assert [kept_after(day) for day in range(4)][-2:] == [[0, 1, 2], [1, 2, 3]]
    assert kept_after(4000, gains=False) == kept_after(3, gains=False) == [1, 2, 3]
    assert kept_after(4) == [2, 3, 4]
    # What came while the clock was behind gets its days too.
    assert kept_after(-4000) == kept_after(4, gains=False) == [-4000, 2, 3, 4]
    assert [kept_after(day) for day in (5, 6)] == [[-4000, 2, 3, 4, 5], [4, 5, 6]]


def test_an_incident_opened_while_the_clock_was_ahead_resolves():
    rule = next(rule for rule in SETTINGS.rules if rule.name == "TelemetrySilent")
    times = dict.fromkeys(("since_us", "due_us", "seen_us"), us(YEAR_S))
    silent = rule.symptom(Subject(host="n1"), **times, until_us=None, summary="", action="")
    tracker = Tracker(SETTINGS.route)
    revisions = tracker.advance(us(YEAR_S), [silent], lambda *_: Condition())
    for at_s in range(0, 100, 10):
        revisions += tracker.advance(us(at_s), [], lambda *_: Condition())
    assert [one.notice.kind for one in revisions] == ["opened", "resolved"]


def test_deliveries_go_on_when_the_clock_is_set_back():
    clock_us, replies = [us(YEAR_S)], [Reply(200, "ok"), Reply(503, "busy")]
    outbox = Outbox(SETTINGS.receivers[0], lambda: clock_us[0], lambda *_: replies.pop())
    outbox.add(notice(time_us=us(YEAR_S)))
    assert outbox.deliver().status == "retrying"
    clock_us[0] = us(0)
    assert outbox.deliver() is None, "it still waits its turn"
    clock_us[0] = us(5)
    assert outbox.deliver().status == "delivered"


def test_a_collector_heard_while_the_clock_was_ahead_is_not_current_for_good():
    hearing = Hearing()
    for at_us in (us(YEAR_S), us(0)):
        beat = {"source": HEARD, "stream": 0, "job": "n1", "end": at_us, "received": at_us}
        hearing.take(with_epoch_us(CHANGES.from_rows([beat])), at_us)
    assert hearing.heard_us("n1") == us(0)
