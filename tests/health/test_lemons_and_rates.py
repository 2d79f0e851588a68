"""Lemon nodes and reliability, from the jobs' results, with no store."""

import random

import pytest
from polars.testing import assert_frame_equal

from flopledger.analytics.health import history
from flopledger.analytics.health.book import FaultBook
from flopledger.analytics.health.fleet import Fleet
from flopledger.analytics.health.intervals import median_interval, poisson_interval
from flopledger.core.health import FLEET_FINDINGS, NODE_EVENTS, NODE_OUTAGES, RELIABILITY
from flopledger.core.places import NO_PLACES
from flopledger.core.results import ATTEMPTS, FINDINGS, JOBS, LEDGER
from flopledger.simulator.node_failures import Attempt, Plan, attempts

HOUR = 3600
CAUSES = {"COMPLETED": "completed", "FAILED": "crash", "NODE_FAIL": "node_failure"}


def results_of(rows):
    jobs = {row["job_id"]: row for row in rows}
    results = {ATTEMPTS: ATTEMPTS.from_rows(rows), JOBS: JOBS.from_rows(list(jobs.values()))}
    return results | {view: view.empty() for view in (LEDGER, FINDINGS)}


def analysed(ran, outages=(), providers=None, rows_a_part=10**9):
    rows = [
        one._asdict()
        | {"job_id": one.job, "attempt": n, "gpus": 8 * len(one.hosts), "cause": CAUSES[one.state]}
        | {"start": round(one.start_s * 10**6), "end": round(one.end_s * 10**6)}
        | {"is_interruption": one.state != "COMPLETED", "provider": (providers or {}).get(one.job)}
        for n, one in enumerate(ran)
    ]
    fleet = Fleet()
    parts = (rows[at : at + rows_a_part] for at in range(0, len(rows), rows_a_part))
    fleet.set_history(map(results_of, parts))
    spans = [
        {"host": host, "start": down_s * 10**6, "end": up_s * 10**6, "is_planned": is_planned}
        for host, down_s, up_s, is_planned in outages
    ]
    events = [
        {"hosts": span["host"], "time": span[edge], "event": name}
        for span in spans
        for edge, name in (("start", "node_down"), ("end", "node_up"))
    ]
    fleet.set_facts(
        {NODE_OUTAGES: NODE_OUTAGES.from_rows(spans), NODE_EVENTS: NODE_EVENTS.from_rows(events)}
    )
    return fleet.changed_results(FaultBook(), {}, NO_PLACES)


def lemons(ran, outages=()):
    return sorted(analysed(ran, outages)[FLEET_FINDINGS]["hosts"].to_list())


def rounds(groups_of, state_of, count=24):
    """A job for each group of nodes in each round of six hours."""
    return [
        Attempt(
            f"{n}-{g}",
            f"u{(n + g) % 5}",
            hosts,
            6 * n * HOUR,
            (6 * n + 5) * HOUR,
            state_of(n, hosts),
            None,
        )
        for n in range(count)
        for g, hosts in enumerate(groups_of(n))
    ]


def fixed(n):
    return [[f"n{k}", f"n{k + 1}"] for k in range(0, 16, 2)]


def fails(host, state="NODE_FAIL"):
    return lambda n, hosts: state if host in hosts and n % 3 else "COMPLETED"


@pytest.mark.parametrize("state", ["NODE_FAIL", "FAILED"])
def test_a_lemon_is_named_and_those_that_shared_its_jobs_are_not(state):
    def shuffled(n):
        names = [f"n{k}" for k in range(1, 16)]
        names = ["n0", *names[n % 15 :], *names[: n % 15]]
        return [names[k : k + 2] for k in range(0, 16, 2)]

    assert lemons(rounds(shuffled, fails("n0", state), 45)) == [["n0"]]


def test_nodes_that_always_ran_together_cannot_be_told_apart_until_one_is_taken_out():
    ran = rounds(fixed, fails("n5"))
    (finding,) = analysed(ran)[FLEET_FINDINGS].to_dicts()
    assert (finding["hosts"], finding["summary"][:13]) == ([], "One of n4, n5")
    outages = [("n5", a.end_s, a.end_s + 60, False) for a in ran if a.state == "NODE_FAIL"]
    assert lemons(ran, outages) == [["n5"]]


def test_a_node_that_only_works_more_is_no_lemon():
    def groups(n):
        return [["busy"]] + ([[f"n{k}"] for k in range(10)] if n % 20 == 0 else [])

    assert (
        lemons(rounds(groups, lambda n, h: "NODE_FAIL" if n % 10 == 5 else "COMPLETED", 60)) == []
    )


def test_one_crash_that_kills_many_jobs_counts_once():
    healthy = rounds(fixed, lambda *_: "COMPLETED")
    killed = [Attempt(f"k{n}", f"u{n}", ["n0"], 0, HOUR + n, "NODE_FAIL", None) for n in range(8)]
    assert lemons(healthy + killed) == []
    assert analysed(healthy + killed)[RELIABILITY]["failures"].item() == 1


def test_one_users_failing_program_makes_no_lemon():
    ran = rounds(lambda n: [[f"n{k}"] for k in range(8)], lambda *_: "COMPLETED")
    broken = [a._replace(state="FAILED", user="u0") if a.hosts == ["n3"] else a for a in ran]
    assert lemons(broken) == []


@pytest.mark.parametrize("planted", [0, 2])
def test_a_seeded_fleet(planted):
    ran, truth = attempts(Plan(1000, nodes=64, lemons=planted, lemon_factor=150))
    assert lemons(ran) == [[host] for host in truth]


def test_rates_by_provider_count_each_failure_once():
    ran = [
        Attempt("a", "u", ["a1", "a2"], 0, 120 * HOUR, "NODE_FAIL", None),
        Attempt("a", "u", ["a1", "a2"], 130 * HOUR, 240 * HOUR, "NODE_FAIL", None),
        Attempt("b", "u", ["b1"], 0, 240 * HOUR, "FAILED", None),
    ]
    outages = [("a1", 120 * HOUR, 126 * HOUR, False), ("a2", 121 * HOUR, 129 * HOUR, True)]
    east, west = analysed(ran, outages, {"a": "east", "b": "west"})[RELIABILITY].to_dicts()
    figures = ("provider", "nodes", "node_days", "failures", "mtbf_h", "median_repair_h")
    assert [east[name] for name in figures] == ["east", 2, 20, 2, 240, 6]
    assert (east["interruptions"], east["gpu_hours_per_interruption"]) == (2, 16 * 230 / 2)
    assert [west[name] for name in figures] == ["west", 1, 10, 0, None, None]
    assert (west["mtbf_h_low"], west["mtbf_h_high"]) == (pytest.approx(240 / 3.689, 1e-3), None)


def test_the_intervals_are_those_of_the_tables():
    assert poisson_interval(10) == pytest.approx((4.795, 18.39), 1e-3)
    assert poisson_interval(30) == pytest.approx((20.24, 42.83), 1e-3)
    assert median_interval(range(1, 6)) == (None, None)
    assert median_interval(range(1, 7)) == (1, 6)
    assert median_interval(range(1, 101)) == (40, 61)


def test_summing_the_old_attempts_changes_no_figure(monkeypatch):
    chance, ran, providers = random.Random(1), [], {}
    for n in range(600):
        start_s, hosts = n * 12 * HOUR, [f"n{k}" for k in chance.sample(range(9), 1 + n % 3)]
        has_failed = chance.random() < (0.5 if "n0" in hosts else 0.02)
        ending = {"state": "NODE_FAIL" if has_failed else "COMPLETED"}
        blank = Attempt(*[None] * len(Attempt._fields))
        ran.append(
            blank._replace(job=str(n), hosts=hosts, start_s=start_s, end_s=start_s + 9000, **ending)
        )
        providers[str(n)] = ("east", "west", None)[n % 5 % 3]
    # These two nodes are in none of the recent attempts.
    ran[:4] = [one._replace(hosts=["old1", "old2"], state="COMPLETED") for one in ran[:4]]
    summed = analysed(ran, providers=providers)
    # The oldest come first, and are only known to be old from the later parts.
    in_parts = analysed(ran, providers=providers, rows_a_part=70)
    monkeypatch.setattr(history, "WINDOW_DAYS", 10**4)
    whole = analysed(ran, providers=providers)
    assert whole[FLEET_FINDINGS]["hosts"].to_list() == [["n0"]]
    for table in (RELIABILITY, FLEET_FINDINGS):
        assert_frame_equal(summed[table], whole[table], rel_tol=1e-12)
        assert_frame_equal(in_parts[table], whole[table], rel_tol=1e-12)
