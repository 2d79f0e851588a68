"""Judge collectives of which the collector kept only a window in every period."""

from dataclasses import replace
from typing import NamedTuple

import polars as pl

from flopledger.analytics.ledger import Delay
from flopledger.analytics.stragglers.launches import Launch
from flopledger.analytics.stragglers.slow_rank import SlowRanks, find_slow_ranks

# Hosts' clocks differ, so near a window's edge only some ranks' records were kept.
_EDGE_SHARE = 0.02


class Sampling(NamedTuple):
    window_us: int
    period_us: int

    @property
    def period(self) -> pl.Expr:
        return pl.col("time_us") // self.period_us


def find_slow_ranks_in_sample(launch: Launch, gpus: int, sampling: Sampling) -> SlowRanks:
    """The windows are laid end to end, and what they show is taken to hold between them too."""
    edge_us = round(sampling.window_us * _EDGE_SHARE)
    kept_us = sampling.window_us - 2 * edge_us
    offset_us = pl.col("time_us") % sampling.period_us - edge_us
    shared_us = (
        pl.when("is_p2p").then(offset_us).otherwise(offset_us.min().over("comm", "op", "seq"))
    )
    seq, series = pl.col("seq"), ("comm", "op", pl.when("is_p2p").then("process"))
    joined = (
        launch.collectives.filter(shared_us.is_between(0, kept_us))
        .with_columns(period=sampling.period, time_us=sampling.period * kept_us + offset_us)
        .sort("period", "seq")
        # Numbers that passed unsampled must not look like lost records.
        .with_columns(jump=pl.when(pl.col("period").diff() > 0).then(seq.diff() - 1).over(series))
        .with_columns(seq=seq - pl.col("jump").fill_null(0).cum_sum().over(series))
        .drop("period", "jump")
    )
    if joined.is_empty() or not launch.span_us:
        return find_slow_ranks(launch, gpus)
    found = find_slow_ranks(Launch(joined), gpus)

    def real_us(time_us: int) -> int:
        period, offset = divmod(time_us, kept_us)
        return period * sampling.period_us + edge_us + offset

    # Timed findings and delays come in pairs.
    for at, delay in enumerate(found.delays):
        start_us, end_us = real_us(delay.start_us), real_us(delay.end_us)
        scale = (end_us - start_us) / (delay.end_us - delay.start_us)
        found.delays[at] = Delay(start_us, end_us, round(delay.delay_us * scale))
        finding = found.findings[at]
        found.findings[at] = replace(
            finding,
            start_us=start_us,
            end_us=end_us,
            cost_gpu_hours=(finding.cost_gpu_hours or 0) * scale,
            evidence=[
                *finding.evidence,
                f"The cost is {scale:.1f} times that in the sampled windows.",
            ],
        )
    return found
