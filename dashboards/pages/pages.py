"""Each page: its controls, and then its sections."""

from collections.abc import Iterator

import streamlit as st

from flopledger.dashboards.blocks import Block
from flopledger.dashboards.markup import heading, note, title
from flopledger.dashboards.pages import controls
from flopledger.dashboards.pages.drawing import draw, draw_live
from flopledger.dashboards.pages.site import Site
from flopledger.dashboards.sections import (
    alerts,
    capacity,
    compare,
    cost,
    fleet,
    job,
    job_list,
    nodes,
    reconciliation,
    reliability,
    sources,
    stragglers,
)
from flopledger.dashboards.views import Views

_MAX_OPTIONS = 1000
_MAX_COMPARED = 6
_MAX_PAGE = 10**6
_COST_TOPICS = {
    "Capacity": capacity.capacity,
    "Reliability": reliability.reliability,
    "Like for like": cost.like_for_like,
    "Reconciliation": reconciliation.reconciliation,
}


def _row() -> st.delta_generator.DeltaGenerator:
    return st.container(horizontal=True, vertical_alignment="bottom")


def _values(views: Views, column: str, condition: str = "1") -> list[str]:
    rows = views.rows(
        f"SELECT {column} AS value FROM jobs WHERE value IS NOT NULL AND {condition} "
        f"GROUP BY value ORDER BY max(end) DESC NULLS LAST, value LIMIT {_MAX_OPTIONS}"
    )
    return [row["value"] for row in rows]


def fleet_page(site: Site, views: Views) -> None:
    with _row():
        draw([title("Fleet")])
        window = controls.day_range()

    def blocks() -> Iterator[Block]:
        yield sources.freshness(site.freshness(views.store))
        yield from fleet.fleet(views, window)

    draw_live(views, blocks, is_live=views.is_live)


def jobs_page(site: Site, views: Views) -> None:
    with _row():
        draw([title("Jobs")])
        window = controls.day_range()
    with _row():
        search = st.query_params.get("search", "")
        hint = "Job, user, team, cluster, GPU or model"
        st.text_input("Search", placeholder=hint, **controls.bound("search", search))
        state = controls.pick("State", "state", sorted(_values(views, "state")), "Any")
        team = controls.pick("Team", "team", sorted(_values(views, "team")), "Any")
    page = st.query_params.get("page", "")
    number = min(max(int(page[:9]), 1), _MAX_PAGE) if page.isdecimal() else 1
    chosen = job_list.Selection(search or None, state, team, st.query_params.get("sort"), number)
    draw_live(views, lambda: job_list.job_list(views, chosen, window), is_live=views.is_live)


def job_page(site: Site, views: Views) -> None:
    if not (job_id := st.query_params.get("job")):
        draw([title("Job", below="Choose one here, or on the Jobs page.")])
        controls.pick("Job", "job", _values(views, "job_id"), "Choose or type a job", 480)
        return
    found = job.read_job(views, job_id)
    is_live = found["state"] == "RUNNING"
    draw_live(views, lambda: job.verdict(views, job.read_job(views, job_id)), is_live=is_live)
    window = controls.time_range(found["start"], found["end"])
    draw_live(
        views, lambda: job.details(views, job.read_job(views, job_id), window), is_live=is_live
    )


def stragglers_page(site: Site, views: Views) -> None:
    if not (job_id := st.query_params.get("job")):
        with _row():
            draw([title("Stragglers")])
            controls.pick(
                "Traced job", "job", _values(views, "job_id", "ranks > 0"), "Choose one", 360
            )
        draw_live(views, lambda: stragglers.overview(views), is_live=views.is_live)
        return
    is_live = job.read_job(views, job_id)["state"] == "RUNNING"
    draw_live(
        views, lambda: stragglers.suspects(views, job.read_job(views, job_id)), is_live=is_live
    )
    if launches := [str(launch) for launch in stragglers.launches_of(views, job_id)]:
        _rank_map(views, job_id, launches, is_live=is_live)
    draw_live(views, lambda: stragglers.other_suspects(views, job_id), is_live=is_live)


def _rank_map(views: Views, job_id: str, launches: list[str], *, is_live: bool) -> None:
    with _row():
        draw([heading("Who is slow, and when", "The worst first.")])
        launch = controls.choice("Launch", "launch", launches) if launches[1:] else launches[0]
        by = controls.choice("Rows", "by", list(stragglers.GROUPINGS))
        measure = controls.choice("Colour", "measure", list(stragglers.MEASURES))
    window = controls.linked_window()
    draw_live(
        views,
        lambda: stragglers.rank_map(views, job_id, int(launch), by, measure, window),
        is_live=is_live,
    )


def nodes_page(site: Site, views: Views) -> None:
    if host := st.query_params.get("node"):
        window = controls.linked_window()
        draw_live(views, lambda: nodes.one_node(views, host, window), is_live=views.is_live)
        return
    with _row():
        draw([title("Nodes")])
        st.text_input(
            "Go to a node", placeholder="Its name", width=280, **controls.bound("node", "")
        )
    draw_live(views, lambda: nodes.all_nodes(views), is_live=views.is_live)


def cost_page(site: Site, views: Views) -> None:
    with _row():
        draw([title("Cost")])
        window = controls.day_range()
    with _row():
        topic = controls.choice("Topic", "topic", ["Spend", *_COST_TOPICS])
        by = controls.choice("By", "by", list(cost.GROUPINGS)) if topic == "Spend" else ""
    draw(cost.spend(views, by, window) if by else _COST_TOPICS[topic](views, window))


def compare_page(site: Site, views: Views) -> None:
    draw([title("Compare")])
    chosen = list(dict.fromkeys(st.query_params.get_all("job")))[:_MAX_COMPARED]
    st.multiselect(
        "Runs; the first is the baseline",
        list(dict.fromkeys([*chosen, *_values(views, "job_id", "steps > 0")])),
        max_selections=_MAX_COMPARED,
        accept_new_options=True,
        **controls.bound("job", chosen),
    )
    if len(chosen) > 1:
        draw(compare.side_by_side(site.compare(views.store, chosen)))
    else:
        draw([note("Choose two runs or more.")])
    draw(compare.scaling_curves(views))


def alerts_page(site: Site, views: Views) -> None:
    with _row():
        draw([title("Alerts")])
        window = controls.day_range()
    draw_live(views, lambda: alerts.alerts(views, window), is_live=views.is_live)


def sources_page(site: Site, views: Views) -> None:
    def blocks() -> Iterator[Block]:
        yield title("Sources")
        if views.is_empty():
            yield from sources.first_steps()
        yield from sources.sources(views, site.checkup(views.store))

    draw_live(views, blocks, is_live=True)
