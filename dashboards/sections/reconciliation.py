"""Whether the ledger matches Slurm's accounting and the invoice, and will still next month."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby

from markupsafe import Markup

from flopledger.dashboards.blocks import Block, Download, Row
from flopledger.dashboards.markup import (
    Column,
    chip,
    figure_column,
    heading,
    joined,
    note,
    table,
    text_column,
    time_column,
    unknown,
)
from flopledger.dashboards.sections.common import NO_PRICE
from flopledger.dashboards.sections.fleet import mixed_currencies
from flopledger.dashboards.spreadsheet import csv_of
from flopledger.dashboards.views import Views
from flopledger.dashboards.window import Window
from flopledger.dashboards.wording import amount, percent

_NO_SLURM = "No record of Slurm's covers this month: import sacct's output, or run the agent."
_SAME_WITHIN_GPU_HOURS = 0.005
_MAX_PRICES = 50
_WHY_THEY_DIFFER = (
    "The ledger is higher when a job has run on since sacct was read, or when a run also has "
    "attempts that Slurm does not list."
)
_RUNAWAY = (
    "Slurm counts {} GPU-hours past the time limit of a runaway job, which the ledger bills to "
    "that limit. They are left out of the difference. The job's notes say so."
)
_DAYS = """
SELECT * REPLACE (arrayStringConcat(definitions, ' ') AS definitions)
FROM reconciliation_daily WHERE {} ORDER BY day
"""


def reconciliation(views: Views, window: Window) -> Iterator[Block]:
    days = views.rows(_DAYS.format(window.has_day()))
    by_month = groupby(days, lambda day: day["day"] and f"{day['day']:%Y-%m}")
    months = [_month(name, list(own)) for name, own in by_month]
    months.sort(key=lambda month: month["month"] or "", reverse=True)
    columns = [
        Column("Month (UTC)", lambda row: row["month"] or "no dates"),
        figure_column("By Slurm", "slurm_hours", "{:,.2f}".format, _NO_SLURM),
        figure_column("Same jobs, in the ledger", "listed_hours", "{:,.2f}".format),
        Column("Difference", _difference, "number"),
        figure_column("Other jobs", "unlisted_hours", amount),
        figure_column("Coverage", "coverage", percent),
        figure_column("Priced", "priced_share", percent),
        figure_column("Cost", "money", views.money, NO_PRICE),
        text_column("Definitions", "versions"),
    ]
    yield mixed_currencies(views) + heading(
        "GPU-hours, against Slurm's accounting",
        "A job that crosses midnight is split there. Only the days in the range are counted.",
    )
    yield table(columns, months, "No job held GPUs in this range.")
    if any(row["slurm_hours"] and not _matches(row) for row in months):
        yield note(_WHY_THEY_DIFFER)
    if runaway_hours := sum(month["runaway_hours"] for month in months):
        yield note(_RUNAWAY.format(f"{runaway_hours:,.2f}"))
    if days:
        yield Download("Download days as CSV", "reconciliation.csv", csv_of(days))
    yield _prices(views, window)


def _month(name: str | None, days: Sequence[Row]) -> Row:
    def hours(side: str) -> float:
        return math.fsum(day[f"{side}_gpu_hours"] for day in days)

    booked = hours("listed") + hours("unlisted")
    costs = [day["cost"] for day in days if day["cost"] is not None]
    versions = {version for day in days for version in day["definitions"].split()}
    return {
        "month": name,
        "slurm_hours": hours("slurm") or None,
        "runaway_hours": hours("runaway"),
        "listed_hours": hours("listed"),
        "unlisted_hours": hours("unlisted"),
        "difference": hours("listed") + hours("runaway") - hours("slurm"),
        "priced_share": hours("priced") / booked if booked else None,
        "coverage": 1 - hours("unknown") / booked if booked else None,
        "money": math.fsum(costs) if costs else None,
        "versions": ", ".join(sorted(versions, key=int)),
    }


def _matches(month: Row) -> bool:
    return bool(abs(month["difference"]) < _SAME_WITHIN_GPU_HOURS)


def _difference(month: Row) -> Markup:
    if month["slurm_hours"] is None:
        return unknown(_NO_SLURM)
    if _matches(month):
        return chip("matches but for a runaway" if month["runaway_hours"] else "matches", "good")
    gpu_hours = month["difference"]
    return joined(
        [chip(f"{gpu_hours / month['slurm_hours']:+.2%}", "warn"), f"{gpu_hours:+,.2f}"], " "
    )


def _prices(views: Views, window: Window) -> Markup:
    first_s, last_s = window.seconds
    rows = views.rows(
        "SELECT *, count() OVER () AS total FROM contracts "
        f"WHERE ifNull(toFloat64(start), 0) < {last_s} "
        f"AND ifNull(toFloat64(end), inf) > {first_s} ORDER BY pool, start LIMIT {_MAX_PRICES}"
    )
    columns = [
        text_column("Pool", "pool"),
        time_column("From", "start"),
        time_column("Until", "end"),
        figure_column("A GPU-hour", "price", "{:,.2f}".format),
        text_column("Currency", "currency"),
    ]
    hint = "Each hour keeps the price of its own time."
    if rows and rows[0]["total"] > len(rows):
        hint += f" These are {len(rows)} of {rows[0]['total']:,}; the view contracts has all."
    return heading("Prices", hint) + table(
        columns, rows, "No contract covers this range. Any cost is at the one price of --price."
    )
