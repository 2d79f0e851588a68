"""Which rank is slow, who only waits for it, and whether to restart."""

from collections.abc import Iterator, Sequence

from markupsafe import Markup

from flopledger.core.durations import duration
from flopledger.dashboards.blocks import Block, Row
from flopledger.dashboards.charts.ranks import heat_map
from flopledger.dashboards.markup import (
    Column,
    bullets,
    card,
    chip,
    figure_column,
    heading,
    node_links,
    note,
    table,
    tag,
    text_column,
    tile,
    tiles,
    with_code,
)
from flopledger.dashboards.sections.findings import (
    PRICED,
    RANK_KINDS,
    commands_in,
    finding_cards,
    findings_of,
    findings_table,
    more_findings,
)
from flopledger.dashboards.sections.job import job_title
from flopledger.dashboards.views import Views
from flopledger.dashboards.window import Window
from flopledger.dashboards.wording import amount, percent
from flopledger.sql.views import short_host_sql

_SHORT_HOST = short_host_sql("ifNull(host, '')")
GROUPINGS = {
    "rank": "concat(ifNull(concat('rank ', toString(rank)), "
    "concat('process ', toString(position))), "
    "ifNull(concat(' · ', nullIf(host, '')), ''))",
    "host": "nullIf(host, '')",
    "rack": "rack",
    "stage": "concat('stage ', toString(stage))",
}
MEASURES = {
    "work": ("excess", "Own work beyond that of like ranks"),
    "waiting": ("wait", "Waiting"),
}
_WHY_NONE = {
    "host": "The traces name no host.",
    "rack": "No input says which rack a host is in: import an inventory or Slurm's topology.",
    "stage": "The job shows no pipeline stages.",
}
_SINGLE_ROWS = 20
_BANDS = 12
_MAX_FINDINGS = 8
_MAX_CULPRITS = 8


def overview(views: Views) -> Iterator[Block]:
    findings = views.rows(
        f"SELECT * FROM ({PRICED}) WHERE kind IN %(kinds)s AND job_id IS NOT NULL "
        "ORDER BY is_open DESC, cost_gpu_hours DESC NULLS LAST, job_id LIMIT 40",
        kinds=RANK_KINDS,
    )
    yield findings_table(views, findings, "No rank, link or imbalance has been blamed.", jobs=True)
    shared = views.rows(
        "SELECT p.what AS what, p.name AS name, uniqExact(f.job_id) AS jobs, "
        "arraySort(groupUniqArray(f.host)) AS hosts, sum(f.share) AS gpu_hours FROM ("
        f"SELECT job_id, cost_gpu_hours / length(hosts) AS share, host, {_SHORT_HOST} AS short "
        "FROM findings ARRAY JOIN hosts AS host WHERE kind IN %(kinds)s) AS f JOIN ("
        "SELECT DISTINCT host AS short, part.1 AS what, assumeNotNull(part.2) AS name FROM places "
        "ARRAY JOIN [('host', toNullable(host)), ('rack', rack), ('switch', switch)] AS part "
        "WHERE kind != 'pod' AND part.2 IS NOT NULL) AS p ON f.short = p.short GROUP BY what, name "
        "HAVING if(what = 'host', jobs, length(hosts)) > 1 ORDER BY gpu_hours DESC, name LIMIT 15",
        kinds=RANK_KINDS,
    )
    yield heading("What suspects share", "Hosts blamed in several jobs, and places with several.")
    columns = [
        Column("Shared", lambda row: f"{row['what']} {row['name']}"),
        Column("Hosts", lambda row: node_links(row["hosts"])),
        figure_column("Jobs", "jobs", str),
        figure_column("GPU-hours lost", "gpu_hours", amount, "No input shows what it cost."),
    ]
    yield table(columns, shared, "No two suspects share a host, rack or switch.")


def suspects(views: Views, job: Row) -> Iterator[Block]:
    findings = [f for f in findings_of(views, job["job_id"]) if f["kind"] in RANK_KINDS]
    yield job_title(job, "Stragglers in job")
    if not findings:
        lead = "No rank is blamed." if job["ranks"] else "There are no traces of its collectives."
        why = job["notes"] if job["ranks"] else job["missing_inputs"]
        yield card(tag("p", lead, css="fl-lead"), bullets(map(with_code, why)))
        return
    yield _restart_or_wait(views, findings[0])
    yield from finding_cards(views, findings[:1])


def other_suspects(views: Views, job_id: str) -> Iterator[Block]:
    findings = [f for f in findings_of(views, job_id) if f["kind"] in RANK_KINDS]
    if findings[1:]:
        yield heading("Other findings") + more_findings(_MAX_FINDINGS, len(findings))
        yield from finding_cards(
            views, findings[1:_MAX_FINDINGS], commands_in(findings[0]["action"])
        )


def _restart_or_wait(views: Views, finding: Row) -> Markup:
    rate, after_s = finding["lost_gpu_hours_per_hour"], finding["restart_pays_after_s"]
    slowdown, lost = finding["slowdown"], finding["cost_gpu_hours"]
    break_even = after_s and f"a restart pays for itself after {duration(after_s)}"
    advice: str | None
    if not finding["is_open"]:
        advice, break_even = "Over", break_even or "it is no longer seen"
    elif finding["kind"] == "hang":
        advice, break_even = "Restart", "a hung job does not recover"
    else:
        advice = {True: "Restart", False: "Wait", None: None}[finding["restart_pays"]]
    no_advice = "What a restart costs is not known." if finding["hosts"] else "No host is to blame."

    def money(key: str, unit: str = "") -> str | None:
        return None if finding[key] is None else views.money(finding[key]) + unit

    return tiles(
        tile("Slowdown", slowdown and f"{slowdown:.2f}×", reason="It has no measured pace."),
        tile(
            "Lost each hour",
            rate and f"{amount(rate)} GPU-h",
            money("money_per_hour", " an hour"),
            reason="It has no measured rate.",
        ),
        tile(
            "Lost so far",
            None if lost is None else f"{amount(lost)} GPU-h",
            money("money"),
            reason="No input shows how long it lasted.",
        ),
        tile("Restart or wait", advice, break_even, reason=break_even or no_advice),
    )


def launches_of(views: Views, job_id: str) -> list[int]:
    """Those with a blamed rank first, and then the latest."""
    rows = views.rows(
        "SELECT launch FROM rank_work WHERE job_id = %(job)s GROUP BY launch "
        "ORDER BY max(is_blamed) DESC, launch DESC",
        job=job_id,
    )
    return [row["launch"] for row in rows]


def rank_map(
    views: Views, job_id: str, launch: int, by: str, measure: str, window: Window
) -> Iterator[Block]:
    """The worst each have a row. The rest share rows, which show the worst among them."""
    field, title = MEASURES[measure]
    own = f"job_id = %(job)s AND launch = %(launch)s AND {window.touches('start', 'end')}"
    cells = views.rows(
        f"""WITH cells AS (
            SELECT {GROUPINGS[by]} AS name, bucket, min(start) AS first, max(end) AS last,
                avg(work_ratio) - 1 AS beyond, avg(wait_share) AS waited, max(is_blamed) AS blamed
            FROM (SELECT * FROM rank_work WHERE {own})
            WHERE name IS NOT NULL GROUP BY name, bucket
        ), ordered AS (
            SELECT name, row_number() OVER (ORDER BY max(blamed) DESC, avg(beyond) DESC,
                name) AS place,
                count() OVER () AS total FROM cells GROUP BY name
        )
        SELECT if(total <= {_SINGLE_ROWS + _BANDS} OR place <= {_SINGLE_ROWS}, toInt64(place),
                {_SINGLE_ROWS + 1} + intDiv((place - {_SINGLE_ROWS + 1}) * {_BANDS},
                    greatest(total - {_SINGLE_ROWS}, 1))) AS row,
            bucket, min(place) AS best, max(place) AS worst, argMin(name, place) AS label,
                max(blamed) AS is_blamed,
            min(min(first)) OVER (PARTITION BY bucket) AS start,
                max(max(last)) OVER (PARTITION BY bucket) AS end,
            max(beyond) AS excess, max(waited) AS wait
        FROM cells JOIN ordered USING name GROUP BY row, bucket ORDER BY row, bucket""",
        job=job_id,
        launch=launch,
    )
    if not cells:
        yield note(_WHY_NONE.get(by) if not window else "Nothing was traced in this range.")
        return
    _name_rows(cells, by)
    yield heat_map(cells, field, title)
    if any(cell["best"] < cell["worst"] for cell in cells):
        yield note(f"A row of several {by}s shows the highest among them.")
    yield heading("Culprit beside victims", "A culprit works longer and waits less than the rest.")
    yield _culprits(views, job_id, launch, own)


def _name_rows(cells: Sequence[Row], by: str) -> None:
    places: dict[int, tuple[int, int]] = {}
    for cell in cells:
        best, worst = places.get(cell["row"], (cell["best"], cell["worst"]))
        places[cell["row"]] = min(best, cell["best"]), max(worst, cell["worst"])
    for cell in cells:
        best, worst = places[cell["row"]]
        if best < worst:
            cell["label"] = f"the next {worst - best + 1:,}, to place {worst:,}"
        elif cell["is_blamed"]:
            cell["label"] = f"▶ {cell['label']}"


def _culprits(views: Views, job_id: str, launch: int, own: str) -> Markup:
    rows = views.rows(
        "SELECT if(blamed, position, -1) AS who, count() AS ranks, any(r) AS rank, any(h) AS host, "
        "any(g) AS gpu, any(s) AS stage, medianExact(ratio) - 1 AS excess, "
        "medianExact(waited) AS wait FROM ("
        "SELECT position, max(is_blamed) AS blamed, any(rank) AS r, any(host) AS h, any(gpu) AS g, "
        "any(stage) AS s, avg(work_ratio) AS ratio, avg(wait_share) AS waited "
        f"FROM rank_work WHERE {own} GROUP BY position) GROUP BY who "
        f"ORDER BY who < 0 DESC, excess DESC LIMIT {_MAX_CULPRITS + 1}",
        job=job_id,
        launch=launch,
    )
    rows.sort(key=lambda row: row["who"] < 0)
    for row in rows:
        if row["who"] < 0:
            others = "other ranks" if len(rows) > 1 else "ranks"
            row |= {"name": f"median of {row['ranks']:,} {others}", "host": None, "gpu": None}
            row["stage"] = None
        else:
            name = f"process {row['who']} " if row["rank"] is None else f"rank {row['rank']} "
            row["name"] = name + chip("blamed", "bad")
    columns = [
        text_column("Who", "name"),
        Column("Host", lambda row: node_links([row["host"]] if row["host"] else [])),
        *[text_column("GPU", "gpu")] * any(row["gpu"] for row in rows),
        *[text_column("Stage", "stage")] * any(row["stage"] is not None for row in rows),
        figure_column("Own work", "excess", "{:+z.1%}".format, "It has no like to compare with."),
        figure_column("Waiting", "wait", percent, "The traces do not time the waits."),
    ]
    return table(columns, rows)
