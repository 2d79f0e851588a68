"""How often `flopledger report` names what was planted, as Markdown for docs/accuracy.md.

Each seed is one simulated job, written as files and read by the command. Seeds from 1000 are held
out: tune on lower ones. Misses are listed on standard error.
"""

import argparse
import json
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from accuracy_tables import Outcome, Trial, complaints, tables
from click.testing import CliRunner

from flopledger.app.cli import main as flopledger
from flopledger.simulator.files import write_files
from flopledger.simulator.lifecycle import simulate
from flopledger.simulator.scenarios import LAYOUTS, layouts_for, poor_traces, scenario
from flopledger.simulator.truth import truth_of

HELD_OUT = "1000:1300"
# Of each 100 seeds. The four scales cost about the same.
SCALES = {64: 76, 256: 17, 1024: 5, 4096: 2}
# Kind, size, and whether it begins half way.
Case = tuple[str | None, float | None] | tuple[str, float, bool]
AT_EVERY_SCALE: list[Case] = [
    *(("slow_rank", 0.05), (None, None), ("slow_rank", 0.1), ("sequence_imbalance", 0.2)),
    *(("slow_rank", 0.05), ("slow_link", 3), ("slow_rank", 0.3), ("stage_imbalance", 0.3)),
    *(("slow_rank", 0.05), (None, None), ("slow_rank", 0.1), ("expert_imbalance", 0.5)),
]
IN_SMALL_JOBS: list[Case] = [
    *AT_EVERY_SCALE,
    *(("pauses", 0.1), ("drift", 0.2), ("data_stall", 0.5), ("placement", None), (None, None)),
    *(("pauses", 0.5), ("slow_link", 1), ("stage_imbalance", 0.1), ("sequence_imbalance", 0.1)),
    *(("slow_rank", 0.02), ("hang", None), ("slow_rank", 0.1, True), ("slow_link", 3, True)),
]
RANKS_IN_ONE_REPORT = 1024


def trial_of(seed: int, flags: argparse.Namespace) -> Trial:
    """Each scale goes round its list of cases, so that any range of seeds has a fair mix."""
    slots = [(ranks, n) for ranks, count in SCALES.items() for n in range(count)]
    ranks, nth = slots[seed % len(slots)]
    turn = seed // len(slots) * SCALES[ranks] + nth
    if flags.ranks:
        ranks, turn = flags.ranks, seed
    cases = AT_EVERY_SCALE if ranks > 256 and not flags.kinds else IN_SMALL_JOBS
    cases = [case for case in cases if not flags.kinds or (case[0] or "healthy") in flags.kinds]
    return Trial(seed, ranks, *cases[turn % len(cases)])


def judge(trials: list[Trial], flags: argparse.Namespace) -> list[Outcome]:
    """Small jobs share a report, a day apart, to save opening a store for each."""
    planted = {}
    with tempfile.TemporaryDirectory(prefix="flopledger-accuracy-") as folder:
        for day, trial in enumerate(trials):
            job = scenario(*asdict(trial).values(), layout=flags.layout, steps=flags.steps)
            job = replace(job, submit_s=job.submit_s + day * 86_400, noise=flags.noise, restarts=0)
            recording = poor_traces(trial.seed)
            if trial.kind == "hang":
                recording = replace(recording, formats=(*recording.formats, "flight_recorder"))
            run = simulate(job)
            write_files(run, Path(folder, f"seed-{trial.seed}"), recording)
            planted[trial] = truth_of(run)
        jobs = report(folder)
    return [
        Outcome(trial, truth, [job for job in jobs if f"/seed-{trial.seed}/" in job["inputs"][0]])
        for trial, truth in planted.items()
    ]


def report(folder: str) -> list[dict[str, Any]]:
    result = CliRunner().invoke(flopledger, ["report", "--json", folder], catch_exceptions=False)
    if result.exit_code:
        raise RuntimeError(result.stderr)
    document = json.loads(result.stdout)
    for warning in {warning for one in document["inputs"] for warning in one["warnings"]}:
        print(f"warning: {warning}", file=sys.stderr)
    return document["jobs"]


def batches(trials: list[Trial]) -> list[list[Trial]]:
    found = []
    for ranks in sorted({trial.ranks for trial in trials}, reverse=True):
        own = [trial for trial in trials if trial.ranks == ranks]
        size = max(RANKS_IN_ONE_REPORT // ranks, 1)
        found += [own[i : i + size] for i in range(0, len(own), size)]
    return found


def main() -> None:
    kinds = sorted({kind or "healthy" for kind, *_ in IN_SMALL_JOBS})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", default=HELD_OUT, metavar="FROM:TO", help="TO is left out")
    parser.add_argument("--ranks", type=int, help="one scale for every seed")
    parser.add_argument("--max-ranks", type=int, default=2**20, help="skip the larger jobs")
    parser.add_argument("--kinds", nargs="+", choices=kinds, metavar="KIND")
    parser.add_argument("--layout", choices=LAYOUTS)
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--noise", type=float, default=1, help="a multiple of the measured noise")
    parser.add_argument("--workers", type=int, default=2)
    flags = parser.parse_args()
    trials = [trial_of(seed, flags) for seed in range(*map(int, flags.seeds.split(":")))]
    trials = [trial for trial in trials if trial.ranks <= flags.max_ranks]
    trials = [t for t in trials if not flags.layout or flags.layout in layouts_for(t.kind)]
    if not trials:
        parser.error("these flags leave no job to run")
    began_s, outcomes = time.perf_counter(), []
    with ProcessPoolExecutor(flags.workers, multiprocessing.get_context("spawn")) as pool:
        for future in [pool.submit(judge, batch, flags) for batch in batches(trials)]:
            for outcome in future.result():
                outcomes.append(outcome)
                if found := complaints(outcome):
                    print(f"{outcome}: {'; '.join(found)}", file=sys.stderr, flush=True)
    print(f"Seeds {flags.seeds}: {len(outcomes)} jobs of {flags.steps} steps.\n")
    print(tables(outcomes))
    print(f"This took {time.perf_counter() - began_s:.0f} s.", file=sys.stderr)


if __name__ == "__main__":
    main()
