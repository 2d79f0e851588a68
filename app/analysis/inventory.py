"""The streams that are not on the shelf, and the extent of their telemetry."""

from collections.abc import Collection

import polars as pl

from flopledger.analytics.assembly.evidence import Evidence
from flopledger.app.analysis.pod_reader import PodReader
from flopledger.core.facts import GPU_DEVICES, GPU_SAMPLES, SPANS, STREAMS
from flopledger.core.frames import ID, Table
from flopledger.core.place_facts import PLACE_FACTS
from flopledger.core.places import Places
from flopledger.sql import inventory, place_reads
from flopledger.sql.store import Store


class Inventory:
    """A job has a stream for each rank, so only those that a write has touched are read again."""

    def __init__(self, store: Store, evidence: Evidence, *, with_shelved: bool) -> None:
        """It keeps the streams and the places of `evidence`."""
        self._store, self._evidence = store, evidence
        self.facts = dict(inventory.read_all(store, with_shelved=with_shelved))
        """STREAMS, SPANS, GPU_DEVICES, and PLACE_FACTS less the pods of the past."""
        evidence.set_streams(self.facts[STREAMS])
        self._pods = PodReader(store)
        self._read_place_facts()
        self._place()

    def follow(self, changes: pl.DataFrame) -> None:
        touched = changes.select("source", "stream").filter(pl.col("stream") != 0).unique()
        written = set(touched.filter(source=STREAMS.name)["stream"])
        keys = written | (set(touched["stream"]) - self._evidence.streams.keys())
        traced = touched.filter(pl.col("source") != GPU_SAMPLES.name)["stream"]
        self._read(keys, {*keys, *traced})
        live = self.facts[STREAMS].filter("is_live", _is_among(written))["stream"]
        self._pods.note_files(written.difference(live))
        sources = set(touched["source"])
        if keys or GPU_DEVICES.name in sources:
            self.facts[GPU_DEVICES] = self._store.read_table(GPU_DEVICES)
        if keys or PLACE_FACTS.name in sources:
            self._read_place_facts()
        if keys or GPU_SAMPLES.name in sources:
            is_old = pl.col("source") == GPU_SAMPLES.name
            self._replace(SPANS, is_old, inventory.read_gpu_spans(self._store))
        self._place()

    def add(self, streams: Collection[int]) -> None:
        if streams:
            self._read(streams, streams)
            self._read_place_facts()
            self._place()

    def drop(self, streams: Collection[int]) -> None:
        for table in (STREAMS, SPANS):
            self._replace(table, _is_among(streams), table.empty())

    def _read(self, streams: Collection[int], traced: Collection[int]) -> None:
        rows = inventory.read_streams(self._store, streams)
        spans = inventory.read_other_spans(self._store, traced)
        self._replace(SPANS, _is_among(traced) & (pl.col("source") != GPU_SAMPLES.name), spans)
        if streams:
            self._replace(STREAMS, _is_among(streams), rows)
            self._evidence.update_streams(rows, streams)

    def _read_place_facts(self) -> None:
        others = place_reads.read_others(self._store, self._evidence.streams.keys())
        self.facts[PLACE_FACTS] = pl.concat([others, self._pods.read(self.facts[STREAMS])])

    def _replace(self, table: Table, is_old: pl.Expr, new: pl.DataFrame) -> None:
        self.facts[table] = pl.concat([self.facts[table].filter(~is_old), new], rechunk=True)

    def _place(self) -> None:
        self._evidence.places = Places.from_facts(self.facts, self._pods.past)


def _is_among(streams: Collection[int]) -> pl.Expr:
    return pl.col("stream").is_in(pl.Series(list(streams), dtype=ID).implode())
