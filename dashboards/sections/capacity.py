"""The hours that were paid for, how many of them jobs held, and how long jobs waited."""

from collections.abc import Iterator

from flopledger.core.durations import duration
from flopledger.dashboards.blocks import Block
from flopledger.dashboards.markup import (
    Column,
    figure_column,
    heading,
    legend,
    share_bar,
    table,
    text_column,
)
from flopledger.dashboards.palette import BLUE, GREY, RED, SKY
from flopledger.dashboards.sections.fleet import (
    DAYS,
    SUMS,
    as_of,
    paid_to_productive,
)
from flopledger.dashboards.views import Views
from flopledger.dashboards.window import Window
from flopledger.dashboards.wording import amount

_PAID_COLOURS = {"allocated": BLUE, "free": SKY, "down": RED, "unobserved": GREY}


def capacity(views: Views, window: Window) -> Iterator[Block]:
    if (total := views.one(f"SELECT {SUMS} FROM {DAYS} WHERE {window.has_day()}"))["hours"]:
        yield from paid_to_productive(views, window, total)
    days = views.capacity
    parts = ("paid", "on_demand", *_PAID_COLOURS)
    sums = ", ".join(f"sumIf({part}_gpu_hours, n = 1) AS {part}" for part in parts)
    # The 95th percentile counts the hours between, in which nothing was held, too.
    pools = views.rows(
        f"""WITH toDateTime(day, 'UTC') + (n - 1) * 3600 AS hour, allocated_by_hour[n] AS held,
            held > 0 AND {window.holds("hour")} AS is_held
        SELECT * FROM (
            SELECT pool, {sums}, sumIf(paid_cost, n = 1) AS money,
                if(max(is_held), arrayReduce('quantileExact(0.95)', arrayResize(
                    groupArrayIf(held, is_held),
                    dateDiff('hour', minIf(hour, is_held), maxIf(hour, is_held)) + 1
                )), NULL) AS p95
            FROM {days.source} AS days ARRAY JOIN range(1, 25) AS n
            WHERE {window.has_day()} GROUP BY pool
        ) AS c LEFT JOIN (
            SELECT pool, sumIf(gpus,
                ifNull(toFloat64(start), 0) < (least({window.seconds[1]}, toFloat64(now())) AS at)
                AND ifNull(toFloat64(end), inf) >= at) AS owned
            FROM contracts GROUP BY pool
        ) AS o USING pool ORDER BY paid DESC"""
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
    yield _queue_waits(views, window)


def _queue_waits(views: Views, window: Window) -> Block:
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
    return heading("Queue wait by job size") + table(
        columns, waits, "No input has times of submission."
    )
