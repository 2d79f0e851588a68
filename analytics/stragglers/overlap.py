"""Keep a slow rank's price right where gradients are exchanged during the backward pass.

There, peers go on computing while a bucket waits, so their waits add up to more than they lose.
The forward pass has no bucket in it, and the wait that follows it shows how slow the rank is.
"""

import polars as pl

from flopledger.analytics.stragglers.rhythm import is_long_silence
from flopledger.analytics.stragglers.windows import BULK_BYTES

_MAX_MISTIMED_SHARE = 0.05
# Beyond this the rank is slow somewhere else than in the forward pass, which then says nothing.
_MAX_OVERCOUNT = 5


def lost_share_of_waits(regular: pl.DataFrame, process: str, stretch: pl.DataFrame) -> float:
    """How much of the waiting for `process`, in the windows of `stretch`, held its peers back."""
    bulk = regular.filter(pl.col("bytes") >= BULK_BYTES).join(stretch, on="window", how="semi")
    if bulk.select("comm", "op").n_unique() != 1:
        return 1.0
    duration_us, work_us = pl.col("duration_us"), pl.col("work_us")
    own = (
        bulk.with_columns(peers_waited_us=duration_us.quantile(0.5, "higher").over("seq"))
        .filter(pl.col("process") == process)
        .sort("seq")
        .with_columns(work_us=pl.col("time_us").diff() - duration_us)
        .filter(pl.col("seq").diff() == 1)
    )
    # Records that were written in batches seem to start before the last one ended.
    mistimed = own.select((work_us < -duration_us / 2).mean()).item()
    if mistimed is None or mistimed > _MAX_MISTIMED_SHARE:
        return 1.0
    forward = own.filter(work_us > 0).filter(is_long_silence(work_us))
    behind = forward.select(((pl.col("peers_waited_us") - duration_us) / work_us).median()).item()
    waited = float(stretch["delay_us"].sum()) / float(stretch["length_us"].sum())
    if behind is None or not 0 < behind < waited < behind * _MAX_OVERCOUNT:
        return 1.0
    return float(behind / waited)
