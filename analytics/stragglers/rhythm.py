"""Where one training step ends and the next begins, from the times of collectives alone."""

import polars as pl

_MIN_STEPS = 4
_MIN_SPAN_SHARE = 0.5
# The forward pass, in which no gradient is exchanged, takes at least this share of a step.
_QUIET_SHARE = 0.25
_LIKE_THE_LONG = 0.6


def is_long_silence(gap_us: pl.Expr) -> pl.Expr:
    """Among the gaps of one series, those that hold a forward pass."""
    longest_first = gap_us.sort(descending=True)
    long_us = pl.min_horizontal(
        longest_first.filter(longest_first.cum_sum() >= _QUIET_SHARE * gap_us.sum()).max(),
        longest_first.head(_MIN_STEPS).min(),
    )
    return gap_us >= _LIKE_THE_LONG * long_us


def step_edges_us(beats: pl.DataFrame) -> pl.Series:
    """Sorted times, a whole number of steps apart. Empty where no rhythm shows.

    `beats` has one `at_us` for each collective, and its `series`. The slowest rhythm that lasts
    through the trace is the step's. Edges fall in the middle of its long silences, so that jitter
    moves none of its collectives across one.
    """
    at_us, gap_us = pl.col("at_us"), pl.col("gap_us")
    span_us = beats.select(at_us.max() - at_us.min()).item() or 0
    rhythms = (
        beats.sort("series", "at_us")
        .with_columns(gap_us=at_us.diff().over("series"))
        .filter(gap_us > 0)
        .group_by("series")
        .agg(
            edges_us=(at_us - gap_us // 2).filter(is_long_silence(gap_us)),
            lasted_us=gap_us.sum(),
        )
        .with_columns(steps=pl.col("edges_us").list.len())
        .filter(pl.col("steps") >= _MIN_STEPS, pl.col("lasted_us") >= _MIN_SPAN_SHARE * span_us)
        .sort("steps", "series")
    )
    edges_us: pl.Series = rhythms["edges_us"].head(1).explode(empty_as_null=False)
    return edges_us
