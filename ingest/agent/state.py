"""The agent's place in each source, and what it has yet to deliver, in one SQLite file.

A place is a bookmark here, and has nothing to do with the map of who is where.
"""

import fcntl
import json
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from flopledger.core.errors import FlopledgerError

_SCHEMA = """
PRAGMA auto_vacuum = FULL;
PRAGMA synchronous = FULL;
CREATE TABLE IF NOT EXISTS places (
    source TEXT, key TEXT, value TEXT, PRIMARY KEY (source, key)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS spool (id INTEGER PRIMARY KEY, path TEXT, body BLOB);
"""
_FULL_BYTES = 256 * 2**20


class AgentError(FlopledgerError):
    """A source or the service cannot be reached now. The next poll tries again."""


class Request(NamedTuple):
    path: str
    body: bytes
    """Gzipped protobuf."""


class State:
    def __init__(self, folder: Path, database: sqlite3.Connection) -> None:
        self.folder = folder
        self._database = database
        self._lock = threading.Lock()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._database:
                yield self._database
        except sqlite3.Error as error:
            raise AgentError(f"cannot keep the agent's state in {self.folder}: {error}") from None

    def load(self, source: str) -> dict[str, Any]:
        return {key: json.loads(value) for key, value in self._stored(source).items()}

    def _stored(self, source: str) -> dict[str, str]:
        with self._transaction() as database:
            return dict(database.execute("SELECT key, value FROM places WHERE source=?", [source]))

    def save(self, source: str, place: Mapping[str, Any], requests: Iterable[Request] = ()) -> None:
        """`place` is all that is kept of the source."""
        stored = self._stored(source)
        changed = {key: one for key, one in place.items() if stored.get(key) != json.dumps(one)}
        self.update(source, changed, requests, stored.keys() - place.keys())

    def update(
        self,
        source: str,
        entries: Mapping[str, Any],
        requests: Iterable[Request],
        dropped: Iterable[str] = (),
    ) -> None:
        """One transaction, so a place never moves past what was not spooled."""
        changed = [(source, key, json.dumps(value)) for key, value in entries.items()]
        gone = [(source, key) for key in dropped]
        encoded = list(requests)
        with self._transaction() as database:
            database.executemany("INSERT OR REPLACE INTO places VALUES (?, ?, ?)", changed)
            database.executemany("DELETE FROM places WHERE source=? AND key=?", gone)
            database.executemany("INSERT INTO spool (path, body) VALUES (?, ?)", encoded)

    def supersede(self, request: Request) -> None:
        """Spool it last, in place of any other with its path."""
        with self._transaction() as database:
            # Inserting first keeps the id of a request that is being sent from being used again.
            added = database.execute("INSERT INTO spool (path, body) VALUES (?, ?)", request)
            database.execute(
                "DELETE FROM spool WHERE path=? AND id<?", [request.path, added.lastrowid]
            )

    def oldest(self) -> tuple[int, Request] | None:
        with self._transaction() as database:
            row = database.execute("SELECT * FROM spool ORDER BY id LIMIT 1").fetchone()
        return (row[0], Request(*row[1:])) if row else None

    def delivered(self, request_id: int) -> None:
        with self._transaction() as database:
            database.execute("DELETE FROM spool WHERE id=?", [request_id])

    def is_full(self) -> bool:
        """Sources that do not forget then wait, and leave the disk to those that do."""
        with self._transaction() as database:
            (size_bytes,) = database.execute("SELECT total(length(body)) FROM spool").fetchone()
        return bool(size_bytes > _FULL_BYTES)


@contextmanager
def open_state(folder: Path) -> Iterator[State]:
    with ExitStack() as stack:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = stack.enter_context((folder / "lock").open("w"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            database = sqlite3.connect(folder / "agent.sqlite", check_same_thread=False)
            stack.enter_context(closing(database)).executescript(_SCHEMA)
        except BlockingIOError:
            raise AgentError(f"another agent holds {folder}; give each its --state-dir") from None
        except (OSError, sqlite3.Error) as error:
            raise AgentError(f"cannot keep the agent's state in {folder}: {error}") from None
        yield State(folder.absolute(), database)
