"""Read streams and their spans, without those of the shelved jobs."""

from collections.abc import Collection

import polars as pl

from flopledger.core.facts import GPU_DEVICES, GPU_SAMPLES, SPANS, STREAMS
from flopledger.core.frames import Frames, Table
from flopledger.core.shelf import Kind
from flopledger.sql.clauses import in_chunks
from flopledger.sql.store import COMMITTED, Store
from flopledger.sql.views import shelved

_UNSHELVED = f"stream NOT IN ({shelved(Kind.STREAM)})"
_IS_OF_GPUS = f"source = '{GPU_SAMPLES.name}'"
_KEYS_IN_A_QUERY = 20_000


def read_all(store: Store, *, with_shelved: bool) -> Frames:
    return {
        STREAMS: store.select(STREAMS, "FINAL" if with_shelved else f"FINAL PREWHERE {_UNSHELVED}"),
        SPANS: read_table(store, SPANS, with_shelved=with_shelved),
        GPU_DEVICES: store.read_table(GPU_DEVICES),
    }


def has_live_streams(store: Store) -> bool:
    return bool(len(store.frame("SELECT 1 FROM streams WHERE is_live LIMIT 1")))


def read_table(store: Store, table: Table, *, with_shelved: bool) -> pl.DataFrame:
    """One that has `stream` in its key."""
    narrowed = "" if with_shelved else f"PREWHERE {_UNSHELVED}"
    return store.select(table, f"FINAL {narrowed} WHERE {COMMITTED}")


def read_gpu_spans(store: Store) -> pl.DataFrame:
    return store.select(SPANS, f"FINAL WHERE {_IS_OF_GPUS}")


def read_streams(store: Store, streams: Collection[int]) -> pl.DataFrame:
    return of_streams(store, STREAMS, "1", streams)


def read_other_spans(store: Store, streams: Collection[int]) -> pl.DataFrame:
    return of_streams(store, SPANS, f"NOT {_IS_OF_GPUS}", streams)


def of_streams(store: Store, table: Table, which: str, streams: Collection[int]) -> pl.DataFrame:
    """The ids are hashes, and so in every granule. PREWHERE spares merging the other rows."""
    parts = [table.empty()]
    for keys in in_chunks([str(int(stream)) for stream in streams], _KEYS_IN_A_QUERY):
        listed = ",".join(keys)
        parts.append(store.select(table, f"FINAL PREWHERE {which} AND stream IN ({listed})"))
    return pl.concat(parts)
