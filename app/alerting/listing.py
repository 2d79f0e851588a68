"""`alerts list`: incidents, silences and failing rules."""

from collections.abc import Mapping
from typing import Any

import click

from flopledger.alerts.silences import MATCHERS
from flopledger.alerts.symptoms import Suspects
from flopledger.app.printing import print_json, text_width
from flopledger.dashboards.wording import field, printable
from flopledger.sql.store import open_store

_TIME = "%Y-%m-%d %H:%M:%S UTC"


def show(location: str, *, every: bool, as_json: bool) -> None:
    is_undelivered = "failed_deliveries > 0 AND updated > now() - INTERVAL 1 DAY"
    is_wanted = "1" if every else f"status = 'firing' OR ({is_undelivered})"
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


def _subject_name(row: Mapping[str, Any]) -> str:
    for noun, column in (("job", "job_id"), ("node", "host"), ("cluster", "cluster")):
        if row[column]:
            return f"{noun} {row[column]}"
    return "the fleet"


def _incident_lines(row: Mapping[str, Any]) -> list[str]:
    name = _subject_name(row)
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
