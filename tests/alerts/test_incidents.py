"""Symptoms to pages, with the clock passed in."""

import msgspec

from flopledger.alerts.incidents import Incident, Tracker
from flopledger.alerts.settings import read_settings
from flopledger.alerts.silences import Silence
from flopledger.alerts.symptoms import Condition, Subject, Suspects

from alert_support import us

JOB = Subject("j", None, "alps", "ada", "llm")
SETTINGS = read_settings(
    receivers=[
        {"type": "webhook", "name": "pager", "url": "http://127.0.0.1", "severities": ["critical"]},
        {"type": "webhook", "name": "chat", "url": "http://127.0.0.1", "teams": ["llm"]},
        {"type": "webhook", "name": "far", "url": "http://127.0.0.1", "clusters": ["andes"]},
    ]
)
RULES = {rule.name: rule for rule in SETTINGS.rules}


def episode(rule, from_s, to_s=None, subject=JOB, **more):
    times = {"since_us": us(from_s), "due_us": us(from_s), "seen_us": us(to_s or from_s)}
    fields = times | {"until_us": to_s and us(to_s), "summary": rule, "action": ""}
    return RULES[rule].symptom(subject, **fields | more)


def working(subject, now_us):
    return Condition(now_us, is_running=True)


def follow(symptoms, to_s, condition=working, from_s=0, tracker=None, every_s=10, **more):
    tracker = tracker or Tracker(SETTINGS.route)
    return [
        (at_s, revision)
        for at_s in range(from_s, to_s, every_s)
        for revision in tracker.advance(us(at_s), symptoms, condition, **more)
    ]


def told(revisions):
    return [
        (at_s, one.notice.kind, one.notice.symptom, *one.notify)
        for at_s, one in revisions
        if one.notice
    ]


def test_a_stall_its_culprit_and_the_death_that_follows_are_one_incident():
    symptoms = [
        episode("JobStalled", 100, 200),
        episode("JobStalled", 200, 700, suspects=Suspects((5,), remedy="Drain n1.")),
        episode("RunDown", 700, 1000),
    ]
    revisions = follow(symptoms, 2000, lambda _, at: Condition(at if at > us(1000) else 0, True))
    assert told(revisions) == [
        (100, "opened", "JobStalled", "pager", "chat"),
        (200, "updated", "JobStalled", "pager", "chat"),
        (700, "updated", "RunDown", "pager", "chat"),
        (1050, "resolved", "RunDown", "pager", "chat"),
    ]
    notices = [one.notice for _, one in revisions if one.notice]
    assert len({(one.alert_id, one.key, one.fingerprint) for one in notices}) == 1
    assert (notices[2].suspects.ranks, notices[2].action) == ((5,), "Drain n1.")


def test_a_stall_that_is_no_longer_seen_has_not_recovered():
    def old_progress_arrives(subject, now_us):
        return Condition(us(90) if now_us > us(500) else 0, is_running=True)

    symptoms = [episode("JobStalled", 100, 200), episode("TelemetrySilent", 320, 500)]
    assert [one[1] for one in told(follow(symptoms, 5000, old_progress_arrives))] == ["opened"]


def test_an_orderly_end_resolves_at_once_and_a_job_that_is_never_heard_of_expires_unsaid():
    def ends(subject, now_us):
        return Condition(orderly_end="It completed." if now_us >= us(200) else None)

    assert told(follow([episode("JobStalled", 100, 200)], 300, ends))[-1][:2] == (200, "resolved")
    revisions = follow([episode("RunDown", 0)], 200_000, lambda *_: Condition(), every_s=3000)
    assert [(at_s, one.status, one.notify) for at_s, one in revisions[1:]] == [
        (87_000, "expired", [])
    ]


def test_a_job_that_keeps_stalling_stops_paging():
    symptoms = [episode("JobStalled", at_s, at_s + 60) for at_s in range(0, 7200, 180)]
    kinds = [one[1] for one in told(follow(symptoms, 8000))]
    assert kinds == ["opened", "resolved"] * 3


def test_a_suspect_that_keeps_changing_is_told_once_for_each():
    symptoms = [
        episode("Straggler", 10 * n, 10 * n + 10, suspects=Suspects((n % 2,))) for n in range(100)
    ]
    assert [one[:2] for one in told(follow(symptoms, 1000))] == [(0, "opened"), (70, "updated")]


def test_a_warning_that_turns_critical_wakes_the_pager_and_each_is_resolved_on_its_own():
    revisions = follow([episode("Straggler", 0, 1000), episode("JobStalled", 300, 400)], 2000)
    assert told(revisions) == [
        (0, "opened", "Straggler", "chat"),
        (300, "opened", "JobStalled", "pager", "chat"),
        (420, "resolved", "JobStalled", "pager", "chat"),
        (1050, "resolved", "Straggler", "chat"),
    ]
    assert len({one.alert_id for _, one in revisions}) == 1
    assert len({one.notice.key for _, one in revisions if one.notice}) == 2
    assert [one.status for _, one in revisions].count("resolved") == 1


def test_a_lesser_symptom_of_a_stall_sends_nothing_of_its_own():
    symptoms = [episode("JobStalled", 0, 500), episode("IdleAllocation", 100, 500)]
    assert [one[1] for one in told(follow(symptoms, 2000))] == ["opened", "resolved"]


def test_history_opens_nothing():
    old, imported = episode("RunDown", -4000), episode("RunDown", 0, is_live=False)
    assert follow([old], 100) == follow([imported], 100) == []


def test_a_silence_holds_a_page_back_until_it_expires_but_not_its_resolution():
    def silences(**matchers):
        return [Silence(silence_id="s", start_us=us(50), end_us=us(300), **matchers)]

    def sent(symptoms, **matchers):
        return [one[:3] for one in told(follow(symptoms, 400, silences=silences(**matchers)))]

    assert sent([episode("JobStalled", 100)], team="llm") == [(300, "opened", "JobStalled")]
    assert sent([episode("JobStalled", 100)], team="llm", job_id="k")[0][0] == 100
    assert sent([episode("JobStalled", 100, 200)], job_id="j") == []
    assert sent([episode("JobStalled", 0, 100)], job_id="j")[-1] == (120, "resolved", "JobStalled")
    both = [episode("CrashLoop", 100), episode("Diverged", 100)]
    assert sent(both, alertname="CrashLoop")[0] == (100, "opened", "Diverged")


def test_a_rule_that_fails_resolves_nothing():
    tracker = Tracker(SETTINGS.route)
    follow([episode("GpuFault", 0, subject=Subject(host="n1"))], 10, tracker=tracker)
    assert follow([], 500, from_s=10, tracker=tracker, unjudged={"GpuFault"}) == []
    assert told(follow([], 510, from_s=500, tracker=tracker)) == [(500, "resolved", "GpuFault")]


def test_a_stored_incident_carries_on_and_a_new_receiver_hears_of_it():
    stall = [episode("JobStalled", 0, 500)]
    ((_, opened),) = follow(stall, 10, tracker=Tracker(lambda *_: ["chat"]))
    stored = msgspec.json.decode(msgspec.json.encode(opened), type=Incident)
    revisions = follow(stall, 600, from_s=10, tracker=Tracker(SETTINGS.route, "", [stored]))
    assert told(revisions) == [
        (10, "updated", "JobStalled", "pager"),
        (520, "resolved", "JobStalled", "chat", "pager"),
    ]
