"""The pages' sections read columns by name, so they are drawn on a store that fills every view."""

import pytest

from flopledger.app.doctor import check_up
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
from flopledger.dashboards.window import Window
from flopledger.sql.store import open_store

from page_text import text_of
from released_files import expire_fleeting_rows

ALWAYS = Window()
HEADINGS = {
    "From paid to productive": lambda views: fleet.fleet(views, ALWAYS),
    "Lost GPU-hours": lambda views: job_list.job_list(views, job_list.Selection(), ALWAYS),
    "What suspects share": stragglers.overview,
    "Lemon nodes": nodes.all_nodes,
    "Largest losses": lambda views: cost.spend(views, "team", ALWAYS),
    "Queue wait by job size": lambda views: capacity.capacity(views, ALWAYS),
    "Downtime, for a claim": lambda views: reliability.reliability(views, ALWAYS),
    "A billion kept tokens": lambda views: cost.like_for_like(views, ALWAYS),
    "Prices": lambda views: reconciliation.reconciliation(views, ALWAYS),
    "Scaling": compare.scaling_curves,
    "Files with warnings": lambda views: sources.sources(views, check_up(views.store)),
}


@pytest.fixture(scope="module")
def views(first_release):
    with open_store(str(first_release / "store")) as store:
        expire_fleeting_rows(store)
        yield Views(store)


@pytest.mark.parametrize("heading", HEADINGS)
def test_a_section_is_drawn(views, heading):
    assert heading in text_of(HEADINGS[heading](views))


def test_the_alerts_page_lists_deliveries(views):
    assert "webhook Sample opened" in text_of(alerts.alerts(views, ALWAYS))


def test_a_traced_job_and_its_node_are_drawn(views):
    traced = views.one("SELECT job_id, launch, host FROM rank_work WHERE host != '' ORDER BY ALL")
    job_id, launch, host = traced.values()
    found = job.read_job(views, job_id)
    assert "Next step" in text_of(job.verdict(views, found))
    assert "Notes and inputs" in text_of(job.details(views, found, ALWAYS))
    ranks = stragglers.rank_map(views, job_id, launch, "host", "work", ALWAYS)
    assert "Culprit beside victims" in text_of(ranks)
    assert "Latest jobs on it" in text_of(nodes.one_node(views, host, ALWAYS))
