"""Store, and report on, the Inspector's files of a simulated job of 4,096 ranks and 60 steps.

The baseline is one `polars.read_ndjson` of all the files. Each is a whole process, with its
imports. Storing ends when the records are durable in a new store, before any analysis.
`--scale` below 1 takes fewer ranks, and above 1 more steps. Each 1 needs 1.3 GB of disk.
"""

import json
import shutil
import tempfile
from pathlib import Path

from harness import FLOPLEDGER, Cost, alternate, check, parser, row, run, run_python

RANKS, STEPS = 4096, 60
LEAST_RATE, MOST_TIMES = 0.4, 4
# In parts of the usual size, or Polars would hold ten times that at `--scale 10`.
READ = """
import pathlib, sys
import polars as pl

files, parts = sorted(pathlib.Path(sys.argv[1]).glob("*/*")), int(sys.argv[2])
print(sum(len(pl.read_ndjson(files[at::parts])) for at in range(parts)))
"""
STORE = """
import pathlib, sys
from flopledger.core.options import Options
from flopledger.ingest.importer import import_paths
from flopledger.sql.store import open_store

with open_store(sys.argv[2], create=True) as store:
    import_paths(store, [pathlib.Path(sys.argv[1])], Options())
    print(store.frame("SELECT count() FROM collectives").item())
"""


def counted(records: int, code: str, *arguments: object) -> Cost:
    cost, printed = run_python(code, *arguments)
    check(int(printed) == records, f"{printed.strip()} of {records} records")
    return cost


def stored(records: int, files: Path, store: Path) -> Cost:
    cost = counted(records, STORE, files, store)
    shutil.rmtree(store)
    return cost


def reported(files: Path, slow_rank: int, slowdown: float) -> Cost:
    cost, printed = run(FLOPLEDGER, "report", "--json", files)
    (job,) = json.loads(printed)["jobs"]
    blamed = [(one["kind"], one["ranks"]) for one in job["findings"] if one["ranks"]]
    check(blamed == [("slow_rank", [slow_rank])], f"{blamed}, and not rank {slow_rank}")
    check(abs(job["slowdown"] / slowdown - 1) < 0.03, f"{job['slowdown']}, and not {slowdown}")
    return cost


def main() -> None:
    flags = parser(__doc__, repeats=2).parse_args()
    ranks = max(round(RANKS * min(flags.scale, 1) / 64), 1) * 64
    steps, slow_rank = round(STEPS * max(flags.scale, 1)), ranks // 3
    with tempfile.TemporaryDirectory() as folder:
        files, truth = Path(folder, "files"), Path(folder, "truth.json")
        shape = ("--gpus", ranks, "--steps", steps, "--fault", f"slow_rank:rank={slow_rank}")
        run(FLOPLEDGER, "simulate", files, *shape, "--formats", "inspector", "--truth", truth)
        slowdown = json.loads(truth.read_text())["jobs"][0]["slowdown"]
        records = sum(file.read_bytes().count(b"\n") for file in files.glob("*/*"))
        reading, storing, reporting = alternate(
            flags.repeats,
            lambda: counted(records, READ, files, max(round(flags.scale), 1)),
            lambda: stored(records, files, Path(folder, "store")),
            lambda: reported(files, slow_rank, slowdown),
        )
    baseline = f"Polars only reads them: {reading}, {reading.peak_mb:,.0f} MB"
    rate, times = reading.wall_s / storing.wall_s, reporting.wall_s / reading.wall_s
    row(
        f"Inspector records from files, stored ({records:,} in {ranks:,} files)",
        f"{storing}, {records / storing.wall_s:,.0f} a second",
        peak_mb=storing.peak_mb,
        baseline=baseline,
        result=f"{rate:.2f} × the rate",
        target=f"{LEAST_RATE} × or more",
        is_met=rate >= LEAST_RATE,
    )
    row(
        f"`report` on Inspector files of {ranks:,} ranks and {steps:,} steps",
        reporting,
        peak_mb=reporting.peak_mb,
        baseline=baseline,
        result=f"{times:.1f} × the time",
        target=f"within {MOST_TIMES} ×",
        is_met=times <= MOST_TIMES,
    )


if __name__ == "__main__":
    main()
