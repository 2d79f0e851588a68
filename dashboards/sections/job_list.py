"""Jobs to search, filter and sort."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from flopledger.dashboards.blocks import Block, Row
from flopledger.dashboards.markup import (
    Column,
    address,
    chip,
    figure_column,
    job_link,
    joined,
    legend,
    link,
    note,
    share_bar,
    state_chip,
    table,
    text_column,
    time_column,
)
from flopledger.dashboards.palette import entry_colours
from flopledger.dashboards.sections.common import NO_EVIDENCE, NO_PRICE, NO_SIZE
from flopledger.dashboards.views import Views
from flopledger.dashboards.window import Window
from flopledger.dashboards.wording import amount, counted, percent

SORTS = {
    "Job": "job_id",
    "Start (UTC)": "start",
    "GPUs": "gpus",
    "GPU-hours": "gpu_hours",
    "Lost GPU-hours": "lost",
    "Goodput": "goodput",
    "MFU": "mfu",
    "Cost": "cost",
}
_PAGE_ROWS = 40
_SEARCHED = "job_id, user, team, cluster, provider, gpu_model, model"


@dataclass(frozen=True)
class Selection:
    """Each field is a parameter of the page's link."""

    search: str | None = None
    state: str | None = None
    team: str | None = None
    sort: str | None = None
    """A value of SORTS, after a minus for the largest first."""
    page: int = 1


def job_list(
    views: Views, chosen: Selection, window: Window, *, has_pages: bool = True
) -> Iterator[Block]:
    rows = _read(views, chosen, window)

    def at(other: Selection) -> dict[str, object]:
        return asdict(other) | window.parameters | {"page": other.page if other.page > 1 else None}

    def sortable(column: Column) -> Column:
        if not (key := SORTS.get(column.title)):
            return column
        mark = {key: " ▲", f"-{key}": " ▼"}.get(chosen.sort or "", "")
        other = replace(chosen, sort=key if chosen.sort == f"-{key}" else f"-{key}", page=1)
        return replace(column, sort_address=address("jobs", **at(other)), sort_mark=mark)

    columns = [
        Column("Job", lambda row: job_link(row["job_id"])),
        Column("State", _state),
        *[text_column("Team", "team")] * any(row["team"] for row in rows),
        time_column("Start", "start"),
        figure_column("GPUs", "gpus", "{:,}".format, "No input gives its GPUs: pass --gpus."),
        figure_column("GPU-hours", "gpu_hours", amount, NO_SIZE),
        Column("Ledger", lambda row: share_bar(row["ledger"])),
        figure_column("Lost GPU-hours", "lost", amount, NO_EVIDENCE),
        figure_column("Goodput", "goodput", percent, NO_EVIDENCE),
        figure_column("MFU", "mfu", percent, "Its page says what is missing."),
        *[figure_column("Cost", "cost", views.money, NO_PRICE)] * any(row["cost"] for row in rows),
    ]
    used = {entry for row in rows for entry in row["ledger"]}
    yield legend(entry_colours(used))
    yield table(list(map(sortable, columns)), rows, "No job matches.")
    if rows:
        first, total = (chosen.page - 1) * _PAGE_ROWS, rows[0]["total"]
        turns = (("previous", -1, first > 0), ("next", 1, first + len(rows) < total))
        links = (
            link(text, "jobs", **at(replace(chosen, page=chosen.page + by)))
            for text, by, exists in turns
            if exists and has_pages
        )
        shown = f"{first + 1:,} to {first + len(rows):,} of {counted(total, 'job')}"
        yield note(joined([shown, *links], " · "))


def _state(job: Row) -> object:
    return chip("stalled", "bad") if job["stalled_since"] else state_chip(job["state"])


def _read(views: Views, chosen: Selection, window: Window) -> list[Row]:
    key = (chosen.sort or "").removeprefix("-")
    order = "ifNull(state = 'RUNNING', 0) DESC, lost DESC NULLS LAST, gpu_hours DESC"
    if key in SORTS.values():
        order = f"{key} {'ASC' if chosen.sort == key else 'DESC'}"
    conditions = [window.touches("start", "end")]
    conditions += [f"{name} = %({name})s" for name in ("state", "team") if getattr(chosen, name)]
    if chosen.search:
        conditions.append(
            "arrayExists(t -> ifNull(positionCaseInsensitiveUTF8(t, %(search)s), 0) > 0, "
            f"[{_SEARCHED}])"
        )
    rows = views.rows(
        "SELECT job_id, state, stalled_since, team, start, gpus, gpu_hours, goodput, mfu, cost, "
        "gpu_hours * coverage * (1 - goodput) AS lost, count() OVER () AS total FROM jobs "
        f"WHERE {' AND '.join(conditions)} ORDER BY {order} NULLS LAST, job_id "
        f"LIMIT {_PAGE_ROWS} OFFSET {(chosen.page - 1) * _PAGE_ROWS}",
        **asdict(chosen),
    )
    ledgers: dict[str, dict[str, float]] = {row["job_id"]: {} for row in rows}
    sums = (
        "SELECT job_id, entry, sum(gpu_seconds) AS s FROM ledger "
        "WHERE job_id IN %(jobs)s GROUP BY job_id, entry"
    )
    for entry in views.rows(sums, jobs=tuple(ledgers)) if rows else ():
        ledgers[entry["job_id"]][entry["entry"]] = entry["s"]
    return [row | {"ledger": ledgers[row["job_id"]]} for row in rows]
