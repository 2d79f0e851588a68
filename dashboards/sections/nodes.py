"""The fleet's nodes by rack, and one node's history."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from markupsafe import Markup

from flopledger.core.durations import duration
from flopledger.core.errors import InputError
from flopledger.core.hosts import short_host
from flopledger.dashboards.blocks import Block, Row
from flopledger.dashboards.markup import (
    Column,
    address,
    bullets,
    card,
    chip,
    figure_column,
    heading,
    job_link,
    joined,
    link,
    node_links,
    note,
    state_chip,
    table,
    tag,
    text_column,
    tile,
    tiles,
    time_column,
    title,
    when,
    with_code,
)
from flopledger.dashboards.sections.findings import PRICED, commands_in, finding_cards
from flopledger.dashboards.views import Views
from flopledger.dashboards.window import Window
from flopledger.dashboards.wording import amount, counted, in_words
from flopledger.sql.views import short_host_sql

# A sign as well as a colour, worst first.
_HEALTH = {
    "down": ("bad", "×"),
    "lemon": ("bad", "L"),
    "critical fault, not repaired": ("bad", "!"),
    "has had a fault or blame": ("warn", "?"),
    "nothing known against it": ("good", ""),
}
_NODES = """
SELECT n.*, p.rack AS rack, p.switch AS switch, p.nvlink_domain AS nvlink_domain, p.names AS names,
    coalesce(n.gpus, p.stated_gpus) AS all_gpus,
    multiIf(down_since IS NOT NULL, 0, is_lemon, 1,
        n.host IN (SELECT assumeNotNull(host) FROM faults WHERE severity = 'critical'
            AND repaired IS NULL AND host IS NOT NULL), 2,
        findings + faults + failed_checks > 0, 3, 4) AS grade
FROM nodes AS n LEFT JOIN (
    SELECT host, argMax(rack, ifNull(toFloat64(start), 0) AS since) AS rack,
        argMax(switch, since) AS switch, argMax(nvlink_domain, since) AS nvlink_domain,
        argMax(gpus, since) AS stated_gpus,
        groupUniqArrayIf(name, kind IN ('slurm_node', 'kubernetes_node') AND name != host) AS names
    FROM places WHERE kind NOT IN ('pod', 'process') GROUP BY host
) AS p ON n.host = p.host
"""
_MAX_TILES = 4096
_MAX_ROWS = 25
_MAX_HISTORY = 100
_TILE_PX = 18


def all_nodes(views: Views) -> Iterator[Block]:
    nodes = views.rows(
        "SELECT host, rack, clusters, grade, down_reasons, outages, faults, failed_checks, "
        f"findings, blamed_gpu_hours, count() OVER () AS total FROM ({_NODES}) "
        f"ORDER BY grade, blamed_gpu_hours DESC NULLS LAST, host LIMIT {_MAX_TILES}"
    )
    if not nodes:
        yield note("No input names a node. Scheduler records and GPU metrics do.")
        return
    for node in nodes:
        node["health"] = list(_HEALTH)[node["grade"]]
    yield _key(nodes) + _racks(nodes)
    yield heading("Lemon nodes", "They fail jobs more often than their exposure explains.")
    lemons = views.rows(
        f"SELECT * FROM ({PRICED}) WHERE kind = 'lemon_node' ORDER BY cost_gpu_hours DESC LIMIT 5"
    )
    if not lemons:
        yield note("None.")
    yield from finding_cards(views, lemons)
    columns = [
        Column("Node", lambda row: node_links([row["host"]])),
        text_column("Rack", "rack"),
        Column("Health", lambda row: chip(row["health"], _HEALTH[row["health"]][0])),
        *(
            figure_column(key.replace("_", " ").capitalize(), key, str)
            for key in ("outages", "faults", "failed_checks", "findings")
        ),
        figure_column("GPU-hours blamed on it", "blamed_gpu_hours", amount),
    ]
    suspect = [node for node in nodes if _HEALTH[node["health"]][0] != "good"]
    cut = len(suspect) > _MAX_ROWS and f"The worst {_MAX_ROWS} of {len(suspect):,}."
    yield heading("Nodes with a record", cut) + table(columns, suspect[:_MAX_ROWS])


def _key(nodes: Sequence[Row]) -> Markup:
    counts = Counter(node["health"] for node in nodes)
    keys = (
        tag(
            "span",
            tag("span", sign or "\u00a0", css=f"fl-node fl-{tone}"),
            f" {name}: {counts[name]:,}",
        )
        for name, (tone, sign) in _HEALTH.items()
    )
    key = tag("div", *keys, css="fl-legend")
    if nodes[0]["total"] > len(nodes):
        key += note(f"The worst {len(nodes):,} of {nodes[0]['total']:,} nodes.")
    return key


def _racks(nodes: Sequence[Row]) -> Markup:
    racks: dict[str, list[Row]] = defaultdict(list)
    for node in sorted(nodes, key=lambda node: node["host"]):
        racks[" · ".join([*node["clusters"][:1], node["rack"] or "rack unknown"])].append(node)
    boxes = []
    for name, members in sorted(racks.items()):
        squares = (
            tag(
                "a",
                _HEALTH[node["health"]][1],
                css=f"fl-node fl-{_HEALTH[node['health']][0]}",
                href=address("nodes", node=node["host"]),
                title=f"{node['host']}: {node['health']}",
            )
            for node in members
        )
        across = min(max(8, 8 * math.ceil(math.sqrt(len(members)) / 4)), 48)
        grid = tag("div", *squares, style=f"max-width:{across * _TILE_PX}px")
        boxes.append(tag("div", name, grid, css="fl-rack"))
    return tag("div", *boxes, css="fl-racks")


def one_node(views: Views, name: str, window: Window) -> Iterator[Block]:
    host = short_host(name)
    if not (node := views.one(f"SELECT * FROM ({_NODES}) WHERE host = %(host)s", host=host)):
        raise InputError(f"the store has no node {name!r}")
    health = list(_HEALTH)[node["grade"]]
    about = (
        node["all_gpus"] and f"{node['all_gpus']} × {node['gpu_model'] or 'GPU'}",
        *(f"cluster {cluster}" for cluster in node["clusters"]),
        *(
            node[k] and f"{k.replace('_', ' ')} {node[k]}"
            for k in ("rack", "switch", "nvlink_domain")
        ),
        *(f"scheduled as {other}" for other in node["names"]),
        link("all nodes", "nodes"),
    )
    yield title(
        f"Node {host}", chip(health, _HEALTH[health][0]), below=joined(filter(None, about), " · ")
    )
    if node["down_since"]:
        reasons = "; ".join(node["down_reasons"])
        yield card(f"Out of service since {when(node['down_since'])}: {reasons}", tone="bad")
    yield _record(node)
    yield from _gravest(views, host)
    yield heading("History", "Outages, faults, checks and blame over all jobs, latest first.")
    history = views.rows(
        f"SELECT * FROM node_history WHERE host = %(host)s AND {window.touches('start', 'end')} "
        f"ORDER BY start DESC NULLS LAST LIMIT {_MAX_HISTORY}",
        host=host,
    )
    columns = [
        time_column("Start", "start"),
        time_column("End", "end"),
        Column("What", lambda row: f"{row['source']}: {in_words(row['kind'])}"),
        Column("Job", lambda row: job_link(row["job_id"])),
        text_column("Detail", "summary", "prose"),
    ]
    yield table(columns, history, "Nothing has happened to it.")
    yield _gpus(views, host) + _jobs(views, host, window)


def _record(node: Row) -> Markup:
    blamed = node["blamed_gpu_hours"]
    return tiles(
        tile("Jobs", f"{node['jobs']:,}", counted(node["attempts"], "attempt")),
        tile(
            "Outages",
            str(node["outages"]),
            (node["outages"] and f"down for {duration(node['down_s'])}") or None,
        ),
        tile("Faults", str(node["faults"]), f"{node['critical_faults']} critical"),
        tile("Failed checks", str(node["failed_checks"])),
        tile(
            "Findings",
            str(node["findings"]),
            (blamed and f"{amount(blamed)} GPU-hours lost") or None,
        ),
    )


def _gravest(views: Views, host: str) -> Iterator[Block]:
    is_its = f"arrayExists(h -> {short_host_sql('h')} = %(host)s, hosts)"
    finding = views.one(
        f"SELECT * FROM ({PRICED}) WHERE {is_its} "
        "ORDER BY is_open DESC, kind = 'lemon_node' DESC, coalesce(end, start) DESC LIMIT 1",
        host=host,
    )
    if finding:
        yield from finding_cards(views, [finding])
    elif fault := views.one(
        "SELECT * FROM faults WHERE host = %(host)s AND severity != 'info' "
        "ORDER BY severity, end DESC LIMIT 1",
        host=host,
    ):
        action = tag("p", tag("b", "What to do. "), with_code(fault["action"]))
        lead = tag("p", fault["summary"], css="fl-lead")
        yield card(lead, bullets(fault["evidence"]), action, tone="warn")
        yield from commands_in(fault["action"])


def _gpus(views: Views, host: str) -> Markup:
    """A board that moved keeps its UUID, so its faults elsewhere count here too."""
    gpus = views.rows(
        "SELECT name, any(gpu_index) AS at, any(gpu_model) AS model, max(end) AS seen, "
        "arraySort(groupUniqArrayIf(host, host != %(host)s)) AS others, any(f.n) AS n FROM places "
        "LEFT JOIN (SELECT arrayJoin(gpus) AS name, count() AS n FROM faults "
        "GROUP BY name) AS f USING name "
        "WHERE kind = 'gpu' GROUP BY name HAVING countIf(host = %(host)s) > 0 ORDER BY at, name "
        "LIMIT 72",
        host=host,
    )
    columns = [
        figure_column("Index", "at", str),
        text_column("GPU", "name"),
        text_column("Model", "model"),
        time_column("Last sampled", "seen"),
        Column("Also seen in", lambda row: node_links(row["others"])),
        figure_column("Faults", "n", str),
    ]
    return heading("GPUs") + table(columns, gpus, "No telemetry has shown its GPUs.")


def _jobs(views: Views, host: str, window: Window) -> Markup:
    rows = views.rows(
        "SELECT job_id, attempt, start, end, state, cause, gpus FROM attempts "
        f"WHERE arrayExists(h -> {short_host_sql('h')} = %(host)s, hosts) "
        f"AND {window.touches('start', 'end')} ORDER BY start DESC LIMIT {_MAX_ROWS}",
        host=host,
    )
    columns = [
        Column("Job", lambda row: job_link(row["job_id"])),
        figure_column("Attempt", "attempt", str),
        time_column("Start", "start"),
        time_column("End", "end"),
        Column("State", lambda row: state_chip(row["state"])),
        Column("Cause", lambda row: (row["cause"] or "").replace("_", " ")),
        figure_column("GPUs", "gpus", "{:,}".format),
    ]
    return heading("Latest jobs on it") + table(columns, rows, "No job has held it.")
