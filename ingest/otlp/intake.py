"""Requests that come close together are read together, which spreads the fixed cost of a read."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from google.protobuf.message import DecodeError

from flopledger.core.errors import StoreError
from flopledger.ingest.otlp.batch import Batch, Group, Tally
from flopledger.ingest.otlp.committer import BatchRefusedError
from flopledger.ingest.otlp.dates import drop_misdated
from flopledger.ingest.otlp.limits import TooLargeError
from flopledger.ingest.otlp.lull import Lull

Read = Callable[[Group, Sequence[bytes]], None]

# A group closes at a lull, or once it is this old or this large.
_LONGEST_WAIT_S = 1.0
_GROUP_BYTES = 32 * 2**20
# Readers take turns, since they would only fight over the interpreter. But a log's backlog can
# take many seconds to read, and must not hold up the rest.
_READERS = 3
_LONGEST_TURN_S = 2.0


class _Request(NamedTuple):
    read: Read
    body: bytes
    done: Future[Tally]


class Intake:
    def __init__(self, commit: Callable[[Batch], Future[None]]) -> None:
        self._commit = commit
        self._waiting: list[_Request] = []
        self._waiting_bytes = 0
        self._readers = ThreadPoolExecutor(_READERS, thread_name_prefix="reader")
        self._turn = threading.Lock()
        self._news = threading.Condition()
        self._lull = Lull()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="intake")
        self._thread.start()

    def submit(self, read: Read, body: bytes) -> Future[Tally]:
        """Done once its facts are on disk. It fails with StoreError, or with what `read` raised."""
        done: Future[Tally] = Future()
        done.set_running_or_notify_cancel()  # a sender that has left cannot call it off
        with self._news:
            if self._is_closed:
                done.set_exception(StoreError("the service is stopping"))
                return done
            self._lull.requested()
            self._waiting.append(_Request(read, body, done))
            self._waiting_bytes += len(body)
            # Waking a thread costs more than all the rest of this.
            if len(self._waiting) == 1 or self._waiting_bytes >= _GROUP_BYTES:
                self._news.notify()
        return done

    def close(self) -> None:
        """Read what is waiting and hand it on, then stop."""
        with self._news:
            self._is_closed = True
            self._news.notify()
        self._thread.join()
        self._readers.shutdown()

    def _run(self) -> None:
        while requests := self._gathered():
            self._readers.submit(self._read_in_turn, requests)

    def _gathered(self) -> list[_Request]:
        with self._news:
            self._news.wait_for(lambda: self._waiting or self._is_closed)
            closes_s = time.monotonic() + _LONGEST_WAIT_S
            while not self._is_closed and self._waiting_bytes < _GROUP_BYTES:
                seen, left_s = len(self._waiting), closes_s - time.monotonic()
                self._news.wait(min(self._lull.length_s, left_s))
                if left_s <= self._lull.length_s:
                    break
                if len(self._waiting) == seen:
                    self._lull.closed_a_group()
                    break
            requests, self._waiting, self._waiting_bytes = self._waiting, [], 0
        return requests

    def _read_in_turn(self, requests: list[_Request]) -> None:
        has_turn = self._turn.acquire(timeout=_LONGEST_TURN_S)
        try:
            self._read(requests)
        finally:
            if has_turn:
                self._turn.release()

    def _read(self, requests: list[_Request]) -> None:
        by_signal: dict[Read, list[_Request]] = defaultdict(list)
        for request in requests:
            by_signal[request.read].append(request)
        ordered = [request for own in by_signal.values() for request in own]
        group = Group.of(len(requests))
        try:
            at = 0
            for read, own in by_signal.items():
                part = Group(group.batch, group.tallies[at : at + len(own)])
                read(part, [request.body for request in own])
                at += len(own)
            batch = group.finished()
            drop_misdated(group)
        except Exception as error:
            self._fail(requests, error, may_be_one=True)
            return

        def answer(committed: Future[None]) -> None:
            with self._news:
                self._lull.answered()
            if error := committed.exception():
                self._fail(requests, error, may_be_one=isinstance(error, BatchRefusedError))
            else:
                for request, tally in zip(ordered, group.tallies, strict=True):
                    request.done.set_result(tally)

        self._commit(batch).add_done_callback(answer)

    def _fail(self, requests: list[_Request], error: BaseException, may_be_one: bool) -> None:
        """One sender's fault must not cost the others their requests, so it is sought by halves."""
        if may_be_one and len(requests) > 1:
            middle = len(requests) // 2
            self._read(requests[:middle])
            self._read(requests[middle:])
        else:
            if isinstance(error, TooLargeError | DecodeError):
                error.__traceback__ = None  # it would keep the body until the next collection
            for request in requests:
                request.done.set_exception(error)
