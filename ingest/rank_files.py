"""Parse the files that a job writes for each rank. Run as a program, it does so for its parent."""

import pickle
import sys
from collections.abc import Sequence
from pathlib import Path

import polars as pl

from flopledger.core.errors import InputError
from flopledger.core.facts import COLLECTIVES
from flopledger.core.options import Options
from flopledger.core.traces import TRACE_EVENTS
from flopledger.ingest.formats import FORMATS, inspector, profiler_trace
from flopledger.ingest.parsed import Parsed, parse
from flopledger.ingest.source import Source

_OWN = (inspector.FORMAT, profiler_trace.FORMAT)
_TRIED = FORMATS[: max(map(FORMATS.index, _OWN)) + 1]
_TABLES = {table.name: table for table in (COLLECTIVES, TRACE_EVENTS)}


def read_packed(paths: Sequence[str], options: Options) -> dict[str, bytes]:
    """Files of other formats, and those with a fault, are left for the importer."""
    done = {}
    for path in paths:
        source = Source(Path(path))
        if not source.path.is_file():
            continue  # /dev/stdin is another file in each process
        try:
            found = next((one for one in _TRIED if source.is_text and one.recognises(source)), None)
            if found and found in _OWN:
                done[path] = _packed(source.digest, parse(source, found, options))
        except InputError:
            continue
    return done


def _packed(digest: bytes, parsed: Parsed) -> bytes:
    # A table is known by its identity, so it travels by name.
    frames = {table.name: frame for table, frame in parsed.frames.items()}
    overflow = {
        table.name: [one.write_ipc_stream(None, compression="zstd").getvalue() for one in pieces]
        for table, pieces in parsed.overflow.items()
    }
    return pickle.dumps((digest, frames, parsed.tally, overflow))


def unpacked(packed: bytes) -> tuple[bytes, Parsed]:
    """A file's digest, and its facts. A large one's stay compressed until they are written."""
    digest, frames, tally, overflow = pickle.loads(packed)
    return digest, Parsed(
        {_TABLES[name]: frame for name, frame in frames.items()},
        tally,
        {_TABLES[name]: map(pl.read_ipc_stream, blocks) for name, blocks in overflow.items()},
    )


def _serve() -> None:
    """Each answer asks for more. It ends with its parent, whose pipe then closes."""
    done: dict[str, bytes] = {}
    while True:
        pickle.dump(done, sys.stdout.buffer)
        sys.stdout.buffer.flush()
        done = read_packed(*pickle.load(sys.stdin.buffer))


if __name__ == "__main__":
    _serve()
