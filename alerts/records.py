"""Incidents, the outbox and silences, in the store."""

import time
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import msgspec
import polars as pl

from flopledger.alerts.incidents import Incident
from flopledger.alerts.notice import Notice
from flopledger.alerts.silences import MATCHERS, Silence
from flopledger.core.frames import ID, INT, REAL, TEXT, TIME, Table, with_epoch_us
from flopledger.sql.store import Store

_TEXTS = ("alert_id", "status", "says", "alertname", "severity", "summary", "action", "resolution")
_INCIDENTS = Table(
    "incidents",
    {
        **dict.fromkeys((*_TEXTS, "cluster", "job_id", "host", "user", "team", "state"), TEXT),
        **dict.fromkeys(("start", "fired", "end", "updated", "silenced_until"), TIME),
        **dict.fromkeys(("symptoms", "suspect_hosts", "suspect_gpus", "notify"), pl.List(TEXT)),
        "revision": INT,
        "suspect_ranks": pl.List(INT),
        "lost_gpu_hours_per_hour": REAL,
    },
)
_OUTCOMES = Table(
    "delivery_outcomes",
    {
        **dict.fromkeys(("alert_id", "receiver", "status", "error"), TEXT),
        "revision": INT,
        "tries": INT,
        "updated": TIME,
        "version": ID,
    },
)
_SILENCES = Table(
    "silences",
    {
        **dict.fromkeys(("silence_id", *MATCHERS, "author", "reason"), TEXT),
        "start": TIME,
        "end": TIME,
    },
)
_UNSENT = """
SELECT d.receiver AS receiver, d.tries AS tries, i.state AS state
FROM (SELECT alert_id, revision, state FROM incidents FINAL) AS i
JOIN (SELECT * FROM alert_deliveries WHERE status IN ('pending', 'retrying')) AS d
ON i.alert_id = d.alert_id AND i.revision = d.revision
ORDER BY d.queued, d.revision
"""
_OPEN = """
SELECT argMax(state, revision) AS state FROM incidents
WHERE alert_id NOT IN (SELECT alert_id FROM incidents WHERE status != 'firing') GROUP BY alert_id
"""


class Outcome(NamedTuple):
    alert_id: str
    revision: int
    receiver: str
    status: Literal["retrying", "delivered", "failed"]
    tries: int
    error: str | None
    updated: int
    """In epoch microseconds. The fields are named as the table's columns."""


def write_revisions(store: Store, revisions: Sequence[Incident]) -> None:
    if revisions:
        store.insert(_INCIDENTS.name, _INCIDENTS.from_rows(list(map(_row, revisions))))


def read_open(store: Store) -> list[Incident]:
    return [_incident(state) for (state,) in store.frame(_OPEN).iter_rows()]


def read_unsent(store: Store) -> Iterator[tuple[str, Notice, int]]:
    """Each receiver's name, a notice that it has yet to get, and the tries so far."""
    for receiver, tries, state in store.frame(_UNSENT).iter_rows():
        if notice := _incident(state).notice:
            yield receiver, notice, tries


def write_outcomes(store: Store, outcomes: Sequence[Outcome]) -> None:
    # A later try, and then a final outcome, wins whatever the clock does.
    rows = [o._asdict() | {"version": 2 * o.tries + (o.status != "retrying")} for o in outcomes]
    if rows:
        store.insert(_OUTCOMES.name, _OUTCOMES.from_rows(rows))


def write_silence(store: Store, silence: Silence) -> None:
    silence.check()
    row = {name.removesuffix("_us"): v for name, v in msgspec.structs.asdict(silence).items()}
    store.insert(_SILENCES.name, _SILENCES.from_rows([row]))


def read_silences(store: Store, ending_after_us: int | None = None) -> list[Silence]:
    after_us = time.time_ns() // 1000 if ending_after_us is None else ending_after_us
    clauses = f"FINAL WHERE end > fromUnixTimestamp64Micro(toInt64({int(after_us)})) ORDER BY end"
    return [Silence(**row) for row in with_epoch_us(store.select(_SILENCES, clauses)).to_dicts()]


def _incident(state: str) -> Incident:
    return msgspec.json.decode(state, type=Incident)


def _row(incident: Incident) -> dict[str, Any]:
    shown = incident.shown
    assert shown
    return {
        **msgspec.structs.asdict(shown.subject),
        "alert_id": incident.alert_id,
        "revision": incident.revision,
        "status": incident.status,
        "says": incident.notice.kind if incident.notice else "",
        "alertname": shown.alertname,
        "severity": shown.severity,
        "symptoms": incident.rules,
        "start": incident.start_us,
        "fired": incident.fired_us,
        "end": None if incident.status == "firing" else incident.updated_us,
        "updated": incident.updated_us,
        "summary": shown.summary,
        "suspect_ranks": list(shown.suspects.ranks),
        "suspect_hosts": list(shown.suspects.hosts),
        "suspect_gpus": list(shown.suspects.gpus),
        "lost_gpu_hours_per_hour": shown.lost_gpu_hours_per_hour,
        "action": shown.action,
        "resolution": incident.resolution,
        "silenced_until": incident.silenced_until_us,
        "notify": incident.notify,
        "state": msgspec.json.encode(incident).decode(),
    }
