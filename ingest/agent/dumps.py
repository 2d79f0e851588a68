"""Import the Flight Recorder dumps and `ncclras` snapshots that appear in watched folders."""

import logging
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from flopledger.core.errors import InputError, StoreError
from flopledger.core.options import Options
from flopledger.ingest.agent.state import State
from flopledger.ingest.discovery import find_files, matching_files
from flopledger.ingest.formats import flight_recorder, nccl_ras
from flopledger.ingest.importer import Input
from flopledger.ingest.source import Source

_log = logging.getLogger(__name__)
Importer = Callable[[Sequence[Path], Options], list[Input]]
"""Raises StoreError while the service is away."""

_SETTLE_S = 10


def import_files(importer: Importer, paths: Sequence[Path], options: Options) -> None:
    for outcome in importer(paths, options):
        if outcome.error:
            _log.warning("cannot read %r: %s", outcome.path, outcome.error)


def _stamp(path: Path) -> list[int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return [status.st_mtime_ns, status.st_size]


def _is_dump(path: Path) -> bool:
    try:
        source = Source(path)
        return flight_recorder.recognises(source) or nccl_ras.recognises(source)
    except InputError:
        return False


class Dumps:
    name = "dumps"

    def __init__(
        self, state: State, patterns: Sequence[str], importer: Importer, tz: str | None
    ) -> None:
        self._state, self._patterns, self._importer = state, patterns, importer
        self._options = Options(tz=tz)
        self._held = state.folder / "held"

    def poll(self) -> bool:
        seen = self._state.load(self.name)
        files = (path for path in find_files(matching_files(self._patterns)) if path.is_file())
        stamps = {str(path): stamp for path in files if (stamp := _stamp(path))}
        settled_ns = time.time_ns() - _SETTLE_S * 10**9
        new = {p: s for p, s in stamps.items() if seen.get(p) != s and s[0] <= settled_ns}
        # The next attempt overwrites a dump, perhaps before the service is back.
        batch = self._held / str(time.time_ns())
        for path in filter(_is_dump, map(Path, new)):
            copy = batch / path.relative_to(path.anchor)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, copy.with_name(".part"))
            copy.with_name(".part").replace(copy)
        self._state.save(self.name, {p: s for p, s in seen.items() if p in stamps} | new)
        for batch in sorted(self._held.glob("*")):
            self._deliver(batch)
        return False

    def _deliver(self, batch: Path) -> None:
        """The original is named where it is unchanged. A copy's path keeps the job's id."""
        pairs = [(Path("/") / copy.relative_to(batch), copy) for copy in find_files([batch])]
        is_intact = all(_stamp(original) == _stamp(copy) for original, copy in pairs)
        if paths := [original if is_intact else copy for original, copy in pairs]:
            try:
                import_files(self._importer, paths, self._options)
            except StoreError as error:
                raise StoreError(f"{error}; the dumps wait in {self._held}") from None
        shutil.rmtree(batch)
