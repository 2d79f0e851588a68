"""A table's name and column types, shared by the code that writes it and the code that reads it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import polars as pl

TIME = pl.Datetime("us", "UTC")
TEXT = pl.String()
INT = pl.Int64()
REAL = pl.Float64()
FLAG = pl.Boolean()
ID = pl.UInt64()
US_PER_S = 1_000_000
S_PER_HOUR = 3600
S_PER_DAY = 24 * S_PER_HOUR
US_PER_HOUR = US_PER_S * S_PER_HOUR
US_PER_DAY = US_PER_S * S_PER_DAY


@dataclass(frozen=True, eq=False)
class Table:
    name: str
    columns: Mapping[str, pl.DataType]

    def empty(self) -> pl.DataFrame:
        return self._empty.clone()

    @cached_property
    def _empty(self) -> pl.DataFrame:
        """Making one costs a call for each column, and most tables are empty for most jobs."""
        return pl.DataFrame(schema=self.columns)

    def conform(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Exactly this table's columns; those that `frame` lacks are null."""
        if frame.is_empty():
            return self.empty()
        absent = [pl.lit(None).alias(name) for name in self.columns if name not in frame.columns]
        return frame.with_columns(absent).select(
            pl.col(name).cast(dtype) for name, dtype in self.columns.items()
        )

    def from_rows(self, rows: Sequence[Mapping[str, Any]]) -> pl.DataFrame:
        """Rows give their times as epoch microseconds."""
        if not rows:
            return self.empty()
        return self.conform(
            pl.DataFrame(
                pl.Series(name, [row.get(name) for row in rows], INT if dtype == TIME else dtype)
                for name, dtype in self.columns.items()
            )
        )


Frames = Mapping[Table, pl.DataFrame]


def with_epoch_us(frame: pl.DataFrame) -> pl.DataFrame:
    """Replace each time column `x` by `x_us`. Integer arithmetic keeps the ledger's sums exact."""
    times = [name for name, dtype in frame.schema.items() if dtype == TIME]
    return frame.with_columns(pl.col(times).cast(INT)).rename({t: f"{t}_us" for t in times})
