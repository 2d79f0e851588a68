"""One temporary store for each test process, emptied between commands.

Making a store's tables is half the cost of a small `report`, and there are hundreds of those.
"""

import tempfile
from contextlib import ExitStack, contextmanager

from flopledger.sql import engine
from flopledger.sql.store import open_store

_FILLED = (
    "SELECT name FROM system.tables WHERE database = currentDatabase() AND total_rows > 0 "
    "AND engine != 'View' AND name != 'schema_migrations'"
)


class ScratchStore:
    def __init__(self):
        self._held, self._store = ExitStack(), None
        self._start_engine = engine.running

    @contextmanager
    def emptied(self):
        if self._store is None:
            folder = self._held.enter_context(tempfile.TemporaryDirectory())
            self._store = self._held.enter_context(open_store(folder, create=True))
        for (name,) in self._store.frame(_FILLED).iter_rows():
            self._store.command(f"TRUNCATE TABLE {name}")
        yield self._store

    def make_way(self, *arguments):
        """A process has one engine, so any other store that opens closes this one."""
        if self._store is not None:
            self.close()
        return self._start_engine(*arguments)

    def close(self):
        self._store = None
        self._held.close()
