"""`flopledger alerts`, its settings, and users' own rules."""

import json
import re
import tomllib

import pytest
from standardwebhooks import Webhook

from flopledger.alerts.evaluation import Evaluator
from flopledger.alerts.receivers import RECEIVERS
from flopledger.alerts.rules import RULES
from flopledger.alerts.rules.own import LIMITS, OwnRule
from flopledger.alerts.settings import read_settings
from flopledger.core.errors import FlopledgerError
from flopledger.sql.connection import connect
from flopledger.sql.read_only import Reader
from flopledger.sql.store import Store

from alert_support import ROUTING_KEY, SECRET, Inbox, us
from support import ROOT, event, run, steps, worked_example, write, write_events

PAGE = (ROOT / "docs" / "alerts.md").read_text()
RULE, RECEIVER = "[[alert_rule]]\n", '[[alert_receiver]]\nname = "on-call"\n'
URL = 'url = "https://127.0.0.1/hush"\n'


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (
            f'{RULE}name = "JobStaled"',
            "'JobStaled': it has no sql, and is not built in; did you mean JobStalled?",
        ),
        (
            f'{RULE}name = "JobStalled"\nmins = 3',
            "'JobStalled': it has no setting 'mins'; did you mean min_s?",
        ),
        (f'{RULE}name = "JobStalled"\nmin_s = nan', "'JobStalled': min_s: expected float"),
        (f'{RULE}name = "MfuDrop"\nmin_drop = 10', "'MfuDrop': min_drop: expected float <= 1"),
        (
            f'{RULE}name = "MfuDrop"\nseverity = "high"',
            "'MfuDrop': severity: invalid enum value 'high'; use",
        ),
        (f'{RULE}name = "a b"\nsql = "SELECT 1"', "'a b': its name must be one word"),
        (f'{RULE}name = "MfuDrop"\n{RULE}name = "MfuDrop"', "'MfuDrop': two have this name"),
        (f'{RULE}sql = "SELECT 1"', "an [[alert_rule]] has no name"),
        (f'{RECEIVER}type = "email"', "'on-call': its type must be one of webhook, slack"),
        (f'{RECEIVER}type = "slack"', "'on-call': it needs a url"),
        (f'{RECEIVER}type = "slack"\nurl = "ftp://hush"', "'on-call': its URL is not of the form"),
        (
            f'{RECEIVER}type = "slack"\nurl = "http://a:hush/"',
            "'on-call': its URL is not of the form",
        ),
        (
            f'{RECEIVER}type = "slack"\nurl = "${{NO_SUCH}}"',
            "'on-call': the environment variable NO_SUCH is not set",
        ),
        (
            f'{RECEIVER}type = "slack"\n{URL}teams = "llm"',
            "'on-call': teams: expected array, got str",
        ),
        (
            f'{RECEIVER}type = "webhook"\n{URL}secret = "hush"',
            "'on-call': its secret must be whsec_",
        ),
        (
            f'{RECEIVER}type = "pagerduty"\n{URL}routing_key = "hush"',
            "'on-call': its routing_key must be",
        ),
    ],
)
def test_a_bad_setting_stops_start_up_with_its_name_and_no_secret(tmp_path, settings, cause):
    config = write(tmp_path / "settings.toml", settings)
    result = run("serve", "--config", config, "--store", tmp_path / "store")
    assert (result.exit_code, (tmp_path / "store").exists()) == (1, False)
    assert cause in result.stderr
    assert "hush" not in result.stderr


def test_every_setting_is_documented():
    kinds = {**RULES, **RECEIVERS, "sql": OwnRule}
    words = {word for name, kind in kinds.items() for word in (name, *kind.__struct_fields__)}
    assert sorted(words - set(re.findall(r"`(\w+)`", PAGE))) == []


def test_a_sample_reaches_each_receiver_and_one_that_refuses_is_named(tmp_path, monkeypatch):
    with Inbox() as hook, Inbox("pagerduty", [400]) as pager:
        monkeypatch.setenv("KEY", ROUTING_KEY)
        settings = f'[serve]\nwebhook = "{hook.url}"\nwebhook-secret = "{SECRET}"\n'
        settings += f'{RECEIVER}type = "pagerduty"\nurl = "{pager.url}"\nrouting_key = "${{KEY}}"'
        result = run("alerts", "test", "--config", write(tmp_path / "settings.toml", settings))
    assert (result.exit_code, result.stdout.splitlines()) == (
        1,
        ["webhook: took the sample and its resolution", "on-call: HTTP 400 Bad Request"],
    )
    sent = [Webhook(SECRET).verify(one.body, one.headers)["status"] for one in hook.requests]
    assert (sent, pager.requests[0].json["routing_key"]) == (["firing", "resolved"], ROUTING_KEY)


@pytest.fixture(scope="module")
def history(module_store, tmp_path_factory):
    twin = [event("start", 0, "twin", gpus=8), *steps(1, 120, 60, job="twin")]
    events = [*worked_example(), *twin, event("end", 1270, "twin", state="COMPLETED")]
    path = write_events(tmp_path_factory.mktemp("history") / "events.csv", events)
    assert run("import", path, "--store", module_store).exit_code == 0
    return module_store


@pytest.mark.parametrize("named_bytes", [0, 1000], ids=["too many jobs to name", "few jobs"])
def test_replay_shows_what_would_have_been_sent(history, tmp_path, monkeypatch, named_bytes):
    monkeypatch.setattr("flopledger.alerts.scene._MAX_NAMED_BYTES", named_bytes)
    late = "SELECT 'n1' AS host WHERE toMinute({now:DateTime}) BETWEEN 35 AND 39"
    settings = f'{RULE}name = "Late"\nsql = "{late}"\n{RULE}name = "Timeless"\nsql = "SELECT 1"'
    config = write(tmp_path / "settings.toml", settings)
    result = run("alerts", "replay", "--json", "--store", history, "--config", config)
    sent = [
        (one["time"][11:19], one["kind"], one["labels"]["alertname"], one["annotations"]["symptom"])
        for one in json.loads(result.stdout)["notifications"]
    ]
    # The last step ends at 20:34:40, the node fails at 20:39:40, and steps resume at 20:42:50.
    assert sent == [
        ("20:35:45", "opened", "JobStalled", "JobStalled"),
        ("20:36:45", "opened", "Late", "Late"),
        ("20:39:45", "updated", "JobStalled", "RunDown"),
        ("20:42:30", "resolved", "Late", "Late"),
        ("20:43:45", "resolved", "JobStalled", "RunDown"),
    ]
    assert "Timeless was left out" in result.stderr


def test_own_rules_fire_fail_alone_and_can_be_silenced(history):
    rules = [
        {"name": "Broken", "sql": "SELECT throwIf(number = 0, 'no good') FROM numbers(1)"},
        {"name": "OfHistory", "sql": "SELECT job_id FROM jobs"},
        {"name": "Hot", "sql": "SELECT 'N1.example' AS host, 91 AS temp_c;", "for_s": 60},
    ]
    with connect(str(history), create=False) as client:
        store, reader = Store(client), Reader(client, LIMITS)
        evaluator = Evaluator(store, read_settings(rules, webhook="http://127.0.0.1"), "", us(0))
        example = tomllib.loads(re.search(r"```toml\n(.*?)```", PAGE, re.DOTALL)[1])
        secrets = {"PAGERDUTY_KEY": ROUTING_KEY, "SLACK_URL": "http://127.0.0.1"}
        (documented,) = read_settings(*example.values(), secrets).own_rules
        assert documented.rows(reader, us(0)) == []
        evaluator.check_own_rules(reader)
        opened = []
        for at_s in (1000, 1060):
            evaluator.run_own_rules(store, reader, us(at_s))
            opened.append([one.notice.headline for one in evaluator.evaluate(us(at_s))])
        for sql, cause in (("SELECT nope FROM jobs", "nope"), ("DROP TABLE streams", "")):
            bad = Evaluator(store, read_settings([{"name": "Bad", "sql": sql}]), "", 0)
            with pytest.raises(FlopledgerError, match=f"the alert rule 'Bad': .*{cause}"):
                bad.check_own_rules(reader)
    assert opened == [[], ["Hot: node n1. temp_c = 91."]]

    def alerts(*arguments):
        return run("alerts", *arguments, "--store", history)

    (incident,) = json.loads(alerts("list", "--json").stdout)["incidents"]
    silence_id = alerts("silence", incident["alert_id"], "--reason", "fan\x1b[2J").stdout.split()[1]
    listed = alerts("list").stdout
    assert re.search(rf"Silence {silence_id} of host n1 until .*: fan\\x1b", listed)
    assert re.search("The rule Broken is failing: .*no good", listed)
    assert [alerts("silence", "--expire", silence_id).exit_code for _ in range(2)] == [0, 1]


@pytest.mark.parametrize(
    "arguments", [["silence"], ["silence", "--job=j", "--for=ever"], ["replay", "--since=May"]]
)
def test_a_wrong_call_is_refused(arguments):
    assert run("alerts", *arguments).exit_code == 2


def test_a_receiver_in_single_brackets_is_told_how_to_be_written(tmp_path):
    (file := tmp_path / "settings.toml").write_text('[alert_receiver]\ntype = "slack"\n')
    result = run("alerts", "test", "--config", file)
    assert (result.exit_code, "write [[alert_receiver]]" in result.stderr) == (2, True)
