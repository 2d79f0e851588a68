"""The ledger beside Slurm's accounting."""

import csv

import pytest

from flopledger.dashboards.blocks import Download
from flopledger.dashboards.sections.reconciliation import reconciliation
from flopledger.dashboards.views import Views, Window
from flopledger.sql.store import open_store

from page_text import text_of
from support import event, run, write, write_events

HEADER = "JobID|Submit|Start|End|Elapsed|Timelimit|State|AllocTRES\n"
OVER_MIDNIGHT = "1|2026-03-31T20:00:00|2026-03-31T22:00:00|2026-04-01T01:00:00|03:00:00|1-00:00:00"
RUNAWAY = "2|2026-02-01T00:00:00|2026-02-01T00:00:00|Unknown|10-00:00:00|02:00:00|RUNNING"


@pytest.fixture(scope="module")
def views(tmp_path_factory):
    folder, store = tmp_path_factory.mktemp("files"), tmp_path_factory.mktemp("store")
    rows = f"{OVER_MIDNIGHT}|COMPLETED|gres/gpu=8\n{RUNAWAY}|gres/gpu=1\n"
    write(folder / "sacct.txt", HEADER + rows)
    narrow = "JobID|Start|Elapsed|State|AllocTRES\n1|2026-03-31T22:00:00|03:00:00|COMPLETED|"
    write(folder / "again.txt", f"{narrow}gres/gpu=8\n")
    write(folder / "prices.csv", "start,price\n2026-04-01,$2\n")
    events = [event("start", 0, "own", gpus=4), event("end", 1800, "own", state="COMPLETED")]
    write_events(folder / "events.csv", events)
    assert run("import", folder, "--tz", "UTC", "--store", store).exit_code == 0
    with open_store(str(store)) as opened:
        yield Views(opened)


def test_each_month_has_its_part_of_a_job_once(views):
    text = text_of(reconciliation(views, Window()))
    assert "2026-04 8.00 8.00 matches 0 0.0% 100.0% $16.00 1" in text
    assert "2026-03 16.00 16.00 matches 0 0.0% 0.0% unknown 1" in text


def test_a_difference_is_shown_with_its_possible_causes(views):
    text = text_of(reconciliation(views, Window()))
    assert "2026-02 240.00 2.00 -99.17% -238.00" in text
    assert "runaway job" in text
    assert "runaway job" not in text_of(reconciliation(views, Window.parse("2026-03-01", None)))


def test_a_job_that_slurm_does_not_list_is_kept_apart(views):
    assert "2026-05 unknown 0.00 unknown 2.00" in text_of(reconciliation(views, Window()))


def test_the_days_of_the_range_can_be_downloaded(views):
    blocks = reconciliation(views, Window.parse("2026-03-31", "2026-04-01"))
    (download,) = (block for block in blocks if isinstance(block, Download))
    (day,) = csv.DictReader(download.data.decode().splitlines())
    assert (day["day"], float(day["slurm_gpu_hours"]), day["definitions"]) == (
        "2026-03-31",
        16,
        "1",
    )
