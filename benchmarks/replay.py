"""Time and memory to judge and price a pipelined job of 16,384 GPUs with one slow rank.

It is run on a trace that times compute, with one rank of each tensor group of four, and on the
Inspector's records of every rank, a tenth of them lost. Time runs from the table in memory to the
findings and the heat map; the peak is the whole process's. Sorting that table is the yardstick.
"""

import json
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from harness import Cost, alternate, check, growth, parser, row, run, run_python

GPUS = 16_384
TARGET_S, TARGET_MB = 5, 2000
INPUTS = {"ops": "a pipeline trace", "collectives": "Inspector records"}
TIMED = """
import json, sys, time
import polars as pl
from flopledger.analytics.stragglers.attribution import attribute_launch, attribute_ops
from flopledger.analytics.stragglers.heat import rank_work
from flopledger.analytics.stragglers.launches import split_launches
from flopledger.analytics.stragglers.wording import findings_of
from flopledger.core.places import NO_PLACES

rows = pl.read_parquet(sys.argv[1]).rechunk()
began_s, began_cpu_s = time.perf_counter(), time.process_time()
{}
wall_s, cpu_s = time.perf_counter() - began_s, time.process_time() - began_cpu_s
print(json.dumps([wall_s, cpu_s, answer]))
"""
JUDGE = TIMED.format("""
found = attribute_ops(rows) if "chunk" in rows else attribute_launch(*split_launches(rows))
findings = [one.finding for one in findings_of(found, NO_PLACES, int(sys.argv[2]))]
rank_work(found.trace, found.processes)
answer = [[one.kind, one.ranks, one.slowdown] for one in findings]
""")
SORT = TIMED.format('answer = len(rows.sort("op", "seq", "duration_us"))')


def timed(code: str, path: Path, gpus: int, answers: list[Any]) -> Cost:
    cost, printed = run_python(code, path, gpus)
    wall_s, cpu_s, answer = json.loads(printed)
    answers.append(answer)
    return replace(cost, wall_s=wall_s, cpu_s=cpu_s)


def write(kind: str, path: Path, scale: float) -> tuple[int, dict[str, Any]]:
    """The job's GPUs, and the truth."""
    gpus = max(round(GPUS * scale / 128), 1) * 128
    writer = Path(__file__).with_name("pipelined_job.py")
    return gpus, json.loads(run(sys.executable, writer, path, gpus, kind)[1])


def check_verdicts(verdicts: list[Any], truth: dict[str, Any]) -> None:
    for findings in verdicts:
        blamed = [finding[:2] for finding in findings]
        check(blamed == [["slow_rank", [truth["rank"]]]], f"{findings}, and not {truth}")
        check(abs(findings[0][2] / truth["slowdown"] - 1) < 0.03, f"{findings}, and not {truth}")


def costs_at(kinds: list[str], path: Path, scale: float) -> dict[str, Cost]:
    costs = {}
    for kind in kinds:
        gpus, truth = write(kind, path, scale)
        verdicts: list[Any] = []
        costs[f"What-if replay, from {INPUTS[kind]}"] = timed(JUDGE, path, gpus, verdicts)
        check_verdicts(verdicts, truth)
    return costs


def compare(kind: str, path: Path, scale: float, repeats: int) -> None:
    gpus, truth = write(kind, path, scale)
    verdicts: list[Any] = []
    counts: list[int] = []
    ours, sorting = alternate(
        repeats,
        partial(timed, JUDGE, path, gpus, verdicts),
        partial(timed, SORT, path, gpus, counts),
    )
    check_verdicts(verdicts, truth)
    limit_s, limit_mb = TARGET_S * max(scale, 1), TARGET_MB * max(scale, 1)
    row(
        f"What-if replay, {gpus:,} GPUs, from {INPUTS[kind]} ({counts[0]:,} rows)",
        f"{ours}, {ours.cpu_s:.1f} CPU-s",
        peak_mb=ours.peak_mb,
        baseline=f"Polars sorts the table: {sorting}",
        result=f"{ours.wall_s / sorting.wall_s:.1f} × the time; "
        f"slowdown {verdicts[0][0][2]:.3f}, truly {truth['slowdown']:.3f}",
        target=f"under {limit_s:g} s and {limit_mb / 1000:g} GB",
        is_met=ours.wall_s < limit_s and ours.peak_mb < limit_mb,
    )


def main() -> None:
    options = parser(__doc__, has_growth=True)
    options.add_argument("--only", choices=INPUTS)
    flags = options.parse_args()
    kinds = [flags.only] if flags.only else list(INPUTS)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.parquet")
        if flags.growth:
            growth(partial(costs_at, kinds, path), flags.scale)
            return
        for kind in kinds:
            compare(kind, path, flags.scale, flags.repeats)


if __name__ == "__main__":
    main()
