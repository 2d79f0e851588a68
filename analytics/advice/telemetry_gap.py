"""`telemetry_gap`: the counters that a job's ledger rests on stopped while it held its GPUs."""

import polars as pl

from flopledger.analytics.assembly.model import Authority
from flopledger.analytics.findings import DIRECT, Finding
from flopledger.analytics.ledger.activity import within
from flopledger.analytics.stages.case import Case
from flopledger.core.durations import duration
from flopledger.core.frames import US_PER_HOUR, US_PER_S
from flopledger.core.results import Entry

_GAP_US, _SHARE = 300 * US_PER_S, 0.05
_LENGTH_US = pl.col("end_us") - pl.col("start_us")


def telemetry_gap(case: Case) -> Finding | None:
    """It has no price: those hours are `unknown`, and need not be lost."""
    series = case.telemetry.series
    # Without a scheduler's word, the job may simply not have run between two captures.
    held = [a for a in case.attempts if a.is_dated and a.authority is not Authority.EVIDENCE]
    if series is None or not held or case.row["goodput_source"] != "counters":
        return None
    # A run of several far-apart samples is a slower pace, not a break.
    holes = series.use.filter("is_hole", pl.col("end_us").is_not_null(), pl.col("samples") == 1)
    gaps = pl.concat(within(holes, a.start_us or 0, a.end_us or 0) for a in held)
    gaps = gaps.filter(_LENGTH_US >= _GAP_US)
    unseen_us = min(gaps.select(_LENGTH_US.sum()).item(), case.ledger[Entry.UNKNOWN])
    if not unseen_us or unseen_us < _SHARE * case.ledger.total():
        return None
    gpus, longest_us, start_us, end_us = gaps.select(
        pl.col("id").n_unique(), _LENGTH_US.max().alias("us"), pl.min("start_us"), pl.max("end_us")
    ).row(0)
    return Finding(
        kind="telemetry_gap",
        summary=f"The samples of {gpus:,} of the job's GPUs broke off "
        f"for up to {duration(longest_us / US_PER_S)}.",
        action="Check the GPU exporter and the collector on its nodes, or add its trainer's log.",
        confidence=DIRECT,
        start_us=start_us,
        end_us=end_us,
        evidence=[f"That leaves {unseen_us / US_PER_HOUR:,.2f} GPU-hours with no evidence."],
    )
