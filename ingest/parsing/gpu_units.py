"""Readings as sources give them, to the stored units."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from flopledger.core.gpu_fields import (
    BLANK_FP64,
    BLANK_INT32,
    BLANK_INT64,
    NEVER_ZERO_COLUMNS,
    PERCENT,
    UTIL_RATIO,
    meaning,
    short_name,
)

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

# dcgm-exporter 4.9 renamed these when it made utilisation a ratio, so they date a page.
_NAMES_BEFORE_RATIOS = {
    "dev_sm_clock",
    "dev_mem_clock",
    "dev_fb_used",
    "dev_fb_free",
    "dev_mem_copy_util",
    "dev_total_energy_consumption",
}
# Fewer values above 1 than this, among those that tell the unit, are glitches in a ratio.
_PERCENTAGES_SHARE = 0.05
_DECIMALS = 9
_WHOLE_ABOVE = 2**52 / 10**_DECIMALS
"""Past this, a double has no digits beyond those kept, and rounding would only add error."""


class Signs(NamedTuple):
    """The readings that units are told from. Each stands for `times` like it."""

    name: Ints
    source: Ints
    """Its device or its host."""
    value: Floats
    times: Ints


def sign_of(value: pl.Expr) -> pl.Expr:
    """One of three values, which says the same of its unit as `value` does."""
    is_percentage, is_fraction = value.is_between(1, 100, "right"), value.is_between(0, 1, "none")
    return pl.when(is_percentage).then(50.0).when(is_fraction).then(0.5).otherwise(0.0)


def in_stored_units(
    names: Sequence[str], name: Ints, host: Ints, value: Floats, signs: Signs | None = None
) -> tuple[Floats, Flags]:
    """The values, with NaN for blank and impossible ones, and which were impossible.

    `name` indexes `names`, and is never that of an unknown field. `host` numbers hosts from 0.
    Where these are only some of a file's readings, `signs` are those of all, by host.
    """
    signs = signs or Signs(name, host, value, np.broadcast_to(1, len(name)))
    meanings = [meaning(one) for one in names]
    is_blank = (
        ((value >= BLANK_INT32) & (value <= BLANK_INT32 + 15))
        | ((value >= BLANK_FP64) & (value <= BLANK_FP64 + 15))
        | (value >= float(BLANK_INT64))
    )
    value = np.where(is_blank, np.nan, value)
    factor = np.array([one.factor if one else 1.0 for one in meanings])[name]
    for at, one in enumerate(meanings):
        if one and one.is_either_unit and len(own := np.flatnonzero(name == at)):
            undecided = np.full(signs.source.max() + 1, one.factor)
            if short_name(names[at]) == UTIL_RATIO:
                is_old = np.array([short_name(other) in _NAMES_BEFORE_RATIOS for other in names])
                undecided[signs.source[is_old[signs.name]]] = PERCENT
            factor[own] = _ratio_or_percent(signs, signs.name == at, undecided)[host[own]]
    with np.errstate(over="ignore", invalid="ignore"):
        value *= factor
        value = np.where(value < _WHOLE_ABOVE, value.round(_DECIMALS), value)
    highest = np.array([one.field.highest if one else 0.0 for one in meanings])
    never_zero = np.array(
        [bool(one and one.field.column in NEVER_ZERO_COLUMNS) for one in meanings]
    )
    is_impossible = (value < 0) | (value > highest[name])
    value[is_impossible | (never_zero[name] & (value <= 0.01))] = np.nan
    return value, is_impossible


def _ratio_or_percent(signs: Signs, is_own: Flags, undecided: Floats) -> Floats:
    """Decided for each host, since a fleet is upgraded a part at a time.

    `undecided` is each host's factor should it have nothing but zeros and ones.
    """
    host, value, times = signs.source[is_own], signs.value[is_own], signs.times[is_own]
    percentages = np.bincount(host, times * ((value > 1) & (value <= 100)), len(undecided))
    fractions = np.bincount(host, times * ((value > 0) & (value < 1)), len(undecided))
    is_percent = percentages > _PERCENTAGES_SHARE * (percentages + fractions)
    return np.where(is_percent, PERCENT, np.where(fractions > 0, 1.0, undecided))
