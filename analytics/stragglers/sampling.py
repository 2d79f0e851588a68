"""The collector can keep the collectives of only a window in every period."""

from typing import NamedTuple

import polars as pl


class Sampling(NamedTuple):
    window_us: int
    period_us: int

    @property
    def period(self) -> pl.Expr:
        return pl.col("time_us") // self.period_us
