"""JSON lines from NCCL's Inspector plugin, one file for each process."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import polars as pl

from flopledger.core.errors import InputError
from flopledger.core.facts import COLLECTIVES
from flopledger.core.frames import INT, TIME, Frames
from flopledger.ingest.parsing.times import checked_us
from flopledger.ingest.parsing.values import MAX_COUNT, json_object
from flopledger.ingest.reading import Format, Reading
from flopledger.ingest.source import Source

SIGNATURE = re.compile(r'"(inspector_output_format_version|coll_perf|p2p_perf)"\s*:')
_SCHEMA = {
    name: INT if dtype == TIME else dtype for name, dtype in list(COLLECTIVES.columns.items())[1:14]
}
_CHUNK_RECORDS = 100_000
_MAX_RANKS = 2**22
# NCCL can stamp an operation with another's clock, which makes its length wrap around.
_MAX_DURATION_US = 86_400_000_000

Row = tuple[Any, ...]


def recognises(source: Source) -> bool:
    return bool(SIGNATURE.search(source.head_text))


def read(reading: Reading) -> Frames:
    collectives = read_lines(reading, reading.source.lines())
    reading.require_records("operations")
    if impossible := collectives["duration_us"].null_count():
        reading.warn(f"{impossible:,} operations have an impossible length, which was dropped")
    return {COLLECTIVES: collectives}


def read_lines(reading: Reading, lines: Iterable[tuple[int, str]]) -> pl.DataFrame:
    rows = _rows(reading, lines)
    chunks = [pl.DataFrame(schema=_SCHEMA)]
    while chunk := list(islice(rows, _CHUNK_RECORDS)):
        chunks.append(pl.DataFrame(chunk, _SCHEMA, orient="row"))
    return pl.concat(chunks)


def _rows(reading: Reading, lines: Iterable[tuple[int, str]]) -> Iterator[Row]:
    context: dict[str, Any] = {}
    for line, text in lines:
        if not text.strip():
            continue
        try:
            record = json_object(text)
            # From format v4.3, one header serves the batch of lines that follows it.
            context = record if "header" in record else context
            for kind in ("coll", "p2p"):
                if operation := record.get(f"{kind}_perf"):
                    yield _row(context["header"], context["metadata"], kind, operation)
                    reading.records += 1
        except InputError as error:
            reading.skip(line, error)
            if '"header"' in text:
                context = {}
        except KeyError as error:
            reading.skip(line, f"the record has no {error}")
        except TypeError:
            reading.skip(line, "not an Inspector record")


def _row(header: Any, metadata: Any, kind: str, operation: Any) -> Row:
    rank, size = _whole(header, "rank"), _whole(header, "n_ranks")
    if not rank < size <= _MAX_RANKS:
        raise InputError(f"rank {rank} is not in a communicator of {size}")
    duration_us = operation[f"{kind}_exec_time_us"]
    possible = isinstance(duration_us, int | float) and 0 <= duration_us < _MAX_DURATION_US
    return (
        str(header["id"]),
        str(operation[kind]),
        _whole(operation, f"{kind}_sn"),
        rank,
        size,
        str(metadata["hostname"]),
        _whole(metadata, "pid"),
        checked_us(_whole(metadata, "dump_timestamp_us")),
        round(duration_us) if possible else None,
        _whole(operation, f"{kind}_msg_size_bytes"),
        kind == "p2p",
        _whole(operation, "p2p_peer") if "p2p_peer" in operation else None,
        operation.get(f"{kind}_timing_source") != "collective_cpu",
    )


def _whole(fields: Any, name: str) -> int:
    value = fields[name]
    if type(value) is not int or not 0 <= value < MAX_COUNT:
        raise InputError(f"{name} is {str(value)[:40]!r}, not a count")
    return value


FORMAT = Format("nccl_inspector", recognises, read)
