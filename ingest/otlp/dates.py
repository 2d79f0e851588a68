"""Keep out the records of a host whose clock is years off.

One of them would stretch its job over those years, and each day of them is a partition.
"""

import time

import polars as pl

from flopledger.core.facts import COLLECTIVES, GPU_SAMPLES
from flopledger.core.frames import US_PER_DAY, US_PER_S, Table
from flopledger.core.sdk import SDK_COLLECTIVES
from flopledger.ingest.otlp.batch import Group
from flopledger.ingest.otlp.limits import MAX_DAYS, TooLargeError
from flopledger.ingest.parsing.times import LATEST_US

MOST_DAYS_AHEAD = 366
EARLIEST_TELEMETRY_US = 1_451_606_400 * US_PER_S  # 2016; a clock that was never set reads less
_YEAR_2026_US = 1_767_225_600 * US_PER_S  # a clock of ours that reads less is wrong
_BY_DAY = (GPU_SAMPLES, COLLECTIVES, SDK_COLLECTIVES)
_TIME_US = pl.col("time").dt.epoch("us")
_STARTED_NS = time.time_ns() - time.monotonic_ns()


class MixedGroupError(Exception):
    """Its requests must be read apart, so that the right sender is told."""


def latest_us() -> int:
    """Good records must not be refused because it is our own clock that has gone back."""
    now_us = max(time.time_ns(), _STARTED_NS + time.monotonic_ns()) // 1000
    if now_us <= _YEAR_2026_US:
        return LATEST_US
    return min(now_us + MOST_DAYS_AHEAD * US_PER_DAY, LATEST_US)


def drop_misdated(group: Group) -> None:
    """Call it once the group is finished."""
    last_us = latest_us()
    for table, frames in group.batch.facts.items():
        if "time" not in table.columns:
            continue
        first_us = EARLIEST_TELEMETRY_US if table in _BY_DAY else 0
        times_us = pl.concat([frame["time"] for frame in frames]).to_physical().drop_nulls()
        is_sound = times_us.is_between(first_us, last_us)
        if table in _BY_DAY and (times_us.filter(is_sound) // US_PER_DAY).n_unique() > MAX_DAYS:
            raise TooLargeError(f"telemetry of over {MAX_DAYS} different days")
        if not is_sound.all():
            _reject(group, table, times_us.filter(~is_sound))
            is_kept = _TIME_US.is_between(first_us, last_us).fill_null(True)
            frames[:] = [frame.filter(is_kept) for frame in frames]


def _reject(group: Group, table: Table, times_us: pl.Series) -> None:
    if len(group.tallies) > 1:
        raise MixedGroupError
    day = times_us.head(1).cast(pl.Datetime("us")).dt.date().cast(pl.String).item()
    for tally in (group.batch, *group.tallies):
        tally.reject("bad_time", f"{table.name} dated {day}; check its clock", len(times_us))
