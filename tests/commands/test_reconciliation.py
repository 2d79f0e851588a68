"""The ledger beside Slurm's accounting."""

import csv

import pytest

from flopledger.dashboards.blocks import Download
from flopledger.dashboards.sections.reconciliation import reconciliation
from flopledger.dashboards.views import Views
from flopledger.dashboards.window import Window
from flopledger.sql.store import open_store

from page_text import text_of
from support import event, run, write, write_events

HEADER = "JobID|Submit|Start|End|Elapsed|Timelimit|State|AllocTRES\n"
OVER_MIDNIGHT = "1|2026-03-31T20:00:00|2026-03-31T22:00:00|2026-04-01T01:00:00|03:00:00|1-00:00:00"
EARLY = "3|2026-01-05T00:00:00|2026-01-05T00:00:00|2026-01-05T01:00:00|01:00:00|02:00:00|FAILED"
RUNAWAY = "2|2026-02-01T00:00:00|2026-02-01T00:00:00|Unknown|10-00:00:00|02:00:00|RUNNING"


@pytest.fixture(scope="module")
def views(tmp_path_factory):
    folder, store = tmp_path_factory.mktemp("files"), tmp_path_factory.mktemp("store")
    rows = f"{OVER_MIDNIGHT}|COMPLETED|gres/gpu=8\n{RUNAWAY}|gres/gpu=1\n"
    write(folder / "sacct.txt", HEADER + rows)
    narrow = "JobID|Start|Elapsed|State|AllocTRES\n1|2026-03-31T22:00:00|03:00:00|COMPLETED|"
    write(folder / "again.txt", f"{narrow}gres/gpu=8\n")
    twice = "9|2026-06-02T10:00:00|01:00:00|FAILED|gres/gpu="
    both = f"JobID|Start|Elapsed|State|AllocTRES|Cluster\n{twice}8|east\n{twice}2|west\n"
    write(folder / "clusters.txt", both)
    later = "".join(f"{2030 + year}-01-01,$3\n" for year in range(50))
    write(folder / "prices.csv", f"start,price\n2026-04-01,$2\n{later}")
    # Slurm lists this run's first attempt, and only the events have its second.
    write(folder / "early.txt", f"{HEADER.strip()}|Comment\n{EARLY}|gres/gpu=2|run=r\n")
    events = [event("start", 0, "own", gpus=4), event("end", 1800, "own", state="COMPLETED")]
    events += [
        {"job": "4", "run": "r", "time": f"2026-01-07T{hour}:00:00Z", "event": name, "gpus": 2}
        for name, hour in [("start", 12), ("end", 13)]
    ]
    write_events(folder / "events.csv", events)
    assert run("import", folder, "--tz", "UTC", "--store", store).exit_code == 0
    with open_store(str(store)) as opened:
        yield Views(opened)


def test_each_month_has_its_part_of_a_job_once(views):
    text = text_of(reconciliation(views, Window()))
    assert "2026-04 8.00 8.00 matches 0 0.0% 100.0% $16.00 1" in text
    assert "2026-03 16.00 16.00 matches 0 0.0% 0.0% unknown 1" in text


def test_a_runaway_job_explains_its_difference(views):
    text = text_of(reconciliation(views, Window()))
    assert "2026-02 240.00 2.00 matches but for a runaway" in text
    assert "238.00 GPU-hours past the time limit of a runaway job" in text
    assert "runaway job" not in text_of(reconciliation(views, Window.parse("2026-03-01", None)))


def test_any_other_difference_is_shown_with_its_possible_causes(views):
    text = text_of(reconciliation(views, Window()))
    assert "2026-01 2.00 4.00 +100.00% +2.00" in text
    assert "attempts that Slurm does not list" in text


def test_a_long_list_of_prices_says_that_it_is_cut(views):
    assert "These are 50 of 51" in text_of(reconciliation(views, Window()))


def test_a_job_that_slurm_does_not_list_is_kept_apart(views):
    assert "2026-05 unknown 0.00 unknown 2.00" in text_of(reconciliation(views, Window()))


def test_an_id_that_two_clusters_use_at_once_counts_on_both(views):
    assert "2026-06 10.00 10.00 matches" in text_of(reconciliation(views, Window()))


def test_the_days_of_the_range_can_be_downloaded(views):
    blocks = reconciliation(views, Window.parse("2026-03-31", "2026-04-01"))
    (download,) = (block for block in blocks if isinstance(block, Download))
    (day,) = csv.DictReader(download.data.decode().splitlines())
    assert (day["day"], float(day["slurm_gpu_hours"]), day["definitions"]) == (
        "2026-03-31",
        16,
        "1",
    )
