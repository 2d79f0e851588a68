"""What the hours cost, who used them, and whether the provider kept its word."""

from collections.abc import Iterator, Sequence

from flopledger.core.durations import duration
from flopledger.core.results import Entry
from flopledger.dashboards.blocks import Block, Columns, Download, Row
from flopledger.dashboards.charts.comparisons import intervals
from flopledger.dashboards.markup import (
    Column,
    bullets,
    chip,
    figure_column,
    heading,
    job_link,
    legend,
    node_links,
    share_bar,
    table,
    text_column,
    time_column,
    unknown,
)
from flopledger.dashboards.palette import BLUE, ENTRY_COLOURS, GREY, RED, SKY
from flopledger.dashboards.sections.fleet import (
    DAYS,
    SUMS,
    as_of,
    mixed_currencies,
    paid_to_productive,
)
from flopledger.dashboards.sections.job import NO_EVIDENCE, NO_PRICE, whose_loss
from flopledger.dashboards.spreadsheet import csv_of
from flopledger.dashboards.views import Views
from flopledger.dashboards.window import Window
from flopledger.dashboards.wording import amount, percent

GROUPINGS = {
    "provider": ("provider", "gpu_model"),
    "team": ("team",),
    "user": ("team", "user"),
    "GPU model": ("gpu_model",),
    "cluster": ("cluster",),
}
_PAID_COLOURS = {"allocated": BLUE, "free": SKY, "down": RED, "unobserved": GREY}
_MAX_ROWS = 30
_MAX_EXPORTED = 100_000
_EXPORTED = {
    "hours": "gpu_hours",
    **{entry.value: f"{entry}_gpu_hours" for entry in Entry},
    "priced": "priced_gpu_hours",
    "money": "cost",
    "lost_money": "lost_cost",
    "useful_price": "cost_per_useful_gpu_hour",
    "all_goodput": "goodput",
    "all_coverage": "coverage",
    "kwh": "energy_kwh",
}


def _name_column(key: str) -> Column:
    name = key.replace("gpu_", "GPU ")
    reason = f"No input names the {name}: `flopledger annotate` can."
    return Column(name[0].upper() + name[1:], lambda row: row[key] or unknown(reason))


def _cut(rows: Sequence[Row]) -> str | None:
    return f"The first {_MAX_ROWS} of {len(rows):,}; the CSV has all." if rows[_MAX_ROWS:] else None


def spend(views: Views, by: str, window: Window) -> Iterator[Block]:
    keys = GROUPINGS[by]
    rows = views.rows(
        f"SELECT {', '.join(keys)}, {SUMS} FROM fleet_daily WHERE {window.has_day()} "
        f"GROUP BY {', '.join(keys)} ORDER BY money DESC NULLS LAST, hours DESC "
        f"LIMIT {_MAX_EXPORTED}"
    )
    for row in rows:
        if row["all_goodput"] is None:
            row |= {"lost_money": None, "idle": None}
    no_price = f"{NO_PRICE} It also needs evidence of what the GPUs did."
    columns = [
        *map(_name_column, keys),
        figure_column("GPU-hours", "hours", amount),
        Column("Ledger", lambda row: share_bar({entry: row[entry] or 0 for entry in Entry})),
        figure_column("Goodput", "all_goodput", percent, NO_EVIDENCE),
        figure_column("Coverage", "all_coverage", percent),
        # Only GPU counters show idleness, so a sum of none is no zero.
        figure_column(
            "Idle GPU-hours", "idle", lambda h: amount(h) if h else "none seen", NO_EVIDENCE
        ),
        figure_column("Cost", "money", views.money, NO_PRICE),
        figure_column("Money lost", "lost_money", views.money, no_price),
        figure_column("Useful GPU-hour", "useful_price", views.money, no_price),
        *[
            figure_column(
                "Energy", "kwh", lambda kwh: f"{amount(kwh)} kWh", "Power was not sampled."
            )
        ]
        * any(row["kwh"] for row in rows),
    ]
    unpriced = sum(row["hours"] - row["priced"] for row in rows)
    gap = unpriced > 0.001 and f" {amount(unpriced)} GPU-hours have no price, and are in no cost."
    yield mixed_currencies(views) + heading(
        f"By {by}", f"UTC days, each hour at the price of its time.{gap or ''} {_cut(rows) or ''}"
    )
    yield legend({e: c for e, c in ENTRY_COLOURS.items() if any(row[e] for row in rows)})
    yield table(columns, rows[:_MAX_ROWS], "No job held GPUs in this range.")
    exported = [
        {k: r[k] for k in keys} | {new: r[old] for old, new in _EXPORTED.items()} for r in rows
    ]
    yield Download("Download CSV", "cost.csv", csv_of(exported))
    ledger = f"ledger_days WHERE {window.has_day()}" if window else "ledger WHERE 1"
    lost = f"FROM {ledger} AND entry NOT IN ('productive', 'unknown')"
    sums = "sum(gpu_seconds) / 3600 AS hours, sum(cost) AS money"
    parties = views.rows(f"SELECT charged_to, {sums} {lost} GROUP BY charged_to")
    # The whole ledger has one row for each already, and grouping it would hold all of them.
    seconds, grouped = ("sum(gpu_seconds)", "GROUP BY ALL") if window else ("gpu_seconds", "")
    events = views.rows(
        f"SELECT job_id, attempt, entry, charged_to, {seconds} / 3600 AS hours {lost} {grouped} "
        "ORDER BY hours DESC LIMIT 8"
    )
    largest = [
        Column("Job", lambda row: job_link(row["job_id"])),
        figure_column("Attempt", "attempt", str),
        text_column("Entry", "entry"),
        text_column("Charged to", "charged_to"),
        figure_column("GPU-hours", "hours", amount),
    ]
    yield Columns(
        [[whose_loss(views, parties)], [heading("Largest losses") + table(largest, events)]]
    )


def capacity(views: Views, window: Window) -> Iterator[Block]:
    if (total := views.one(f"SELECT {SUMS} FROM {DAYS} WHERE {window.has_day()}"))["hours"]:
        yield from paid_to_productive(views, window, total)
    days = views.capacity
    parts = ("paid", "on_demand", *_PAID_COLOURS)
    sums = ", ".join(f"sumIf({part}_gpu_hours, n = 1) AS {part}" for part in parts)
    pools = views.rows(
        "WITH toDateTime(day, 'UTC') + (n - 1) * 3600 AS hour, allocated_by_hour[n] AS held, "
        f"held > 0 AND {window.holds('hour')} AS is_held "
        f"SELECT * FROM (SELECT pool, {sums}, sumIf(paid_cost, n = 1) AS money, "
        "sumIf(free_cost, n = 1) AS free_money, "
        # The hours between, in which nothing was held, count too.
        "if(max(is_held), arrayReduce('quantileExact(0.95)', arrayResize(groupArrayIf(held, "
        "is_held), dateDiff('hour', minIf(hour, is_held), maxIf(hour, is_held)) + 1)), NULL) "
        f"AS p95 FROM {days.source} AS days ARRAY JOIN range(1, 25) AS n "
        f"WHERE {window.has_day()} GROUP BY pool) AS c LEFT JOIN ("
        f"SELECT pool, sumIf(gpus, ifNull(toFloat64(start), 0) < (least({window.seconds[1]}, "
        "toFloat64(now())) AS at) "
        "AND ifNull(toFloat64(end), inf) >= at) AS owned FROM contracts "
        "GROUP BY pool) AS o USING pool ORDER BY paid DESC"
    )
    columns = [
        text_column("Pool", "pool"),
        figure_column("Paid GPU-hours", "paid", amount),
        Column("", lambda row: share_bar({k: row[k] for k in _PAID_COLOURS}, _PAID_COLOURS)),
        *(figure_column(part.capitalize(), part, amount) for part in _PAID_COLOURS),
        figure_column("On demand", "on_demand", amount),
        figure_column("Paid", "money", views.money),
        figure_column("GPUs held, p95 hour", "p95", "{:,.0f}".format, "No dated job ran in it."),
        figure_column("GPUs under contract", "owned", "{:,}".format),
    ]
    yield heading("Paid hours", as_of(days)) + legend(_PAID_COLOURS) * bool(pools)
    yield table(
        columns,
        pools,
        "No contract covers this range. `flopledger import contracts.csv` adds them.",
    )
    waits = views.rows(
        "SELECT toInt64(exp2(ceil(log2(assumeNotNull(gpus))))) AS size, count() AS started, "
        "medianExact(queue_s) AS median_s, quantileExact(0.95)(queue_s) AS p95_s, "
        "sum(queue_s * gpus) / 3600 AS hours "
        f"FROM attempts WHERE gpus > 0 AND queue_s IS NOT NULL AND {window.holds('start')} "
        "GROUP BY size ORDER BY size"
    )
    columns = [
        Column("Size", lambda row: f"up to {row['size']:,} GPUs"),
        figure_column("Attempts", "started", "{:,}".format),
        figure_column("Median wait", "median_s", duration),
        figure_column("p95 wait", "p95_s", duration),
        figure_column("GPU-hours asked for while waiting", "hours", amount),
    ]
    yield heading("Queue wait by job size") + table(
        columns, waits, "No input has times of submission."
    )


def _with_interval(row: Row, key: str, unit: str = "") -> object:
    value, low, high = (row[key + end] for end in ("", "_low", "_high"))
    if value is None:
        return f"over {amount(low)}{unit}" if low else unknown("There is nothing to measure it on.")
    return f"{amount(value)}{unit}" + f" ({amount(low)} to {amount(high)})" * (
        None not in (low, high)
    )


def reliability(views: Views, window: Window) -> Iterator[Block]:
    rows = views.rows("SELECT * FROM reliability ORDER BY provider, cluster LIMIT 100")
    per_hours = "gpu_hours_per_interruption"
    columns = [
        *map(_name_column, ("provider", "cluster")),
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
    if bounds := [
        {"name": " · ".join(filter(None, (row["provider"], row["cluster"]))) or "unnamed"}
        | {
            "value": row[per_hours],
            "low": row[f"{per_hours}_low"],
            "high": row[f"{per_hours}_high"],
        }
        | {"text": _with_interval(row, per_hours)}
        for row in rows
        if row[f"{per_hours}_low"]
    ]:
        yield intervals(bounds, "GPU-hours for each interruption by hardware (log scale)")
    yield from _downtime(views, window)


def _downtime(views: Views, window: Window) -> Iterator[Block]:
    months = views.rows(
        "SELECT * FROM downtime_monthly WHERE "
        + window.touches("toDateTime(month, 'UTC')", "toDateTime(addMonths(month, 1), 'UTC') - 1")
        + f" ORDER BY month DESC, down_hours DESC, host LIMIT {_MAX_EXPORTED}"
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
    yield heading("Downtime, for a claim", _cut(months))
    if months:
        is_inside = window.touches("start", "ifNull(back_by, now64(6))")
        outages = views.rows(
            f"SELECT * FROM node_outages WHERE {is_inside} "
            f"ORDER BY start, host LIMIT {_MAX_EXPORTED}"
        )
        by_month = Download("Download months as CSV", "downtime.csv", csv_of(months))
        yield Columns(
            [[by_month], [Download("Download outages as CSV", "outages.csv", csv_of(outages))], []]
        )
    yield table(columns, months[:_MAX_ROWS], "No node was out of service in these months.")


def like_for_like(views: Views, window: Window) -> Iterator[Block]:
    rows = views.rows(
        "SELECT model, precision, gpus, provider, gpu_type AS gpu_model, count() AS runs, "
        "max(start) AS latest, "
        "sum(gpu_hours) / sum(kept) * 1e9 AS hours, if(count(cost) = runs, sum(cost), "
        "NULL) / sum(kept) * 1e9 AS money, "
        "count() OVER (PARTITION BY model, flops_per_token, precision, gpus) AS alike "
        "FROM jobs JOIN (SELECT job_id, sum(tokens * kept_steps / steps) AS kept FROM steps "
        "GROUP BY job_id) AS s USING job_id "
        "WHERE kept > 0 AND gpu_hours > 0 AND model IS NOT NULL "
        f"AND {window.touches('start', 'end')} "
        "GROUP BY model, flops_per_token, precision, gpus, provider, gpu_model "
        "ORDER BY alike > 1 DESC, model, flops_per_token, gpus DESC, money LIMIT 100"
    )
    columns = [
        text_column("Model", "model", "prose"),
        text_column("Precision", "precision"),
        figure_column("GPUs", "gpus", "{:,}".format),
        *map(_name_column, ("provider", "gpu_model")),
        figure_column("Runs", "runs", str),
        time_column("Latest", "latest"),
        figure_column("GPU-hours", "hours", amount),
        figure_column("Cost", "money", views.money, NO_PRICE),
        Column("", lambda row: None if row["alike"] > 1 else chip("no match", "warn")),
    ]
    yield heading(
        "A billion kept tokens, with all losses",
        "Only rows with the same model, sequence length, precision and scale can be compared.",
    )
    yield table(columns, rows, "No job has a model, tokens and GPU-hours.")
