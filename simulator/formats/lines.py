"""Lines of log files, each with the host that writes it and the true time at which it does."""

from collections.abc import Iterable

import polars as pl

SCHEMA = pl.Schema({"path": pl.String, "host": pl.String, "time_s": pl.Float64, "text": pl.String})


def frame_of(rows: Iterable[tuple[str, str, float, str]]) -> pl.DataFrame:
    return pl.DataFrame(list(rows), SCHEMA, orient="row")
