"""Drop the lengths that NCCL took from another operation's clock."""

import polars as pl

from flopledger.core.frames import US_PER_S

_SUSPECT_US = US_PER_S
# Records that are written this far apart are of different dumps.
_NEW_DUMP_US = 2_000
# One kernel can hold several operations, which then finish in neighbouring dumps.
_DUMPS_BACK = 4
_SERIES = ("host", "pid", "comm")


def without_impossible(collectives: pl.DataFrame) -> tuple[pl.DataFrame, int]:
    """A communicator runs one collective at a time, so none began before its last few had ended."""
    duration_us, time_us = pl.col("duration_us"), pl.col("time_us")
    is_long = (duration_us > _SUSPECT_US) & ~pl.col("is_p2p")
    suspects = collectives.filter(is_long).select(_SERIES).unique()
    if suspects.is_empty():
        return collectives, 0
    own = (
        collectives.with_row_index("row")
        .filter(~pl.col("is_p2p"))
        .join(suspects, on=_SERIES, how="semi")
        .sort("time_us")
        .with_columns(dump=(time_us.diff() > _NEW_DUMP_US).fill_null(False).cum_sum().over(_SERIES))
    )
    earlier = (
        own.group_by(*_SERIES, "dump")
        .agg(earlier_us=time_us.min())
        .with_columns(pl.col("dump") + _DUMPS_BACK)
    )
    rows = own.join(earlier, on=(*_SERIES, "dump")).filter(
        duration_us > time_us - pl.col("earlier_us") + _SUSPECT_US // 2, is_long
    )["row"]
    is_possible = ~pl.int_range(pl.len()).is_in(rows.cast(pl.Int64).implode())
    return collectives.with_columns(duration_us=pl.when(is_possible).then(duration_us)), len(rows)
