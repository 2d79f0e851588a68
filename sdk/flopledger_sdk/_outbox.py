"""Records on their way out: a bounded queue, and the one thread that may block."""

from __future__ import annotations

import queue
import re
import secrets
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from flopledger_sdk._otlp import Otlp, wants_otlp
from flopledger_sdk._place import Place
from flopledger_sdk._warnings import warn_once

MAX_CHARS = 8 * 2**20
_REQUEST_CHARS = 2**20
_LONGEST_RETRY_S = 16
_DEFAULT_FOLDER = "flopledger-runs"


class Sink(Protocol):
    name: str
    complaint: str
    """Why the write under way has not succeeded yet, if that is known."""

    def write(self, records: Sequence[str]) -> None:
        """Raises if they may not have arrived."""


class File:
    def __init__(self, folder: Path, run: str, rank: int) -> None:
        name = re.sub(r"[^\w.-]|^\.", "_", run, flags=re.ASCII)
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        self._path = folder.absolute() / name / f"{stamp}-rank{rank}-{secrets.token_hex(3)}.jsonl"
        self.name, self.complaint = str(self._path), ""
        self._may_be_torn = False

    def write(self, records: Sequence[str]) -> None:
        text = "\n" * self._may_be_torn + "".join(f"{record}\n" for record in records)
        self._may_be_torn = True
        self._path.parent.mkdir(parents=True, exist_ok=True)
        # Unbuffered, so that a forked child holds no copy to flush.
        with self._path.open("ab", buffering=0) as file:
            data = text.encode()
            while data:
                data = data[file.write(data) :]
        self._may_be_torn = False


def open_outboxes(run: str, place: Place, environment: Mapping[str, str]) -> list[Outbox]:
    sinks: list[Sink] = []
    if wants_otlp(environment):
        try:
            sinks.append(Otlp(environment))
        except Exception as error:
            warn_once("exporter", f"cannot set up OTLP, so files are written instead: {error!r}")
    if (folder := environment.get("FLOPLEDGER_DIR")) or not sinks:
        sinks.insert(0, File(Path(folder or _DEFAULT_FOLDER), run, place.rank))
    # What one rank cannot reach, its neighbours on the host cannot either.
    return [Outbox(sink, is_quiet=bool(place.local_rank)) for sink in sinks]


class Outbox:
    def __init__(self, sink: Sink, *, is_quiet: bool = False) -> None:
        self.dropped = 0
        """Steps, phases, losses and collectives that there was no room for."""
        self._sink, self._is_quiet = sink, is_quiet
        self._records: deque[str] = deque()
        self._overflow: tuple[str, int] | None = None
        self._chars = 0
        self._is_failing = self._is_closed = False
        self._lock = threading.Lock()
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        threading.Thread(target=self._loop, name="flopledger-outbox", daemon=True).start()

    def put(self, record: str, items: int) -> None:
        """When it is full the newest is still kept, since that tells how things stand."""
        with self._lock:
            if self._overflow:
                self.dropped += self._overflow[1]
            self._overflow = record, items
            self._admit()
        if not self._is_failing and self._wake.empty():
            self._wake.put(None)

    def will_drop(self) -> int:
        """What the next `put` displaces."""
        overflow = self._overflow
        return overflow[1] if overflow else 0

    def drain(self, deadline_s: float, *, is_last: bool) -> None:
        """Wait until all is written. Only the last call waits for a sink that is failing."""
        self._wake.put(None)
        while self._records and time.monotonic() < deadline_s:
            if (self._is_failing or self._sink.complaint) and not is_last:
                return
            time.sleep(0.01)
        if self._records and is_last:
            self._warn(self._sink.complaint or "it has not answered")

    def close(self) -> None:
        self._is_closed = True
        self._wake.put(None)

    def _admit(self) -> None:
        if self._overflow and self._chars < MAX_CHARS:
            self._records.append(self._overflow[0])
            self._chars += len(self._overflow[0])
            self._overflow = None

    def _loop(self) -> None:
        retry_s: float | None = None
        while not self._is_closed:
            with suppress(queue.Empty):
                self._wake.get(timeout=retry_s)
            try:
                while self._records and not self._is_closed:
                    self._write_some()
            except Exception as error:
                self._is_failing, retry_s = True, min(2 * (retry_s or 0.5), _LONGEST_RETRY_S)
                self._warn(str(error))
            else:
                self._is_failing, retry_s = False, None

    def _write_some(self) -> None:
        with self._lock:
            taken, chars = [], 0
            for record in self._records:
                if chars >= _REQUEST_CHARS:
                    break
                taken.append(record)
                chars += len(record)
        self._sink.write(taken)
        with self._lock:
            self._chars -= chars
            # Admitted first, so that `drain` never sees an empty queue with a record left over.
            self._admit()
            for _ in taken:
                self._records.popleft()

    def _warn(self, reason: str) -> None:
        if not self._is_quiet:
            name = self._sink.name
            warn_once(name, f"cannot write to {name}, and training goes on: {reason[:300]}")
