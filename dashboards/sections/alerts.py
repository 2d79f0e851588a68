"""Incidents, their deliveries, and silences."""

from collections.abc import Iterator

from flopledger.dashboards.blocks import Block, Row
from flopledger.dashboards.markup import (
    Column,
    card,
    chip,
    figure_column,
    heading,
    job_link,
    joined,
    link,
    node_links,
    note,
    table,
    tag,
    text_column,
    time_column,
    when,
    with_code,
)
from flopledger.dashboards.views import Views
from flopledger.dashboards.window import Window
from flopledger.dashboards.wording import amount

_TONES = {"critical": "bad", "warning": "warn", "info": "info"}
_DELIVERY_TONES = {"delivered": "good", "failed": "bad", "retrying": "warn"}
_MAX_CARDS = 20
_MAX_ROWS = 30
_MATCHED = ("alertname", "cluster", "team", "job_id", "host")


def _subject(alert: Row) -> object:
    if alert["job_id"]:
        return joined(["job ", job_link(alert["job_id"])])
    return node_links([alert["host"]] if alert["host"] else [])


def alerts(views: Views, window: Window) -> Iterator[Block]:
    for rule in views.rows("SELECT alertname, error FROM alert_rules WHERE error IS NOT NULL"):
        yield card(f"The rule {rule['alertname']} fails: {rule['error']}", tone="bad")
    firing = views.rows(
        "SELECT *, count() OVER () AS total FROM alerts WHERE status = 'firing' ORDER BY "
        f"indexOf(%(order)s, severity), lost_gpu_hours_per_hour DESC NULLS LAST LIMIT {_MAX_CARDS}",
        order=list(_TONES),
    )
    is_cut = firing and firing[0]["total"] > len(firing)
    yield heading("Firing", is_cut and f"The gravest {len(firing)} of {firing[0]['total']:,}.")
    yield joined(map(_incident, firing)) or note(
        "Nothing. ", link("Sources", "sources"), " shows whether the quiet can be trusted."
    )
    past = views.rows(
        f"SELECT * FROM alerts WHERE status != 'firing' AND {window.touches('start', 'end')} "
        f"ORDER BY end DESC LIMIT {_MAX_ROWS}"
    )
    columns = [
        Column("Alert", lambda row: chip(row["alertname"], _TONES.get(row["severity"], ""))),
        Column("Of", _subject),
        time_column("Fired", "fired"),
        time_column("Ended", "end"),
        Column("How", lambda row: f"{row['status']}: {row['resolution'] or ''}", "prose"),
    ]
    yield heading("Latest to end") + table(columns, past)
    yield _deliveries(views, window)
    silences = views.rows(
        f"SELECT * FROM alert_silences WHERE is_active ORDER BY end LIMIT {_MAX_ROWS}"
    )
    columns = [
        text_column("Silence", "silence_id"),
        Column("Matches", lambda row: ", ".join(f"{k} {row[k]}" for k in _MATCHED if row[k])),
        time_column("Until", "end"),
        text_column("By", "author"),
        text_column("Reason", "reason", "prose"),
    ]
    yield heading("Silences") + table(
        columns, silences, "None. `flopledger alerts silence` makes one."
    )


def _incident(alert: Row) -> Block:
    rate, tone = alert["lost_gpu_hours_per_hour"], _TONES.get(alert["severity"], "")
    about = (
        chip(f"{alert['alertname']} · {alert['severity']}", tone),
        _subject(alert),
        alert["user"] and f"of {alert['user']}",
        f"since {when(alert['start'])}",
        rate and f"{amount(rate)} GPU-hours lost each hour",
        alert["job_id"]
        and alert["suspect_hosts"]
        and "suspect " + node_links(alert["suspect_hosts"]),
        alert["silenced_until"] and chip(f"silenced until {when(alert['silenced_until'])}"),
        alert["failed_deliveries"] and chip("not delivered", "bad"),
    )
    return card(
        tag("p", alert["summary"], css="fl-lead"),
        note(joined(filter(None, about), " · ")),
        tag("p", with_code(alert["action"])),
        tone=tone,
    )


def _deliveries(views: Views, window: Window) -> Block:
    rows = views.rows(
        "SELECT d.*, a.alertname AS alertname, a.job_id AS job_id, a.host AS host "
        "FROM alert_deliveries AS d "
        f"LEFT JOIN alerts AS a ON d.alert_id = a.alert_id WHERE {window.holds('queued')} "
        f"ORDER BY d.status = 'delivered', queued DESC LIMIT {_MAX_ROWS}"
    )
    columns = [
        time_column("Queued", "queued"),
        text_column("Receiver", "receiver"),
        Column("Says", lambda row: f"{row['alertname']} {row['kind']}"),
        Column("Of", _subject),
        Column("Status", lambda row: chip(row["status"], _DELIVERY_TONES.get(row["status"], ""))),
        figure_column("Tries", "tries", str),
        text_column("Error", "error", "prose"),
    ]
    return heading("Deliveries") + table(
        columns, rows, "None. `flopledger serve --webhook URL` adds a receiver."
    )
