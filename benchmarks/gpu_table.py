"""`flopledger import` of a table of DCGM fields for 256 GPUs, beside Polars only reading it.

The time runs from the program's start until it ends, with the samples analysed and rolled up.
"""

import json
import math
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from harness import FLOPLEDGER, HEADER, Cost, alternate, check, growth, parser, row, run, run_python

GPUS, SCRAPES, SCRAPE_S, START_S = 256, 1000, 10, 1_780_000_000
RANGES = {
    "DCGM_FI_DEV_POWER_USAGE": (500, 700),
    "DCGM_FI_DEV_GPU_UTIL": (90, 100),
    "DCGM_FI_DEV_GPU_TEMP": (60, 70),
    "DCGM_FI_DEV_SM_CLOCK": (1950, 1980),
    "DCGM_FI_DEV_FB_USED": (70_000, 71_000),
    "DCGM_FI_PROF_SM_ACTIVE": (0.7, 0.9),
    "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE": (0.3, 0.5),
    "DCGM_FI_PROF_DRAM_ACTIVE": (0.2, 0.4),
}
READ = "import sys, polars; polars.read_csv(sys.argv[1])"
TOTALS = "SELECT count(), sum(power_w) FROM gpu_metrics"


class Written(NamedTuple):
    path: Path
    samples: int
    power_w: float


@contextmanager
def written(scale: float) -> Iterator[Written]:
    chance, at = np.random.default_rng(0), np.arange(GPUS * math.ceil(SCRAPES * scale))
    table = pl.DataFrame({"at": at}).select(
        timestamp=START_S + pl.col("at") // GPUS * SCRAPE_S,
        Hostname=pl.format("gpu-{}", pl.col("at") % GPUS // 8),
        gpu=pl.col("at") % 8,
        **{name: chance.uniform(*ends, len(at)).round(3) for name, ends in RANGES.items()},
    )
    with tempfile.TemporaryDirectory() as folder:
        table.write_csv(path := Path(folder, "dcgm.csv"))
        yield Written(path, len(table), float(table["DCGM_FI_DEV_POWER_USAGE"].sum()))


def imported(table: Written) -> Cost:
    store = table.path.with_name("store")
    cost, _ = run(FLOPLEDGER, "import", table.path, "--store", store)
    _, totals = run(FLOPLEDGER, "sql", TOTALS, "--format", "JSONCompactEachRow", "--store", store)
    samples, power_w = map(float, json.loads(totals))
    check(samples == table.samples, f"the store has {samples} of {table.samples} samples")
    check(math.isclose(power_w, table.power_w), "the stored power is not what was written")
    shutil.rmtree(store)
    return cost


def costs_at(scale: float) -> dict[str, Cost]:
    with written(scale) as table:
        return {"A table of GPU samples, imported": imported(table)}


def main() -> None:
    flags = parser(__doc__, repeats=2, has_growth=True).parse_args()
    if flags.growth:
        growth(costs_at, flags.scale)
        return
    with written(flags.scale) as table:
        measures = (lambda: imported(table)), (lambda: run_python(READ, table.path)[0])
        ours, reading = alternate(flags.repeats, *measures)
    print(HEADER)
    row(
        f"A table of GPU samples, imported ({table.samples * len(RANGES):,} values)",
        ours,
        peak_mb=ours.peak_mb,
        baseline=f"Polars only reads it: {reading}",
        result=f"{ours.wall_s / reading.wall_s:.0f} × the time",
    )


if __name__ == "__main__":
    main()
