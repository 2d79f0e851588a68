"""What the pages and tickets say of a fleet about which little is known."""

import re

import pytest
from markupsafe import Markup

from flopledger.dashboards.blocks import Chart
from flopledger.dashboards.charts.ledger import waterfall
from flopledger.dashboards.sections import capacity, fleet
from flopledger.dashboards.text.ticket import ticket
from flopledger.dashboards.views import Views
from flopledger.dashboards.window import Window
from flopledger.sql.store import open_store

from page_text import flat, text_of
from support import T0, event, run, write, write_events

HOUR = 3600
START = -T0 % HOUR
JOB = "someone-llama"


@pytest.fixture(scope="module")
def views(tmp_path_factory):
    """64 GPUs are held for one hour of a hundred, and 8 for another."""
    folder, store = tmp_path_factory.mktemp("files"), tmp_path_factory.mktemp("store")
    events = [
        event("start", START, JOB, gpus=64, hosts="n1", cluster="c", user="test", team="gpu"),
        event("end", START + HOUR, JOB, state="NODE_FAIL"),
        event("start", START + 99 * HOUR, "b", gpus=8, hosts="n2", cluster="c", user="79"),
        event("end", START + 100 * HOUR, "b", state="COMPLETED"),
    ]
    write_events(folder / "events.csv", events)
    write(folder / "sacct.txt", "JobID|State|Start|End\n7|RUNNING|2026-06-01T00:00:00|Unknown\n")
    write(folder / "c.csv", "cluster,start,gpus,price\nc,2026-05-01,64,$2\n")
    write(folder / "d.csv", "cluster,start,gpus,price\nd,2026-05-01,64,€2\n")
    xid = f"NVRM: Xid (PCI:0000:9b:00): 79, pid=7, name={JOB}, GPU has fallen off the bus."
    write(folder / "kern.log", f"2026-05-28T21:59:50+00:00 n1 kernel: {xid}\n")
    write(folder / "kern3.log", f"2026-05-28T21:59:50+00:00 n3 kernel: {xid}\n")
    assert run("import", folder, "--store", store).exit_code == 0
    with open_store(str(store)) as opened:
        yield Views(opened)


def last_label(chart):
    return re.findall(r"'name': 'productive'.*?'label': '([^']*)'", str(chart.spec))[-1]


def test_productive_hours_with_no_evidence_are_unknown_and_not_zero():
    assert last_label(waterfall({"unknown": 8})).startswith("unknown")
    assert last_label(waterfall({"unknown": 6, "idle": 2})) == "0 · 0.0%"
    assert last_label(waterfall({"unknown": 6, "productive": 2})) == "2.00 · 25.0%"


def test_the_front_page_says_what_it_does_not_know(views):
    blocks = list(flat(fleet.fleet(views, Window())))
    (funnel,) = [block for block in blocks if isinstance(block, Chart)]
    assert last_label(funnel).startswith("unknown")
    assert "1 job on an unknown number of GPUs" in text_of(blocks)
    assert "Prices are in $ and €" in text_of(blocks)


def test_the_front_page_says_when_it_leaves_findings_out(views, monkeypatch):
    monkeypatch.setattr(fleet, "_MAX_FINDINGS", 1)
    assert "These are 1 of 2." in text_of(fleet.fleet(views, Window()))


def test_demand_counts_the_hours_in_which_nothing_was_held(views):
    tables = "".join(b for b in capacity.capacity(views, Window()) if isinstance(b, Markup))
    rows = [re.findall("<td[^>]*>(.*?)</td>", row) for row in tables.split("<tr>")]
    p95 = {row[0]: Markup(row[-2]).striptags() for row in rows if row[:1] in (["c"], ["d"])}
    assert p95 == {"c": "0", "d": "unknown"}


def test_a_ticket_loses_the_jobs_name_and_keeps_its_own_words(views):
    finding = views.one("SELECT * FROM findings WHERE kind = 'gpu_fault' AND hosts = ['n1']")
    text = ticket(views, finding["finding_id"])
    assert "someone" not in text
    for kept in ("Subject: GPU fault on n1", "Xid 79", "Please test this", "name=[removed]"):
        assert kept in text
