"""The accuracy benchmark must count a wrong answer as one."""

import sys

import pytest

from flopledger.simulator.lifecycle import simulate
from flopledger.simulator.scenarios import scenario
from flopledger.simulator.truth import truth_of

from support import ROOT

sys.path.insert(0, str(ROOT / "benchmarks"))
from accuracy_tables import Outcome, Trial, complaints, share, tables

sys.path.pop(0)


def outcome(kind, *findings, error=0.0):
    truth = truth_of(simulate(scenario(5, 16, kind, layout="dp", steps=3)))
    (rank,) = [rank for incident in truth.incidents for rank in incident.ranks] or [0]
    found = [{"kind": k, "ranks": [rank + offset], "hosts": []} for k, offset in findings]
    job = {"findings": found, "slowdown": truth.slowdown * (1 + error)}
    return Outcome(Trial(5, 16, kind, 0.2 if kind else None), truth, [job])


def test_the_headline_counts_each_kind_of_mistake():
    outcomes = [
        outcome("slow_rank", ("slow_rank", 0)),
        outcome("slow_rank", ("slow_rank", 1)),
        outcome("slow_rank", ("pauses", 0), error=0.04),
        outcome("slow_link", ("slow_rank", 0)),
        outcome(None, ("drift", 0)),
        outcome(None, error=-0.02),
    ]
    assert [len(complaints(one)) for one in outcomes] == [0, 2, 3, 2, 1, 0]
    row = next(line for line in tables(outcomes).splitlines() if line.startswith("| All"))
    counts = [cell.split()[0] for cell in row.split(" | ")[1:]]
    assert counts == ["1/3", "1/3", "1/2", "1/1", "5/6"]


@pytest.mark.parametrize(
    ("hits", "misses", "text"),
    [(10, 0, "10/10 (72–100%)"), (5, 5, "5/10 (24–76%)")],
)
def test_intervals_are_wilsons(hits, misses, text):
    assert share([True] * hits + [False] * misses) == text
