"""A finding, as a row of a table or as a card with its evidence and commands."""

import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from markupsafe import Markup

from flopledger.dashboards.blocks import Block, Command, Row
from flopledger.dashboards.markup import (
    NOTHING,
    Column,
    bullets,
    card,
    chip,
    defined,
    figure_column,
    job_link,
    joined,
    known,
    link,
    node_links,
    note,
    table,
    tag,
    when,
    with_code,
)
from flopledger.dashboards.views import Views
from flopledger.dashboards.wording import amount, counted, in_words

RANK_KINDS = (
    *("slow_rank", "pauses", "slow_link", "drift", "hang", "data_stall", "placement"),
    *("stage_imbalance", "sequence_imbalance", "expert_imbalance"),
)
# A finding is open while the attempt that it was last seen in still runs.
PRICED = """
SELECT f.*, f.cost_gpu_hours * j.price AS money,
    f.lost_gpu_hours_per_hour * j.price AS money_per_hour,
    ifNull(j.state = 'RUNNING' AND coalesce(f.end, j.end) >= j.end - INTERVAL 15 MINUTE, 0)
        AS is_open
FROM findings AS f LEFT JOIN (
    SELECT toNullable(job_id) AS job_id, state, end, cost / nullIf(gpu_hours, 0) AS price FROM jobs
) AS j ON f.job_id = j.job_id
"""
_COMMAND = re.compile(r"`((?:sbatch '?--exclude=|scontrol update |kubectl cordon )[^`]+)`")
_GRADES = ((0.8, "strong"), (0.5, "fair"), (0, "weak"))
_MAX_GPUS_NAMED = 4


def findings_of(views: Views, job_id: str) -> list[Row]:
    return views.rows(
        f"SELECT * FROM ({PRICED}) WHERE job_id = %(job)s "
        "ORDER BY is_open DESC, cost_gpu_hours DESC NULLS LAST, summary",
        job=job_id,
    )


def findings_table(views: Views, findings: Sequence[Row], empty: str, *, jobs: bool) -> Markup:
    columns = [
        Column("Finding", _name),
        *[Column("Job", lambda row: job_link(row["job_id"]))] * jobs,
        Column("What was found", lambda row: row["summary"], "prose"),
        Column(
            "Suspect", lambda row: node_links(row["hosts"][:2]) + " …" * (len(row["hosts"]) > 2)
        ),
        Column("GPU-hours lost", _hours_lost, "number"),
    ]
    if any(row["money"] is not None for row in findings):
        columns.append(figure_column("Cost", "money", views.money))
    return table(columns, findings, empty)


def _hours_lost(finding: Row) -> object:
    if finding["kind"] == "hang" and finding["attempt"] is not None:
        return defined("in its fault", "They are in the price of the GPU fault that set it off.")
    return known(finding["cost_gpu_hours"], amount, "No input shows what it cost.")


def _name(finding: Row) -> Markup:
    name = in_words(finding["kind"])
    if finding["job_id"] is None:
        target = link(name, "nodes", node=next(iter(finding["hosts"]), None))
    else:
        page = "stragglers" if finding["kind"] in RANK_KINDS else "job"
        target = link(name, page, job=finding["job_id"])
    return joined([target, chip("open", "bad") if finding["is_open"] else None], " ")


def finding_cards(
    views: Views, findings: Sequence[Row], offered: Iterable[Command] = ()
) -> Iterator[Block]:
    """A command is offered once."""
    seen = set(offered)
    for finding in findings:
        yield _card(views, finding)
        yield from (command for command in commands_in(finding["action"]) if command not in seen)
        seen.update(commands_in(finding["action"]))


def _card(views: Views, finding: Row) -> Markup:
    grade = next(word for least, word in _GRADES if finding["confidence"] >= least)
    gpus = finding["gpus"] if len(finding["gpus"]) <= _MAX_GPUS_NAMED else ()
    about = (
        chip(in_words(finding["kind"]), "bad" if finding["is_open"] else "warn"),
        node_links(finding["hosts"]),
        *gpus,
        finding["start"] and f"from {when(finding['start'])}",
        price_of(views, finding),
        defined("Confidence") + f": {grade}",
        defined("id", "`flopledger report --finding ID` writes a ticket for the provider.")
        + f"\u00a0{finding['finding_id']}",
    )
    return card(
        tag("p", finding["summary"], css="fl-lead"),
        note(joined(about, " · ")),
        bullets(finding["evidence"]),
        tag("p", tag("b", "What to do. "), with_code(finding["action"])),
        tone="bad" if finding["is_open"] else "warn",
    )


def price_of(views: Views, finding: Row) -> str | None:
    if (gpu_hours := finding["cost_gpu_hours"]) is None:
        return None
    money = "" if finding["money"] is None else f" ({views.money(finding['money'])})"
    return f"{amount(gpu_hours)} GPU-hours lost{money}"


def commands_in(action: str) -> Iterator[Command]:
    """A name in the text around them could imitate one, but must get no word past the shell."""
    for text in dict.fromkeys(_COMMAND.findall(action)):
        with suppress(ValueError):
            if shlex.join(shlex.split(text)) == text:
                yield Command(text)


def more_findings(shown: int, total: int) -> Markup:
    if total <= shown:
        return NOTHING
    return note(f"The costliest {shown} of {counted(total, 'finding')}.")
