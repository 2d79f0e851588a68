"""Work that reads the whole history of the jobs. Once that is long, it runs beside the passes."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import polars as pl

from flopledger.analytics.health.fleet import Review
from flopledger.analytics.health.history import whole_history
from flopledger.core.errors import StoreError
from flopledger.sql import capacity, fleet_health
from flopledger.sql.store import Store

LONG_HISTORY_JOBS = 2000
_EVERY_S, _RETRY_S = 900, 60

log = logging.getLogger(__name__)


class Reviewer:
    def __init__(self, store: Store) -> None:
        """`store` is a connection that nothing else uses."""
        self._store = store
        self._thread = ThreadPoolExecutor(1, "review")
        self._running: Future[Review] | None = None
        self._is_long = False
        self._due_s = 0.0
        self._files: set[int] = set()

    def takes_over(self, store: Store) -> bool:
        """`store` is the caller's connection. A short history is quick enough for any pass."""
        self._is_long = self._is_long or fleet_health.has_more_jobs_than(store, LONG_HISTORY_JOBS)
        return self._is_long

    def is_due(self, files: set[int]) -> bool:
        """A file that is imported does not wait for its turn."""
        return not self._running and (time.monotonic() >= self._due_s or files != self._files)

    def begin(self, review: Callable[[pl.DataFrame], Review], files: set[int]) -> None:
        self._due_s, self._files = time.monotonic() + _EVERY_S, files
        self._running = self._thread.submit(self._review, review)

    def finished(self) -> Review | None:
        """Each review is given once. One that failed raises its error here."""
        if not (self._running and self._running.done()):
            return None
        done, self._running = self._running, None
        if done.exception():
            self._due_s = time.monotonic() + _RETRY_S
        return done.result()

    def close(self) -> None:
        self._thread.shutdown()

    def _review(self, review: Callable[[pl.DataFrame], Review]) -> Review:
        try:
            capacity.take_snapshot(self._store)
        except StoreError as error:
            log.warning("analysis: no copy of capacity_daily was made for the pages: %s", error)
        return review(whole_history(fleet_health.read_job_parts(self._store)))
