"""One job: the verdict first, then what it rests on."""

from collections.abc import Iterator
from datetime import datetime

from markupsafe import Markup

from flopledger.core.durations import duration
from flopledger.core.errors import InputError
from flopledger.core.results import Entry
from flopledger.dashboards.blocks import Block, Columns, Row
from flopledger.dashboards.charts.ledger import waterfall
from flopledger.dashboards.markup import (
    Column,
    bullets,
    card,
    chip,
    facts,
    heading,
    joined,
    link,
    note,
    share_bar,
    state_chip,
    swatch,
    table,
    tag,
    tile,
    tiles,
    title,
    when,
    with_code,
)
from flopledger.dashboards.palette import PARTY_COLOURS
from flopledger.dashboards.sections.common import NO_EVIDENCE, NO_PRICE, NO_SIZE
from flopledger.dashboards.sections.findings import (
    RANK_KINDS,
    commands_in,
    finding_cards,
    findings_of,
    more_findings,
)
from flopledger.dashboards.sections.job_history import attempts, gpu_metrics, progress
from flopledger.dashboards.text.calculation import against_peak, flops_rule
from flopledger.dashboards.views import Views
from flopledger.dashboards.window import Window
from flopledger.dashboards.wording import amount, counted, percent

_MAX_FINDINGS = 6
_MAX_INPUTS = 5


def read_job(views: Views, job_id: str) -> Row:
    if not (job := views.one("SELECT * FROM jobs WHERE job_id = %(job)s", job=job_id)):
        raise InputError(f"the store has no job {job_id!r}")
    return job


def job_title(job: Row, lead: str = "Job") -> Markup:
    about = (
        job["gpus"] is not None and f"{job['gpus']:,} × {job['gpu_model'] or 'GPU'}",
        counted(job["attempts"], "attempt"),
        *(job[name] and f"{name} {job[name]}" for name in ("user", "team", "cluster", "provider")),
        job["start"] and f"{when(job['start'], zone=False)} to {when(job['end'] or job['start'])}",
        lead != "Job" and link("the whole job", "job", job=job["job_id"]),
    )
    since = job["stalled_since"]
    return title(
        f"{lead} {job['job_id']}",
        state_chip(job["state"]) if job["state"] else None,
        since and chip(f"stalled since {when(since)}", "bad"),
        below=joined(filter(None, about), " · "),
    )


def verdict(views: Views, job: Row, *, links_to_ranks: bool = True) -> Iterator[Block]:
    findings = findings_of(views, job["job_id"])
    is_urgent = job["stalled_since"] or any(finding["is_open"] for finding in findings)
    has_ranks = job["ranks"] or any(finding["kind"] in RANK_KINDS for finding in findings)
    yield job_title(job)
    yield card(
        tag("p", job["verdict"], css="fl-lead"),
        tag("p", tag("b", "Next step. "), with_code(job["next_step"])),
        tag("p", link("See the ranks", "stragglers", job=job["job_id"]))
        if has_ranks and links_to_ranks
        else None,
        tone="bad" if is_urgent else "warn" if findings else "good" if job["goodput"] else "",
    )
    yield from commands_in(job["next_step"])
    yield _headline(views, job)


def _headline(views: Views, job: Row) -> Markup:
    mfu, goodput, tokens, cost = (job[k] for k in ("mfu", "goodput", "tokens_per_s", "cost"))
    is_estimate = job["mfu_source"] == "counters"
    return tiles(
        tile(
            "Goodput",
            None if goodput is None else percent(goodput),
            f"from {job['goodput_source']}, coverage {percent(job['coverage'])}",
            reason=NO_EVIDENCE,
        ),
        tile(
            "MFU",
            None if mfu is None else "about " * is_estimate + percent(mfu),
            "from tensor activity"
            if is_estimate
            else f"{amount(job['tflops_per_gpu'])} TFLOP/s a GPU",
            reason=_why_no_mfu(job),
        ),
        tile(
            "Tokens/s",
            tokens and f"{tokens:,.0f}",
            job["median_step_s"] and f"median step {duration(job['median_step_s'])}",
            reason="No input gives the tokens of a step.",
        ),
        tile(
            "GPU-hours",
            None if job["gpu_hours"] is None else amount(job["gpu_hours"]),
            job["energy_kwh"] and f"{amount(job['energy_kwh'])} kWh",
            reason=NO_SIZE,
        ),
        tile(
            "Cost", None if cost is None else views.money(cost), _price(views, job), reason=NO_PRICE
        ),
        _finish(job) if job["state"] == "RUNNING" or job["remaining_s"] else None,
    )


def _price(views: Views, job: Row) -> str | None:
    if not (job["cost"] and job["gpu_hours"]):
        return None
    return f"{views.money(job['cost'] / job['gpu_hours'])} a GPU-hour"


def _why_no_mfu(job: Row) -> str:
    if not job["steps"]:
        return "No input has steps or tensor activity."
    if job["flops_per_token"] is None:
        return "The model's FLOPs are unknown: pass --model, or see the notes."
    if job["peak_tflops"] is None:
        return "The GPU is unknown: pass --gpu."
    return "The tokens, time or GPUs of a step are unknown: see the notes."


def _finish(job: Row) -> Markup:
    left_s, end = job["remaining_s"], job["expected_end"]
    reason = (
        "It has made no recent progress." if job["target_step"] else "No input gives its last step."
    )
    at = when(end) if isinstance(end, datetime) else "once resumed"
    detail = f"{at}, step {job['target_step'] or 0:,}"
    return tile(
        "Finish", None if left_s is None else f"in {duration(left_s)}", detail, reason=reason
    )


def details(views: Views, job: Row, window: Window) -> Iterator[Block]:
    findings = findings_of(views, job["job_id"])
    yield from _ledger(views, job, window)
    yield from attempts(views, job, window)
    yield from progress(views, job, findings, window)
    if findings:
        yield heading("Findings") + more_findings(_MAX_FINDINGS, len(findings))
    yield from finding_cards(views, findings[:_MAX_FINDINGS], commands_in(job["next_step"]))
    yield from gpu_metrics(views, job, window)
    yield Columns([[_how_counted(job)], [_inputs(job)]])


def _ledger(views: Views, job: Row, window: Window) -> Iterator[Block]:
    first_s, last_s = window.seconds
    inside = f"least(toFloat64(end), {last_s}) - greatest(toFloat64(start), {first_s})"
    share = f"greatest({inside}, 0) / (toFloat64(end) - toFloat64(start))" if window else "1"
    rows = views.rows(
        f"SELECT entry, charged_to, sum(gpu_seconds * ({share} AS share)) / 3600 AS hours, "
        "sum(cost * share) AS money FROM ledger_periods WHERE job_id = %(job)s "
        "GROUP BY entry, charged_to HAVING hours > 0",
        job=job["job_id"],
    )
    if not rows:
        why = "It held no GPUs in this range." if window else "Its GPU-hours are unknown."
        yield heading("Where the hours went", why)
        return
    entries: dict[str, float] = {}
    for row in rows:
        entries[row["entry"]] = entries.get(row["entry"], 0) + row["hours"]
    seen = sum(entries.values()) - entries.get(Entry.UNKNOWN, 0)
    goodput = percent(entries.get(Entry.PRODUCTIVE, 0) / seen if seen else None)
    lost = [row for row in rows if row["entry"] not in (Entry.PRODUCTIVE, Entry.UNKNOWN)]
    above = heading("Where the hours went", window and f"In this range, goodput is {goodput}.")
    yield Columns([[above, waterfall(entries)], [whose_loss(views, lost)]], (3, 2))


def whose_loss(views: Views, lost: list[Row]) -> Markup:
    """Each row has `charged_to`, `hours` and `money`."""
    parties: list[Row] = []
    for party in PARTY_COLOURS:
        if own := [row for row in lost if (row["charged_to"] or "unknown") == party]:
            costs = [row["money"] for row in own]
            money = None if None in costs else sum(costs)
            parties.append({"party": party, "hours": sum(r["hours"] for r in own), "money": money})
    columns = [
        Column("Charged to", lambda row: swatch(PARTY_COLOURS[row["party"]]) + row["party"]),
        Column("Lost GPU-hours", lambda row: amount(row["hours"]), "number"),
    ]
    if any(row["money"] is not None for row in parties):
        columns.append(Column("Money lost", lambda row: views.money(row["money"]), "number"))
    bar = share_bar({row["party"]: row["hours"] for row in parties}, PARTY_COLOURS)
    return heading("Whose loss") + table(columns, parties, "No loss is known.") + bar


def _how_counted(job: Row) -> Markup:
    has_rate = job["tflops_per_gpu"] is not None
    theirs = (
        job["trainer_mfu"] and f"MFU {percent(job['trainer_mfu'])}.",
        job["trainer_tflops_per_gpu"] and f"{job['trainer_tflops_per_gpu']:,.1f} TFLOP/s a GPU.",
        job["trainer_difference"],
    )
    return heading("How MFU was counted") + facts(
        [
            ("Formula", "FLOPs a token × tokens/s ÷ GPUs ÷ dense peak"),
            ("MFU", against_peak(job) if has_rate else f"None from steps. {_why_no_mfu(job)}"),
            ("FLOPs", job["flops_per_token"] and flops_rule(job)),
            ("Peak from", job["peak_source"]),
            ("Over the whole bill", job["effective_mfu"] and percent(job["effective_mfu"])),
            ("With recomputation", job["hfu"] and percent(job["hfu"])),
            ("From tensor activity", job["counter_mfu"] and f"about {percent(job['counter_mfu'])}"),
            ("The trainer says", joined(filter(None, theirs), " ")),
        ]
    )


def _inputs(job: Row) -> Markup:
    names = [path.rpartition("/")[2] or path for path in job["inputs"]]
    more = f" and {len(names) - _MAX_INPUTS:,} more" * (len(names) > _MAX_INPUTS)
    wanted = (f"Would help: {text}" for text in job["missing_inputs"])
    return (
        heading("Notes and inputs")
        + bullets(map(with_code, [*job["notes"], *wanted]))
        + note(f"Read from {', '.join(names[:_MAX_INPUTS])}{more}.")
    )
