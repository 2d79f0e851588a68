"""The Inspector's lines from many files and requests, through one call of its parser."""

import logging
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import polars as pl

from flopledger.core.errors import InputError
from flopledger.core.facts import COLLECTIVES
from flopledger.core.frames import ID
from flopledger.ingest.formats import inspector
from flopledger.ingest.otlp import wire
from flopledger.ingest.otlp.batch import Batch, Tally
from flopledger.ingest.otlp.feeds import INSPECTOR, Feed
from flopledger.ingest.parsing.gpu_units import Ints
from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.parsing.values import amount

_log = logging.getLogger(__name__)
# Small enough for the parser's objects to stay in the processor's cache.
_CHUNK_BYTES = 2**21
_WRITER = pl.col("piece", "host", "pid")


class Piece(NamedTuple):
    """What one request has of one file."""

    tally: Tally
    feed: Feed
    block: bytes
    records: int


def add_collectives(batch: Batch, pieces: list[Piece]) -> None:
    sound = []
    for piece in pieces:
        try:
            _sampling(piece.feed.zone, piece.feed.sampling_s)
            sound.append(piece)
        except InputError as error:
            piece.tally.reject("bad_attribute", f"{piece.feed.path}: {error}", piece.records)
    chunks = wire.chunks([len(piece.block) for piece in sound], _CHUNK_BYTES)
    if frames := [frame for own in chunks for frame in _read(sound, own)]:
        _add(batch, sound, pl.concat(frames))


@lru_cache(64)
def _sampling(zone: str | None, sampling_s: tuple[str, str] | None) -> Mapping[str, float]:
    TimeReader(zone)  # refuses a zone that does not exist
    window_s, period_s = (amount(s, "a sampling length", 1e6) for s in sampling_s or ("0", "0"))
    return {"sample_window_s": window_s, "sample_period_s": period_s}


def _read(pieces: list[Piece], own: range) -> list[pl.DataFrame]:
    try:
        collectives, readings = inspector.read_pieces([pieces[at].block for at in own])
    except Exception as error:
        # A fault in the parser on one file must not cost the other files their lines.
        if len(own) > 1:
            return [*_read(pieces, own[: len(own) // 2]), *_read(pieces, own[len(own) // 2 :])]
        tally, feed, _, records = pieces[own[0]]
        _log.exception("the lines of %r could not be read", feed.path)
        tally.reject("unreadable", f"{feed.path}: {error!r}", records)
        return []
    for at, reading in readings.items():
        tally, feed, _, records = pieces[own[at]]
        if reading.skipped:
            example = f"{feed.path}: {reading.warnings()[0]}"
            tally.reject("bad_inspector_record", example, min(reading.skipped, records))
        else:
            for warning in reading.warnings():
                tally.note("inspector_loss", f"{feed.path}: {warning}")
    if collectives.is_empty():
        return []
    return [collectives.with_columns(collectives["piece"] + own.start)]


def _add(batch: Batch, pieces: list[Piece], collectives: pl.DataFrame) -> None:
    # With no path to tell them apart, each process is still a stream of its own.
    is_first = pl.any_horizontal(_WRITER.ne_missing(_WRITER.shift()))
    runs = collectives.select(_WRITER).with_row_index("start").filter(is_first)
    streams = []
    for _, at, host, pid in runs.iter_rows():
        feed = pieces[at].feed
        path = feed.path or f"{host}-pid{pid}.log"
        sampling = _sampling(feed.zone, feed.sampling_s)
        streams.append(
            batch.stream(INSPECTOR, feed.host or host, path, feed.job, writer="", **sampling)
        )
    starts: Ints = runs["start"].to_numpy().astype(np.int64)
    lengths = np.diff(starts, append=len(collectives))
    stream = pl.Series("stream", np.repeat(np.array(streams, np.uint64), lengths), ID)
    batch.add_frame(COLLECTIVES, collectives.with_columns(stream))
