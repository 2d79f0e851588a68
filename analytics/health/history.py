"""The jobs' results as a history of attempts, small enough to keep for good."""

from collections.abc import Iterable

import polars as pl

from flopledger.core.frames import (
    INT,
    REAL,
    S_PER_HOUR,
    US_PER_DAY,
    US_PER_HOUR,
    Frames,
    with_epoch_us,
)
from flopledger.core.health import JOB_PARTS
from flopledger.core.host_columns import short_hosts
from flopledger.core.overlap import overlapped
from flopledger.core.results import ATTEMPTS, FINDINGS, HARDWARE_CAUSES, JOBS, LEDGER, Entry

WINDOW_DAYS = 90
"""How far back a lemon is looked for."""
KEY = ("job_id", "attempt")
_IS_PLACED = pl.col("hosts").list.len() > 0
_SUMS = (pl.col("start_us").min(), pl.col("end_us").max(), pl.col("gpu_us").sum())


def whole_history(parts: Iterable[Frames]) -> pl.DataFrame:
    """The attempts of all the parts. Uneventful ones too old to tell a lemon are summed by node."""
    history = _History()
    for _ in overlapped(history.add, parts):
        pass
    return history.whole()


class _History:
    def __init__(self) -> None:
        none = attempt_history({view: part.empty() for view, part in JOB_PARTS.items()})
        self._kept, self._swept_rows = none.cast({"gpus": REAL}), 0
        self._latest = none.select("cluster", "end_us")
        self._sums: list[pl.DataFrame] = []

    def add(self, results: Frames) -> None:
        attempts = attempt_history(results).cast({"gpus": REAL})
        ends = attempts.select("cluster", end_us=pl.when(_IS_PLACED).then("end_us"))
        self._latest = pl.concat([self._latest, ends]).group_by("cluster").max()
        self._kept = pl.concat([self._kept, self._less_the_old(attempts)])
        # A later part can age earlier ones. Looking after each part would take quadratic time.
        if len(self._kept) > 2 * self._swept_rows:
            self._kept = self._less_the_old(self._kept)
            self._swept_rows = len(self._kept)

    def whole(self) -> pl.DataFrame:
        kept = self._less_the_old(self._kept)
        stand_ins = [_stand_ins(pl.concat(self._sums))] if self._sums else []
        return pl.concat([kept, *stand_ins], how="diagonal_relaxed").sort(KEY)

    def _less_the_old(self, attempts: pl.DataFrame) -> pl.DataFrame:
        latest_us = pl.col("cluster").replace_strict(*self._latest, default=None, return_dtype=INT)
        is_old = pl.col("end_us") < latest_us - WINDOW_DAYS * US_PER_DAY
        is_eventful = pl.col("is_interruption") | pl.col("cause").is_in(
            list(HARDWARE_CAUSES)
        ).fill_null(False)
        is_summed = is_old & _IS_PLACED & ~is_eventful & pl.col("gpus").is_not_null()
        if not (summed := attempts.select(is_summed.fill_null(False)).to_series()).any():
            return attempts
        self._sums.append(_by_node(attempts.filter(summed)))
        return attempts.filter(~summed)


def _by_node(attempts: pl.DataFrame) -> pl.DataFrame:
    """An attempt's GPU time goes by its first node."""
    gpu_us = pl.col("gpus") * (pl.col("end_us") - pl.col("start_us"))
    return (
        attempts.select("cluster", "provider", "hosts", "start_us", "end_us", gpu_us=gpu_us)
        .with_row_index("row")
        .explode("hosts")
        .with_columns(pl.col("gpu_us") * pl.col("row").ne_missing(pl.col("row").shift()))
        .group_by("cluster", "provider", "hosts")
        .agg(*_SUMS, last_start_us=pl.col("start_us").max())
    )


def _stand_ins(sums: pl.DataFrame) -> pl.DataFrame:
    """For each node, an attempt with all that time, and an empty one that dates its provider."""
    nodes = (
        sums.group_by("cluster", "provider", "hosts")
        .agg(*_SUMS, pl.col("last_start_us").max())
        .sort("cluster", "provider", "hosts")
    )
    gpus = pl.col("gpu_us") / (pl.col("end_us") - pl.col("start_us")).clip(1)
    both = (
        nodes.with_columns(gpus=gpus),
        nodes.with_columns(gpus=0.0, start_us="last_start_us", end_us="last_start_us"),
    )
    return pl.concat(both).select(
        *("cluster", "provider", "start_us", "end_us", "gpus"),
        hosts=pl.concat_list("hosts"),
        job_id=pl.lit(""),
        attempt=-pl.int_range(pl.len()),
        is_interruption=False,
    )


def attempt_history(results: Frames) -> pl.DataFrame:
    """One row for each dated attempt. A running one ends on the hour, so that it seldom changes."""
    jobs, attempts, ledger, findings = (
        JOB_PARTS[view].conform(results[view]) for view in (JOBS, ATTEMPTS, LEDGER, FINDINGS)
    )
    losses = ledger.filter(pl.col("entry").is_in([Entry.STALL, Entry.LOST_WORK]))
    losses = losses.group_by(KEY).agg(lost_h=pl.col("gpu_seconds").sort().sum() / S_PER_HOUR)
    causes = findings.filter(pl.col("fault_id").is_not_null()).select(
        *KEY, "fault_id", fault_host=short_hosts(pl.col("hosts").list.first())
    )
    is_running = pl.col("state").eq_missing("RUNNING")
    on_the_hour_us = pl.max_horizontal("start_us", pl.col("end_us") // US_PER_HOUR * US_PER_HOUR)
    return (
        with_epoch_us(attempts)
        .drop_nulls(["start_us", "end_us"])
        .filter(pl.col("gpus").ne_missing(0))
        .join(jobs, on="job_id", how="left")
        .join(losses, on=KEY, how="left")
        .join(causes, on=KEY, how="left")
        .with_columns(
            pl.col("cluster", "provider").fill_null(""),
            end_us=pl.when(is_running).then(on_the_hour_us).otherwise("end_us"),
            lost_h=pl.when(~is_running).then("lost_h"),
        )
        .sort(KEY)
    )
