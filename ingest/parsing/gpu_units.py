"""Readings as sources give them, to the stored columns and units."""

import polars as pl

from flopledger.core.frames import FLAG, REAL, TEXT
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

_UNITS = {"name": TEXT, "column": TEXT, "factor": REAL, "highest": REAL, "is_either_unit": FLAG}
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
_VALUE = pl.col("value")


def in_stored_units(readings: pl.DataFrame) -> pl.DataFrame:
    """Adds `column` and `highest` to rows of `name`, `host` and `value`. Blanks become null."""
    is_blank = (
        _VALUE.is_nan()
        | _VALUE.is_between(BLANK_INT32, BLANK_INT32 + 15)
        | _VALUE.is_between(BLANK_FP64, BLANK_FP64 + 15)
        | (float(BLANK_INT64) <= _VALUE)
    )
    names = readings["name"].unique().to_list()
    units = [
        (name, known.field.column, known.factor, known.field.highest, known.is_either_unit)
        for name in names
        if (known := meaning(name))
    ]
    readings = readings.with_columns(value=pl.when(~is_blank).then(_VALUE)).join(
        pl.DataFrame(units, _UNITS, orient="row"), on="name", maintain_order="left"
    )
    if readings["is_either_unit"].any():
        readings = readings.with_columns(factor=_ratio_or_percent(names))
    is_absent = pl.col("column").is_in(NEVER_ZERO_COLUMNS) & _VALUE.is_between(0, 0.01)
    return readings.with_columns((_VALUE * pl.col("factor")).round(9)).with_columns(
        value=pl.when(~is_absent).then(_VALUE)
    )


def _ratio_or_percent(names: list[str]) -> pl.Expr:
    """Decided for each host, since a fleet is upgraded a part at a time."""
    percentages = _VALUE.is_between(1, 100, "right").sum().over("host", "name")
    fractions = _VALUE.is_between(0, 1, "none").sum().over("host", "name")
    name = pl.col("name")
    is_old_page = name.is_in([n for n in names if short_name(n) in _NAMES_BEFORE_RATIOS])
    is_util_ratio = name.is_in([n for n in names if short_name(n) == UTIL_RATIO])
    return (
        pl.when(~pl.col("is_either_unit"))
        .then("factor")
        .when(percentages > _PERCENTAGES_SHARE * (percentages + fractions))
        .then(PERCENT)
        .when(fractions > 0)
        .then(1.0)
        # Nothing but zeros and ones.
        .when(is_util_ratio & is_old_page.any().over("host"))
        .then(PERCENT)
        .otherwise("factor")
    )
