"""`flopledger import` of a million rows of sacct, beside Polars only splitting the same file.

The time runs from the program's start until it ends, with every job analysed and in the views.
"""

import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from fleet_year import Truth, write_year

from harness import FLOPLEDGER, HEADER, Cost, alternate, check, growth, parser, row, run, run_python

ROWS, TARGET_S, TARGET_MB = 1_000_000, 20, 2000
SHAPES = {"steps": "jobs and their steps", "bare": "every row a GPU job"}
END_S = 1_780_000_000
SPLIT = "import sys, polars; polars.read_csv(sys.argv[1], separator='|', infer_schema=False)"
TOTALS = "SELECT count(), sum(gpu_hours) * 3600, (SELECT sum(gpu_seconds) FROM ledger) FROM jobs"


def import_file(path: Path, truth: Truth) -> Cost:
    store = path.with_name("store")
    cost, said = run(FLOPLEDGER, "import", path, "--tz", "UTC", "--price", 2, "--store", store)
    check(f"({truth.rows:,} records)" in said, f"{said.strip()} The file has {truth.rows:,} rows.")
    _, totals = run(FLOPLEDGER, "sql", TOTALS, "--format", "JSONCompactEachRow", "--store", store)
    jobs, *gpu_seconds = map(float, json.loads(totals))
    check(jobs == truth.jobs, f"the store has {jobs} jobs, of {truth.jobs}")
    check(all(math.isclose(s, truth.gpu_seconds) for s in gpu_seconds), "the GPU time differs")
    shutil.rmtree(store)
    return cost


def split(path: Path) -> Cost:
    return run_python(SPLIT, path)[0]


@contextmanager
def written(shape: str, scale: float) -> Iterator[tuple[Path, Truth]]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "sacct.txt"
        yield path, write_year(path, END_S, rows=round(ROWS * scale), is_bare=shape == "bare")


def costs_at(shapes: list[str], scale: float) -> dict[str, Cost]:
    costs = {}
    for shape in shapes:
        with written(shape, scale) as (path, truth):
            costs[f"`sacct`, {SHAPES[shape]}"] = import_file(path, truth)
    return costs


def compare(shape: str, scale: float, repeats: int) -> None:
    with written(shape, scale) as (path, truth):
        whole, base = alternate(repeats, partial(import_file, path, truth), partial(split, path))
    target_s, target_mb = TARGET_S * scale, TARGET_MB * max(scale, 1)
    row(
        f"`sacct`, {truth.rows:,} rows and {truth.jobs:,} jobs: {SHAPES[shape]}",
        whole,
        peak_mb=whole.peak_mb,
        baseline=f"Polars splits it in {base}",
        result=f"{whole.cpu_s:.1f} CPU-s, {whole.cpu_s / base.cpu_s:.0f} times the split's",
        target=f"under {target_s:g} s and {target_mb / 1000:g} GB",
        is_met=whole.wall_s < target_s and whole.peak_mb < target_mb,
    )


def main() -> None:
    options = parser(__doc__, repeats=1, has_growth=True)
    options.add_argument("--only", choices=SHAPES, help="with the jobs' steps, or as from sacct -X")
    flags = options.parse_args()
    # For the check of the totals, which is not timed.
    os.environ |= {"FLOPLEDGER_SQL_MAX_MEMORY_MB": "8192", "FLOPLEDGER_SQL_MAX_SECONDS": "300"}
    shapes = [flags.only] if flags.only else list(SHAPES)
    if flags.growth:
        growth(partial(costs_at, shapes), flags.scale)
        return
    print(HEADER)
    for shape in shapes:
        compare(shape, flags.scale, flags.repeats)


if __name__ == "__main__":
    main()
