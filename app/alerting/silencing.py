"""`alerts silence`: start one, or end it early."""

import secrets

import click
import msgspec
from msgspec import structs

from flopledger.alerts import records
from flopledger.alerts.dispatch import now_us
from flopledger.alerts.rules import RULES
from flopledger.alerts.silences import Silence
from flopledger.alerts.wording import clock
from flopledger.app.alerting.author import user_name
from flopledger.app.importing import service_writer
from flopledger.core.errors import FlopledgerError
from flopledger.core.frames import US_PER_S
from flopledger.dashboards.wording import printable
from flopledger.sql.store import Store, open_store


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
            author=user_name(),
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


def _write(location: str, store: Store, silence: Silence) -> None:
    if remote := service_writer(location):
        remote.add_silence(msgspec.json.encode(silence))
    else:
        records.write_silence(store, silence)
