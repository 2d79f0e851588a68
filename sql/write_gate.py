"""Let a snapshot see every table between writes."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from flopledger.core.errors import StoreError

_DRAIN_S = 2.0
_PATIENCE_S = 120.0


class WriteGate:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._writers: set[int] = set()
        self._is_closed = False
        self._closer = threading.Lock()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """It nests, so that a write of several statements counts as one."""
        thread = threading.get_ident()
        if thread in self._writers:
            yield
            return
        with self._changed:
            self._changed.wait_for(lambda: not self._is_closed)
            self._writers.add(thread)
        try:
            yield
        finally:
            with self._changed:
                self._writers.remove(thread)
                self._changed.notify_all()

    @contextmanager
    def closed(self, patience_s: float = _PATIENCE_S) -> Iterator[None]:
        """Behind one long write, the others are let through again instead of piling up."""
        deadline_s, drain_s = time.monotonic() + patience_s, min(_DRAIN_S, patience_s)
        while True:
            with self._closer:
                try:
                    with self._changed:
                        self._is_closed = True
                        is_quiet = self._changed.wait_for(lambda: not self._writers, drain_s)
                    if is_quiet:
                        yield
                        return
                finally:
                    with self._changed:
                        self._is_closed = False
                        self._changed.notify_all()
            if time.monotonic() >= deadline_s:
                raise StoreError(f"a write has been under way for {patience_s:g} s; try again")
            time.sleep(drain_s)


WRITES = WriteGate()
"""One for the process, which has one embedded engine."""
