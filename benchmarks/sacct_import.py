"""`flopledger import` of a million rows of sacct, beside Polars only splitting the same file.

The time runs from the program's start until it ends, with every job analysed and in the views.
"""

import json
import math
import shutil
import tempfile
from functools import partial
from pathlib import Path

from fleet_year import Truth, write_year

from harness import FLOPLEDGER, HEADER, Cost, alternate, check, parser, row, run, run_python

ROWS, TARGET_S, TARGET_MB = 1_000_000, 20, 2000
END_S = 1_780_000_000
SPLIT = "import sys, polars; polars.read_csv(sys.argv[1], separator='|', infer_schema=False)"
STORE_FACTS = """
import sys, pathlib
from flopledger.core.options import Options
from flopledger.ingest.importer import import_paths
from flopledger.sql.store import open_store
with open_store(sys.argv[2], create=True) as store:
    print(import_paths(store, [pathlib.Path(sys.argv[1])], Options(tz="UTC"))[0].records)
"""
TOTALS = "SELECT count(), sum(gpu_hours) * 3600, (SELECT sum(gpu_seconds) FROM ledger) FROM jobs"


def store_facts(path: Path, truth: Truth) -> Cost:
    cost, records = run_python(STORE_FACTS, path, store := path.with_name("store"))
    check(int(records) == truth.rows, f"{records} records were read, of {truth.rows}")
    shutil.rmtree(store)
    return cost


def import_file(path: Path, truth: Truth) -> Cost:
    store = path.with_name("store")
    cost, _ = run(FLOPLEDGER, "import", path, "--tz", "UTC", "--price", 2, "--store", store)
    _, totals = run(FLOPLEDGER, "sql", TOTALS, "--format", "JSONCompactEachRow", "--store", store)
    jobs, *gpu_seconds = map(float, json.loads(totals))
    check(jobs == truth.jobs, f"the store has {jobs} jobs, of {truth.jobs}")
    check(all(math.isclose(s, truth.gpu_seconds) for s in gpu_seconds), "the GPU time differs")
    shutil.rmtree(store)
    return cost


def split(path: Path) -> Cost:
    return run_python(SPLIT, path)[0]


def main() -> None:
    flags = parser(__doc__, repeats=1).parse_args()
    target_s, target_mb = TARGET_S * flags.scale, TARGET_MB * max(flags.scale, 1)
    print(HEADER)
    for is_bare in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "sacct.txt"
            truth = write_year(path, END_S, rows=round(ROWS * flags.scale), is_bare=is_bare)
            measures = (partial(measure, path, truth) for measure in (import_file, store_facts))
            whole, facts, base = alternate(flags.repeats, *measures, partial(split, path))
        what = "every row a GPU job" if is_bare else f"{truth.jobs:,} jobs and their steps"
        row(
            f"`sacct`, {truth.rows:,} rows: {what}",
            f"{whole}; {facts.wall_s:.2f} s to stored facts",
            peak_mb=whole.peak_mb,
            baseline=f"Polars splits it in {base}",
            result=f"{whole.cpu_s:.1f} CPU-s, {whole.cpu_s / base.cpu_s:.0f} times the split's",
            target=f"under {target_s:g} s and {target_mb / 1000:g} GB",
            is_met=whole.wall_s < target_s and whole.peak_mb < target_mb,
        )


if __name__ == "__main__":
    main()
