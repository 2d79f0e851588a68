"""The fleet's views and the worked queries, on a small fleet whose answers are known."""

import json
import math
from datetime import datetime
from unittest.mock import ANY

import pytest

from flopledger.dashboards.sections.fleet import DAYS, SUMS
from flopledger.sql.connection import connect
from flopledger.sql.limits import Limits
from flopledger.sql.read_only import Reader

from support import ROOT, T0, event, run, steps, worked_example, write, write_events

QUERIES = ROOT / "examples" / "queries"
# The last midnight of a month, in seconds from T0.
JUNE = int(datetime.fromisoformat("2026-06-01T00:00Z").timestamp()) - T0
HOUR = 3600


def fleet():
    run_of = {"gpus": 8, "gpu_model": "H100", "model": "llama-3.1-8b", "seq_len": 8192}
    example = worked_example()
    for one, hosts in zip(
        [e for e in example if e["event"] == "start"], ["n[1-2]", "n[2-3]"], strict=True
    ):
        one |= {**run_of, "hosts": hosts, "provider": "east", "team": "lm", "cluster": "c"}
    for one in example:
        one |= {"tokens": 1_000_000} if one["event"] == "step" else {}
    # Two hours with no gap, a quarter of them in May. Steps slow down from 30 s to 42 s at 101.
    began, night = JUNE - HOUR // 2, {"job": "night"}
    return [
        *example,
        event("submit", began - 600, **night),
        event("start", began, hosts="n3", provider="west", team="lm", **run_of, **night),
        *steps(1, 100, began, 30, tokens=1_000_000, **night),
        *steps(101, 200, began + 3000, 42, tokens=1_000_000, **night),
        event("end", began + 2 * HOUR, state="COMPLETED", **night),
        # It has no steps, and ends on the stroke of midnight.
        event("submit", JUNE - HOUR - 5, job="blind"),
        event(
            "start", JUNE - HOUR, job="blind", gpus=3, provider="west", team="cv", gpu_model="H100"
        ),
        event("end", JUNE, job="blind", state="FAILED"),
        event("node_down", JUNE - 2 * HOUR, job="", hosts="N1.example", reason="xid"),
        event("node_down", JUNE - HOUR, job="", hosts="n1", reason="xid"),
        event("node_down", JUNE - HOUR, job="", hosts="n1", reason="cable"),
        event("node_up", JUNE + HOUR // 2, job="", hosts="n1", reason="cable"),
        event("node_up", JUNE + HOUR, job="", hosts="n1", reason="xid"),
        event("node_up", JUNE, job="", hosts="n2", reason="never down"),
        event("node_down", JUNE, job="", hosts="r[1-2]n[09-10,7],lone", reason="power"),
        event("node_up", JUNE + HOUR, job="", hosts="r[1-2]n[09-10],r1n7,lone"),
    ]


@pytest.fixture(scope="module")
def client(tmp_path_factory, module_store):
    folder = tmp_path_factory.mktemp("fleet")
    write_events(folder / "events.csv", fleet())
    gpu = 'DCGM_FI_DEV_GPU_UTIL{{gpu="{0}",UUID="GPU-{0}",modelName="H100",Hostname="n2.x"}} 9\n'
    write(folder / "page.txt", gpu.format(0) + gpu.format(1))
    assert run("import", folder, "--price", 2, "--store", module_store).exit_code == 0
    with connect(str(module_store), create=False) as opened:
        opened.command(
            "INSERT INTO result_findings (run, job_id, kind, ranks, hosts, cost_gpu_hours, action) "
            "SELECT run, job_id, 'slow_rank', [5], if(job_id = 'j', ['n2', 'n3'], ['N3.example']), "
            "if(job_id = 'j', 3, 1), 'Drain' FROM result_pointers FINAL WHERE job_id != 'blind'"
        )
        yield opened


@pytest.fixture(scope="module")
def ask(client):
    reader = Reader(client, Limits())

    def rows(sql, **parameters):
        body = reader.run(sql, "JSONCompactEachRow", parameters).body
        return [json.loads(line) for line in body.splitlines()]

    return rows


def close_to(rows):
    return [
        [pytest.approx(v, rel=1e-3) if isinstance(v, float) else v for v in row] for row in rows
    ]


def test_outages_pair_by_host_and_reason(ask):
    assert ask(
        "SELECT host, reason, down_s, end IS NULL FROM node_outages ORDER BY host, start"
    ) == [
        ["lone", "power", HOUR, 0],
        ["n1", "xid", 3 * HOUR, 0],
        ["n1", "cable", 1.5 * HOUR, 0],
        *([host, "power", HOUR, 0] for host in ("r1n09", "r1n10", "r1n7", "r2n09", "r2n10")),
        ["r2n7", "power", 1.5 * HOUR, 1],
    ]


def test_nodes(ask):
    columns = (
        "host, clusters, gpus, gpu_model, outages, down_s, jobs, attempts, gpu_hours, down_reasons"
    )
    assert ask(
        f"SELECT {columns} FROM nodes WHERE host LIKE 'n%' OR down_since > 0 ORDER BY host"
    ) == close_to(
        [
            ["n1", ["c"], None, None, 2, 3 * HOUR, 1, 1, 4 * 680 / HOUR, []],
            ["n2", ["c"], 2, "H100", 0, 0, 1, 2, 4 * 1070 / HOUR, []],
            ["n3", ["c"], None, None, 0, 0, 2, 2, 4 * 390 / HOUR + 16, []],
            ["r2n7", [], None, None, 1, 1.5 * HOUR, 0, 0, None, ["power"]],
        ]
    )


def test_days_are_cut_at_utc_midnight_in_any_zone(ask):
    columns = "day, team, attempts_started, interruptions, gpu_hours, cost, goodput, coverage"
    sql = f"SELECT {columns} FROM fleet_daily ORDER BY 1, 2 SETTINGS session_timezone = 'Japan'"
    assert ask(sql) == close_to(
        [
            ["2026-05-28", "lm", 2, 1, 8 * 1070 / HOUR, 16 * 1070 / HOUR, 500 / 1070, 1],
            ["2026-05-31", "cv", 1, 1, 3, 6, None, 0],
            ["2026-05-31", "lm", 1, 0, 4.0, 8.0, 1, 1],
            ["2026-06-01", "lm", 0, 0, 12.0, 24.0, 1, 1],
        ]
    )


def test_each_entry_of_the_days_sums_to_the_ledger(ask):
    entries = ask("SELECT entry, sum(gpu_seconds) / 3600 FROM ledger GROUP BY entry")
    sums = ", ".join(f"sum({entry}_gpu_hours)" for entry, _ in entries)
    assert len(entries) == 8
    assert ask(f"SELECT {sums} FROM fleet_daily") == [pytest.approx([h for _, h in entries])]


def test_the_front_pages_days_are_those_of_the_view(ask):
    quick, plain = (
        ask(f"SELECT toString(day), {SUMS} FROM {days} GROUP BY day ORDER BY day")
        for days in (DAYS, "fleet_daily")
    )
    assert len(plain) == 3
    assert quick == [pytest.approx(row) for row in plain]


EXAMPLE_HOURS = 8 * 1070 / HOUR
ANSWERS = {
    "suspect_nodes": [
        ["n3", 2, 2.5, 0, 0, 2, None, []],
        ["n2", 1, 1.5, 0, 1, 2, None, []],
        ["n1", 0, None, 2, 1, 1, None, []],
        *(
            [host, 0, None, 1, 0, 0, None, []]
            for host in ("lone", "r1n09", "r1n10", "r1n7", "r2n09", "r2n10")
        ),
        ["r2n7", 0, None, 1, 0, 0, "2026-06-01 00:00:00.000000", ["power"]],
    ],
    "costliest_findings": [
        ["j", "slow_rank", [5], ["n2", "n3"], 0, 3, [], "Drain"],
        ["night", "slowdown", [], [], 0.9, 2.67, [ANY], ANY],
        ["night", "slow_rank", [5], ["N3.example"], 0, 1, [], "Drain"],
    ],
    "where_the_hours_went": [
        [entry, 8 * seconds / HOUR, seconds / 1070]
        for entry, seconds in zip(
            ("productive", "stall", "lost_work", "startup", "checkpoint", "restore", "teardown"),
            (500, 300, 100, 90, 40, 30, 10),
            strict=True,
        )
    ],
    "step_time_by_hundred": [[1, 1, 30, None], [1, 101, 42, 1.4]],
    "restart_costs": [[1, "NODE_FAIL", 8 * 300 / HOUR, 8 * 100 / HOUR, 10, 120, 8 * 60 / HOUR]],
    "checkpoint_interval": [[1, 1070, math.sqrt(2 * 20 * 1070)]],
    "compare_two_runs": [["j", 60, 10, 10, 10], ["night", 200, 30, 42, 42]],
    "cost_per_useful_hour": [
        ["east", "H100", 2.0, 2 * 1070 / 500, 0],
        ["west", "H100", 2.0, 2.0, 3 / 19],
    ],
    # The exact interval for a count of one is 0.025 to 5.57. Byar's lower end is 0.0131.
    "provider_reliability": [
        [provider, 1, hours, hours / 5.564, hours / 0.01307]
        for provider, hours in (("east", EXAMPLE_HOURS), ("west", 19.0))
    ],
    "downtime_by_month": [
        ["lone", "2026-06-01", 1, 1 - 1 / 720],
        ["n1", "2026-05-01", 2, 1 - 2 / 744],
        *(
            [host, "2026-06-01", 1, 1 - 1 / 720]
            for host in ("n1", "r1n09", "r1n10", "r1n7", "r2n09", "r2n10")
        ),
        ["r2n7", "2026-06-01", 1.5, 1 - 1.5 / 720],
    ],
    "cost_per_billion_tokens": [
        ["llama-3.1-8b", "bf16", 8, "east", 2 * EXAMPLE_HOURS / 0.05, 1],
        ["llama-3.1-8b", "bf16", 8, "west", 2 * 16 / 0.2, 1],
    ],
    "chargeback": [
        ["2026-05-01", "cv", 3, 6, 0, 0, 0],
        ["2026-05-01", "lm", 4 + EXAMPLE_HOURS, 8 + 2 * EXAMPLE_HOURS, 0, 8 * 300 / HOUR, 1],
        ["2026-06-01", "lm", 12.0, 24.0, 0, 0, 1],
    ],
    "queue_wait_by_size": [[4, 1, 5, 5], [8, 2, 350, 600]],
}


@pytest.mark.parametrize("path", sorted(QUERIES.glob("*.sql")), ids=lambda path: path.stem)
def test_a_worked_query(ask, path):
    job = "night" if path.stem == "step_time_by_hundred" else "j"
    assert ask(path.read_text(), job=job, other="night", save_s="20") == close_to(
        ANSWERS[path.stem]
    )
    assert path.name in (ROOT / "docs" / "sql.md").read_text()
