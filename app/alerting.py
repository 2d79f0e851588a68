"""`alerts list`, `silence`, `test` and `replay`."""

import getpass
import secrets
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
import msgspec
from msgspec import structs

from flopledger.alerts import records
from flopledger.alerts.dispatch import now_us
from flopledger.alerts.notice import Notice
from flopledger.alerts.outbox import judge
from flopledger.alerts.receivers.base import Receiver, Verdict
from flopledger.alerts.replay import replay
from flopledger.alerts.rules import RULES
from flopledger.alerts.rules.own import LIMITS
from flopledger.alerts.settings import AlertSettings
from flopledger.alerts.silences import MATCHERS, Silence
from flopledger.alerts.symptoms import Subject, Suspects
from flopledger.alerts.transport import send
from flopledger.alerts.wording import clock, rfc3339
from flopledger.app.importing import bring_up_to_date, import_with_warnings, service_writer
from flopledger.app.printing import print_json, text_width
from flopledger.core.errors import FlopledgerError
from flopledger.core.frames import US_PER_S
from flopledger.core.options import Options
from flopledger.dashboards.wording import counted, field, printable
from flopledger.sql.connection import connect
from flopledger.sql.publishing import PATIENCE_STATE, write_state
from flopledger.sql.read_only import Reader
from flopledger.sql.store import Store, open_store

_INTERVAL_S = 15
_TIME = "%Y-%m-%d %H:%M:%S UTC"


def show(location: str, *, every: bool, as_json: bool) -> None:
    is_wanted = (
        "1"
        if every
        else "status = 'firing' OR (failed_deliveries > 0 AND updated > now() - INTERVAL 1 DAY)"
    )
    queries = {
        "incidents": f"SELECT * FROM alerts WHERE {is_wanted} ORDER BY fired",
        "silences": f"SELECT * FROM alert_silences WHERE is_active OR {int(every)} ORDER BY end",
        "failing_rules": "SELECT alertname, error FROM alert_rules WHERE error IS NOT NULL",
    }
    with open_store(location) as store:
        found = {name: store.frame(sql).to_dicts() for name, sql in queries.items()}
    if as_json:
        print_json(found)
        return
    blocks = [_incident_lines(incident) for incident in found["incidents"]]
    blocks = blocks or [["No incidents." if every else "No open incidents."]]
    blocks += [[_silence_line(silence) for silence in found["silences"]]]
    blocks += [
        [f"The rule {r['alertname']} is failing: {r['error']}" for r in found["failing_rules"]]
    ]
    click.echo("\n\n".join("\n".join(map(printable, lines)) for lines in blocks if lines))


def _incident_lines(row: Mapping[str, Any]) -> list[str]:
    name = next(
        (
            f"{kind} {row[key]}"
            for kind, key in (("job", "job_id"), ("node", "host"), ("cluster", "cluster"))
            if row[key]
        ),
        "the fleet",
    )
    suspects = Suspects(row["suspect_ranks"], row["suspect_hosts"], row["suspect_gpus"])
    rate, is_open = row["lost_gpu_hours_per_hour"], row["status"] == "firing"
    failures = f", {row['failed_deliveries']} not ({row['delivery_error']})"
    texts = {
        "Symptom": row["summary"],
        "Also": ", ".join(rule for rule in row["symptoms"] if rule != row["alertname"]),
        "Owner": ", ".join(filter(None, (row["user"], row["team"]))),
        "Since": f"{row['start']:{_TIME}}",
        "Losing": is_open and rate is not None and f"{rate:,.6g} GPU-hours each hour",
        "Suspect": suspects.text,
        "Action": is_open and row["action"],
        "Silenced": row["silenced_until"] and f"until {row['silenced_until']:{_TIME}}",
        "Ended": row["end"] and f"{row['end']:{_TIME}}. {row['resolution']}",
        "Delivered": f"{row['delivered']}{failures if row['failed_deliveries'] else ''}",
    }
    width = text_width(with_no_terminal=80)
    title = f"{row['alert_id']}  {row['status']}  {row['severity']}  {row['alertname']}  {name}"
    return [title, *(line for k, text in texts.items() if text for line in field(k, text, width))]


def _silence_line(row: Mapping[str, Any]) -> str:
    matchers = ", ".join(f"{name} {row[name]}" for name in MATCHERS if row[name])
    why = f": {row['reason']}" if row["reason"] else ""
    until = f"until {row['end']:{_TIME}}"
    return f"Silence {row['silence_id']} of {matchers} {until}, by {row['author']}{why}"


def start_silence(
    location: str,
    alert_id: str | None,
    matchers: dict[str, str | None],
    seconds: float,
    reason: str,
) -> None:
    with open_store(location) as store:
        rules = {
            *RULES,
            *(name for (name,) in store.frame("SELECT alertname FROM alert_rules").rows()),
        }
        if matchers["alertname"] not in (None, *rules):
            known = ", ".join(sorted(rules))
            raise FlopledgerError(f"there is no rule {matchers['alertname']!r}, only {known}")
        if alert_id:
            matchers = _matchers_of(store, alert_id) | {k: v for k, v in matchers.items() if v}
        start_us = now_us()
        silence = Silence(
            silence_id=secrets.token_hex(4),
            start_us=start_us,
            end_us=start_us + round(seconds * US_PER_S),
            author=_author(),
            reason=reason,
            **matchers,
        )
        _write(location, store, silence)
    click.echo(f"Silence {silence.silence_id} lasts until {clock(silence.end_us)}.")


def end_silence(location: str, silence_id: str) -> None:
    with open_store(location) as store:
        active = {silence.silence_id: silence for silence in records.read_silences(store)}
        if not (silence := active.get(silence_id)):
            raise FlopledgerError(f"no silence {silence_id!r} is active; `alerts list` shows them")
        _write(location, store, structs.replace(silence, end_us=max(now_us(), silence.start_us)))
    click.echo(printable(f"Silence {silence_id} has ended."))


def _matchers_of(store: Store, alert_id: str) -> dict[str, str | None]:
    sql = "SELECT job_id, host, alertname, cluster FROM alerts WHERE alert_id = %(id)s"
    if not (rows := store.frame(sql, {"id": alert_id}).to_dicts()):
        raise FlopledgerError(f"there is no incident {alert_id!r}; `alerts list` shows them")
    subject = {name: rows[0][name] for name in ("job_id", "host")}
    return subject if any(subject.values()) else rows[0]


def _author() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "unknown"


def _write(location: str, store: Store, silence: Silence) -> None:
    if remote := service_writer(location):
        remote.add_silence(msgspec.json.encode(silence))
    else:
        records.write_silence(store, silence)


def send_sample(settings: AlertSettings, public_url: str, names: Sequence[str]) -> None:
    known = {receiver.name: receiver for receiver in settings.receivers}
    if not known:
        raise FlopledgerError(
            "there is no receiver: pass --webhook URL, or add an [[alert_receiver]]"
        )
    if unknown := next((name for name in names if name not in known), None):
        raise FlopledgerError(f"there is no receiver {unknown!r}, only {', '.join(known)}")
    errors = {name: _try_sample(known[name], public_url) for name in names or known}
    for name, error in errors.items():
        click.echo(f"{name}: {error or 'took the sample and its resolution'}")
    if failed := sum(map(bool, errors.values())):
        raise FlopledgerError(f"{counted(failed, 'receiver')} did not take the sample")


def _try_sample(receiver: Receiver, public_url: str) -> str | None:
    alert_id, at_us = secrets.token_hex(8), now_us()
    opened = Notice(
        alert_id=alert_id,
        revision=1,
        key=alert_id,
        kind="opened",
        alertname="Test",
        severity=receiver.severities[0],
        subject=Subject(job_id="sample", user=_author()),
        symptom="Test",
        start_us=at_us,
        time_us=at_us,
        summary="This is a sample from `flopledger alerts test`.",
        action="Nothing is wrong.",
        lost_gpu_hours_per_hour=0,
        public_url=public_url,
    )
    resolved = structs.replace(opened, revision=2, kind="resolved", resolution="It was a sample.")
    for notice in (opened, resolved):
        time.sleep(receiver.MIN_GAP_S if notice is resolved else 0)
        request = receiver.request(structs.replace(notice, time_us=now_us()), now_us())
        verdict, error = judge(receiver, send(request, receiver.timeout_s))
        if verdict is not Verdict.DELIVERED:
            return error
    return None


@contextmanager
def history(
    location: str, paths: Sequence[Path], options: Options, settings: AlertSettings
) -> Iterator[str]:
    """The store to replay: the one named, or else one that holds only these files."""
    if not paths:
        yield location
        return
    with tempfile.TemporaryDirectory(prefix="flopledger-") as folder:
        with open_store(folder, create=True) as store:
            if all(one.error for one in import_with_warnings(store, paths, options)):
                raise FlopledgerError("none of the inputs could be read")
            write_state(store, PATIENCE_STATE, settings.patience.to_json())
            bring_up_to_date(store)
        yield folder


def show_replay(
    location: str,
    settings: AlertSettings,
    span_us: tuple[int, int],
    public_url: str,
    *,
    as_json: bool,
) -> None:
    with connect(location, create=False) as client:
        reader = Reader(client, LIMITS)
        result = replay(Store(client), reader, settings, *span_us, _INTERVAL_S, public_url)
    for note in result.notes:
        click.echo(printable(f"note: {note}"), err=True)
    if as_json:
        print_json({"notifications": [_as_json(*one) for one in result.sent]})
        return
    for notice, receivers in result.sent:
        to = f" (to {', '.join(receivers)})" if receivers else ""
        line = (
            f"{clock(notice.time_us)}  {notice.kind:8}  {notice.severity:8}  {notice.headline}{to}"
        )
        click.echo(printable(line))
    pages = Counter(notice.alertname for notice, _ in result.sent if notice.kind == "opened")
    by_rule = ", ".join(f"{count:,} {name}" for name, count in pages.most_common())
    click.echo(f"{counted(pages.total(), 'page')}{f': {by_rule}' if pages else ''}.")


def _as_json(notice: Notice, receivers: list[str]) -> dict[str, Any]:
    return {
        "time": rfc3339(notice.time_us),
        "kind": notice.kind,
        "status": notice.status,
        "receivers": receivers,
        "labels": notice.labels,
        "annotations": notice.annotations,
    }
