"""Prices, contracts and the views of what is paid for, on a fleet whose answers are known."""

import csv
import io
import json
from datetime import datetime

import pytest

from flopledger.sql.connection import connect
from flopledger.sql.limits import Limits
from flopledger.sql.read_only import Reader

from support import T0, event, run, steps, write, write_events

HOUR = 3600
DAY = 24 * HOUR
JUNE = int(datetime.fromisoformat("2026-06-01T00:00Z").timestamp()) - T0
CONTRACT = """provider,cluster,gpu_model,start,end,gpus,gpus_per_node,price,sla
East,c,H100,2026-06-01,2026-06-01,32,8,$2.00,99.5%
East,c,H100,2026-06-02,2026-06-03,32,8,$3.00,99.5%
West,,,,,,,$5,
"""


def held(job, start_s, end_s, gpus, hosts, state="COMPLETED", **labels):
    labels = {"cluster": "c", "gpu_model": "NVIDIA H100 80GB HBM3", "job": job} | labels
    return [
        event("submit", JUNE + start_s - gpus * 10, **labels),
        event("start", JUNE + start_s, gpus=gpus, hosts=hosts, **labels),
        event("end", JUNE + end_s, state=state, **labels),
    ]


def outage(host, from_h, to_h, reason):
    where = {"job": "", "hosts": host, "cluster": "c", "reason": reason}
    return [
        event("node_down", JUNE + from_h * HOUR, **where),
        event("node_up", JUNE + to_h * HOUR, **where),
    ]


def fleet():
    """Records run from 02:00 on the first day to 12:00 on the second."""
    named = {"job": "train", "cluster": "c"}
    return [
        # It steps until midnight, and then hangs for two hours at the new price.
        *held("train", 20 * HOUR, 26 * HOUR, 16, "n[1-2]", "NODE_FAIL", user="a", team="lm"),
        *steps(1, 24, JUNE + 20 * HOUR, 600, **named),
        event("checkpoint", JUNE + DAY, duration_s=0, step=24, **named),
        *held("early", 2 * HOUR + 80, 6 * HOUR + 80, 8, "n3", user="b", team="cv"),
        *held("burst", 35 * HOUR, 36 * HOUR, 40, "n[1-5]", user="b", team="cv"),
        *held("away", 3 * HOUR, 4 * HOUR, 8, "w1", cluster="w", provider="west"),
        # Drained while `early` still runs on it, and for two reasons at once.
        *outage("n3", 5, 9, "xid"),
        *outage("n3", 7, 10, "cable"),
    ]


@pytest.fixture(scope="module")
def ask(tmp_path_factory, module_store):
    folder = tmp_path_factory.mktemp("fleet")
    prices = folder / "contracts.csv"
    write_events(folder / "events.csv", fleet())
    # The prices come after the jobs, and the right ones are brought back over a later version.
    for text in (None, CONTRACT, "provider,price\nEast,9\n", CONTRACT):
        paths = [write(prices, text)] if text else [folder, "--price", 7]
        assert run("import", *paths, "--store", module_store).exit_code == 0
    with connect(str(module_store), create=False) as client:
        reader = Reader(client, Limits())

        def rows(sql, form="JSONCompactEachRow"):
            body = reader.run(sql, form, {}).body
            if form != "JSONCompactEachRow":
                return body.decode()
            return [
                [pytest.approx(v) if isinstance(v, float) else v for v in json.loads(line)]
                for line in body.splitlines()
            ]

        yield rows


def test_each_hour_has_the_price_of_its_day(ask):
    assert ask("SELECT job_id, provider, pool, cost FROM jobs ORDER BY 1") == [
        ["away", "west", None, 8 * 5],
        ["burst", "East", "east / c / h100", 40 * 3],
        ["early", "East", "east / c / h100", 32 * 2],
        ["train", "East", "east / c / h100", 16 * (4 * 2 + 2 * 3)],
    ]
    assert ask("SELECT entry, cost FROM ledger WHERE job_id = 'train' ORDER BY 1") == [
        ["productive", 16 * 4 * 2],
        ["stall", 16 * 2 * 3],
    ]


def test_a_loss_lies_in_the_day_that_it_happened(ask):
    columns = "day, goodput, provider_loss_gpu_hours, lost_cost, interruptions"
    assert ask(f"SELECT {columns} FROM fleet_daily WHERE user = 'a' ORDER BY day") == [
        ["2026-06-01", 1, 0, 0, 0],
        ["2026-06-02", 0, 32, 96, 1],
    ]


def test_paid_is_allocated_and_free_and_down_and_unobserved(ask):
    parts = ("paid", "allocated", "free", "down", "unobserved", "on_demand", "productive")
    columns = ", ".join(f"{part}_gpu_hours" for part in parts)
    down = 8 * (4 - 80 / HOUR)
    assert ask(f"SELECT day, {columns}, paid_cost, down_cost FROM capacity_daily ORDER BY 1") == [
        ["2026-06-01", 768, 96, 768 - 96 - down - 64, down, 64, 0, 64, 768 * 2, down * 2],
        ["2026-06-02", 776, 72, 320, 0, 384, 8, 0, 776 * 3, 0],
        ["2026-06-03", 768, 0, 0, 0, 768, 0, 0, 768 * 3, 0],
    ]


def test_downtime_for_a_claim(ask):
    (row,) = csv.DictReader(io.StringIO(ask("SELECT * FROM downtime_monthly", "CSVWithNames")))
    assert float(row.pop("availability")) == pytest.approx(1 - 5 / 720)
    assert row == {
        "month": "2026-06-01",
        "host": "n3",
        "rack": r"\N",
        "cluster": "c",
        "provider": "East",
        "outages": "2",
        "reasons": "['cable','xid']",
        "down_hours": "5",
        "down_gpu_hours": "40",
        "cost": "80",
        "sla": "0.995",
        "is_below_sla": "true",
    }


def test_queue_waits_by_size(ask):
    assert ask(
        "SELECT up_to_gpus, attempts, median_wait_s FROM queue_waits WHERE cluster = 'c' ORDER BY 1"
    ) == [[8, 1, 80], [16, 1, 160], [64, 1, 400]]
