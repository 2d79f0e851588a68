"""A lane is one process's records of one operation in one communicator.

There are far fewer lanes than records, and most questions about a launch need only them.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from flopledger.analytics.buckets import Buckets, coded
from flopledger.analytics.stragglers.robust import Ints
from flopledger.analytics.threads import each


class Lanes(NamedTuple):
    table: pl.DataFrame
    """Each lane's first record, with `proc` and `comm_number`, which count names in their order.

    `first_us` and `last_us` are of its records, `began_us` is the earliest start, and `busy_us`
    sums all lengths but the longest.
    """
    of: Ints
    """By record."""


def lane_codes(collectives: pl.DataFrame, proc: Ints | None = None) -> list[Ints]:
    """By record: its process, its communicator and its operation, each numbered in name order."""
    known = [] if proc is None else [proc]
    names = ("process", "comm", "op")[len(known) :]
    return known + each(lambda name: coded(collectives[name]).codes, names, len(collectives))


def lanes_of(collectives: pl.DataFrame, proc: Ints | None = None) -> Lanes:
    proc, comm, op = lane_codes(collectives, proc)
    lanes = Buckets(proc, comm, op)
    time_us = collectives["time_us"].to_numpy()
    duration_us = collectives["duration_us"].fill_null(0).to_numpy()
    table = collectives[lanes.firsts].with_columns(
        proc=proc[lanes.firsts],
        comm_number=comm[lanes.firsts],
        comm_size=lanes.highest(collectives["comm_size"].to_numpy()),
        first_us=lanes.lowest(time_us),
        last_us=lanes.highest(time_us),
        began_us=lanes.lowest(time_us - duration_us),
        busy_us=lanes.total(duration_us) - lanes.highest(duration_us),
    )
    return Lanes(table, lanes.of.astype(np.uint32))
