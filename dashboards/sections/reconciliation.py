"""Whether the ledger matches Slurm's accounting and the invoice, and will still next month."""

from collections.abc import Iterator

from markupsafe import Markup

from flopledger.dashboards.blocks import Block, Download, Row
from flopledger.dashboards.markup import (
    Column,
    bullets,
    chip,
    figure_column,
    heading,
    joined,
    table,
    text_column,
    time_column,
    unknown,
)
from flopledger.dashboards.sections.fleet import mixed_currencies
from flopledger.dashboards.sections.job import NO_PRICE
from flopledger.dashboards.spreadsheet import csv_of
from flopledger.dashboards.views import Views, Window
from flopledger.dashboards.wording import amount, percent

_NO_SLURM = "No record of Slurm's covers this month: import sacct's output, or run the agent."
_SAME_WITHIN_GPU_HOURS = 0.005
_MAX_PRICES = 50
_WHY_THEY_DIFFER = (
    "The ledger is higher when a job has run on since sacct was read, or when a run also has "
    "attempts that Slurm does not list.",
    "It is lower for a runaway job, which is billed to its time limit. The job's notes say so.",
)
_MONTHS = """
SELECT formatDateTime(day, '%Y-%m') AS month, sum(slurm_gpu_hours) AS slurm_hours,
    sum(listed_gpu_hours) AS listed_hours, sum(unlisted_gpu_hours) AS unlisted_hours,
    sum(priced_gpu_hours) / nullIf(listed_hours + unlisted_hours AS hours, 0) AS priced_share,
    1 - sum(unknown_gpu_hours) / nullIf(hours, 0) AS coverage, sum(cost) AS money,
    arrayStringConcat(arraySort(groupUniqArrayArray(definitions)), ', ') AS versions
FROM reconciliation_daily WHERE {} GROUP BY month ORDER BY month DESC NULLS LAST
"""


def reconciliation(views: Views, window: Window) -> Iterator[Block]:
    months = views.rows(_MONTHS.format(window.has_day()))
    for row in months:
        row["slurm_hours"] = row["slurm_hours"] or None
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
        yield bullets(_WHY_THEY_DIFFER)
    if months:
        days = views.rows(
            "SELECT * REPLACE (arrayStringConcat(definitions, ' ') AS definitions) "
            f"FROM reconciliation_daily WHERE {window.has_day()} ORDER BY day"
        )
        yield Download("Download days as CSV", "reconciliation.csv", csv_of(days))
    yield _prices(views, window)


def _matches(month: Row) -> bool:
    return bool(abs(month["listed_hours"] - month["slurm_hours"]) < _SAME_WITHIN_GPU_HOURS)


def _difference(month: Row) -> Markup:
    if month["slurm_hours"] is None:
        return unknown(_NO_SLURM)
    if _matches(month):
        return chip("matches", "good")
    gpu_hours = month["listed_hours"] - month["slurm_hours"]
    return joined(
        [chip(f"{gpu_hours / month['slurm_hours']:+.2%}", "warn"), f"{gpu_hours:+,.2f}"], " "
    )


def _prices(views: Views, window: Window) -> Markup:
    first_s, last_s = window.seconds
    rows = views.rows(
        f"SELECT * FROM contracts WHERE ifNull(toFloat64(start), 0) < {last_s} "
        f"AND ifNull(toFloat64(end), inf) > {first_s} ORDER BY pool, start LIMIT {_MAX_PRICES}"
    )
    columns = [
        text_column("Pool", "pool"),
        time_column("From", "start"),
        time_column("Until", "end"),
        figure_column("A GPU-hour", "price", "{:,.2f}".format),
        text_column("Currency", "currency"),
    ]
    return heading("Prices", "Each hour keeps the price of its own time.") + table(
        columns, rows, "No contract covers this range. Any cost is at the one price of --price."
    )
