"""One contract for every receiver, over real HTTP on loopback, with the clock passed in."""

import json
import time

import pytest
from prometheus_client import CollectorRegistry
from standardwebhooks import Webhook, WebhookVerificationError

from flopledger.alerts.dispatch import Dispatch
from flopledger.alerts.incidents import Incident
from flopledger.alerts.outbox import Outbox
from flopledger.alerts.receivers import RECEIVERS
from flopledger.alerts.settings import read_settings
from flopledger.alerts.symptoms import Subject, Suspects
from flopledger.alerts.transport import Reply
from flopledger.sql.store import open_store

from alert_support import CONTRACTS, ROUTING_KEY, SECRET, Inbox, notice, resolution, us
from live import free_ports, wait_for
from support import T0

every_kind = pytest.mark.parametrize("kind", RECEIVERS)
OTHER_SECRET = "whsec_" + "A" * 43 + "="


def receiver(kind, url, **more):
    keys = {"webhook": {"secret": SECRET}, "pagerduty": {"routing_key": ROUTING_KEY}}
    table = {"type": kind, "url": url, **keys.get(kind, {}), **more}
    return read_settings(receivers=[table]).receivers[0]


class Courier:
    """An outbox on a clock that jumps to whatever is due next."""

    def __init__(self, receiver, *notices, now_us=None, **more):
        self.now_us = now_us or us(0)
        self.outbox = Outbox(receiver, lambda: self.now_us, **more)
        for one in notices:
            self.outbox.add(one)

    def run(self, for_s=30):
        outcomes, end_us = [], self.now_us + for_s * 10**6
        while (due_us := self.outbox.next_due_us()) is not None and due_us <= end_us:
            self.now_us = max(self.now_us, due_us)
            outcomes.append(self.outbox.deliver())
        self.now_us = end_us
        return [outcome for outcome in outcomes if outcome]


def statuses(outcomes):
    return [(outcome.revision, outcome.status) for outcome in outcomes]


def test_every_receiver_has_a_contract():
    assert set(CONTRACTS) == set(RECEIVERS)


@every_kind
def test_a_page_says_who_what_since_when_at_what_price_and_what_to_do(kind):
    with Inbox(kind) as inbox:
        outcomes = Courier(receiver(kind, inbox.url), notice(), resolution()).run()
    assert statuses(outcomes) == [(1, "delivered"), (2, "delivered")]
    page = inbox.requests[0].body.decode()
    link = "https://ledger.example/ui/job?job=4711"
    for part in ("job 4711", "ada", "llm", "20:26:00", "512", "rank 5", "scontrol requeue", link):
        assert part in page


@every_kind
def test_a_busy_receiver_gets_the_same_notices_in_order(kind):
    with Inbox(kind, [503, 500]) as inbox:
        outcomes = Courier(receiver(kind, inbox.url), notice(), resolution()).run()
    assert statuses(outcomes) == [*[(1, "retrying")] * 2, (1, "delivered"), (2, "delivered")]
    assert [round((one.updated - us(0)) / 1e6) for one in outcomes[:2]] == [0, 1]
    assert len({request.headers.get("webhook-id") for request in inbox.requests[:3]}) == 1


@every_kind
def test_a_refused_notice_is_not_sent_again_and_holds_up_no_other(kind):
    with Inbox(kind, [400]) as inbox:
        outcomes = Courier(receiver(kind, inbox.url), notice(), resolution()).run()
    assert statuses(outcomes) == [(1, "failed"), (2, "delivered")]
    assert outcomes[0].error == "HTTP 400 Bad Request"


@every_kind
def test_retry_after_holds_back_every_incident(kind):
    other = notice(alert_id="b", subject=Subject(host="n2"))
    with Inbox(kind, [(429, {"Retry-After": "20"}, b"")]) as inbox:
        outcomes = Courier(receiver(kind, inbox.url), notice(), other).run()
    assert [one.status for one in outcomes] == ["retrying", "delivered", "delivered"]
    assert min(one.updated for one in outcomes[1:]) == us(20)


@every_kind
def test_no_redirect_is_followed_and_no_error_holds_the_url(kind):
    (closed,) = free_ports(1)
    with (
        Inbox(kind) as elsewhere,
        Inbox(kind, [(307, {"Location": elsewhere.url}, b""), 404]) as inbox,
    ):
        urls = [inbox.url, inbox.url, f"http://ada:hush@127.0.0.1:{closed}/hush"]
        errors = [Courier(receiver(kind, url), notice()).run(0)[0].error for url in urls]
    assert errors == [
        "HTTP 307 Temporary Redirect, and redirects are not followed",
        "HTTP 404 Not Found",
        "Connection refused",
    ]
    assert elsewhere.requests == []
    assert "hush" not in repr(receiver(kind, inbox.url))


@every_kind
@pytest.mark.parametrize("text", ["<!channel> & <@U1>\n", '"\\\x00' * 9000, "日本語&" * 9000])
def test_any_name_stays_text_and_fits(kind, text):
    many = tuple(f"{text}{n}" for n in range(40))
    huge = notice(
        subject=Subject(text, None, text, text, text),
        summary=text,
        action=text,
        evidence=many,
        suspects=Suspects(tuple(range(16_384)), many, many, text, text, many),
    )
    with Inbox(kind) as inbox:
        assert statuses(Courier(receiver(kind, inbox.url), huge).run()) == [(1, "delivered")]
    assert kind != "slack" or b"<!channel>" not in inbox.requests[0].body


@pytest.mark.parametrize(("kind", "each_s"), [("slack", 1), ("pagerduty", 0.5), ("webhook", 0)])
def test_a_storm_keeps_to_the_rate_limit_and_the_gravest_goes_first(kind, each_s):
    storm = [notice(subject=Subject(host=f"n{n}"), severity="warning") for n in range(100)]
    urgent = notice(alert_id="urgent")
    taken = Courier(
        receiver(kind, "http://127.0.0.1/"), *storm, urgent, transport=lambda *_: Reply(200, "")
    ).run(200)
    assert (taken[0].alert_id, taken[-1].updated) == ("urgent", us(100 * each_s))


def test_a_dead_receiver_is_tried_each_minute_and_nobody_is_woken_by_what_is_long_over():
    down = Courier(
        receiver("slack", "http://127.0.0.1/"), notice(), transport=lambda *_: Reply(503, "busy")
    )
    tries = down.run(1800)
    assert 48e6 <= tries[-1].updated - tries[-2].updated <= 60e6
    down.outbox.add(resolution(time_us=down.now_us))
    given_up = [(one.revision, one.error) for one in down.run(90_000) if one.status == "failed"]
    assert given_up == [
        (1, "given up an hour after it was resolved (busy)"),
        (2, "given up after 24 hours (busy)"),
    ]


def test_a_notice_that_cannot_be_written_holds_up_no_other():
    slack = receiver("slack", "http://127.0.0.1/")
    outcomes = Courier(
        slack, notice(start_us=2**62), notice(revision=2), transport=lambda *_: Reply(200, "")
    ).run()
    assert statuses(outcomes) == [(1, "failed"), (2, "delivered")]


def test_an_endpoint_that_is_gone_gets_no_more():
    with Inbox("slack", [(410, {}, b"channel_is_archived")]) as inbox:
        outcomes = Courier(receiver("slack", inbox.url), notice(), resolution()).run()
    assert (statuses(outcomes), len(inbox.requests)) == ([(1, "failed"), (2, "failed")], 1)
    assert "channel_is_archived" in outcomes[1].error


def test_standard_webhooks_verifies_each_key_of_a_rotation_and_no_changed_body():
    with Inbox() as inbox:
        signer = receiver("webhook", inbox.url, secret=f"{SECRET} {OTHER_SECRET}")
        Courier(signer, notice(time_us=time.time_ns() // 1000), now_us=time.time_ns() // 1000).run()
    (request,) = inbox.requests
    for key in (SECRET, OTHER_SECRET):
        (alert,) = Webhook(key).verify(request.body, request.headers)["alerts"]
        with pytest.raises(WebhookVerificationError):
            Webhook(key).verify(request.body + b" ", request.headers)
    assert alert["labels"] == {
        "alertname": "JobStalled",
        "job_id": "4711",
        "cluster": "alps",
        "severity": "critical",
    }
    assert json.loads(alert["annotations"]["suspects_json"]) == {
        "ranks": [5],
        "hosts": ["n1"],
        "gpus": ["GPU-5"],
        "commands": ["kubectl cordon n1"],
        "is_complete": True,
    }


def test_each_try_is_signed_afresh_over_the_same_body():
    with Inbox(replies=[(503, {"Retry-After": "600"}, b"")]) as inbox:
        Courier(receiver("webhook", inbox.url), notice()).run(700)
    first, second = inbox.requests
    assert (first.body, int(second.headers["webhook-timestamp"])) == (second.body, T0 + 600)
    assert first.headers["webhook-signature"] != second.headers["webhook-signature"]


def test_pagerduty_resolves_under_the_key_that_it_triggered():
    with Inbox("pagerduty") as inbox:
        Courier(receiver("pagerduty", inbox.url), notice(), resolution()).run()
    events = [(one.json["event_action"], one.json["dedup_key"]) for one in inbox.requests]
    assert events == [("trigger", "a1"), ("resolve", "a1")]


def test_alertmanager_is_reminded_while_it_fires_and_for_five_minutes_after():
    with Inbox("alertmanager") as inbox:
        courier = Courier(receiver("alertmanager", inbox.url), notice())
        courier.outbox.keep_firing([notice()])
        courier.run(150)
        courier.outbox.keep_firing([])
        courier.outbox.add(resolution(time_us=us(150)))
        courier.run(3600)
    ends = [request.json[0]["endsAt"][14:19] for request in inbox.requests]
    assert ends == ["30:40", "31:40", "32:40", *["29:10"] * 6]


def test_alertmanager_gets_no_end_before_the_start_when_the_clock_steps_back():
    with Inbox("alertmanager") as inbox:
        Courier(
            receiver("alertmanager", inbox.url), resolution(start_us=us(9), time_us=us(0))
        ).run()
    (alert,) = inbox.requests[0].json
    assert alert["startsAt"] == alert["endsAt"]


def test_a_receiver_that_never_answers_delays_no_other(store):
    with Inbox() as dead, Inbox() as alive, open_store(str(store), create=True) as opened:
        dead.is_open.clear()
        receivers = [receiver("webhook", one.url, name=n) for n, one in (("a", dead), ("b", alive))]
        dispatch = Dispatch(opened, receivers, None, CollectorRegistry())
        dispatch.start()
        page = notice(time_us=time.time_ns() // 1000)
        about = {"alert_id": "a1", "subject": page.subject, "fired_us": 0, "start_us": 0}
        dispatch.post([Incident(**about, notice=page, notify=["a", "b"])], [])
        wait_for(lambda: alive.accepted, "the receiver that answers")
        assert dead.requests == []
        dead.is_open.set()
        wait_for(lambda: dead.accepted, "the other")
        dispatch.stop()
        assert opened.frame("SELECT receiver, status FROM delivery_outcomes ORDER BY 1").rows() == [
            ("a", "delivered"),
            ("b", "delivered"),
        ]
