"""Gather the facts of many files, and write each batch while the next is being read."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Protocol, Self

import numpy as np
import polars as pl

from flopledger.core.facts import STREAM_IMPORTS, STREAMS
from flopledger.core.frames import Frames, Table

_BATCH_ROWS = 400_000

_Part = tuple[int, pl.DataFrame]
"""A stream, and its rows as the reader gave them."""


class FactSink(Protocol):
    """A store, or a service that holds one."""

    def read_streams(self) -> pl.DataFrame: ...
    def write_facts(self, facts: Frames, streams: pl.DataFrame) -> None: ...
    def forget_streams(self, streams: Collection[int]) -> None: ...


@dataclass
class _Batch:
    facts: dict[Table, list[_Part]] = field(default_factory=lambda: defaultdict(list))
    overflow: list[tuple[int, Table, Iterable[pl.DataFrame]]] = field(default_factory=list)
    streams: list[dict[str, Any]] = field(default_factory=list)
    forgotten: list[int] = field(default_factory=list)
    rows: int = 0


class FactWriter:
    """The sink is its own until it is left. A failed write is raised by the next, or then."""

    def __init__(self, sink: FactSink) -> None:
        self._sink = sink
        self._batch = _Batch()
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        with self._thread:
            if kind is None:
                self._wait()
                self._write(self._batch)

    def add_facts(self, stream: int, frames: Frames) -> None:
        for table, frame in frames.items():
            if len(frame):
                self._batch.facts[table].append((stream, frame))
                self._batch.rows += len(frame)

    def add_overflow(self, stream: int, overflow: Mapping[Table, Iterable[pl.DataFrame]]) -> None:
        self._batch.overflow += [(stream, table, pieces) for table, pieces in overflow.items()]

    def add_stream(self, row: dict[str, Any]) -> None:
        self._batch.streams.append(row)

    def forget(self, stream: int) -> None:
        """What the sink holds of it is deleted before this batch is written."""
        self._batch.forgotten.append(stream)

    def write_if_full(self) -> None:
        """Call it between files: a stream is written with its facts."""
        if self._batch.rows >= _BATCH_ROWS or self._batch.overflow:
            self._wait()
            self._writing = self._thread.submit(self._write, self._batch)
            self._batch = _Batch()

    def _wait(self) -> None:
        if self._writing:
            self._writing.result()

    def _write(self, batch: _Batch) -> None:
        if not batch.streams:
            return
        if batch.forgotten:
            self._sink.forget_streams(batch.forgotten)
        streams = STREAMS.from_rows(batch.streams)
        if batch.overflow:
            begun = streams.with_columns(is_finished=False)
            self._sink.write_facts({STREAM_IMPORTS: begun}, STREAMS.empty())
        for stream, table, pieces in batch.overflow:
            for piece in pieces:
                self._sink.write_facts({table: _joined(table, [(stream, piece)])}, STREAMS.empty())
        facts = {table: _joined(table, batch.facts.pop(table)) for table in list(batch.facts)}
        self._sink.write_facts(facts, streams)


def _joined(table: Table, parts: list[_Part]) -> pl.DataFrame:
    """Conforming has a fixed cost, so it is done once for each run of like frames."""
    conformed = []
    for _, alike in groupby(parts, key=lambda part: (part[1].columns, part[1].dtypes)):
        streams, frames = zip(*alike, strict=True)
        stream = np.repeat(np.array(streams, np.uint64), [len(frame) for frame in frames])
        conformed.append(table.conform(pl.concat(frames, rechunk=True).with_columns(stream=stream)))
    return pl.concat(conformed)
