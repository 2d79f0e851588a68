"""A snapshot as one file. It is a ZIP, whose closing index and checksums show a cut or damage."""

import errno
import os
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import msgspec

from flopledger.core.errors import StoreError
from flopledger.sql import schema
from flopledger.sql.snapshots import CONTENTS_FILE, TABLES_FOLDER, Contents

Progress = Callable[[int], object]
"""Told of each further number of bytes."""

_BLOCK_BYTES = 2**20
_MOST_CONTENTS_BYTES = 2**30
_PART_FILE = re.compile(rf"{TABLES_FOLDER}/\w+(/(?!\.\.?(/|$))[^/\x00]+){{2,}}", re.ASCII)
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError, ValueError)


def refuse_existing(file: Path) -> None:
    if os.path.lexists(file):
        raise StoreError(f"{file} exists, and a backup never replaces a file; give a new name")


def pack(snapshot: Path, contents: Contents, file: Path, progress: Progress) -> None:
    """The file gets its name only once it is whole and on disk. Only its owner can read it."""
    descriptor, draft = tempfile.mkstemp(".partial", f"{file.name}.", file.parent)
    try:
        with os.fdopen(descriptor, "wb") as output:
            # The parts are compressed already.
            with zipfile.ZipFile(output, "w", strict_timestamps=False) as archive:
                archive.writestr(CONTENTS_FILE, msgspec.json.encode(contents))
                for name, size_bytes in contents.file_bytes.items():
                    entry = zipfile.ZipInfo(name)
                    entry.file_size = size_bytes
                    with (snapshot / name).open("rb") as source, archive.open(entry, "w") as sink:
                        _copy(source, sink, progress)
            output.flush()
            os.fsync(descriptor)
        refuse_existing(file)
        Path(draft).rename(file)
        sync(file.parent)
    finally:
        Path(draft).unlink(missing_ok=True)


class Backup:
    def __init__(self, file: Path, archive: zipfile.ZipFile) -> None:
        self._file, self._archive = file, archive
        if CONTENTS_FILE not in archive.namelist():
            raise StoreError(f"{file} is not a flopledger backup, or its index is damaged")
        with self._reading(CONTENTS_FILE), archive.open(CONTENTS_FILE) as listing:
            stated = msgspec.json.decode(listing.read(_MOST_CONTENTS_BYTES), type=dict)
            # First, since a newer backup may be laid out otherwise.
            schema.refuse_newer(msgspec.convert(stated["format"], int), f"in {file}")
            self.contents = msgspec.convert(stated, Contents)
        for name, size_bytes in self.contents.file_bytes.items():
            with self._reading(name):
                if not _PART_FILE.fullmatch(name) or archive.getinfo(name).file_size != size_bytes:
                    raise ValueError("it is not as listed")

    def check(self, progress: Progress) -> None:
        with Path(os.devnull).open("wb") as nowhere:
            for name in self.contents.file_bytes:
                self._extract(name, nowhere, progress)

    def unpack(self, snapshot: Path, progress: Progress) -> None:
        needed_bytes = sum(self.contents.file_bytes.values())
        if needed_bytes > (free_bytes := shutil.disk_usage(snapshot).free):
            raise StoreError(
                f"{self._file} holds {needed_bytes / 1e6:,.0f} MB, "
                f"and the store's disk has {free_bytes / 1e6:,.0f} MB free"
            )
        for name in self.contents.file_bytes:
            (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
            with (snapshot / name).open("xb") as sink:
                self._extract(name, sink, progress)

    def _extract(self, name: str, sink: IO[bytes], progress: Progress) -> None:
        with self._reading(name), self._archive.open(name) as source:
            if _copy(source, sink, progress) != self.contents.file_bytes[name]:
                raise ValueError("it is cut short")

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except (*_ZIP_ERRORS, msgspec.MsgspecError, OSError) as error:
            # A damaged index can ask for a place before the file's start, or for another packing.
            if isinstance(error, OSError) and error.errno not in (errno.EINVAL, None):
                raise
            cause = "it is missing" if isinstance(error, KeyError) else str(error)[:200]
            raise StoreError(f"the backup {self._file} is damaged at {name}: {cause}") from None


@contextmanager
def open_backup(file: Path) -> Iterator[Backup]:
    with file.open("rb") as source:
        try:
            archive = zipfile.ZipFile(source)
        except _ZIP_ERRORS:
            source.seek(0)
            start = source.read(64)
            if not start or (start.startswith(b"PK") and CONTENTS_FILE.encode() in start):
                raise StoreError(f"the backup {file} is cut short, or damaged at its end") from None
            raise StoreError(f"{file} is not a flopledger backup") from None
        with archive:
            yield Backup(file, archive)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _copy(source: IO[bytes], sink: IO[bytes], progress: Progress) -> int:
    copied_bytes = 0
    while block := source.read(_BLOCK_BYTES):
        copied_bytes += sink.write(block)
        progress(len(block))
    return copied_bytes
