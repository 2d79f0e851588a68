"""Bring one job's summaries up to date. A pass decides what to ask, and any thread does it."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError
from functools import partial
from typing import NamedTuple

import polars as pl

from flopledger.analytics.assembly.model import Job, Stream
from flopledger.analytics.assembly.telemetry import Piece
from flopledger.analytics.segments import summary as segments
from flopledger.analytics.segments.book import SegmentBook
from flopledger.analytics.segments.files import summary_of_files
from flopledger.analytics.series import terms as series_terms
from flopledger.analytics.series.book import Series, SeriesBook
from flopledger.analytics.series.summary import Summary
from flopledger.analytics.spans import Span
from flopledger.analytics.stragglers.witnesses import READ_COLUMNS, gpu_readings
from flopledger.app.analysis.news import pooled
from flopledger.app.analysis.recent_samples import RecentSamples
from flopledger.core.frames import US_PER_DAY, US_PER_S, with_epoch_us
from flopledger.sql.store import Store
from flopledger.sql.telemetry_reads import read_samples, read_traced_seconds

# A collector sends the last records of a window within this long.
_DELIVERY_US = 10 * US_PER_S
_STAND_IN_US = 5 * US_PER_S
# One record from a clock that was never set makes the news reach back for decades.
_LONGEST_STAND_IN_US = 30 * US_PER_DAY


class Sampled(NamedTuple):
    summary: Summary
    terms: series_terms.Terms
    models: list[str]


class Traced(NamedTuple):
    summary: segments.Summary | None
    times_us: list[int]


class SampleKeeper:
    def __init__(self) -> None:
        self._book = SeriesBook()
        self._news_us: list[Span] = []
        self._under_way_us: list[Span] = []
        self._asked: int | None = None
        self._readings: dict[Span, pl.DataFrame] = {}

    def note(self, news_us: Sequence[Span]) -> None:
        self._news_us = pooled([*self._news_us, *news_us])
        self._readings = {
            span: rows
            for span, rows in self._readings.items()
            if not any(first <= span[1] and last >= span[0] for first, last in news_us)
        }

    def is_owed(self, fingerprint: int) -> bool:
        return bool(self._news_us) or fingerprint != self._asked

    def take_back(self) -> None:
        """The last task has failed, and is owed again."""
        self._news_us, self._asked = pooled([*self._news_us, *self._under_way_us]), None

    def task(
        self, job: Job, fingerprint: int, gpus: pl.DataFrame, samples: RecentSamples
    ) -> Callable[[], Sampled | None]:
        """`gpus` has the `host`, `index`, `model`, `start_us` and `end_us` of every GPU."""
        news_us, job = self._news_us, job.copy()
        self._news_us, self._under_way_us, self._asked = [], news_us, fingerprint

        def update() -> Sampled | None:
            own = gpus.filter(pl.col("gpu").is_in(pl.Series(list(job.gpus)).implode()))
            span_us = series_terms.series_span_us(job)
            if span_us == series_terms.ALL_TIME:
                span_us = own.select(pl.min("start_us"), pl.max("end_us")).fill_null(0).row(0)
            terms = series_terms.terms_of(job, own, span_us[1] - span_us[0])
            if not (summary := self._book.update(terms, span_us, news_us, samples)):
                return None
            models = own.join(summary.gpus, on="gpu", how="semi")["model"].drop_nulls().unique()
            return Sampled(summary, terms, sorted(models))

        return update

    def series(self, sampled: Sampled, store: Store) -> Series:
        """The readings that the last pass asked for are kept for this one."""
        known, self._readings = self._readings, {}

        def readings(first_us: int, last_us: int) -> pl.DataFrame:
            if (span := (first_us, last_us)) not in known:
                rows = read_samples(store, READ_COLUMNS, sampled.summary.gpus["gpu"], *span)
                known[span] = gpu_readings(sampled.terms.held(rows, first_us, last_us + 1))
            return self._readings.setdefault(span, known[span])

        return Series(sampled.summary, sampled.models, readings)


class _Records(NamedTuple):
    store: Store
    spans_us: Mapping[int, Span]
    until_us: int
    closing: threading.Event

    def _streams(self, first_us: int, last_us: int) -> list[int]:
        if self.closing.is_set():
            raise CancelledError
        return [key for key, (a, b) in self.spans_us.items() if a <= last_us and b >= first_us]

    def seconds(self, first_us: int, last_us: int) -> pl.DataFrame:
        last_us = min(last_us, self.until_us - 1)
        return read_traced_seconds(self.store, self._streams(first_us, last_us), first_us, last_us)

    def rows(self, first_us: int, last_us: int) -> pl.DataFrame:
        streams = self._streams(first_us, last_us)
        return with_epoch_us(self.store.read_traces(streams, first_us, last_us))


class TraceKeeper:
    def __init__(self) -> None:
        self._book = SegmentBook()
        self._news_us: list[Span] = []
        self._under_way_us: list[Span] = []
        self._spans_us: dict[int, Span] = {}
        self._terms: segments.Terms | None = None
        self._hosts: dict[str | None, object] = {}
        self._is_live = self._is_arriving = False

    def note(
        self, job: Job, pieces: Sequence[Piece], streams: Mapping[int, Stream], news_us: list[Span]
    ) -> None:
        """Whatever else has changed a verdict is news of the time that it bears on."""
        own = [streams[piece.stream] for piece in pieces]
        terms, earlier = segments.terms_of(job, own), self._terms
        spans_us = {piece.stream: (piece.start_us or 0, piece.end_us or 0) for piece in pieces}
        places, at_us = job.places, max(end_us for _, end_us in spans_us.values())
        hosts: dict[str | None, object] = {
            host: (places.signature(host), len(places.gpus_of(host, at_us)))
            for host in {piece.host for piece in pieces}
            if host
        }
        is_live = any(one.is_live for one in own)
        is_alike = earlier and earlier[2:] == terms[2:] and is_live == self._is_live
        moved = {host for host, _ in hosts.items() - self._hosts.items()}
        stale_us = {
            *(self._spans_us[key] for key in self._spans_us.keys() - spans_us.keys()),
            *(
                spans_us[piece.stream]
                for piece in pieces
                if not is_alike or piece.host in moved or piece.stream not in self._spans_us
            ),
            *set(terms.pauses_us).symmetric_difference(earlier.pauses_us if earlier else ()),
        }
        self._news_us = pooled([*self._news_us, *news_us, *stale_us])
        self._terms, self._spans_us, self._hosts = terms, spans_us, hosts
        self._is_live, self._is_arriving = is_live, bool(news_us)

    def is_owed(self, until_us: int = series_terms.ALL_TIME[1]) -> bool:
        return bool(self._news_us) and self._news_us[0][0] < until_us

    def whole_until_us(self, now_us: int) -> int:
        """A sampled window is judged once, when all of it has come or it has had its time."""
        sampling = self._terms.sampling if self._terms else None
        if not sampling:
            return series_terms.ALL_TIME[1]
        start_us = now_us // sampling.period_us * sampling.period_us
        wait_us = sampling.window_us if self._is_arriving else _DELIVERY_US
        is_open = now_us < start_us + sampling.window_us + wait_us
        return start_us if is_open else series_terms.ALL_TIME[1]

    def take_back(self) -> None:
        """The last task has failed, and is owed again."""
        self._news_us = pooled([*self._news_us, *self._under_way_us])

    def task(
        self, store: Store, until_us: int, closing: threading.Event, *, is_kept: bool
    ) -> Callable[[], Traced]:
        assert self._terms
        news_us = [(a, min(b, until_us - 1)) for a, b in self._news_us if a < until_us]
        self._news_us = [(max(a, until_us), b) for a, b in self._news_us if b >= until_us]
        self._under_way_us = news_us
        terms = self._terms._replace(is_kept=is_kept or self._is_live)
        records = _Records(store, self._spans_us, until_us, closing)
        if not self._is_live:
            return partial(_of_files, terms, records)

        def update() -> Traced:
            summary = self._book.update(terms, news_us, records)
            return Traced(summary, self._book.seconds["time_us"].to_list())

        return update

    def stand_ins_us(self, *, is_under_way: bool) -> list[int]:
        """Times for the records that are not yet read, so that they are no silence."""
        unread_us = [*self._news_us, *(self._under_way_us if is_under_way else ())]
        reaches_us = ((max(a, b - _LONGEST_STAND_IN_US), b) for a, b in unread_us)
        return [at for a, b in reaches_us for at in (*range(a, b, _STAND_IN_US), b)]


def _of_files(terms: segments.Terms, records: _Records) -> Traced:
    times_us = [at_us for span in records.spans_us.values() for at_us in span]
    seconds = records.seconds(min(times_us), max(times_us))
    return Traced(summary_of_files(terms, seconds, records), seconds["time_us"].sort().to_list())
