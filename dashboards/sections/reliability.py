"""Whether the provider kept its word: failures, repairs and downtime."""

from collections.abc import Iterator

from flopledger.dashboards.blocks import Block, Columns, Download, Row
from flopledger.dashboards.charts.comparisons import intervals
from flopledger.dashboards.markup import (
    Column,
    bullets,
    chip,
    figure_column,
    heading,
    node_links,
    table,
    text_column,
    unknown,
)
from flopledger.dashboards.sections.common import (
    MAX_EXPORTED_ROWS,
    MAX_SHOWN_ROWS,
    label_column,
    rest_is_in_csv,
)
from flopledger.dashboards.spreadsheet import csv_of
from flopledger.dashboards.views import Views
from flopledger.dashboards.window import Window
from flopledger.dashboards.wording import amount


def _with_interval(row: Row, key: str, unit: str = "") -> object:
    value, low, high = (row[key + end] for end in ("", "_low", "_high"))
    if value is None:
        return f"over {amount(low)}{unit}" if low else unknown("There is nothing to measure it on.")
    interval = "" if low is None or high is None else f" ({amount(low)} to {amount(high)})"
    return f"{amount(value)}{unit}{interval}"


def reliability(views: Views, window: Window) -> Iterator[Block]:
    rows = views.rows("SELECT * FROM reliability ORDER BY provider, cluster LIMIT 100")
    per_hours = "gpu_hours_per_interruption"
    columns = [
        *map(label_column, ("provider", "cluster")),
        figure_column("Nodes", "nodes", "{:,}".format),
        figure_column("Failures", "failures", "{:,}".format),
        Column("MTBF", lambda row: _with_interval(row, "mtbf_h", " h"), "number"),
        Column("Median repair", lambda row: _with_interval(row, "median_repair_h", " h"), "number"),
        figure_column("Interruptions", "interruptions", "{:,}".format),
        Column("GPU-hours for each", lambda row: _with_interval(row, per_hours), "number"),
    ]
    yield heading(
        "Reliability",
        "Over all of history, with 95% intervals. Where they overlap, "
        "neither is shown to be better.",
    )
    yield table(columns, rows, "No input names a node.")
    yield bullets(dict.fromkeys(note for row in rows for note in row["notes"]))
    bounds = [
        {
            "name": " · ".join(filter(None, (row["provider"], row["cluster"]))) or "unnamed",
            "value": row[per_hours],
            "low": row[f"{per_hours}_low"],
            "high": row[f"{per_hours}_high"],
            "text": _with_interval(row, per_hours),
        }
        for row in rows
        if row[f"{per_hours}_low"]
    ]
    if bounds:
        yield intervals(bounds, "GPU-hours for each interruption by hardware (log scale)")
    yield from _downtime(views, window)


def _downtime(views: Views, window: Window) -> Iterator[Block]:
    months = views.rows(
        "SELECT * FROM downtime_monthly WHERE "
        + window.touches("toDateTime(month, 'UTC')", "toDateTime(addMonths(month, 1), 'UTC') - 1")
        + f" ORDER BY month DESC, down_hours DESC, host LIMIT {MAX_EXPORTED_ROWS}"
    )
    verdicts = {True: chip("below the SLA", "bad"), False: chip("within", "good"), None: None}
    columns = [
        Column("Month", lambda row: f"{row['month']:%Y-%m}"),
        Column("Node", lambda row: node_links([row["host"]])),
        text_column("Rack", "rack"),
        text_column("Provider", "provider"),
        figure_column("Hours down", "down_hours", amount),
        figure_column("Availability", "availability", "{:.2%}".format),
        Column("SLA", lambda row: verdicts[row["is_below_sla"]]),
        figure_column("Cost of those hours", "cost", views.money, "No contract holds this node."),
    ]
    yield heading("Downtime, for a claim", rest_is_in_csv(months))
    if months:
        is_inside = window.touches("start", "ifNull(back_by, now64(6))")
        outages = views.rows(
            f"SELECT * FROM node_outages WHERE {is_inside} "
            f"ORDER BY start, host LIMIT {MAX_EXPORTED_ROWS}"
        )
        by_month = Download("Download months as CSV", "downtime.csv", csv_of(months))
        yield Columns(
            [[by_month], [Download("Download outages as CSV", "outages.csv", csv_of(outages))], []]
        )
    yield table(columns, months[:MAX_SHOWN_ROWS], "No node was out of service in these months.")
