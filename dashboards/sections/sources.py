"""What `doctor` says."""

from collections.abc import Iterator

from markupsafe import Markup

from flopledger.dashboards.blocks import Block, Command, Row
from flopledger.dashboards.markup import (
    Column,
    card,
    chip,
    figure_column,
    heading,
    joined,
    link,
    note,
    table,
    tag,
    text_column,
    time_column,
    with_code,
)
from flopledger.dashboards.text.checkup import age, disk_sentence, last_heard
from flopledger.dashboards.views import Views

_TONES = {"arriving": "good", "imported": "info", "stale": "bad"}
_MAX_INPUTS = 30


def freshness(checkup: Row) -> Markup:
    def one(source: Row) -> Markup:
        since = "none" if source["age_s"] is None else f"{age(source['age_s'])} ago"
        status = "stale" if source["stale_hosts"] else source["status"]
        return chip(
            f"{source['name']}: {'stale, ' * (status == 'stale')}{since}", _TONES.get(status, "")
        )

    return note(link("Sources", "sources"), " ", *map(one, checkup["sources"]))


def first_steps() -> Iterator[Block]:
    lead = tag("p", "The store is empty.", css="fl-lead")
    yield card(lead, tag("p", "Import the files of a run, or connect a source below."), tone="info")
    yield Command("flopledger import FOLDER")


def sources(views: Views, checkup: Row) -> Iterator[Block]:
    columns = [
        text_column("Source", "name"),
        Column("Status", lambda row: chip(row["status"], _TONES.get(row["status"], ""))),
        Column("Last heard", last_heard),
        text_column("What it adds", "adds", "prose"),
        Column("Next step", _next_step, "prose"),
    ]
    yield table(columns, checkup["sources"])
    yield note(disk_sentence(checkup["disk"]))
    columns = [
        text_column("Cause", "cause"),
        figure_column("Records", "records", "{:,}".format),
        text_column("Such as", "example", "prose"),
    ]
    yield heading("Left out in the last day") + table(columns, checkup["rejections"], "Nothing.")
    inputs = views.rows(
        "SELECT * FROM inputs WHERE notEmpty(warnings) ORDER BY imported DESC, path "
        f"LIMIT {_MAX_INPUTS}"
    )
    columns = [
        text_column("File", "path", "prose"),
        time_column("Imported", "imported"),
        figure_column("Skipped", "skipped", "{:,}".format),
        Column("Warnings", lambda row: joined(row["warnings"][:3], "; "), "prose"),
    ]
    yield heading("Files with warnings") + table(columns, inputs)


def _next_step(source: Row) -> object:
    if source["stale_hosts"]:
        return f"Stale on {', '.join(source['stale_hosts'])}: check the collector there."
    return with_code(source["how"]) if source["status"] in ("missing", "stale") else None
