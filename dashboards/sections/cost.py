"""What the hours cost, and who used them."""

from collections.abc import Iterator

from flopledger.core.results import Entry
from flopledger.dashboards.blocks import Block, Columns, Download
from flopledger.dashboards.markup import (
    Column,
    chip,
    figure_column,
    heading,
    job_link,
    legend,
    share_bar,
    table,
    text_column,
    time_column,
)
from flopledger.dashboards.palette import entry_colours
from flopledger.dashboards.sections.common import (
    MAX_EXPORTED_ROWS,
    MAX_SHOWN_ROWS,
    NO_EVIDENCE,
    NO_PRICE,
    label_column,
    rest_is_in_csv,
)
from flopledger.dashboards.sections.fleet import (
    SUMS,
    mixed_currencies,
)
from flopledger.dashboards.sections.job import whose_loss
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


def spend(views: Views, by: str, window: Window) -> Iterator[Block]:
    keys = GROUPINGS[by]
    rows = views.rows(
        f"SELECT {', '.join(keys)}, {SUMS} FROM fleet_daily WHERE {window.has_day()} "
        f"GROUP BY {', '.join(keys)} ORDER BY money DESC NULLS LAST, hours DESC "
        f"LIMIT {MAX_EXPORTED_ROWS}"
    )
    for row in rows:
        if row["all_goodput"] is None:
            row |= {"lost_money": None, "idle": None}
    no_price = f"{NO_PRICE} It also needs evidence of what the GPUs did."
    columns = [
        *map(label_column, keys),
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
    ]
    if any(row["kwh"] for row in rows):
        no_power = "Power was not sampled."
        columns.append(figure_column("Energy", "kwh", lambda kwh: f"{amount(kwh)} kWh", no_power))
    unpriced = sum(row["hours"] - row["priced"] for row in rows)
    gap = unpriced > 0.001 and f" {amount(unpriced)} GPU-hours have no price, and are in no cost."
    yield mixed_currencies(views) + heading(
        f"By {by}",
        f"UTC days, each hour at the price of its time.{gap or ''} {rest_is_in_csv(rows) or ''}",
    )
    yield legend(entry_colours({entry for entry in Entry if any(row[entry] for row in rows)}))
    yield table(columns, rows[:MAX_SHOWN_ROWS], "No job held GPUs in this range.")
    exported = [
        {k: r[k] for k in keys} | {new: r[old] for old, new in _EXPORTED.items()} for r in rows
    ]
    yield Download("Download CSV", "cost.csv", csv_of(exported))
    yield _losses(views, window)


def _losses(views: Views, window: Window) -> Block:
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
    return Columns(
        [[whose_loss(views, parties)], [heading("Largest losses") + table(largest, events)]]
    )


def like_for_like(views: Views, window: Window) -> Iterator[Block]:
    rows = views.rows(
        f"""SELECT model, precision, gpus, provider, gpu_type AS gpu_model, count() AS runs,
            max(start) AS latest, sum(gpu_hours) / sum(kept) * 1e9 AS hours,
            if(count(cost) = runs, sum(cost), NULL) / sum(kept) * 1e9 AS money,
            count() OVER (PARTITION BY model, flops_per_token, precision, gpus) AS alike
        FROM jobs JOIN (
            SELECT job_id, sum(tokens * kept_steps / steps) AS kept FROM steps GROUP BY job_id
        ) AS s USING job_id
        WHERE kept > 0 AND gpu_hours > 0 AND model IS NOT NULL
            AND {window.touches("start", "end")}
        GROUP BY model, flops_per_token, precision, gpus, provider, gpu_model
        ORDER BY alike > 1 DESC, model, flops_per_token, gpus DESC, money LIMIT 100"""
    )
    columns = [
        text_column("Model", "model", "prose"),
        text_column("Precision", "precision"),
        figure_column("GPUs", "gpus", "{:,}".format),
        *map(label_column, ("provider", "gpu_model")),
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
