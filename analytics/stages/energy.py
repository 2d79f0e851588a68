"""The energy that a job's GPUs drew."""

import polars as pl

from flopledger.analytics.stages.case import Case
from flopledger.core.frames import US_PER_HOUR

_W_PER_KW = 1000
_LEAST_COVERAGE = 0.9


def measure_energy(case: Case) -> None:
    """Mean power over the hours held. Samples of a part of them would not stand for the rest."""
    series, gpu_hours = case.telemetry.series, case.row.get("gpu_hours")
    if series is None or not gpu_hours:
        return
    # A sample before a hole holds for as long as samples usually do.
    hole, usual_us = pl.when("is_hole"), pl.col("usual_us")
    covered_us, watt_us = series.power.select(
        covered_us=hole.then(usual_us * pl.col("samples"))
        .otherwise(pl.col("end_us") - pl.col("start_us"))
        .sum(),
        watt_us=hole.then(usual_us * pl.col("value")).otherwise("value_us").sum(),
    ).row(0)
    if covered_us >= _LEAST_COVERAGE * gpu_hours * US_PER_HOUR:
        case.row["energy_kwh"] = watt_us / covered_us * gpu_hours / _W_PER_KW
