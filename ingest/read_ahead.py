"""Parse a large import on the spare cores. Decoding holds the interpreter, so it takes processes.

This only saves time: whatever a helper does not deliver, the importer reads itself.
Nothing slow is imported here, so that helpers can be at work while the command is still starting.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Self

from flopledger.core.options import Options
from flopledger.ingest.discovery import STDIN, absolute

# A helper takes as long to start as this takes to read.
HELPER_BYTES = 2**26
LOT_BYTES = 2**22
_MAX_HELPERS = 7
_GZIP_RATIO = 10
# -P keeps the working folder, which may hold anything, off the import path.
_COMMAND = (sys.executable, "-P", "-m", "flopledger.ingest.rank_files")
_ONE_THREAD = {"POLARS_MAX_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}

_Done = dict[str, bytes]


def spare_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0)) - 1
    return (os.cpu_count() or 1) - 1


def _weight_bytes(path: Path) -> int:
    """0 for a pipe, which can be read only once."""
    try:
        return path.stat().st_size * path.is_file() * (_GZIP_RATIO if path.suffix == ".gz" else 1)
    except OSError:
        return 0


class ReadAhead:
    """Files are handed out in lots, in the order in which they will be taken."""

    def __init__(self, files: Sequence[Path], options: Options, known: Iterable[str] = ()) -> None:
        """Paths that are `known` to the store seldom need parsing, and are left out."""
        self.files, self._options = files, options
        left_out = {*known, absolute(STDIN)}
        self._lots: list[list[str]] = []
        total_bytes, lot_bytes = 0, LOT_BYTES
        for path in map(absolute, files):
            if path not in left_out and (weight_bytes := _weight_bytes(Path(path))):
                if lot_bytes >= LOT_BYTES:
                    self._lots.append([])
                    lot_bytes = 0
                self._lots[-1].append(path)
                lot_bytes += weight_bytes
                total_bytes += weight_bytes
        self._lot_of = {path: at for at, lot in enumerate(self._lots) for path in lot}
        self._wanted = min(
            spare_cores(), _MAX_HELPERS, total_bytes // HELPER_BYTES, len(self._lots) - 1
        )
        self._helpers: list[tuple[subprocess.Popen[bytes], threading.Thread]] = []
        self._turn = threading.Condition()
        self._claims: dict[int, Future[_Done]] = {}
        self._taking, self._unclaimed = 0, 0

    def __enter__(self) -> Self:
        pipe, environment = subprocess.PIPE, os.environ | _ONE_THREAD
        with suppress(OSError):
            for _ in range(self._wanted):
                helper = subprocess.Popen(
                    _COMMAND, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=environment
                )
                feeder = threading.Thread(target=self._feed, args=[helper], daemon=True)
                self._helpers.append((helper, feeder))
                feeder.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._turn:
            self._unclaimed = len(self._lots)
            self._turn.notify_all()
        for helper, feeder in self._helpers:
            helper.kill()
            feeder.join()

    def take(self, path: str, read: Callable[[list[str], Options], _Done]) -> bytes | None:
        """None if it was not read ahead. While a helper is at it, later lots are `read` here."""
        if (at := self._lot_of.get(path)) is None or at < self._taking:
            return None
        with self._turn:
            self._taking, self._unclaimed = at, max(self._unclaimed, at + 1)
            self._claims = {lot: claim for lot, claim in self._claims.items() if lot >= at}
            self._turn.notify_all()
            if not (awaited := self._claims.get(at)):
                return None
        while not awaited.done() and (claimed := self._claim()):
            lot, claim = claimed
            claim.set_result(read(lot, self._options))
        return awaited.result().pop(path, None)

    def _has_room(self) -> bool:
        """What waits to be taken is held in memory."""
        return self._unclaimed <= self._taking + 2 * (self._wanted + 1)

    def _claim(self, *, wait: bool = False) -> tuple[list[str], Future[_Done]] | None:
        with self._turn:
            if wait:
                self._turn.wait_for(lambda: self._has_room() or self._unclaimed == len(self._lots))
            if (at := self._unclaimed) == len(self._lots) or not self._has_room():
                return None
            self._unclaimed += 1
            self._claims[at] = Future()
            return self._lots[at], self._claims[at]

    def _feed(self, helper: subprocess.Popen[bytes]) -> None:
        with suppress(OSError, EOFError, pickle.UnpicklingError), helper:
            assert helper.stdin
            assert helper.stdout
            pickle.load(helper.stdout)  # it is given no work until it has started
            while claimed := self._claim(wait=True):
                lot, claim = claimed
                done: _Done = {}
                try:
                    pickle.dump((lot, self._options), helper.stdin)
                    helper.stdin.flush()
                    done = pickle.load(helper.stdout)
                finally:
                    claim.set_result(done)
