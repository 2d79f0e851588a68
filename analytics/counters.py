"""MFU estimated from GPU counters, checked against itself and against the steps."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from flopledger.analytics.assembly.model import Attempt
from flopledger.analytics.setup import Peak
from flopledger.core.frames import US_PER_S

_TENSOR_ACTIVITY = 0.01
_FULL_COVERAGE = 0.98
# Fields are read at different moments, and profiling fields lag by up to the exporter's 30 s, so
# only whole windows can contradict each other.
_WINDOW_US = 300 * US_PER_S
_LAG_US = 30 * US_PER_S
_MIN_SAMPLES = 3
_MARGIN = 0.1
# Counters also see padding and recomputation, which can add a third and more.
_USUAL_RATIOS = (0.9, 1.5)
_USUAL_GAP = 0.03

_TENSOR = pl.col("tensor_active")
_TIME_US = pl.col("time_us")
_CONTRADICTIONS = {
    "the compute engine reads 0 while utilisation is high": (pl.col("util").mean() > 0.5)
    & (pl.min_horizontal(pl.col("engine_active").max(), pl.col("sm_active").max()) == 0),
    "utilisation reads 0 while the tensor cores are busy": (pl.col("util").max() == 0)
    & (_TENSOR.mean() > _MARGIN),
    "the tensor cores read busier than the SMs that hold them": (
        _TENSOR.mean()
        > pl.min_horizontal(pl.col("engine_active").mean(), pl.col("sm_active").mean()) + _MARGIN
    ),
}


@dataclass
class CounterFigures:
    row: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def counter_figures(
    metrics: pl.DataFrame | None,
    attempts: Sequence[Attempt],
    steps: Sequence[pl.DataFrame],
    peak: Peak,
    gpus: int | None,
    job: Mapping[str, Any],
) -> CounterFigures:
    """`steps` are each attempt's judged steps, if any; `job` is its figures so far."""
    found = CounterFigures()
    spans = [_TIME_US.is_between(a.start_us, a.end_us) for a in attempts if a.is_dated and a.end_us]
    if metrics is None or not spans:
        return found
    metrics = metrics.filter(pl.any_horizontal(spans))
    # More GPUs than the job held: it shared a host, and these may be another job's.
    if gpus and any(metrics.filter(span)["gpu"].n_unique() > gpus for span in spans):
        return found
    found.notes += _sharing(metrics)
    if broken := list(_contradictions(metrics)):
        found.notes += broken
    elif steps:
        _beside_steps(found, _during_steps(metrics, steps), peak, job)
    elif job.get("goodput") is not None:
        _alone(found, metrics, peak)
    return found


def _sharing(metrics: pl.DataFrame) -> Iterator[str]:
    if shared := metrics.filter("is_shared")["gpu"].n_unique():
        yield (
            f"Other pods or jobs were sharing {shared:,} of this job's GPUs. Their counters "
            "describe the whole GPU, not this job's part of it."
        )


def _contradictions(metrics: pl.DataFrame) -> Iterator[str]:
    span_us = _TIME_US.max() - _TIME_US.min()
    windows = (
        metrics.with_columns(whole_us=span_us.over("gpu"))
        .group_by("gpu", _TIME_US // _WINDOW_US)
        .agg(
            is_long=(pl.len() >= _MIN_SAMPLES)
            & (span_us >= pl.min_horizontal(2 * _LAG_US, pl.col("whole_us").first() / 2)),
            **_CONTRADICTIONS,
        )
        .filter("is_long")
    )
    for what in _CONTRADICTIONS:
        if gpus := windows.filter(what)["gpu"].n_unique():
            yield (
                f"The telemetry is broken, so MFU is not estimated from it: on {gpus:,} of "
                f"{metrics['gpu'].n_unique():,} GPUs the counters contradict each other, as "
                f"{what}. Restart the exporter and nv-hostengine."
            )


def _alone(found: CounterFigures, metrics: pl.DataFrame, peak: Peak) -> None:
    active_us = metrics.filter(_TENSOR > _TENSOR_ACTIVITY)["time_us"]
    if active_us.is_empty():
        found.notes.append(
            "The tensor cores were never in use, so MFU is not estimated from them."
            if metrics["tensor_active"].count()
            else "The GPU samples have no tensor activity, so MFU is not estimated from them: "
            "collect DCGM_FI_PROF_PIPE_TENSOR_ACTIVE."
        )
        return
    samples = metrics.filter(_TIME_US.is_between(active_us.min(), active_us.max()))
    mfu, caveats = _estimate(samples, peak)
    found.row = {"mfu": mfu, "mfu_source": "counters", "counter_mfu": mfu}
    found.notes.append(
        "MFU is estimated from tensor activity, which also counts recomputation and padding, and "
        f"so tends to lie above the model's own{caveats}."
    )


def _during_steps(metrics: pl.DataFrame, steps: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """The samples of the time that MFU divides by: no warm-up, hang, checkpoint or evaluation."""
    whole_us = pl.col("end_us") - pl.col("start_us")
    ordinary = pl.concat(
        frame.filter(pl.col("run_us") >= _FULL_COVERAGE * whole_us).select("start_us", "end_us")
        for frame in steps
    )
    return (
        metrics.sort("time_us")
        .join_asof(ordinary.sort("start_us"), left_on="time_us", right_on="start_us")
        .filter(pl.col("end_us") > _TIME_US)
    )


def _beside_steps(
    found: CounterFigures, samples: pl.DataFrame, peak: Peak, job: Mapping[str, Any]
) -> None:
    if samples.drop_nulls("tensor_active")["time_us"].n_unique() < _MIN_SAMPLES:
        return
    estimate, caveats = _estimate(samples, peak)
    found.row = {"counter_mfu": estimate}
    opening = f"Tensor activity during the steps gives about {estimate:.1%}"
    if (mfu := job.get("mfu")) is None:
        found.notes.append(f"{opening}, which tends to lie above a model's MFU{caveats}.")
        return
    if estimate < _USUAL_RATIOS[0] * mfu - _USUAL_GAP:
        verdict = (
            f"and disagrees with the MFU of {mfu:.1%}, which should be the lower. Check the model, "
            "the batch, the GPU count, and whether the job ran at a lower precision"
        )
    elif estimate > _USUAL_RATIOS[1] * (job.get("hfu") or mfu) + _USUAL_GAP:
        verdict = (
            f"and disagrees with the MFU of {mfu:.1%} by more than recomputation explains. Check "
            "the model, the batch and the precision, or look for padding"
        )
    else:
        verdict = f"which agrees with the MFU of {mfu:.1%}"
    found.notes.append(f"{opening}, {verdict}{caveats}.")


def _estimate(samples: pl.DataFrame, peak: Peak) -> tuple[float, str]:
    """Tensor activity x SM clock / the clock of the peak, and what limits it, as clauses."""
    caveats, share = "", _TENSOR
    full_clock_mhz = peak.gpu.tensor_clock_mhz if peak.gpu else None
    if full_clock_mhz and samples["sm_clock_mhz"].count():
        clock_mhz = pl.col("sm_clock_mhz")
        clock_mhz = pl.coalesce(clock_mhz, clock_mhz.mean().over("gpu"), clock_mhz.mean())
        share = _TENSOR * clock_mhz / full_clock_mhz
    else:
        caveats = "; it is not corrected for the clock"
    # Each GPU counts once, however often it was sampled.
    by_gpu = (
        samples.with_columns(share=share)
        .group_by("gpu")
        .agg(
            pl.col("share").mean(),
            read=_TENSOR.count(),
            asked=(_TENSOR.is_not_null() | pl.col("activity_blank")).sum(),
        )
        .sort("gpu")
    )
    coverage = by_gpu.select((pl.col("read") / pl.col("asked")).fill_nan(0).mean()).item()
    if coverage < _FULL_COVERAGE:
        caveats += f"; its coverage is {coverage:.0%}, as the other readings are blank"
    return by_gpu.select(pl.col("share").mean()).item(), caveats
