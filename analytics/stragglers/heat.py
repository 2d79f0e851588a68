"""Each rank's work and waiting over time, small enough to draw."""

import numpy as np
import polars as pl

from flopledger.analytics.stragglers.pace import pace
from flopledger.analytics.stragglers.robust import Floats, median_of_others, ratio
from flopledger.analytics.stragglers.trace import Trace

MAX_BUCKETS = 64
MAX_ROWS = 2**17


def rank_work(trace: Trace, processes: pl.DataFrame) -> pl.DataFrame:
    """A row for each of `processes` and each bucket of steps."""
    count, steps = len(processes), len(trace.steps)
    buckets = max(min(MAX_BUCKETS, MAX_ROWS // count, steps), 1)
    firsts = np.arange(buckets) * steps // buckets

    def by_bucket(values: Floats) -> Floats:
        seen = np.add.reduceat(~np.isnan(values), firsts, dtype=np.int64)
        return ratio(np.add.reduceat(np.nan_to_num(values), firsts), seen)

    work, wait = np.full((2, buckets, count), np.nan)
    for stage in trace.stages:
        own = pace(stage, trace.usual_step_s)
        work[:, stage.members] = by_bucket(ratio(own, median_of_others(own)))
        wait[:, stage.members] = by_bucket(stage.wait_s / trace.step_s[:, None]).clip(0, 1)
    cells = pl.DataFrame(
        {
            "position": np.tile(np.arange(count), buckets),
            "bucket": np.repeat(np.arange(buckets), count),
            "work_ratio": work.ravel(),
            "wait_share": wait.ravel(),
        }
    ).fill_nan(None)
    if trace.end_us is not None:
        cells = cells.with_columns(
            start=np.repeat(trace.starts_us[firsts], count),
            end=np.repeat(trace.end_us[np.append(firsts[1:], steps) - 1], count),
        )
    return cells.with_columns(processes[cells["position"]])
