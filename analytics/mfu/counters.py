"""MFU estimated from GPU counters, checked against itself and against the steps."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from flopledger.analytics.mfu.peak import Peak
from flopledger.analytics.series.book import Series
from flopledger.analytics.series.summary import CONTRADICTIONS, MIN_SAMPLES, Summary
from flopledger.core.frames import US_PER_S

_FULL_COVERAGE = 0.98
# Profiling fields lag by up to the exporter's 30 s.
_LAG_US = 30 * US_PER_S
# Counters also see padding and recomputation, which can add a third and more.
_USUAL_RATIOS = (0.9, 1.5)
_USUAL_GAP = 0.03


@dataclass
class CounterFigures:
    row: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def counter_figures(
    series: Series | None, has_steps: bool, peak: Peak, gpus: int | None, job: Mapping[str, Any]
) -> CounterFigures:
    """`job` is its figures so far."""
    found = CounterFigures()
    if series is None or not (summary := series.summary).gpus["from_us"].count():
        return found
    # More GPUs than the job held: it shared a host, and these may be another job's.
    if gpus and any(len(ids) > gpus for ids in summary.sampled.values()):
        return found
    found.notes += _sharing(summary)
    if broken := list(_contradictions(summary)):
        found.notes += broken
    elif has_steps:
        _beside_steps(found, summary, peak, job)
    elif job.get("goodput") is not None:
        _alone(found, summary, peak)
    return found


def _sharing(summary: Summary) -> Iterator[str]:
    if shared := summary.gpus["is_shared"].sum():
        yield (
            f"Other pods or jobs were sharing {shared:,} of this job's GPUs. Their counters "
            "describe the whole GPU, not this job's part of it."
        )


def _contradictions(summary: Summary) -> Iterator[str]:
    least_us = pl.min_horizontal(2 * _LAG_US, (pl.col("to_us") - pl.col("from_us")) / 2)
    doubts = summary.doubts.join(summary.gpus, on="id").filter(pl.col("span_us") >= least_us)
    for what in CONTRADICTIONS if len(doubts) else ():
        if gpus := len(doubts.filter(what=what)):
            yield (
                f"The telemetry is broken, so MFU is not estimated from it: on {gpus:,} of "
                f"{summary.gpus['from_us'].count():,} GPUs the counters contradict each other, as "
                f"{what}. Restart the exporter and nv-hostengine."
            )


def _alone(found: CounterFigures, summary: Summary, peak: Peak) -> None:
    if not summary.active_us:
        found.notes.append(
            "The tensor cores were never in use, so MFU is not estimated from them."
            if summary.read_us
            else "The GPU samples have no tensor activity, so MFU is not estimated from them: "
            "collect DCGM_FI_PROF_PIPE_TENSOR_ACTIVE."
        )
        return
    mfu, caveats = _estimate(summary, peak)
    found.row = {"mfu": mfu, "mfu_source": "counters", "counter_mfu": mfu}
    found.notes.append(
        "MFU is estimated from tensor activity, which also counts recomputation and padding, and "
        f"so tends to lie above the model's own{caveats}."
    )


def _beside_steps(
    found: CounterFigures, summary: Summary, peak: Peak, job: Mapping[str, Any]
) -> None:
    if len(summary.read_us) < MIN_SAMPLES:
        return
    estimate, caveats = _estimate(summary, peak)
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


def _estimate(summary: Summary, peak: Peak) -> tuple[float, str]:
    """Tensor activity x SM clock / the clock of the peak, and what limits it, as clauses."""
    by_gpu = summary.sums.filter(side=0).sort("id")
    caveats, total = "", pl.col("tensor")
    full_clock_mhz = peak.gpu.tensor_clock_mhz if peak.gpu else None
    if full_clock_mhz and by_gpu["clocks"].sum():
        mhz, clocks = pl.col("mhz"), pl.col("clocks")
        usual_mhz = (mhz / clocks).fill_nan(mhz.sum() / clocks.sum())
        total = (pl.col("tensor_mhz") + pl.col("unclocked") * usual_mhz) / full_clock_mhz
    else:
        caveats = "; it is not corrected for the clock"
    # Each GPU counts once, however often it was sampled.
    share, coverage = by_gpu.select(
        share=(total / pl.col("read")).fill_nan(None).mean(),
        coverage=(pl.col("read") / pl.col("asked")).fill_nan(0).mean(),
    ).row(0)
    if coverage < _FULL_COVERAGE:
        caveats += f"; its coverage is {coverage:.0%}, as the other readings are blank"
    return share, caveats
