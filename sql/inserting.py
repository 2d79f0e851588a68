"""A frame as the block that ClickHouse is sent."""

import math

import numpy as np
import polars as pl

from flopledger.core.facts import ALLOCATIONS, COLLECTIVES, GPU_SAMPLES
from flopledger.core.frames import INT
from flopledger.core.gpu_fields import GPU_FIELDS
from flopledger.sql.connection import Client, may_set

# A reading is stored as a whole number of billionths, or of what else lets its highest fit.
_DECIMALS = {field.column: min(9, int(math.log10(2**63 / field.highest))) for field in GPU_FIELDS}
_SURE_DIGITS = 15
"""Those of a double. The digits after them are noise, which would not compress."""
_POWERS = 10 ** np.arange(19)
# Repeats in these are rare, and merges and FINAL remove them. Looking is a third of an insert.
_BULKY = (GPU_SAMPLES.name, COLLECTIVES.name, ALLOCATIONS.name)
_FIRST_WITH_STRING_VIEWS = "26.11"


def insert(client: Client, table_name: str, frame: pl.DataFrame) -> None:
    # A column that is left out takes its default, as a null would.
    columns = [column for column in frame if column.null_count() < len(frame)] or list(frame)
    if table_name == GPU_SAMPLES.name:
        columns = [_whole(one) if one.name in _DECIMALS else one for one in columns]
    frame = pl.DataFrame(columns)
    # A server would otherwise gather inserts once more, and threads cost more than they save here.
    settings = {"async_insert": 0, "max_threads": 1}
    if table_name in _BULKY:
        settings["optimize_on_insert"] = 0
    allowed = {name: value for name, value in settings.items() if may_set(client, name)}
    # Older servers do not know Arrow's string views, which Polars writes without a copy.
    level = None if client.min_version(_FIRST_WITH_STRING_VIEWS) else pl.CompatLevel.oldest()
    block = frame.write_ipc_stream(None, compat_level=level).getvalue()
    client.raw_insert(table_name, frame.columns, block, settings=allowed, fmt="ArrowStream")


def _whole(readings: pl.Series) -> pl.Series:
    decimals = _DECIMALS[readings.name]
    scaled = readings.cast(pl.Float64).to_numpy() * 10.0**decimals
    is_absent = ~(np.abs(scaled) < 2.0**63)
    scaled[is_absent] = 0
    step = _POWERS[_POWERS[_SURE_DIGITS:].searchsorted(np.abs(scaled), "right")]
    whole = pl.Series(
        f"{readings.name}_e{decimals}", np.rint(scaled / step).astype(np.int64) * step, INT
    )
    return whole.scatter(np.flatnonzero(is_absent), None) if is_absent.any() else whole
