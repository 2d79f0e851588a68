"""MFU estimated from GPU counters."""

import polars as pl

from flopledger.analytics.setup import Peak

_TENSOR_ACTIVITY = 0.01


def counter_estimate(metrics: pl.DataFrame, peak: Peak) -> tuple[float, str] | None:
    """Mean tensor activity from its first sign to its last, and a note on how to read it."""
    tensor = pl.col("tensor_active")
    samples = metrics.drop_nulls("tensor_active")
    active_us = samples.filter(tensor > _TENSOR_ACTIVITY)["time_us"]
    if active_us.is_empty():
        return None
    samples = samples.filter(pl.col("time_us").is_between(active_us.min(), active_us.max()))
    note = (
        "MFU is estimated from tensor activity, which also counts recomputation and padding, and "
        "so tends to lie above the model's own"
    )
    full_clock_mhz = peak.gpu.tensor_clock_mhz if peak.gpu else None
    if full_clock_mhz and samples["sm_clock_mhz"].count():
        clock_mhz = pl.col("sm_clock_mhz").fill_null(pl.col("sm_clock_mhz").mean())
        tensor = tensor * (clock_mhz / full_clock_mhz).clip(upper_bound=1)
    else:
        note += "; it is not corrected for the clock"
    return samples.select(tensor.mean()).item(), note + "."
