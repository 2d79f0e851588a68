"""Store, and report on, the Inspector's files of a simulated job of 4,096 ranks and 60 steps.

The baseline is one `polars.read_ndjson` of all the files. Each is a whole process, with its
imports. Storing ends when the records are durable in a new store, before any analysis.
`--scale` below 1 takes fewer ranks, and above 1 more steps. Each 1 needs 1.3 GB of disk.
"""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness import FLOPLEDGER, Cost, alternate, check, growth, parser, row, run, run_python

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


@dataclass(frozen=True)
class Job:
    files: Path
    ranks: int
    steps: int
    records: int
    slow_rank: int
    slowdown: float


def counted(records: int, code: str, *arguments: object) -> Cost:
    cost, printed = run_python(code, *arguments)
    check(int(printed) == records, f"{printed.strip()} of {records} records")
    return cost


def stored(job: Job) -> Cost:
    store = job.files.with_name("store")
    cost = counted(job.records, STORE, job.files, store)
    shutil.rmtree(store)
    return cost


def reported(job: Job) -> Cost:
    cost, printed = run(FLOPLEDGER, "report", "--json", job.files)
    (found,) = json.loads(printed)["jobs"]
    blamed = [(one["kind"], one["ranks"]) for one in found["findings"] if one["ranks"]]
    check(blamed == [("slow_rank", [job.slow_rank])], f"{blamed}, and not rank {job.slow_rank}")
    slowdown = found["slowdown"]
    check(abs(slowdown / job.slowdown - 1) < 0.03, f"{slowdown}, and not {job.slowdown}")
    return cost


@contextmanager
def simulated(scale: float) -> Iterator[Job]:
    ranks = max(round(RANKS * min(scale, 1) / 64), 1) * 64
    steps, slow_rank = round(STEPS * max(scale, 1)), ranks // 3
    with tempfile.TemporaryDirectory() as folder:
        files, truth = Path(folder, "files"), Path(folder, "truth.json")
        shape = ("--gpus", ranks, "--steps", steps, "--fault", f"slow_rank:rank={slow_rank}")
        run(FLOPLEDGER, "simulate", files, *shape, "--formats", "inspector", "--truth", truth)
        slowdown = json.loads(truth.read_text())["jobs"][0]["slowdown"]
        records = sum(file.read_bytes().count(b"\n") for file in files.glob("*/*"))
        yield Job(files, ranks, steps, records, slow_rank, slowdown)


def costs_at(scale: float) -> dict[str, Cost]:
    with simulated(scale) as job:
        return {"Inspector files, stored": stored(job), "`report` on them": reported(job)}


def main() -> None:
    flags = parser(__doc__, repeats=2, has_growth=True).parse_args()
    if flags.growth:
        growth(costs_at, flags.scale)
        return
    with simulated(flags.scale) as job:
        reading, storing, reporting = alternate(
            flags.repeats,
            lambda: counted(job.records, READ, job.files, max(round(flags.scale), 1)),
            lambda: stored(job),
            lambda: reported(job),
        )
    baseline = f"Polars only reads them: {reading}, {reading.peak_mb:,.0f} MB"
    rate, times = reading.wall_s / storing.wall_s, reporting.wall_s / reading.wall_s
    row(
        f"Inspector records from files, stored ({job.records:,} in {job.ranks:,} files)",
        f"{storing}, {job.records / storing.wall_s:,.0f} a second",
        peak_mb=storing.peak_mb,
        baseline=baseline,
        result=f"{rate:.2f} × the rate",
        target=f"{LEAST_RATE} × or more",
        is_met=rate >= LEAST_RATE,
    )
    row(
        f"`report` on Inspector files of {job.ranks:,} ranks and {job.steps:,} steps",
        reporting,
        peak_mb=reporting.peak_mb,
        baseline=baseline,
        result=f"{times:.1f} × the time",
        target=f"within {MOST_TIMES} ×",
        is_met=times <= MOST_TIMES,
    )


if __name__ == "__main__":
    main()
