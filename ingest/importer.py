"""Read files whole, then write their facts to the store."""

import hashlib
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Protocol

import polars as pl

from flopledger.core.errors import InputError
from flopledger.core.facts import CUT_IMPORT
from flopledger.core.options import Options
from flopledger.ingest.discovery import STDIN, absolute, find_files
from flopledger.ingest.fact_writer import FactSink as FactSink
from flopledger.ingest.fact_writer import FactWriter
from flopledger.ingest.formats import Patterns, detect, job_stderr, log_pattern, nccl_log
from flopledger.ingest.parsed import Parsed, parse
from flopledger.ingest.rank_files import read_packed, unpacked
from flopledger.ingest.read_ahead import ReadAhead
from flopledger.ingest.reading import Format
from flopledger.ingest.source import Source


@dataclass
class Input:
    """What became of one file."""

    path: str
    format: str | None = None
    records: int = 0
    skipped: int = 0
    warnings: list[str] = field(default_factory=list)
    error: str | None = None
    is_new: bool = False
    is_side_file: bool = False


class Progress(Protocol):
    def begin(self, files: int) -> None: ...
    def reading(self, name: str, lines: int) -> None: ...
    def file_done(self) -> None: ...


def import_paths(
    store: FactSink,
    paths: Sequence[Path],
    options: Options,
    progress: Progress | None = None,
    patterns: Patterns = (),
    ahead: ReadAhead | None = None,
) -> list[Input]:
    """A file that cannot be read leaves nothing in the store, and does not stop the others.

    `ahead` is for a store that is new, and has begun on the same paths with the same options.
    """
    log_pattern.formats(patterns)  # a bad pattern stops the import before it begins
    stored = store.read_streams()
    with ExitStack() as stack:
        ahead = ahead or stack.enter_context(ReadAhead(find_files(paths), options, stored["path"]))
        if progress:
            progress.begin(len(ahead.files))
        writer = stack.enter_context(FactWriter(store))
        importer = _Importer(writer, ahead, stored, options, patterns, progress)
        for file in ahead.files:
            importer.add(file, file.parent)
            if progress:
                progress.file_done()
    return list(importer.inputs.values())


class _Importer:
    def __init__(
        self,
        writer: FactWriter,
        ahead: ReadAhead,
        stored: pl.DataFrame,
        options: Options,
        patterns: Patterns,
        progress: Progress | None,
    ) -> None:
        self.inputs: dict[tuple[str, str], Input] = {}
        self._writer, self._ahead = writer, ahead
        self._options, self._patterns = options, patterns
        self._progress = progress
        self._stored = {row["stream"]: row for row in stored.iter_rows(named=True)}

    def add(self, file: Path, beside: Path) -> None:
        """`beside` is the folder whose jobs the file belongs with."""
        path, folder = absolute(file), absolute(beside)
        if (path, folder) in self.inputs:
            return
        outcome = self.inputs[path, folder] = Input(path)
        try:
            with _rereadable(file) as readable:
                source = Source(readable, path)
                found = detect(source, self._patterns)
                try:
                    self._read(source, found, folder, outcome)
                except InputError:
                    if not (found.parse_line and nccl_log.tells_of_a_job(source)):
                        raise
                    self._read(source, job_stderr.FORMAT, folder, outcome)
        except InputError as error:
            outcome.error = str(error)
            outcome.warnings = [outcome.error]
            return
        for companion in found.companions(Path(path)) if readable is file else []:
            self.add(companion, beside)
        self._writer.write_if_full()

    def _read(self, source: Source, found: Format, folder: str, outcome: Input) -> None:
        outcome.format, outcome.is_side_file = found.name, found.is_side_file
        if found is job_stderr.FORMAT and nccl_log.tells_of_a_job(source):
            outcome.is_side_file = False
        packed = self._ahead.take(source.name, read_packed)
        digest, parsed = unpacked(packed) if packed else (source.digest, None)
        # A file that has grown or been overwritten is a new stream. The analysis sees through
        # overlap, so nothing that was imported earlier has to be thrown away.
        identity = hashlib.sha256(f"{folder}\0{source.name}\0".encode() + digest)
        stream = int.from_bytes(identity.digest()[:8])
        stored = self._stored.get(stream)
        earlier = Options.from_json(stored["options"]) if stored else Options()
        options = self._options.over(earlier)
        # The pattern that read it may have been edited since.
        is_patterned = stored and log_pattern.NAME in (stored["format"], found.name)
        is_stored = bool(stored)
        if stored and (is_patterned or CUT_IMPORT in stored["warnings"]):
            stored = None
        row = stored
        if not row or options.for_reading != earlier.for_reading:
            parsed = parsed or self._parse(source, found, options)
            self._writer.add_facts(stream, parsed.frames)
            self._writer.add_overflow(stream, parsed.overflow)
            row = dict(parsed.tally)
            if is_stored:  # only now: a file that cannot be read again keeps its earlier facts
                self._writer.forget(stream)
        outcome.records, outcome.skipped = row["records"], row["skipped"]
        outcome.warnings = row["warnings"]
        outcome.is_new = not stored or options != earlier
        if stored and found.replaces_earlier:
            versions = (one for one in self._stored.values() if one["path"] == source.name)
            outcome.is_new |= any(one["imported"] > stored["imported"] for one in versions)
        if outcome.is_new:
            place = {"stream": stream, "path": source.name, "folder": folder, "format": found.name}
            stamp = {"options": _as_json(options), "imported": time.time_ns() // 1000}
            self._writer.add_stream({**row, **place, **stamp})

    def _parse(self, source: Source, found: Format, options: Options) -> Parsed:
        if progress := self._progress:
            source.on_read = lambda lines: progress.reading(source.name, lines)
        return parse(source, found, options)


@lru_cache(maxsize=8)
def _as_json(options: Options) -> str:
    """Thousands of files share their options."""
    return options.to_json()


@contextmanager
def _rereadable(file: Path) -> Iterator[Path]:
    """Readers make several passes, so standard input and pipes go through a temporary file."""
    try:
        if file != STDIN and not file.is_fifo():
            yield file
            return
        with tempfile.NamedTemporaryFile() as copy:
            with sys.stdin.buffer if file == STDIN else file.open("rb") as pipe:
                shutil.copyfileobj(pipe, copy)
            copy.flush()
            yield Path(copy.name)
    except OSError as error:
        raise InputError(error.strerror or str(error)) from None
