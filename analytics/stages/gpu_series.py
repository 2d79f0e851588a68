"""A job's GPU counters, reduced to what a chart shows. They outlive the samples."""

import polars as pl

from flopledger.analytics.stages.case import Case
from flopledger.core.frames import TIME

_METRICS = ("util", "tensor_active", "power_w", "sm_clock_mhz", "gpu_temp_c")
_BUCKETS = 150


def reduce_series(case: Case) -> None:
    if (metrics := case.telemetry.metrics) is None:
        return
    time_us, value = pl.col("time_us"), pl.col("value")
    # A bucket shorter than a scrape would hold some of the GPUs and not the others.
    scrapes = metrics.group_by("gpu").len()["len"].median()
    buckets = min(_BUCKETS, max(int(scrapes if isinstance(scrapes, float) else 0), 1))
    bucket = (time_us - time_us.min()) * buckets // (time_us.max() - time_us.min() + 1)
    attempt = pl.coalesce(
        *(
            pl.when(time_us.is_between(one.start_us, one.end_us)).then(at)
            for at, one in enumerate(case.attempts, 1)
            if one.is_dated and one.duration_us is not None
        ),
        0,
    )
    case.result.job_metrics.append(
        metrics.drop_nulls("time_us")
        .group_by("gpu", attempt=attempt, bucket=bucket)
        .agg(pl.col(_METRICS).mean(), time_us.max())
        .unpivot(_METRICS, index=["attempt", "bucket", "time_us"], variable_name="metric")
        .drop_nulls("value")
        .group_by("attempt", "bucket", "metric")
        .agg(
            time=time_us.max().cast(TIME),
            gpus=pl.len(),
            low=value.min(),
            mean=value.mean(),
            high=value.max(),
        )
    )
