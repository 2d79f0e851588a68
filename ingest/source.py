"""A file as readers see it: decompressed, decoded, and free of terminal codes."""

import bz2
import codecs
import gzip
import hashlib
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from flopledger.core.errors import InputError
from flopledger.ingest.parsing.json_titles import document_in, title_lines

if sys.version_info >= (3, 14):
    from compression import zstd as zstd
else:
    from backports import zstd as zstd

HEAD_BYTES = 2**18
MAX_LINE_CHARS = 2**24
MAX_DOCUMENT_BYTES = 2**30
MAX_EXPANSION, FREE_EXPANSION_BYTES = 500, 2**28
_CHUNK_BYTES = 2**20
_BLOCK_BYTES = 2**24
_DECOMPRESSORS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
    b"\xfd7zXZ\x00": lzma.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
}
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00\ufeff]")
_NOT_TEXT = re.compile(r"[\x01-\x06\x0e-\x1a]")


def _as_latin_1(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("latin-1"), error.end


codecs.register_error("flopledger-latin-1", _as_latin_1)


def _without_codes(text: str) -> str:
    has_codes = "\x1b" in text or "\0" in text or "\ufeff" in text
    return _TERMINAL_CODES.sub("", text) if has_codes else text


def plain_line(line: str) -> str:
    return _without_codes(line).replace("\xa0", " ")  # from a log that was pasted from a web page


def _skip_zeros(file: BinaryIO) -> None:
    """A log that was truncated while its writer ran begins with zeros, as long as the lost part."""
    while chunk := file.read(_CHUNK_BYTES):
        if rest := chunk.lstrip(b"\0"):
            file.seek(-len(rest), io.SEEK_CUR)
            return
    file.seek(0)


class Source:
    def __init__(self, path: Path, name: str | None = None) -> None:
        self.path = path
        self.name = name or str(path)
        self.on_read: Callable[[int], None] | None = None
        """Called with the number of lines read so far, now and then."""

    @cached_property
    def _kind(self) -> tuple[bytes, Callable[[Path], Any] | None]:
        with self.path.open("rb") as file:
            magic = file.read(8)
        return magic, next((o for m, o in _DECOMPRESSORS.items() if magic.startswith(m)), None)

    @contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        try:
            magic, opener = self._kind
            with opener(self.path) if opener else self.path.open("rb") as file:
                if magic == bytes(8) and self.path.is_file():
                    _skip_zeros(file)
                yield file
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            reason = getattr(error, "strerror", None)
            raise InputError(reason or f"the compressed data is damaged: {error}") from None

    @cached_property
    def head(self) -> bytes:
        with self._open() as file:
            head = file.read(HEAD_BYTES)
        if head.startswith((b"ustar\0", b"ustar  \0"), 257):
            raise InputError("a tar archive; unpack it, and name its folder")
        if self._kind[1] and len(head) == HEAD_BYTES:
            _ = self.digest  # before any slower pass, since it checks the decompressed size
        return head

    @cached_property
    def encoding(self) -> str:
        start = self.head[:256]
        if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return "utf-16"
        # With no mark, ASCII text in UTF-16 has a zero in every other byte.
        for zeros, name in ((start[1::2], "utf-16-le"), (start[::2], "utf-16-be")):
            if len(start) > 8 and zeros.count(0) > 0.9 * len(zeros) > start.count(0) / 2:
                return name
        return "utf-8"

    def _decode(self, data: bytes) -> str:
        return _without_codes(data.decode(self.encoding, "flopledger-latin-1"))

    @cached_property
    def _opening(self) -> tuple[str, int]:
        """The head as text, and the number of its lines that only introduce a JSON document."""
        text = self._decode(self.head).replace("\r\n", "\n").replace("\r", "\n")
        return text, title_lines(text, is_whole=len(self.head) < HEAD_BYTES)

    @cached_property
    def head_text(self) -> str:
        text, titles = self._opening
        return document_in(text, titles) if titles else text

    @property
    def _titles(self) -> int:
        return 0 if self.head.startswith(b"{") else self._opening[1]

    @cached_property
    def is_text(self) -> bool:
        start = self.head[:8192].decode(self.encoding, "flopledger-latin-1")
        return len(_NOT_TEXT.findall(start)) + start.count("\0") / 4 <= len(start) / 50

    @cached_property
    def digest(self) -> bytes:
        """Of the decompressed bytes, so that a file and its gzip are the same content."""
        content = hashlib.sha256()
        with self._open() as file:
            while chunk := file.read(_CHUNK_BYTES):
                content.update(chunk)
                plain_bytes = file.tell()
                is_large = plain_bytes > FREE_EXPANSION_BYTES
                if is_large and plain_bytes > MAX_EXPANSION * self.path.stat().st_size:
                    raise InputError(
                        f"it unpacks to over {MAX_EXPANSION} times its size, as no real log does; "
                        "if it is one, unpack it first"
                    )
        return content.digest()

    def read_bytes(self) -> bytes:
        chunks: list[bytes] = []
        with self._open() as file:
            while chunk := file.read(_CHUNK_BYTES):
                chunks.append(chunk)
                if len(chunks) * _CHUNK_BYTES > MAX_DOCUMENT_BYTES:
                    raise InputError(f"larger than {MAX_DOCUMENT_BYTES // 2**20} MiB")
        return b"".join(chunks)

    def read_text(self) -> str:
        text = self._decode(self.read_bytes())
        return document_in(text, self._titles) if self._titles else text

    def blocks(self, size_bytes: int = _BLOCK_BYTES) -> Iterator[bytes]:
        """For readers that parse in bulk: whole lines, as UTF-8 unless the file is damaged."""
        if self._titles:
            yield self.read_text().encode()
            return
        with self._open() as file:
            if self.encoding != "utf-8" or (b"\r" in self.head and b"\n" not in self.head):
                text = io.TextIOWrapper(file, self.encoding, "flopledger-latin-1")
                while chars := text.read(size_bytes):
                    yield plain_line(chars + text.readline(MAX_LINE_CHARS)).encode()
                return
            while block := file.read(size_bytes):
                block += file.readline(_CHUNK_BYTES)
                if not block.isascii() or b"\x1b" in block or b"\0" in block:
                    block = plain_line(self._decode(block)).encode()
                yield block or b" "

    def lines(self) -> Iterator[tuple[int, str]]:
        """Each line without its ending, numbered from 1."""
        with self._open() as file:
            text = io.TextIOWrapper(file, self.encoding, "flopledger-latin-1")
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARS), ""), 1):
                if len(line) >= MAX_LINE_CHARS:
                    raise InputError(f"longer than {MAX_LINE_CHARS:,} characters", number)
                if self.on_read and not number % 20_000:
                    self.on_read(number)
                yield number, plain_line(line.rstrip("\n"))
