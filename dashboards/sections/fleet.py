"""The front page: how the fleet does, and what is wrong now."""

from collections.abc import Iterator, Sequence

from markupsafe import Markup

from flopledger.core.results import Entry
from flopledger.dashboards.blocks import Block, Columns, Row
from flopledger.dashboards.charts.ledger import funnel
from flopledger.dashboards.charts.series import daily_losses, line
from flopledger.dashboards.markup import (
    NOTHING,
    card,
    heading,
    joined,
    legend,
    link,
    note,
    tile,
    tiles,
)
from flopledger.dashboards.palette import (
    BLUE,
    DEFINITIONS,
    GREEN,
    GREY,
    entry_colours,
)
from flopledger.dashboards.sections.common import NO_EVIDENCE, NO_PRICE
from flopledger.dashboards.sections.findings import PRICED, findings_table
from flopledger.dashboards.views import Views
from flopledger.dashboards.window import Window
from flopledger.dashboards.wording import amount, counted, percent
from flopledger.sql.capacity import Capacity

LOSSES = [entry.value for entry in Entry if entry not in (Entry.PRODUCTIVE, Entry.UNKNOWN)]
SUMS = ", ".join(
    [
        *(f"sum({entry}_gpu_hours) AS {entry}" for entry in Entry),
        "sum(gpu_hours) AS hours, sum(lost_gpu_hours) AS lost, sum(priced_gpu_hours) AS priced",
        "sum(cost) AS money, sum(lost_cost) AS lost_money",
        "productive / nullIf(productive + lost, 0) AS all_goodput",
        "1 - unknown / nullIf(hours, 0) AS all_coverage",
        "sum(mfu * mfu_gpu_hours) / nullIf(sum(mfu_gpu_hours), 0) AS all_mfu",
        "sum(cost - unknown_cost) / nullIf(sum(priced_productive_gpu_hours), 0) AS useful_price",
        "sum(energy_kwh) AS kwh",
    ]
)
_MAX_FINDINGS = 8
# The columns of fleet_daily that SUMS reads. With no labels, they take a third of the time.
DAYS = f"""(
SELECT day, {", ".join(f"sumIf(h, entry = '{entry}') AS {entry}_gpu_hours" for entry in Entry)},
    sum(h) AS gpu_hours, sumIf(h, entry NOT IN ('productive', 'unknown') AS is_lost)
    AS lost_gpu_hours, sum(m) AS cost, sum(m * is_lost) AS lost_cost,
    sum(m * (entry = 'unknown')) AS unknown_cost, sum(priced_h) AS priced_gpu_hours,
    sumIf(priced_h, entry = 'productive') AS priced_productive_gpu_hours,
    sumIf(mfu_h, entry = 'productive') AS mfu_gpu_hours,
    sumIf(by_mfu_h, entry = 'productive') / nullIf(mfu_gpu_hours, 0) AS mfu, sum(e) AS energy_kwh
FROM (
    SELECT day, entry, sum(gpu_seconds) / 3600 AS h, sum(d.cost) AS m,
        sumIf(gpu_seconds, d.cost IS NOT NULL) / 3600 AS priced_h,
        sumIf(gpu_seconds, step_mfu IS NOT NULL) / 3600 AS mfu_h,
        sum(gpu_seconds * step_mfu) / 3600 AS by_mfu_h, sum(gpu_seconds * mean_kw) / 3600 AS e
    FROM (SELECT cityHash64(job_id) AS job, day, entry, gpu_seconds, cost FROM ledger_days) AS d
    ANY LEFT JOIN (
        SELECT cityHash64(job_id) AS job, if(mfu_source = 'steps', mfu, NULL) AS step_mfu,
            energy_kwh / nullIf(gpu_hours, 0) AS mean_kw
        FROM jobs WHERE step_mfu IS NOT NULL OR mean_kw IS NOT NULL
    ) AS j USING job
    GROUP BY day, entry
) GROUP BY day
)"""


def fleet(views: Views, window: Window) -> Iterator[Block]:
    rows = views.rows(
        f"SELECT day, grouping(day) AS is_total, {SUMS} FROM {DAYS} WHERE {window.has_day()} "
        "GROUP BY GROUPING SETS ((day), ()) ORDER BY is_total DESC, day"
    )
    total, days = rows[0], [row | {"time": row["day"]} for row in rows[1:] if row["day"]]
    yield mixed_currencies(views) + _headline(views, total)
    findings = views.rows(
        f"SELECT *, count() OVER () AS total FROM ({PRICED}) "
        f"WHERE is_open OR {window.touches('start', 'end')} "
        "ORDER BY is_open DESC, cost_gpu_hours DESC NULLS LAST, summary "
        f"LIMIT {_MAX_FINDINGS}"
    )
    order = "Those of running jobs first, and then by what they cost."
    if findings and findings[0]["total"] > len(findings):
        order += f" These are {len(findings)} of {findings[0]['total']:,}."
    yield heading("Findings", order)
    yield findings_table(views, findings, "Nothing was found in this range.", jobs=True)
    if not total["hours"]:
        return
    has_prices = total["money"] is not None
    yield Columns(
        [
            _trend(days, "all_goodput", "Goodput", GREEN),
            _trend(days, "all_mfu", "MFU", BLUE),
            _trend(days, "lost_money", "Money lost", GREY, f"Money lost {views.currency}", "~s")
            if has_prices
            else _trend(days, "lost", "Lost GPU-hours", GREY, "GPU-hours", "~s"),
        ]
    )
    yield Columns([paid_to_productive(views, window, total), _losses(days)])


def _headline(views: Views, total: Row) -> Markup:
    now = views.one(
        "SELECT (SELECT count() FROM alerts WHERE status = 'firing') AS firing, "
        "count() AS running, count(gpus) AS sized, sum(gpus) AS held, "
        "count(stalled_since) AS stalled "
        "FROM jobs WHERE state = 'RUNNING'"
    )
    goodput, mfu, lost_money = total["all_goodput"], total["all_mfu"], total["lost_money"]
    priced = total["priced"] / total["hours"] if total["hours"] else 0
    some = f", the {percent(priced)} of hours with a price" if priced < 0.9995 else ""
    running = (_gpus_held(now), now["stalled"] and f"{now['stalled']} stalled")
    return tiles(
        tile(
            "Goodput",
            None if goodput is None else percent(goodput),
            f"coverage {percent(total['all_coverage'])}",
            reason=NO_EVIDENCE if total["hours"] else "No job held GPUs in this range.",
        ),
        tile(
            "MFU",
            None if mfu is None else percent(mfu),
            "weighted by productive hours",
            reason="No job has steps, a model and a GPU.",
        ),
        tile(
            "Money lost",
            None if lost_money is None or goodput is None else views.money(lost_money),
            f"of {views.money(total['money'])}{some}",
            reason=NO_PRICE if lost_money is None else NO_EVIDENCE,
        ),
        tile(
            "Lost GPU-hours",
            None if goodput is None else amount(total["lost"]),
            f"of {amount(total['hours'])}",
            reason=NO_EVIDENCE,
        ),
        tile(
            "Running now",
            link(counted(now["running"], "job"), "jobs", state="RUNNING"),
            joined(filter(None, running), ", "),
        ),
        tile("Alerts", link(f"{now['firing']:,} firing", "alerts")),
    )


def _gpus_held(now: Row) -> str:
    gpus = counted(now["held"] or 0, "GPU")
    if now["sized"] == now["running"]:
        return f"on {gpus}"
    return f"on at least {gpus}" if now["held"] else "on an unknown number of GPUs"


def mixed_currencies(views: Views) -> Markup:
    """Each table has one currency, but two tables need not have the same."""
    if len(views.currencies) < 2:
        return NOTHING
    named = " and ".join(views.currencies)
    text = f"Prices are in {named}, and sums of money mix them. Import them all in one currency."
    return card(text, tone="bad")


def _trend(
    days: Sequence[Row], key: str, name: str, colour: str, axis: str = "", form: str = ".1~%"
) -> Iterator[Block]:
    yield heading(f"{name} by day")
    if known := [day for day in days if day[key] is not None and day["all_goodput"] is not None]:
        yield line(known, key, axis or name, form, colour=colour, height=170)
    else:
        yield note("It is unknown on every day of this range.")


def paid_to_productive(views: Views, window: Window, total: Row) -> Iterator[Block]:
    """Jobs outside any contract are paid for as they are allocated."""
    capacity = views.capacity
    parts = ", ".join(f"sum({p}_gpu_hours) AS {p}" for p in ("free", "down", "unobserved"))
    unheld = views.one(
        f"SELECT count() AS days, {parts} FROM {capacity.source} WHERE {window.has_day()}"
    )
    in_service = total["hours"] + unheld["free"]
    observed = in_service + unheld["down"]
    productive = None if total["all_goodput"] is None else total["productive"]
    stages = [
        ("paid", observed + unheld["unobserved"], GREY, "Contracted hours, and those on demand."),
        ("observed", observed, GREY, "In the time that job records cover."),
        ("in service", in_service, GREY, "Less the hours of nodes that were down."),
        ("allocated", total["hours"], GREY, DEFINITIONS["GPU-hours"]),
        ("with evidence", total["hours"] - total["unknown"], GREY, DEFINITIONS["Coverage"]),
        ("productive", productive, GREEN, DEFINITIONS[Entry.PRODUCTIVE]),
    ]
    hint = "Import contracts to see the hours that no job held."
    yield heading("From paid to productive", as_of(capacity) if unheld["days"] else hint)
    yield funnel(stages if unheld["days"] else stages[3:])


def as_of(capacity: Capacity) -> str | None:
    return f"Paid hours are as of {capacity.taken:%H:%M} UTC." if capacity.taken else None


def _losses(days: Sequence[Row]) -> Iterator[Block]:
    rows = [{"day": d["day"], "entry": e, "amount": d[e]} for d in days for e in LOSSES if d[e]]
    yield heading("Losses by day")
    if not rows:
        yield note("No dated loss is known in this range.")
        return
    used = {row["entry"] for row in rows}
    yield daily_losses(rows, "GPU-hours", height=200)
    yield legend(entry_colours(used))
