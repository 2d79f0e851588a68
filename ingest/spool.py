"""Keep a large file's facts on disk until all of it has been read."""

import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import IO

import polars as pl

from flopledger.core.errors import InputError

PIECE_ROWS = 150_000


class Spool:
    """Each full piece goes to a file with no name, so even a kill leaves nothing behind."""

    def __init__(self, join: Callable[[list[pl.DataFrame]], pl.DataFrame]) -> None:
        """`join` makes one frame of any number of those added, even of none."""
        self._join = join
        self._waiting: list[pl.DataFrame] = []
        self._sizes_bytes: list[int] = []

    def add(self, frame: pl.DataFrame) -> None:
        self._waiting.append(frame)
        if sum(map(len, self._waiting)) < PIECE_ROWS:
            return
        block = self.rest().write_ipc_stream(None, compression="lz4").getbuffer()
        try:
            self._file.write(block)
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"its facts cannot be kept in {tempfile.gettempdir()} while it is read: "
                f"{error.strerror}; TMPDIR names another folder"
            ) from None
        self._sizes_bytes.append(len(block))

    @property
    def has_pieces(self) -> bool:
        return bool(self._sizes_bytes)

    def pieces(self) -> Iterator[pl.DataFrame]:
        offset = 0
        for size_bytes in self._sizes_bytes:
            self._file.seek(offset)
            offset += size_bytes
            yield pl.read_ipc_stream(self._file.read(size_bytes))

    def rest(self) -> pl.DataFrame:
        """What came after the last piece. It is given once."""
        waiting, self._waiting = self._waiting, []
        return self._join(waiting)

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, _close, file)
        return file


def _close(file: IO[bytes]) -> None:
    """On a full disk, closing repeats the error of the last write."""
    with suppress(OSError):
        file.close()
