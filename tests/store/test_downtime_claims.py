"""A claim holds only the contract's nodes, in its hours and at its prices."""

from datetime import datetime

import pytest

from flopledger.sql.store import open_store

from support import T0, event, run, write, write_events

HOUR = 3600
JUNE = int(datetime.fromisoformat("2026-06-01T00:00Z").timestamp()) - T0
CONTRACT = """provider,cluster,gpu_model,start,end,gpus,gpus_per_node,price,sla
East,c,H100,2026-06-01,2026-06-01,64,8,2,99.5%
East,c,H100,2026-06-02,2026-06-03,64,8,3,99.5%
"""


def held(job, hosts, at_h=0, gpus=8, **labels):
    labels = {"job": job, "cluster": "c", "gpu_model": "NVIDIA H100 80GB HBM3"} | labels
    return [
        event("submit", JUNE - 60, **labels),
        event("start", JUNE + at_h * HOUR, gpus=gpus, hosts=hosts, **labels),
        event("end", JUNE + (at_h + 1) * HOUR, state="COMPLETED", **labels),
    ]


def outage(host, *hours, **labels):
    where = {"job": "", "hosts": host, "cluster": "c", "reason": "fault"} | labels
    names = zip(("node_down", "node_up"), hours, strict=False)
    return [event(name, JUNE + at_h * HOUR, **where) for name, at_h in names]


def test_whose_downtime_counts_and_at_what_price(store, tmp_path):
    events = [
        *held("usual", "repriced,outlasts", gpus=16),
        *held("older", "a100", gpu_model="A100"),
        *held("no gpus", "cpu", gpus=0, gpu_model=""),
        *held("namesake", "back", 3, cluster="other"),
        *held("later", "back", 5),
        *outage("repriced", 22, 30),
        *outage("outlasts", 71, 100),
        *outage("a100", 2, 20),
        *outage("cpu", 2, 20),
        *outage("west", 2, 20, provider="west"),
        *outage("spare", 2, 3),
        *outage("back", 2),
    ]
    write_events(tmp_path / "events.csv", events)
    write(tmp_path / "contracts.csv", CONTRACT)
    result = run("import", tmp_path, "--store", store)
    assert result.exit_code == 0, result.stderr
    with open_store(str(store)) as opened:
        claims = opened.frame("SELECT host, cost, is_below_sla FROM downtime_monthly ORDER BY 1")
        down_cost = opened.frame("SELECT sum(down_cost) FROM capacity_daily").item()
        still_down = opened.frame("SELECT host FROM nodes WHERE down_since IS NOT NULL")
    assert claims.rows() == [
        ("a100", None, None),
        ("back", 8 * 3 * 2, False),
        ("cpu", None, None),
        ("outlasts", 8 * 1 * 3, False),
        ("repriced", 8 * (2 * 2 + 6 * 3), True),
        ("spare", 8 * 1 * 2, False),
        ("west", None, None),
    ]
    assert down_cost == pytest.approx(claims["cost"].sum())
    # No node_up came for `back`, but a job has been scheduled on it since.
    assert still_down.is_empty()
