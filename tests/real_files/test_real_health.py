"""Public fault traces, kernel logs and nccl-tests runs."""

import gzip
import json

import pytest

from support import DATA, event, expected, needs_data, report, write_events

pytestmark = needs_data
DAY_S = 86_400


def test_the_infinitehbd_trace(tmp_path):
    trace = json.loads(
        gzip.decompress((DATA / "jobs/traces/infinitehbd-fault-trace.json.gz").read_bytes())
    )
    events = [
        event(
            "node_down" if one["event_type"] == "fault_start" else "node_up",
            one["event_time"] * DAY_S,
            job="",
            hosts=one["node_id"],
            reason=" / ".join(one["fault_type"].values()),
        )
        for one in trace
    ]
    # The trace names only servers that failed. Its authors watched 400 of them for 348 days.
    failed = {one["node_id"] for one in trace}
    servers = ",".join([*failed, f"unfailing[1-{400 - len(failed)}]"])
    events += [event("node_up", day * DAY_S, job="", hosts=servers) for day in (1, 349)]
    (fleet,) = report(write_events(tmp_path / "faults.csv", events))["reliability"]
    assert (fleet["nodes"], fleet["node_days"], fleet["failures"]) == (400, 400 * 348, 584)
    assert fleet["failures_per_1000_node_days"] == pytest.approx(4.195, abs=5e-4)
    assert fleet["median_repair_h"] == pytest.approx(20.39, abs=5e-3)
    assert fleet["mean_repair_h"] == pytest.approx(132.84, abs=5e-3)
    assert fleet["median_repair_h_low"] < 20.39 < fleet["median_repair_h_high"]


def test_listings_of_nodes_give_no_rate():
    assert report(DATA / "jobs" / "nodes")["reliability"] == []


def test_a_storm_is_a_few_incidents():
    findings = report(DATA / "gpu" / "xid_storm_syslog.log.gz")["findings"]
    assert sorted(finding["summary"][:6] for finding in findings) == ["Xid 32", *["Xid 62"] * 3]
    assert {tuple(finding["hosts"]) for finding in findings} == {("sdu-dpai-turing-1",)}


def test_only_the_broken_run_of_nccl_tests_is_a_failed_check():
    document = report(DATA / "nccl" / "nccl_tests")
    (finding,) = document["findings"]
    assert (finding["kind"], finding["hosts"]) == ("failed_check", ["cnode2-001", "cnode2-003"])
    facts = expected("nccl")
    facts = facts.get("files", facts)
    for path in (DATA / "nccl" / "nccl_tests").iterdir():
        found = [check for check in document["checks"] if check["path"].endswith(path.name)]
        verdicts = {"failed", "slow"} if path.name.startswith("failed") else {"passed"}
        assert {check["verdict"] for check in found} == verdicts
        last_rows = [
            run.get("last_row_out_of_place", {}) for run in facts[f"nccl_tests/{path.name}"]
        ]
        assert sorted(check["bus_gb_per_s"] or 0 for check in found) == pytest.approx(
            sorted(row.get("busbw", 0) for row in last_rows), rel=0.03
        )
