"""Judge the records of files: whole where memory allows, and else in as few segments as will do."""

import math
from dataclasses import replace

import polars as pl

from flopledger.analytics.segments.book import OVERLAP_US, UNSAMPLED_WINDOW_US, Records
from flopledger.analytics.segments.summary import Summary, Terms, joined, summarise
from flopledger.analytics.spans import Span
from flopledger.core.frames import US_PER_S

MOST_RECORDS = 6_000_000
"""Judging so many takes about 3 GB."""
_FEWEST_STEPS, _WIDENING = 20, 3
_IN_SEGMENTS = (
    "The NCCL records are too many to judge at once, and were judged in {:,} segments. A fault too "
    "faint to show in any one is missed, and the ranks' work is drawn for the last. Import a "
    "shorter stretch for a closer look."
)


def summary_of_files(terms: Terms, seconds: pl.DataFrame, records: Records) -> Summary | None:
    """`seconds` are those of all the records."""
    if seconds.is_empty():
        return None
    seconds, shortest_us = seconds.sort("time_us"), UNSAMPLED_WINDOW_US
    while len(planned := _planned(seconds, shortest_us)) > 1:
        summary = _in_segments(terms._replace(is_kept=True), planned, records)
        steps = sum(len(one.verdict.step_s) for one in summary.launches) if summary else 0
        if summary and steps >= _FEWEST_STEPS * len(planned):
            return replace(summary, notes=(_IN_SEGMENTS.format(len(planned)),))
        # A verdict comes before memory: long steps need long segments, and untimed records all.
        shortest_us = _WIDENING * (planned[-1][1] - planned[0][0]) // len(planned)
    rows = records.rows(planned[0][0], planned[-1][1])
    return None if rows.is_empty() else summarise(rows, terms)


def _planned(seconds: pl.DataFrame, shortest_us: int) -> list[Span]:
    """Of like size, where that makes none too short."""
    total, end_us = seconds.select(pl.sum("records"), pl.max("time_us")).row(0)
    share = total / math.ceil(total / MOST_RECORDS)
    planned: list[Span] = []
    held = 0
    for last_us, count in seconds.select("time_us", "records").iter_rows():
        first_us = last_us // US_PER_S * US_PER_S
        may_cut = planned and min(first_us - planned[-1][0], end_us - first_us) >= shortest_us
        if not planned or (may_cut and held >= share):
            planned.append((first_us, last_us))
            held = 0
        planned[-1], held = (planned[-1][0], last_us), held + count
    return planned


def _in_segments(terms: Terms, planned: list[Span], records: Records) -> Summary | None:
    summary, before_us = None, None
    for span in planned:
        if part := _segment(terms, span, before_us, records):
            summary = joined([summary, part], terms) if summary else part
        before_us = span[1] - OVERLAP_US, span[1]
    return summary


def _segment(terms: Terms, span: Span, before_us: Span | None, records: Records) -> Summary | None:
    """A function of its own, so that its records are let go before the next are read."""
    if (rows := records.rows(*span)).is_empty():
        return None  # they have expired
    return summarise(rows, terms, records.rows(*before_us) if before_us else None)
