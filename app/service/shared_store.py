"""One connection for the service's own small queries, which its request threads take in turn."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from flopledger.sql.store import Store


class SharedStore:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()

    @contextmanager
    def turn(self) -> Iterator[Store]:
        with self._lock:
            yield self._store
