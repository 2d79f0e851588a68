"""GPU samples in batches that fit in memory. The latest are read once, for all jobs together."""

import threading
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import CancelledError

import polars as pl

from flopledger.analytics import spans
from flopledger.analytics.series.summary import COLUMNS
from flopledger.analytics.series.terms import ALL_TIME, WINDOW_US
from flopledger.analytics.spans import Span
from flopledger.core.frames import US_PER_S
from flopledger.sql.store import Store
from flopledger.sql.telemetry_reads import count_samples, read_samples

SAMPLES_IN_A_BATCH = 500_000
_USUAL_GAP_US = 10 * US_PER_S
# For this long after its end, a window still gets samples and steps.
_SETTLING_US = 60 * US_PER_S
_TIME_US = pl.col("time_us")


class RecentSamples:
    """Any thread may call `note`, and one may call `batches`."""

    def __init__(self, store: Store, closing: threading.Event) -> None:
        self._store, self._closing = store, closing
        self._noted: deque[tuple[Sequence[Span], int]] = deque()
        self._rows: pl.DataFrame | None = None
        self._unread_us: list[Span] = []
        self._kept_us: Span = ALL_TIME[1], ALL_TIME[1]

    def note(self, news_us: Sequence[Span], now_us: int) -> None:
        """Every stretch that has gained samples must be noted before a job asks for it."""
        self._noted.append((news_us, now_us))

    def batches(
        self, gpus: Collection[str], from_us: int, until_us: int
    ) -> Iterator[tuple[int, pl.DataFrame]]:
        self._take_notes()
        since_us, end_us = (min(max(edge_us, from_us), until_us) for edge_us in self._kept_us)
        yield from self._stored(gpus, from_us, since_us)
        for at_us in range(since_us, end_us, WINDOW_US):
            yield at_us + WINDOW_US, self._recent()
        yield from self._stored(gpus, end_us, until_us)

    def _stored(
        self, gpus: Collection[str], from_us: int, until_us: int
    ) -> Iterator[tuple[int, pl.DataFrame]]:
        if from_us >= until_us:
            return
        edges_us, held = [], 0
        if len(gpus) * (until_us - from_us) > SAMPLES_IN_A_BATCH * _USUAL_GAP_US:
            counts = count_samples(self._store, gpus, from_us, until_us - 1, WINDOW_US)
            for window_us, samples in counts.iter_rows():
                if held and held + samples > SAMPLES_IN_A_BATCH:
                    edges_us.append(window_us)
                    held = 0
                held += samples
        for edge_us in (*edges_us, until_us):
            if self._closing.is_set():
                raise CancelledError
            yield edge_us, read_samples(self._store, COLUMNS, gpus, from_us, edge_us - 1)
            from_us = edge_us

    def _take_notes(self) -> None:
        while self._noted:
            news_us, now_us = self._noted.popleft()
            since_us = (now_us - _SETTLING_US) // WINDOW_US * WINDOW_US
            end_us = (now_us // WINDOW_US + 1) * WINDOW_US
            gained_us = [(since_us, self._kept_us[0]), (self._kept_us[1], end_us)]
            news_us = [(first_us, last_us + 1) for first_us, last_us in news_us]
            wanted_us = (*self._unread_us, *gained_us, *news_us)
            self._unread_us = spans.merged((max(a, since_us), min(b, end_us)) for a, b in wanted_us)
            self._kept_us = since_us, end_us

    def _recent(self) -> pl.DataFrame:
        if self._unread_us or self._rows is None:
            # One query from the first to the last costs less than one for each.
            from_us, until_us = self._unread_us[0][0], self._unread_us[-1][1]
            new = read_samples(self._store, COLUMNS, None, from_us, until_us - 1)
            stands = _TIME_US.is_between(*self._kept_us, "left") & ~_TIME_US.is_between(
                from_us, until_us, "left"
            )
            self._rows = new if self._rows is None else pl.concat([self._rows.filter(stands), new])
            self._unread_us = []
        return self._rows
