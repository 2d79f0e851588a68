"""Follow trainers' logs on shared storage, a line to a record."""

import hashlib
import logging
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from flopledger.ingest.agent.encoding import heartbeat_request, line_requests
from flopledger.ingest.agent.state import Request, State
from flopledger.ingest.discovery import matching_files

_log = logging.getLogger(__name__)
_CHUNK_BYTES = 2**21
_LINE_CHARS = 2**16
_MARK_BYTES = 1024
_UNREAD: dict[str, Any] = {
    "offset": 0,
    "line": 0,
    "mark": "",
    "job": "",
    "writer": 1,
    "is_behind": False,
}


class Logs:
    name = "logs"

    def __init__(
        self,
        state: State,
        patterns: Sequence[str],
        job_logs: Callable[[], Mapping[str, str]],
        tz: str | None,
    ) -> None:
        self._state, self._patterns, self._job_logs, self._tz = state, patterns, job_logs, tz
        self._unreadable: set[str] = set()
        self._out_of_reach: set[str] = set()

    def poll(self) -> bool:
        place = self._state.load(self.name)
        # A file's stream is named by its host, and tomorrow's login node may be another.
        host = place.get("host", socket.gethostname())
        wanted = dict.fromkeys(map(str, matching_files(self._patterns)), "")
        wanted |= self._job_logs()
        # A job's log is read to its end, even when the job has dropped out of sight.
        unfinished = {path for path, at in place.items() if path != "host" and at["is_open"]}
        has_more, is_current, began_ns = False, bool(wanted), time.time_ns()
        for path in sorted(unfinished | wanted.keys()):
            at = _UNREAD | place.get(path, {}) | {"is_open": True}
            if at["job"] and wanted.get(path) not in (None, "", at["job"]):
                at["writer"] += 1  # another job has taken the file over
            at["job"] = wanted.get(path) or at["job"]
            requests = []
            if self._state.is_full():
                is_current = False
            else:
                requests = self._read(host, path, at)
                at["is_open"] = at["is_behind"] or path in wanted
                has_more |= at["is_behind"]
                is_current &= not (path in self._out_of_reach and path in wanted and at["offset"])
            if at != place.get(path):
                self._state.update(self.name, {"host": host, path: at}, requests)
        # It follows the lines in the spool, so it says that these logs hold nothing more.
        if is_current and not has_more:
            self._state.supersede(heartbeat_request(host, began_ns))
        return has_more

    def _read(self, host: str, path: str, at: dict[str, Any]) -> list[Request]:
        at["is_behind"] = False
        self._out_of_reach.add(path)
        try:
            if not Path(path).is_file():
                return []
            with Path(path).open("rb") as file:
                lines = _next_lines(file, at)
        except OSError as error:
            if path not in self._unreadable:
                self._unreadable.add(path)
                _log.warning("logs: cannot read %r: %s", path, error.strerror)
            return []
        self._out_of_reach.remove(path)
        attributes = {
            "log.file.path": path.encode(errors="replace").decode(),
            "flopledger.format": "trainer",
            "flopledger.job": at["job"],
            "flopledger.writer": str(at["writer"]),
            "flopledger.tz": self._tz,
        }
        return list(line_requests(host, {k: v for k, v in attributes.items() if v}, lines))


def _mark(file: BinaryIO, offset: int) -> str:
    """Of the bytes before `offset`, which change when a file is overwritten or replaced."""
    file.seek(start := max(offset - _MARK_BYTES, 0))
    return hashlib.sha256(file.read(offset - start)).hexdigest()[:16]


def _next_lines(file: BinaryIO, at: dict[str, Any]) -> list[tuple[int, str]]:
    if _mark(file, at["offset"]) != at["mark"]:
        # A requeue overwrites the log. Numbers keep rising, so the new lines replace no old ones.
        at["offset"] = 0
    file.seek(at["offset"])
    chunk = file.read(_CHUNK_BYTES)
    at["is_behind"] = len(chunk) == _CHUNK_BYTES
    # A last line may be half written. A final \r may be half of \r\n.
    whole = max(chunk.rfind(b"\n"), chunk.rfind(b"\r", 0, -1)) + 1
    whole = whole or (len(chunk) if at["is_behind"] else 0)
    lines = [
        (number, line.decode(errors="replace")[:_LINE_CHARS])
        for number, line in enumerate(chunk[:whole].splitlines(), at["line"] + 1)
    ]
    at["offset"] += whole
    at["line"] += len(lines)
    at["mark"] = _mark(file, at["offset"])
    return lines
