"""`Source.lines`, a block at a time, for readers that do nothing in Python for each line."""

from collections.abc import Iterator

import polars as pl

from flopledger.core.errors import InputError
from flopledger.core.frames import INT
from flopledger.ingest.source import MAX_LINE_CHARS, Source


def numbered_lines(source: Source, block_bytes: int) -> Iterator[pl.DataFrame]:
    """Frames of `line` and `text`, none of them empty."""
    first_line = 1
    for block in _whole_lines(source, block_bytes):
        if not block.isascii():
            block = block.decode("utf-8", "flopledger-latin-1").encode()
        if b"\r" in block:
            block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        # Behind an empty line, no text can look like the start of a compressed file.
        lines = pl.read_lines(b"\n" + block, name="text").to_series().slice(1)
        if len(overlong := (lines.str.len_bytes() >= MAX_LINE_CHARS).arg_true()):
            raise InputError(f"longer than {MAX_LINE_CHARS:,} characters", first_line + overlong[0])
        yield lines.to_frame().with_columns(line=pl.int_range(pl.len(), dtype=INT) + first_line)
        first_line += len(lines)
        if source.on_read:
            source.on_read(first_line - 1)


def _whole_lines(source: Source, block_bytes: int) -> Iterator[bytes]:
    """A block ends inside a line only where that is too long in any case."""
    rest = b""
    for block in source.blocks(block_bytes):
        rest += block
        if rest.endswith(b"\n") or len(rest) - rest.rfind(b"\n") > MAX_LINE_CHARS:
            yield rest
            rest = b""
    if rest:
        yield rest
