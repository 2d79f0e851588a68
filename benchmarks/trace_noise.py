"""Measure the noise of real traces, and print the figures of simulator/noise.py.

Usage: python benchmarks/trace_noise.py FOLDER

FOLDER holds trace-AR.parquet and trace-ST.parquet of ByteDance's StragglerAnalysis.
"""

import sys
from pathlib import Path

import numpy as np
import polars as pl

from flopledger.simulator.noise import QUANTILES

# Each effect is the mean, over its keys, of what the effects before it leave.
EFFECTS = {
    "STEP": ["trace", "step"],
    "GPU": ["trace", "rank"],
    "BATCH": ["trace", "step", "dp_rank", "mb_id"],
    "GPU_STEP": ["trace", "rank", "step"],
}
LEFT = pl.col("left")


def load(folder: Path) -> pl.DataFrame:
    traces = (
        pl.read_parquet(folder / f"trace-{name}.parquet").with_columns(trace=pl.lit(name))
        for name in ("AR", "ST")
    )
    return pl.concat(traces, how="vertical_relaxed").with_columns(
        pl.col("optype").cast(pl.String), left=pl.col("duration").cast(pl.Float64).log()
    )


def compute_effects(operations: pl.DataFrame) -> dict[str, pl.Series]:
    slowed = (pl.col("trace") == "AR") & (pl.col("rank") == 0)
    computes = operations.filter(pl.col("optype").str.ends_with("compute"), ~slowed)
    computes = computes.with_columns(LEFT - LEFT.mean().over("trace", "stage", "optype", "mc"))
    found = {}
    for name, keys in EFFECTS.items():
        found[name] = computes.group_by(keys).agg(LEFT.mean())["left"]
        computes = computes.with_columns(LEFT - LEFT.mean().over(keys))
    return found | {"KERNEL": computes["left"]}


def transfers(operations: pl.DataFrame) -> pl.Series:
    """A collective's shortest duration is its transfer: the last to arrive does not wait."""
    kept = operations.filter(pl.col("optype").is_in(["params-all-gather", "grads-reduce-scatter"]))
    shortest = kept.group_by("trace", "optype", "stage", "step").agg(LEFT.min())
    return shortest.select(LEFT - LEFT.median().over("trace", "optype", "stage"))["left"]


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    operations = load(Path(sys.argv[1]))
    effects = compute_effects(operations) | {"TRANSFER": transfers(operations)}
    for name, values in effects.items():
        percents = ", ".join(f"{q:.2f}" for q in np.quantile(values * 100, QUANTILES))
        print(f"{name} = Spread({percents})  # {len(values):,} values, sd {values.std():.2%}")


if __name__ == "__main__":
    main()
