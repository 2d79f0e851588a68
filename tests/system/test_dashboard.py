"""The dashboard in a real Chromium: on the demo, an empty store, odd names and real files."""

import csv
import signal
import subprocess
from urllib.parse import urlencode

import pytest

from browser import PAGES, Tab, chromium
from live import Demo, Service, wait_for
from support import DATA, event, needs_data, run, worked_example, write_events

pytestmark = pytest.mark.system

TOPICS = tuple(
    f"cost?topic={topic}"
    for topic in ("Capacity", "Reliability", "Like+for+like", "Reconciliation")
)
NAME = '=1+1 <img src=x onerror="alert(1)"> **bold** [a](http://a.invalid) :red[b] $c$ `d`'


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="class")
def demo(tmp_path_factory):
    with Demo(tmp_path_factory.mktemp("demo") / "store", "--analysis-interval-s", 10) as service:
        service.wait_for_findings()
        yield service


def opens_cleanly(tab, paths):
    for path in paths:
        tab.open(path)
        assert tab.faults() == [], path
    assert [
        url for url in tab.requests if not url.startswith((tab.base_url, "data:", "blob:"))
    ] == []
    tab.page.close()


def downloaded(tab, label="Download CSV"):
    with tab.page.expect_download() as download:
        tab.page.get_by_role("button", name=label).click()
    return list(csv.DictReader(download.value.path().read_text().splitlines()))


class TestTheDemo:
    @pytest.fixture
    def tab(self, browser, demo):
        tab = Tab(browser, demo.dashboard_url)
        assert "Simulated data" in tab.open("")
        yield tab
        tab.page.close()

    def test_one_click_leads_to_the_slow_gpu_and_a_second_to_its_node(self, tab, demo):
        (fault,) = demo.planted("slow_rank")
        tab.page.get_by_role("link", name="slow rank").first.click()
        text = tab.settle("Culprit beside victims")
        assert f"rank {fault.ranks[0]} blamed" in text
        tab.page.context.grant_permissions(["clipboard-read"])
        tab.page.get_by_role("button", name="Copy").first.click()
        copied = tab.page.evaluate("navigator.clipboard.readText()")
        assert copied == f"sbatch --exclude={fault.hosts[0]}"
        (found,) = demo.rows_now("SELECT gpus FROM findings WHERE kind = 'slow_rank'")
        assert found["gpus"][0] in text
        tab.page.get_by_role("link", name=fault.hosts[0]).first.click()
        assert found["gpus"][0] in tab.settle(f"Node {fault.hosts[0]}")
        assert tab.page.url.endswith(f"/nodes?node={fault.hosts[0]}")
        tab.page.go_back()
        tab.settle("Culprit beside victims")
        assert tab.faults() == []

    def test_two_clicks_lead_to_the_cost_of_a_restart(self, tab, demo):
        (job,) = demo.rows_now(
            "SELECT job_id FROM jobs WHERE attempts = 2 AND state = 'COMPLETED' "
            "ORDER BY repeated_steps DESC LIMIT 1"
        )
        (restart,) = demo.rows_now(
            f"SELECT sum(cost) AS cost FROM ledger WHERE job_id = '{job['job_id']}' AND "
            "if(attempt = 1, entry IN ('stall', 'lost_work'), entry IN ('startup', 'restore'))"
        )
        tab.page.get_by_role("link", name="Jobs", exact=True).click()
        tab.page.get_by_label("Search").fill(job["job_id"])
        tab.page.keyboard.press("Enter")
        tab.settle("1 to 1 of 1 job")
        assert tab.page.url.endswith(f"/jobs?search={job['job_id']}")
        tab.page.get_by_role("link", name=job["job_id"]).click()
        assert f"GPU-h · ${restart['cost']:,.2f}" in tab.settle("Restart cost")
        assert tab.faults() == []

    def test_two_clicks_lead_to_a_csv(self, tab, demo):
        tab.page.get_by_role("link", name="Cost", exact=True).click()
        tab.settle("By provider")
        costs = {row["provider"]: float(row["cost"]) for row in downloaded(tab)}
        (total,) = demo.rows_now("SELECT sum(cost) AS cost FROM jobs WHERE provider = 'provider-a'")
        assert costs["provider-a"] == pytest.approx(total["cost"])

    def test_a_running_job_refreshes_by_itself(self, tab, demo):
        (fault,) = demo.planted("slow_rank")
        job = demo.rows_now(f"SELECT job_id FROM findings WHERE hosts = {list(fault.hosts)}")[0]
        tab.open("job?" + urlencode({"job": job["job_id"]}))
        steps = tab.page.get_by_text("steps run.")
        before = steps.inner_text()
        wait_for(lambda: steps.inner_text() != before, "more steps")

    def test_every_page_opens(self, tab, demo):
        first, second = (
            r["job_id"] for r in demo.rows_now("SELECT job_id FROM jobs WHERE ranks > 0 LIMIT 2")
        )
        maps = (f"stragglers?job={first}&by={by}" for by in ("host", "rack&measure=waiting"))
        ranges = ("?from=2001-01-01&to=2001-01-02", "cost?from=2001-01-01", "jobs?sort=-mfu&page=2")
        opens_cleanly(
            tab, [*PAGES[1:], *TOPICS, *maps, *ranges, f"compare?job={first}&job={second}"]
        )


def test_an_empty_store_behind_a_token(browser, tmp_path):
    with Service(tmp_path / "store", write_token="w-secret", read_token="r-secret") as service:
        stranger = Tab(browser, service.dashboard_url)
        for path in ("", "/_stcore/health", "/media/a.csv"):
            assert stranger.page.request.get(service.dashboard_url + path).status == 401
        login = {"username": "any", "password": "r-secret"}
        tab = Tab(browser, service.dashboard_url, http_credentials=login)
        tab.open("")
        assert "flopledger import FOLDER" in tab.settle("The store is empty.")
        assert tab.page.url.endswith("/sources")
        assert "The store has no job 'nope'." in tab.open("job?job=nope")
        assert "The store has no node 'nope'." in tab.open("nodes?node=nope")
        assert "is not a time" in tab.open("jobs?from=yesterday")
        assert "the query was refused" in tab.open("sql?query=DROP+TABLE+jobs")
        opens_cleanly(tab, [*PAGES[1:], *TOPICS])
        children = ["pgrep", "-P", str(service.process.pid), "-f", "dashboard"]
        (child,) = subprocess.run(children, capture_output=True, check=True).stdout.split()
        service.stop(signal.SIGKILL)
        state = ["ps", "-o", "state=", "-p", child]
        wait_for(
            lambda: subprocess.run(state, capture_output=True).stdout.strip() in (b"", b"Z"),
            "the dashboard to end with its service",
        )


def test_a_name_stays_text(browser, tmp_path):
    labels = dict.fromkeys(("job", "team", "user", "provider", "cluster", "gpu_model"), NAME)
    events = [one | labels for one in worked_example()]
    events.append(event("node_down", 0, job="", hosts="n1", reason=NAME))
    path = write_events(tmp_path / "events.csv", events)
    assert run("import", path, "--price", 2, "--store", tmp_path / "store").exit_code == 0
    with Service(tmp_path / "store") as service:
        tab = Tab(browser, service.dashboard_url)
        tab.open("jobs")
        tab.page.get_by_role("link", name=NAME).click()
        assert f"Job {NAME}" in tab.settle("Restart cost")
        for path in ("nodes?node=n1", "sql", "cost"):
            assert NAME in tab.open(path)
            assert tab.page.locator(".fl-page img, .fl-page a[href^=http], strong").count() == 0
        assert downloaded(tab)[0]["provider"] == f"'{NAME}"
        tab.open("sql")
        assert downloaded(tab)[0]["job_id"] == f"'{NAME}"
        opens_cleanly(tab, ["compare?" + urlencode({"job": NAME})])


@needs_data
def test_every_page_opens_on_the_real_files(browser, tmp_path):
    assert run("import", DATA, "--store", tmp_path / "store").exit_code == 0
    with Service(tmp_path / "store") as service:
        # One job for each way in which a job can be known.
        jobs = service.rows(
            "SELECT job_id, ranks FROM jobs ORDER BY attempts DESC, job_id "
            "LIMIT 1 BY goodput_source, mfu_source, start IS NULL, ranks > 0"
        )
        paths = ["job?" + urlencode({"job": job["job_id"]}) for job in jobs]
        paths += ["stragglers?" + urlencode({"job": job["job_id"]}) for job in jobs if job["ranks"]]
        assert len(paths) > 6
        opens_cleanly(Tab(browser, service.dashboard_url), [*PAGES, *TOPICS, *paths])
