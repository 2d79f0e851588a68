"""Precision, recall and false alarms of `lemon_node`, on seeded fleets with and without lemons.

Usage: python benchmarks/lemons.py [FIRST_SEED:LAST_SEED]. The thresholds were set on seeds below
1000. A plain count, which names the node with the most failures, is shown beside it.
"""

import sys
from collections import Counter
from dataclasses import replace

from flopledger.analytics.health.history import attempt_history
from flopledger.analytics.health.holdings import holdings
from flopledger.analytics.health.lemons import find_lemons
from flopledger.core.frames import US_PER_S
from flopledger.core.health import NODE_OUTAGES
from flopledger.core.places import NO_PLACES
from flopledger.core.results import ATTEMPTS, FINDINGS, JOBS, LEDGER
from flopledger.simulator.node_failures import Attempt, Plan, attempts

CASES = {
    "no lemon": Plan(0),
    "no lemon, failures 10× as common": Plan(0, failures_per_node_day=0.065),
    "no lemon, nodes named": Plan(0, failures_per_node_day=0.065, traced=0.7),
    "one lemon, 10×": Plan(0, lemons=1, lemon_factor=10),
    "one lemon, 30×": Plan(0, lemons=1),
    "one lemon, 30×, nodes named": Plan(0, lemons=1, traced=0.7),
    "one lemon, 100×": Plan(0, lemons=1, lemon_factor=100),
    "three lemons, 100×": Plan(0, lemons=3, lemon_factor=100),
    "one lemon, 300×, shown only as FAILED": Plan(
        0, lemons=1, lemon_factor=300, failure_state="FAILED"
    ),
}
CAUSES = {"COMPLETED": "completed", "FAILED": "crash", "NODE_FAIL": "node_failure"}


def lemons_in(ran: list[Attempt]) -> list[list[str]]:
    """The hosts of each finding."""
    rows = [
        one._asdict()
        | {
            "job_id": one.job,
            "attempt": number,
            "start": round(one.start_s * US_PER_S),
            "end": round(one.end_s * US_PER_S),
            "gpus": 8 * len(one.hosts),
            "cause": CAUSES[one.state],
            "is_interruption": one.state != "COMPLETED",
        }
        for number, one in enumerate(ran)
    ]
    results = {
        ATTEMPTS: ATTEMPTS.from_rows(rows),
        JOBS: JOBS.from_rows(list({row["job"]: row for row in rows}.values())),
        LEDGER: LEDGER.empty(),
        FINDINGS: FINDINGS.empty(),
    }
    held = holdings(attempt_history(results), NODE_OUTAGES.empty())
    return [finding.hosts for finding in find_lemons(held, NO_PLACES).values()]


def main(seeds: range) -> None:
    print(f"128 nodes, 30 days, seeds {seeds.start} to {seeds.stop - 1}\n")
    print("| Fleet | Fleets with a false alarm | Precision | Recall | Undecided | Plain count |")
    print("|---|---|---|---|---|---|")
    for name, plan in CASES.items():
        tally: Counter[str] = Counter()
        for seed in seeds:
            ran, lemons = attempts(replace(plan, seed=seed))
            found = lemons_in(ran)
            named = {host for hosts in found for host in hosts}
            failed = Counter(h for a in ran if a.state == plan.failure_state for h in a.hosts)
            tally.update(
                named=len(named),
                right=len(named.intersection(lemons)),
                undecided=found.count([]),
                false=bool(named.difference(lemons) or (found and not lemons)),
                counted=sum(host in lemons for host, _ in failed.most_common(1)),
            )
        cells = [f"{tally['false']} of {len(seeds)}", "-", "-", str(tally["undecided"]), "-"]
        if plan.lemons:
            cells[1] = f"{tally['right']} of {tally['named']}"
            cells[2] = f"{tally['right']} of {plan.lemons * len(seeds)}"
            cells[4] = f"{tally['counted']} of {len(seeds)}"
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(range(*map(int, (sys.argv[1:] or ["1000:1100"])[0].split(":"))))
