"""One live job's segments, kept between passes. Only those that news bears on are judged again."""

from collections.abc import Sequence
from typing import Protocol

import polars as pl

from flopledger.analytics import spans
from flopledger.analytics.segments.summary import Summary, Terms, joined, summarise
from flopledger.analytics.spans import Span
from flopledger.core.frames import INT, US_PER_HOUR, US_PER_S

SECONDS = {"time_us": INT, "records": INT}
"""For each second with a collective, its last one and their number."""
LONGEST_US = US_PER_HOUR
ENOUGH_RECORDS = 500_000
UNSAMPLED_WINDOW_US = 300 * US_PER_S
OVERLAP_US = 30 * US_PER_S
_TIME_US = pl.col("time_us")


class Records(Protocol):
    """Those of one job. Both ends of a stretch are included."""

    def seconds(self, first_us: int, last_us: int) -> pl.DataFrame: ...

    def rows(self, first_us: int, last_us: int) -> pl.DataFrame: ...


class SegmentBook:
    """A segment is whole windows: an hour of them, or fewer that hold enough records."""

    def __init__(self) -> None:
        self.seconds = pl.DataFrame(schema=SECONDS)
        self._segments: dict[Span, Summary] = {}
        self._settled: tuple[list[Summary], Summary | None] = [], None

    def update(self, terms: Terms, news_us: Sequence[Span], records: Records) -> Summary | None:
        """`news_us` cover every record that has come or gone, and every change of the terms."""
        whole_seconds = (
            (a // US_PER_S * US_PER_S, (b // US_PER_S + 1) * US_PER_S) for a, b in news_us
        )
        for from_us, until_us in spans.merged(whole_seconds):
            kept = self.seconds.filter(~_TIME_US.is_between(from_us, until_us, "left"))
            self.seconds = pl.concat([kept, records.seconds(from_us, until_us - 1)]).sort("time_us")
        planned = self._planned(terms)
        overlap_us = 0 if terms.sampling else OVERLAP_US
        befores = [None, *((max(end - overlap_us, start), end) for start, end in planned)]
        # The earliest time whose records bear on each segment.
        reaches_us = {
            span: before[0] if before and overlap_us else span[0]
            for span, before in zip(planned, befores, strict=False)
        }
        self._segments = {
            span: summary
            for span, summary in self._segments.items()
            if span in reaches_us
            and not any(a <= span[1] and b >= reaches_us[span] for a, b in news_us)
        }
        parts: list[Summary] = []
        for span, before in zip(planned, befores, strict=False):
            if span not in self._segments:
                if (rows := records.rows(*span)).is_empty():
                    continue  # they have expired
                earlier = records.rows(*before) if before and overlap_us else None
                self._segments[span] = summarise(rows, terms, earlier)
            parts.append(self._segments[span])
            # The latest can still change, and with it whether it goes on from the one before.
            if len(parts) > 2 and parts[-3].launches[-1].goes_on_in(parts[-2].launches[0]):
                parts[-3].launches[-1] = parts[-3].launches[-1].given_way_to(parts[-2].launches[0])
        return self._joined(parts, terms)

    def _joined(self, parts: list[Summary], terms: Terms) -> Summary | None:
        if not parts:
            return None
        known, settled = self._settled
        if len(known) >= len(parts) or any(a is not b for a, b in zip(known, parts, strict=False)):
            known, settled = [], None
        if more := parts[len(known) : -1]:
            settled = joined([*filter(None, [settled]), *more], terms)
        self._settled = parts[:-1], settled
        return joined([*filter(None, [settled]), parts[-1]], terms)

    def _planned(self, terms: Terms) -> list[Span]:
        """Hours count from the first window, so late records move no edge beyond their hour."""
        window_us = terms.sampling.period_us if terms.sampling else UNSAMPLED_WINDOW_US
        # Unsampled windows count from the first record, so that a short job is judged whole.
        zero_us = 0 if terms.sampling else _TIME_US.min() // US_PER_S * US_PER_S
        window = pl.col("window")
        windows = (
            self.seconds.group_by(window=(_TIME_US - zero_us) // window_us)
            .agg(pl.col("records").sum(), first_us=_TIME_US.min(), last_us=_TIME_US.max())
            .sort("window")
            .select(
                pl.col("first_us") // US_PER_S * US_PER_S,
                "last_us",
                "records",
                hour=(window - window.min()) // max(LONGEST_US // window_us, 1),
            )
        )
        planned: list[Span] = []
        held, at_hour = 0, 0
        for first_us, last_us, count, hour in windows.iter_rows():
            if not planned or held >= ENOUGH_RECORDS or hour != at_hour:
                planned.append((first_us, last_us))
                held = 0
            planned[-1], held, at_hour = (planned[-1][0], last_us), held + count, hour
        if len(planned) > 1 and _is_slight(planned[-1], held, terms):
            planned[-2:] = [(planned[-2][0], planned[-1][1])]
        return planned


def _is_slight(span_us: Span, records: int, terms: Terms) -> bool:
    """Alone, a segment that has just begun would show no fault, and so seem to end it."""
    length_us = span_us[1] - span_us[0]
    if not terms.sampling and length_us < UNSAMPLED_WINDOW_US:
        return True
    return 2 * records < ENOUGH_RECORDS and 2 * length_us < LONGEST_US
