"""Keep where pods have been, so that a pass reads only those that are still told of."""

from collections.abc import Set

import polars as pl

from flopledger.core.frames import US_PER_HOUR
from flopledger.core.past_pods import PastPods
from flopledger.core.place_rows import in_order_of_import
from flopledger.sql import place_reads
from flopledger.sql.following import LATE_COMMIT_US, read_clock_us
from flopledger.sql.store import Store

# Adding to the past costs a sort of all of it.
ADDED_EVERY_US = 6 * US_PER_HOUR


class PodReader:
    def __init__(self, store: Store) -> None:
        self.past = PastPods()
        self._store = store
        self._past_until_us: int | None = None
        self._files: set[int] = set()

    def note_files(self, files: Set[int]) -> None:
        """They were imported or forgotten. A file's rows can be far older than its stream."""
        if files and not files.isdisjoint(self._files | place_reads.files_of_pods(self._store)):
            self._past_until_us = None

    def read(self, streams: pl.DataFrame) -> pl.DataFrame:
        """The rows that `past` may lack."""
        store, now_us = self._store, read_clock_us(self._store)
        # After the clock is set back, a new row would seem old.
        if self._past_until_us is None or now_us < self._past_until_us:
            self._files = place_reads.files_of_pods(store)
            self.past = PastPods().extended(place_reads.read_all_pods(store))
            self._past_until_us = now_us
        recent = place_reads.read_pods_told_of(store, self._past_until_us - LATE_COMMIT_US)
        if now_us - self._past_until_us >= ADDED_EVERY_US:
            self.past = self.past.extended([in_order_of_import(recent, streams)])
            self._past_until_us = now_us
        return recent
