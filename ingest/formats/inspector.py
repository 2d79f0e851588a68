"""JSON lines from NCCL's Inspector plugin, one file for each process."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np
import polars as pl

from flopledger.core.errors import InputError
from flopledger.core.facts import COLLECTIVES
from flopledger.core.frames import Frames
from flopledger.ingest.parsing.inspector_records import DECODER, Operations, Record
from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.parsing.values import NOT_A_NUMBER
from flopledger.ingest.reading import Format, Reading
from flopledger.ingest.source import Source
from flopledger.ingest.spool import Spool

SIGNATURE = re.compile(r'"(inspector_output_format_version|coll_perf|p2p_perf)"\s*:')
_LIST = re.compile(rb"\s*\[\s*\{")
_FAULTS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
# The objects of a block this small stay in the processor's cache.
_BLOCK_BYTES = 2**21
_NO_OPENING = Record()


def recognises(source: Source) -> bool:
    # A job has thousands of these files, and decoding each one's head would be most of the work.
    if source.head.startswith(b'{"header"') and b'"inspector_output_f' in source.head[:1024]:
        return True
    return bool(SIGNATURE.search(source.head_text))


def read(reading: Reading) -> Frames:
    if _LIST.match(reading.source.head):
        raise InputError("one JSON list, not a record on each line; `jq -c '.[]'` converts it")
    collectives = read_blocks(reading, reading.source.blocks(_BLOCK_BYTES))
    reading.require_records("operations")
    return {COLLECTIVES: collectives}


def read_blocks(reading: Reading, blocks: Iterable[bytes]) -> pl.DataFrame:
    """Each block is whole lines of one file. A large one's first rows are the `overflow`."""
    parser, spool, impossible = _Parser(), Spool(_joined), 0
    for block in blocks:
        collectives = parser.operations(block, reading).frame()
        reading.records += len(collectives)
        impossible += collectives["duration_us"].null_count()
        spool.add(collectives)
    _warn(reading, impossible, parser.dropped)
    if spool.has_pieces:
        reading.overflow[COLLECTIVES] = spool.pieces()
    return spool.rest()


def _joined(frames: list[pl.DataFrame]) -> pl.DataFrame:
    return frames[0] if len(frames) == 1 else pl.concat(frames or [Operations().frame()])


def read_pieces(pieces: Sequence[bytes]) -> tuple[pl.DataFrame, dict[int, Reading]]:
    """Whole lines of many files, at the fixed cost of one.

    Returns the rows, each with the place of its `piece`, and the readings that have warnings.
    """
    source, times = Source(Path()), TimeReader()
    every, parsed = Operations(), []
    for piece in pieces:
        parser, reading = _Parser(), Reading(source, times)
        own = parser.operations(piece, reading)
        reading.records = len(own)
        every.extend(own)
        parsed.append((reading, parser.dropped))
    collectives = every.frame()
    places = np.repeat(np.arange(len(pieces)), [reading.records for reading, _ in parsed])
    is_impossible = collectives["duration_us"].is_null().to_numpy()
    impossible = np.bincount(places[is_impossible], minlength=len(pieces)).tolist()
    warned = {}
    for at, (reading, dropped) in enumerate(parsed):
        if reading.skipped or impossible[at] or dropped:
            _warn(reading, impossible[at], dropped)
            warned[at] = reading
    return collectives.with_columns(piece=places), warned


def _warn(reading: Reading, impossible: int, dropped: int) -> None:
    if impossible:
        reading.warn(f"{impossible:,} operations have an impossible length, which was dropped")
    if dropped:
        reading.warn(
            f"the Inspector lost {dropped:,} records before it could write them; shorten "
            "NCCL_INSPECTOR_DUMP_THREAD_INTERVAL_MICROSECONDS"
        )


def _decoded(line: bytes) -> Record:
    try:
        return DECODER.decode(line)
    except msgspec.DecodeError:
        return DECODER.decode(NOT_A_NUMBER.sub(rb"\1null", line))


class _Parser:
    def __init__(self) -> None:
        self._dropped: dict[tuple[str, int], int] = {}
        self._lines, self._uncounted = 0, b""
        self._opening = _NO_OPENING
        """From format v4.3, one line's header serves the batch of lines that follows it."""

    @property
    def dropped(self) -> int:
        return sum(self._dropped.values())

    def operations(self, block: bytes, reading: Reading) -> Operations:
        """The block is decoded at once, and line by line only if that fails."""
        # Counting is slow, and most files are one block.
        self._lines += self._uncounted.count(b"\n")
        self._uncounted = block
        if self._lines and reading.source.on_read:
            reading.source.on_read(self._lines)
        try:
            return self._operations(DECODER.decode_lines(block))
        except _FAULTS:
            found = Operations()
            for sound in self._line_by_line(block, reading):
                found.extend(sound)
            return found

    def _line_by_line(self, block: bytes, reading: Reading) -> Iterator[Operations]:
        for line, text in enumerate(block.split(b"\n"), self._lines + 1):
            if not text.strip():
                continue
            try:
                yield self._operations([_decoded(text)])
            except _FAULTS as error:
                is_json = isinstance(error, msgspec.ValidationError)
                reading.skip(line, f"{'' if is_json else 'not JSON: '}{error}")
                # The rest of its batch must not be taken for the batch before.
                if text.lstrip().startswith(b'{"h') or b'"header"' in text:
                    self._opening = _NO_OPENING

    def _operations(self, records: Iterable[Record]) -> Operations:
        headers, metadata, timings = [], [], []
        opening = self._opening
        for record in records:
            if (header := record.header) is not None:
                opening = record
                if header.rank >= header.n_ranks:
                    raise msgspec.ValidationError(
                        f"rank {header.rank} is not in a communicator of {header.n_ranks}"
                    )
                if losses := record.dump_stats:
                    total = losses.coll_dropped_total + losses.p2p_dropped_total
                    self._dropped[header.id, header.rank] = total
            if operation := record.coll_perf or record.p2p_perf:
                if opening.header is None or opening.metadata is None:
                    raise msgspec.ValidationError("the record has no header, nor has its batch")
                headers.append(opening.header)
                metadata.append(opening.metadata)
                timings.append(operation)
        self._opening = opening
        return Operations(headers, metadata, timings)


FORMAT = Format("nccl_inspector", recognises, read)
