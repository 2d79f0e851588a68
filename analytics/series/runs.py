"""Series as runs of like samples at a like pace. Runs of neighbouring stretches join."""

import polars as pl

from flopledger.core.frames import US_PER_S

BUSY, UNUSED, BLANK = 1, 0, -1
IDLE_AFTER_US = 60 * US_PER_S
_MISSED_SAMPLES = 5
_PACES_IN_AN_OCTAVE = 4

_ID, _STATE, _PACE = pl.col("id"), pl.col("state"), pl.col("pace")
_START_US, _END_US = pl.col("start_us"), pl.col("end_us")
_LENGTH_US = _END_US - _START_US
IS_IDLE = (_STATE == UNUSED) & (pl.col("last_us") > _START_US) & (_LENGTH_US >= IDLE_AFTER_US)


def as_runs(samples: pl.LazyFrame, state: pl.Expr, value: pl.Expr) -> pl.LazyFrame:
    """A run for each sample. It holds until the next, so its end is not known yet."""
    return samples.select(
        "id",
        state=state.cast(pl.Int8),
        start_us="time_us",
        last_us="time_us",
        end_us=pl.lit(None, pl.Int64),
        samples=pl.lit(1, pl.Int64),
        value=value.cast(pl.Float64),
        value_us=pl.lit(None, pl.Float64),
    )


def joined(runs: pl.LazyFrame) -> pl.LazyFrame:
    """Only each GPU's last sample is left with no end."""
    next_us = pl.when(_ID.shift(-1) == _ID).then(_START_US.shift(-1))
    runs = (
        runs.sort("id", "start_us")
        .with_columns(end_us=pl.coalesce(_END_US, next_us))
        .with_columns(
            value_us=pl.coalesce("value_us", pl.col("value") * _LENGTH_US),
            pace=((_LENGTH_US / pl.col("samples")).log(2) * _PACES_IN_AN_OCTAVE).round(),
        )
    )
    # A short rest within work counts as work, and a long job would otherwise keep every one.
    is_within_work = pl.all_horizontal(
        (_ID.shift(n) == _ID) & (_PACE.shift(n) == _PACE) & (_STATE.shift(n) == BUSY)
        for n in (1, -1)
    )
    is_rest = (_STATE == UNUSED) & ~IS_IDLE & is_within_work
    rested = _alike(runs).with_columns(state=pl.when(is_rest).then(BUSY).otherwise(_STATE))
    return _alike(rested).drop("pace").cast({"state": pl.Int8})


def _alike(runs: pl.LazyFrame) -> pl.LazyFrame:
    differs = pl.any_horizontal(key.ne_missing(key.shift(1)) for key in (_ID, _STATE, _PACE))
    return (
        runs.group_by(run=differs.cum_sum().set_sorted(), maintain_order=True)
        .agg(
            pl.col("id", "state", "start_us").first(),
            pl.col("last_us", "end_us").last(),
            pl.col("samples", "value", "value_us").sum(),
            _PACE.first(),
        )
        .drop("run")
        .with_columns(value_us=pl.when(_END_US.is_not_null()).then("value_us"))
    )


def with_usual_gaps(runs: pl.DataFrame) -> pl.DataFrame:
    """Each GPU's median `usual_us`, and `is_hole` where several samples are missing."""
    samples, gap_us = pl.col("samples"), _LENGTH_US / pl.col("samples")
    usual = (
        runs.lazy()
        .filter(_END_US.is_not_null(), _STATE != BLANK)
        .group_by("id", pace=(gap_us.log(2) * _PACES_IN_AN_OCTAVE).round())
        .agg(samples.sum(), usual_us=_LENGTH_US.sum() / samples.sum())
        .sort("id", "pace")
        .filter((2 * samples.cum_sum() >= samples.sum()).over("id"))
        .group_by("id")
        .agg(pl.col("usual_us").min())
    )
    return (
        runs.lazy()
        .join(usual, on="id", maintain_order="left")
        .with_columns(is_hole=(gap_us > _MISSED_SAMPLES * pl.col("usual_us")).fill_null(True))
        .collect()
    )
