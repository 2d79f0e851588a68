"""One engine for the temporary stores of a test process, since starting one is slow."""

import tempfile
from contextlib import ExitStack, contextmanager

from flopledger.sql import engine
from flopledger.sql.connection import DATABASE, connect
from flopledger.sql.temporary import TemporaryStore


class ScratchStore:
    def __init__(self):
        self._held, self._client = ExitStack(), None
        self._start_engine = engine.running

    @contextmanager
    def emptied(self):
        if self._client is None:
            folder = self._held.enter_context(tempfile.TemporaryDirectory())
            self._client = self._held.enter_context(connect(folder, create=True, is_bare=True))
        made = self._client.raw_query(f"SHOW TABLES FROM {DATABASE}", fmt="TSV").decode().split()
        if made:
            self._client.command(f"DROP TABLE {', '.join(made)} SYNC")
        yield TemporaryStore(self._client)

    def make_way(self, *arguments):
        """A process has one engine, so any other store that opens closes this one."""
        if self._client is not None:
            self.close()
        return self._start_engine(*arguments)

    def close(self):
        self._client = None
        self._held.close()
