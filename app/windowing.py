"""`report --since` and `--until`."""

from datetime import UTC, datetime, timedelta

import click
import polars as pl

from flopledger.analytics.window import Window, in_window
from flopledger.core.frames import Frames
from flopledger.core.results import ATTEMPTS, JOBS, LEDGER_PERIODS
from flopledger.dashboards.document import Document, plain
from flopledger.dashboards.wording import counted
from flopledger.ingest.parsing.times import LATEST_US
from flopledger.sql.store import Store


def read_periods(store: Store, window: tuple[int, int]) -> pl.DataFrame:
    since, until = (f"fromUnixTimestamp64Micro(toInt64({int(time_us)}))" for time_us in window)
    return store.select(LEDGER_PERIODS, f"WHERE end > {since} AND start < {until}")


def cut(results: Frames, window: tuple[int, int] | None) -> Frames:
    if window is None:
        return results
    unplaced = pl.col("start").is_null() | pl.col("gpu_hours").is_null()
    if count := len(results[ATTEMPTS].filter(unplaced)):
        reason = "with no dates or no count of GPUs cannot be placed in the window"
        click.echo(f"warning: {counted(count, 'attempt')} {reason}", err=True)
    inside = in_window(results, Window(*window))
    if inside[JOBS].is_empty():
        click.echo("note: no job held GPUs in the window", err=True)
    return inside


def stated(window: tuple[int, int] | None) -> Document:
    """The report's own record of its window. An open end is null."""
    if window is None:
        return {}
    epoch = datetime.fromtimestamp(0, UTC)
    since, until = (
        plain(epoch + timedelta(microseconds=us)) if 0 < us < LATEST_US else None for us in window
    )
    return {"window": {"since": since, "until": until}}
