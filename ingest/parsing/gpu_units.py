"""Readings as sources give them, to the stored units."""

from collections.abc import Sequence

import numpy as np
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


def in_stored_units(
    names: Sequence[str], name: Ints, host: Ints, value: Floats
) -> tuple[Floats, Flags]:
    """The values, with NaN for blank and impossible ones, and which were impossible.

    `name` indexes `names`, and is never that of an unknown field. `host` numbers hosts from 0.
    """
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
            undecided = np.full(host.max() + 1, one.factor)
            if short_name(names[at]) == UTIL_RATIO:
                is_old = np.array([short_name(other) in _NAMES_BEFORE_RATIOS for other in names])
                undecided[host[is_old[name]]] = PERCENT
            factor[own] = _ratio_or_percent(host[own], value[own], undecided)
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


def _ratio_or_percent(host: Ints, value: Floats, undecided: Floats) -> Floats:
    """Decided for each host, since a fleet is upgraded a part at a time.

    `undecided` is each host's factor should it have nothing but zeros and ones.
    """
    percentages = np.bincount(host, (value > 1) & (value <= 100), len(undecided))
    fractions = np.bincount(host, (value > 0) & (value < 1), len(undecided))
    is_percent = percentages > _PERCENTAGES_SHARE * (percentages + fractions)
    factors: Floats = np.where(is_percent, PERCENT, np.where(fractions > 0, 1.0, undecided))[host]
    return factors
