"""The Inspector's lines from many files and requests, through one call of its parser."""

import logging
from typing import NamedTuple

import numpy as np
import polars as pl

from flopledger.core.errors import InputError
from flopledger.core.facts import COLLECTIVES
from flopledger.core.frames import ID
from flopledger.ingest.formats import inspector
from flopledger.ingest.otlp.batch import Batch, Tally
from flopledger.ingest.otlp.feeds import INSPECTOR, Feed
from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.parsing.values import amount

_log = logging.getLogger(__name__)
_WRITER = pl.col("piece", "host", "pid")


class Piece(NamedTuple):
    """What one request has of one file."""

    tally: Tally
    feed: Feed
    texts: list[str]


def add_collectives(batch: Batch, pieces: list[Piece]) -> None:
    sound = []
    for piece in pieces:
        try:
            TimeReader(piece.feed.zone)
            _sampling(piece.feed)
            sound.append(piece)
        except InputError as error:
            piece.tally.reject("bad_attribute", f"{piece.feed.path}: {error}", len(piece.texts))
    if sound:
        _add(batch, sound)


def _sampling(feed: Feed) -> dict[str, float]:
    window_s, period_s = (
        amount(s, "a sampling length", 1e6) for s in feed.sampling_s or ("0", "0")
    )
    return {"sample_window_s": window_s, "sample_period_s": period_s}


def _add(batch: Batch, pieces: list[Piece]) -> None:
    blocks = ["\n".join([text.rstrip("\n") for text in one.texts]).encode() for one in pieces]
    try:
        collectives, readings = inspector.read_pieces(blocks)
    except Exception as error:
        # A fault in the parser on one file must not cost the other files their lines.
        if len(pieces) > 1:
            _add(batch, pieces[: len(pieces) // 2])
            _add(batch, pieces[len(pieces) // 2 :])
            return
        ((tally, feed, texts),) = pieces
        _log.exception("the lines of %r could not be read", feed.path)
        tally.reject("unreadable", f"{feed.path}: {error!r}", len(texts))
        return
    for at, reading in readings.items():
        tally, feed, texts = pieces[at]
        if reading.skipped:
            example = f"{feed.path}: {reading.warnings()[0]}"
            tally.reject("bad_inspector_record", example, min(reading.skipped, len(texts)))
        else:
            for warning in reading.warnings():
                tally.note("inspector_loss", f"{feed.path}: {warning}")
    if collectives.is_empty():
        return
    # With no path to tell them apart, each process is still a stream of its own.
    is_first = pl.any_horizontal(_WRITER.ne_missing(_WRITER.shift()))
    runs = collectives.select(_WRITER).with_row_index("start").filter(is_first)
    streams = []
    for _, at, host, pid in runs.iter_rows():
        feed = pieces[at].feed
        path = feed.path or f"{host}-pid{pid}.log"
        streams.append(
            batch.stream(INSPECTOR, feed.host or host, path, feed.job, writer="", **_sampling(feed))
        )
    lengths = np.diff(runs["start"].to_numpy().astype(np.int64), append=len(collectives))
    stream = pl.Series("stream", np.repeat(np.array(streams, np.uint64), lengths), ID)
    batch.add_frame(COLLECTIVES, collectives.with_columns(stream))
