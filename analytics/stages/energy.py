"""The energy that a job's GPUs drew."""

import polars as pl

from flopledger.analytics.stages.case import US_PER_HOUR, Case

_W_PER_KW = 1000
_LEAST_COVERAGE = 0.9
# A longer wait between two samples is a hole in the series.
_LONGEST_GAP_INTERVALS = 5


def measure_energy(case: Case) -> None:
    """Mean power over the hours held. Samples of a part of them would not stand for the rest."""
    metrics, gpu_hours = case.telemetry.metrics, case.row.get("gpu_hours")
    spans = [(a.start_us, a.end_us) for a in case.attempts if a.is_dated and a.duration_us]
    if metrics is None or not gpu_hours or not spans:
        return
    time_us = pl.col("time_us")
    gap_us = time_us.diff().over("gpu")
    usual_us = pl.col("gap_us").median().over("gpu")
    is_hole = pl.col("gap_us").is_null() | (pl.col("gap_us") > _LONGEST_GAP_INTERVALS * usual_us)
    covered_us, watt_us = (
        metrics.select("gpu", "time_us", "power_w")
        .drop_nulls()
        .filter(pl.any_horizontal(time_us.is_between(*span) for span in spans))
        .sort("gpu", "time_us")
        .with_columns(gap_us=gap_us)
        .with_columns(gap_us=pl.when(is_hole).then(usual_us).otherwise("gap_us"))
        .select(pl.col("gap_us").sum(), pl.col("gap_us").dot("power_w").alias("watt_us"))
        .row(0)
    )
    if covered_us >= _LEAST_COVERAGE * gpu_hours * US_PER_HOUR:
        case.row["energy_kwh"] = watt_us / covered_us * gpu_hours / _W_PER_KW
