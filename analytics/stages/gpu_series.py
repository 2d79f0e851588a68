"""A job's GPU counters, reduced to what a chart shows. They outlive the samples."""

import polars as pl

from flopledger.analytics.series.summary import CHARTED
from flopledger.analytics.stages.case import Case
from flopledger.core.frames import TIME

_BUCKETS = 150


def reduce_series(case: Case) -> None:
    if (series := case.telemetry.series) is None:
        return
    summary, time_us, gpus = series.summary, pl.col("time_us"), pl.col("gpus")
    # Slots shorter than a scrape hold some of the GPUs and not the others, so they are pooled.
    scrape_us = series.use.select(pl.col("usual_us").median()).item() or summary.slot_us
    pool_us = max(round(scrape_us / summary.slot_us), 1) * summary.slot_us
    bucket = (time_us - time_us.min()) * _BUCKETS // (time_us.max() - time_us.min() + 1)
    slots = pl.concat(
        summary.slots.lazy().select(
            *("attempt", "slot_us", "time_us"),
            metric=pl.lit(metric),
            **{name: f"{name} {metric}" for name in ("gpus", "low", "sum", "high")},
        )
        for metric in CHARTED
    )
    case.result.job_metrics.append(
        slots.filter(gpus > 0)
        .with_columns(attempt=_attempt(case))
        .group_by("attempt", "metric", pool=pl.col("slot_us") // pool_us)
        .agg(
            time_us.max(),
            gpus.sum().clip(upper_bound=len(summary.gpus)),
            pl.col("low").min(),
            pl.col("high").max(),
            mean=pl.col("sum").sum() / gpus.sum(),
        )
        .group_by("attempt", "metric", bucket=bucket)
        .agg(gpus.max(), pl.col("low", "mean", "high").mean(), time=time_us.max().cast(TIME))
        .collect()
    )


def _attempt(case: Case) -> pl.Expr:
    """Attempts that were made from the samples came after their summary."""
    made = (
        pl.when(pl.col("time_us").is_between(one.start_us, one.end_us)).then(at)
        for at, one in enumerate(case.attempts, 1)
        if one.is_dated and one.duration_us is not None
    )
    return pl.coalesce(pl.col("attempt").replace(0, None), *made, 0)
