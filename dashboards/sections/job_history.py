"""A job over time: its attempts, its steps and its GPUs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from flopledger.core.durations import duration
from flopledger.dashboards.blocks import Block, Columns, Row
from flopledger.dashboards.charts.ledger import timeline
from flopledger.dashboards.charts.series import MARK_COLOURS, line
from flopledger.dashboards.markup import (
    Column,
    figure_column,
    heading,
    legend,
    note,
    state_chip,
    table,
    tag,
    text_column,
    time_column,
)
from flopledger.dashboards.palette import ENTRY_COLOURS, GREEN, PINK
from flopledger.dashboards.views import Views
from flopledger.dashboards.window import Window
from flopledger.dashboards.wording import amount, counted

_MAX_ATTEMPTS = 30
_POINTS = 400
_SLICES = 300
_METRICS = {
    "util": ("Utilisation", ".1~%"),
    "tensor_active": ("Tensor activity", ".1~%"),
    "power_w": ("Power (W)", ",~r"),
    "sm_clock_mhz": ("SM clock (MHz)", ",~r"),
    "gpu_temp_c": ("Temperature (°C)", ",~r"),
}
_ATTEMPTS = """
SELECT a.*, l.starting * 3600 / nullIf(a.gpus, 0) AS startup_s,
    if(n.attempt > 0, l.dying + n.starting, NULL) AS restart_gpu_hours,
    if(n.attempt > 0, l.dying_cost + n.starting_cost, NULL) AS restart_cost
FROM (SELECT * EXCEPT hosts FROM attempts WHERE job_id = %(job)s) AS a
LEFT JOIN parts AS l ON a.attempt = l.attempt
LEFT JOIN parts AS n ON a.attempt + 1 = n.attempt
"""
_PARTS = """
WITH parts AS (
    SELECT attempt,
        sum(gpu_seconds * (entry IN ('startup', 'restore') AS is_start)) / 3600 AS starting,
        sum(gpu_seconds * (entry IN ('stall', 'lost_work') AS is_end)) / 3600 AS dying,
        sum(cost * is_start) AS starting_cost, sum(cost * is_end) AS dying_cost
    FROM ledger WHERE job_id = %(job)s GROUP BY attempt
)
"""


def attempts(views: Views, job: Row, window: Window) -> Iterator[Block]:
    rows = views.rows(
        f"{_PARTS} SELECT * FROM ({_ATTEMPTS}) WHERE {window.touches('start', 'end')} "
        f"ORDER BY `a.attempt` DESC LIMIT {_MAX_ATTEMPTS}",
        job=job["job_id"],
    )[::-1]
    if not rows:
        return
    is_cut = len(rows) == _MAX_ATTEMPTS < job["attempts"]
    yield heading("Attempts", is_cut and f"The table has the last {_MAX_ATTEMPTS} in the range.")
    if periods := _periods(views, job, window):
        yield timeline(periods, len(rows))
    columns = [
        text_column("#", "a.attempt"),
        time_column("Start", "start"),
        figure_column("GPUs", "gpus", "{:,}".format),
        Column("State", lambda row: state_chip(row["state"])),
        Column("Cause", _cause),
        text_column("Charged to", "charged_to"),
        figure_column("Queue", "queue_s", duration),
        figure_column("Start-up", "startup_s", duration),
        figure_column("Noticed after", "detection_s", duration),
        figure_column("Steps redone", "repeated_steps", "{:,}".format),
        Column("Restart cost", lambda row: _restart_cost(views, row), "number"),
    ]
    yield table(columns, rows)


def _cause(attempt: Row) -> object:
    cause = (attempt["cause"] or "").replace("_", " ")
    return tag("abbr", cause, title=attempt["cause_detail"]) if attempt["cause_detail"] else cause


def _restart_cost(views: Views, attempt: Row) -> str | None:
    if (gpu_hours := attempt["restart_gpu_hours"]) is None:
        return None
    money = "" if attempt["restart_cost"] is None else f" · {views.money(attempt['restart_cost'])}"
    return f"{amount(gpu_hours)} GPU-h{money}"


def span_of(job: Row, window: Window) -> tuple[datetime, ...]:
    if not (job["start"] and job["end"]):
        return ()
    start, end = (
        max(job["start"], window.start or job["start"]),
        min(job["end"], window.end or job["end"]),
    )
    return (start, end) if start < end else ()


def _periods(views: Views, job: Row, window: Window) -> list[Row]:
    """The range in thin slices, each with the entries of its attempt stacked in it."""
    if not (span := span_of(job, window)):
        return []
    first_s, slice_s = span[0].timestamp(), (span[1] - span[0]).total_seconds() / _SLICES
    rows = views.rows(
        f"WITH (toFloat64(assumeNotNull(start)) - {first_s}) / {slice_s} AS a, "
        f"(toFloat64(assumeNotNull(end)) - {first_s}) / {slice_s} AS b "
        "SELECT attempt, n, entry, "
        "sum(gpu_seconds * (least(b, n + 1.0) - greatest(a, n * 1.0)) / (b - a)) AS s "
        "FROM ledger_periods ARRAY JOIN "
        f"range(toInt64(greatest(floor(a), 0)), toInt64(least(ceil(b), {_SLICES}))) AS n "
        "WHERE job_id = %(job)s AND end > start GROUP BY attempt, n, entry HAVING s > 0",
        job=job["job_id"],
    )
    slices: dict[tuple[int, int], dict[str, float]] = defaultdict(dict)
    for row in rows:
        slices[row["attempt"], row["n"]][row["entry"]] = row["s"]
    periods: list[Row] = []
    growing: dict[tuple[object, ...], Row] = {}
    for (attempt, n), seconds in sorted(slices.items()):
        start, end = (datetime.fromtimestamp(first_s + k * slice_s, UTC) for k in (n, n + 1))
        low = 0.0
        for entry in (entry for entry in ENTRY_COLOURS if entry in seconds):
            high = low + seconds[entry] / sum(seconds.values())
            shape = {
                "attempt": attempt,
                "entry": str(entry),
                "low": round(low, 2),
                "high": round(high, 2),
            }
            # Equal neighbours are drawn as one, or seams would show between them.
            if (period := growing.pop((*shape.values(), n), None)) is None:
                periods.append(period := shape | {"start": start})
            period["end"] = end
            growing[*shape.values(), n + 1] = period
            low = high
    return periods


def progress(views: Views, job: Row, findings: Sequence[Row], window: Window) -> Iterator[Block]:
    rows = _steps(views, job, window)
    if not rows:
        return
    marks, span = _marks(views, job, findings), span_of(job, window)
    yield heading("Steps", f"{counted(job['steps'] or 0, 'step')} run. Long runs show medians.")
    if used := {mark["kind"] for mark in marks}:
        yield legend({kind: colour for kind, colour in MARK_COLOURS.items() if kind in used})

    def drawn(field: str, title: str, form: str, absent: str, **style: str) -> list[Block]:
        if not (known := [row for row in rows if row[field] is not None]):
            return [note(absent)]
        return [line(known, field, title, form, marks=marks, span=span, height=200, **style)]

    yield from drawn("step_s", "Step time (s)", ",~r", "No input gives the time of a step.")
    yield Columns(
        [
            drawn("mfu", "MFU", ".1~%", "There is no MFU for each step.", colour=GREEN),
            drawn("loss", "Loss", ",~r", "No input gives the loss.", colour=PINK),
        ]
    )


def _steps(views: Views, job: Row, window: Window) -> list[Row]:
    # The job's own MFU is scaled, since not every GPU that it holds need train.
    mfu_per_rate = (
        job["mfu"] / job["tokens_per_s"]
        if job["mfu_source"] == "steps" and job["tokens_per_s"]
        else None
    )
    return views.rows(
        f"""SELECT attempt AS run, if(min(is_dated), max(s.time), NULL) AS time,
            max(s.step) AS step, medianExact(s.step_s) AS step_s,
            medianExact(tokens / steps / nullIf(s.step_s, 0) * %(mfu_per_rate)s * usual_gpus / gpus)
                AS median_mfu,
            if(isFinite(median_mfu), median_mfu, NULL) AS mfu,
            avg(if(isFinite(s.loss), s.loss, NULL)) AS loss
        FROM (
            SELECT *, min(time IS NOT NULL) OVER () AS is_dated, ifNull(a.held, 1) AS gpus,
                sum(gpus * steps * step_s) OVER () / sum(steps * step_s) OVER () AS usual_gpus,
                intDiv((row_number() OVER (ORDER BY attempt, time, step) - 1) * {_POINTS},
                    count() OVER ()) AS part
            FROM steps LEFT JOIN (
                SELECT attempt, gpus AS held FROM attempts WHERE job_id = %(job)s
            ) AS a USING attempt
            WHERE job_id = %(job)s AND ifNull(pace, '') != 'warm_up'
        ) AS s WHERE {window.holds("s.time")} GROUP BY attempt, part ORDER BY attempt, part""",
        job=job["job_id"],
        mfu_per_rate=mfu_per_rate or float("nan"),
    )


def _marks(views: Views, job: Row, findings: Sequence[Row]) -> list[Row]:
    starts = views.rows(
        "SELECT attempt, start, length(arrayFilter(h -> NOT has(before, h), hosts)) AS swapped "
        "FROM ("
        "SELECT attempt, start, hosts, lagInFrame(hosts) OVER (ORDER BY attempt) AS before "
        "FROM attempts WHERE job_id = %(job)s) WHERE attempt > 1 AND start IS NOT NULL LIMIT 200",
        job=job["job_id"],
    )
    marks = [
        {
            "time": row["start"],
            "kind": "restart",
            "text": f"Attempt {row['attempt']} starts"
            + f", with {counted(row['swapped'], 'other node')}" * bool(row["swapped"]),
        }
        for row in starts
    ]
    return marks + [
        {
            "time": finding["start"],
            "kind": "fault" if finding["kind"] in ("gpu_fault", "hang") else "finding",
            "text": finding["summary"],
        }
        for finding in findings
        if finding["start"]
    ]


def gpu_metrics(views: Views, job: Row, window: Window) -> Iterator[Block]:
    rows = views.rows(
        "SELECT metric, time, attempt AS run, low, mean, high FROM job_metrics "
        f"WHERE job_id = %(job)s AND {window.holds('time')} ORDER BY time",
        job=job["job_id"],
    )
    if not rows:
        yield heading(
            "GPUs", "No GPU counters were sampled" + (" in this range." if window else ".")
        )
        return
    yield heading("GPUs", "The mean over the job's GPUs, in a band from the lowest to the highest.")
    charts: list[list[Block]] = [
        [line(own, "mean", title, form, height=170)]
        for metric, (title, form) in _METRICS.items()
        if (own := [row for row in rows if row["metric"] == metric])
    ]
    for at in range(0, len(charts), 3):
        yield Columns([*charts[at : at + 3], [], []][:3])
