"""Group commit: one thread writes all that is waiting, and only then are its senders answered."""

import queue
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import Future
from itertools import islice
from typing import Any

import polars as pl

from flopledger.core.errors import DiskFullError, StoreError
from flopledger.core.facts import GPU_DEVICES, REJECTIONS, STREAMS
from flopledger.core.frames import Table
from flopledger.ingest.otlp.batch import Batch
from flopledger.sql.store import Store

# Refusals come one at a time, and each write makes a part that ClickHouse has to merge.
_PAUSE_AFTER_REFUSALS_S = 0.1
# Each launch brings new files. A stream or GPU that has been forgotten is only written again.
_REMEMBERED = 2**18

_Waiting = tuple[Batch, Future[None]]


class BatchRefusedError(StoreError):
    """The store is there, and would not take this batch."""


class Committer:
    def __init__(self, store: Store) -> None:
        self.last_error: str | None = None
        self._store = store
        self._waiting: queue.SimpleQueue[_Waiting | None] = queue.SimpleQueue()
        self._written_streams: dict[int, dict[str, Any]] = {}
        self._written_devices: dict[tuple[int, str], tuple[Any, ...]] = {}
        self._lock = threading.Lock()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="committer")
        self._thread.start()

    def submit(self, batch: Batch) -> Future[None]:
        """Done once the batch is on disk. It fails with StoreError otherwise."""
        done: Future[None] = Future()
        with self._lock:
            if self._is_closed:
                done.set_exception(StoreError("the service is stopping"))
            else:
                self._waiting.put((batch, done))
        return done

    def close(self) -> None:
        """Write what is waiting, then stop."""
        with self._lock:
            self._is_closed = True
            self._waiting.put(None)
        self._thread.join()

    def _run(self) -> None:
        while True:
            taken = [self._waiting.get()]
            while not self._waiting.empty():
                taken.append(self._waiting.get())
            self._commit([one for one in taken if one])
            if taken[-1] is None:
                return
            if all(one and one[0].rejected and not one[0].facts for one in taken):
                time.sleep(_PAUSE_AFTER_REFUSALS_S)

    def _commit(self, group: list[_Waiting]) -> None:
        try:
            self._write([batch for batch, _ in group])
        except Exception as error:
            self.last_error = str(error) if isinstance(error, StoreError) else repr(error)
            is_full = isinstance(error, DiskFullError)
            is_there = not is_full and self._store_answers()
            if len(group) > 1 and is_there:
                # Then it may be one sender's batch that the store refuses; the rest must not wait.
                for one in group:
                    self._commit([one])
            else:
                failure = BatchRefusedError if is_there else StoreError
                for _, done in group:
                    done.set_exception((DiskFullError if is_full else failure)(self.last_error))
            return
        self.last_error = None
        for _, done in group:
            done.set_result(None)

    def _store_answers(self) -> bool:
        try:
            self._store.frame("SELECT 1")
        except StoreError:
            return False
        return True

    def _write(self, batches: list[Batch]) -> None:
        facts: dict[Table, list[pl.DataFrame]] = defaultdict(list)
        streams: dict[int, dict[str, Any]] = {}
        causes: Counter[str] = Counter()
        examples: dict[str, str] = {}
        heard: list[tuple[str, int]] = []
        for batch in batches:
            heard += batch.heard_us.items()
            for table, own in batch.facts.items():
                facts[table] += own
            streams |= {k: v for k, v in batch.streams.items() if self._written_streams.get(k) != v}
            causes += batch.left_out()
            examples |= batch.examples
        frames = {table: pl.concat(own) for table, own in facts.items() if own}
        devices = {}
        if GPU_DEVICES in frames:
            # Every scrape describes its GPUs again.
            rows = frames[GPU_DEVICES].rows()
            latest = {row[:2]: row for row in rows}
            devices = {
                key: row for key, row in latest.items() if self._written_devices.get(key) != row
            }
            is_new = pl.Series([row[:2] in devices for row in rows], dtype=pl.Boolean)
            frames[GPU_DEVICES] = frames[GPU_DEVICES].filter(is_new)
        now_us = time.time_ns() // 1000
        new_streams = [{"imported": now_us} | row for row in streams.values()]
        self._store.write_facts(frames, STREAMS.from_rows(new_streams), heard)
        self._written_streams |= {key: row for key, row in streams.items() if row["is_live"]}
        # A file's stream can be forgotten and written again, and a live one's cannot.
        self._written_devices |= {k: v for k, v in devices.items() if k[0] in self._written_streams}
        _forget_oldest(self._written_streams)
        _forget_oldest(self._written_devices)
        if causes:
            left = [{"cause": c, "records": n, "example": examples[c]} for c, n in causes.items()]
            self._store.insert(REJECTIONS.name, REJECTIONS.from_rows(left).drop("received"))


def _forget_oldest(written: dict[Any, Any]) -> None:
    for key in list(islice(written, max(len(written) - _REMEMBERED, 0))):
        del written[key]
