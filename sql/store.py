"""Frames into and out of ClickHouse."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import polars as pl
from clickhouse_connect.driver.binding import format_str
from clickhouse_connect.driver.client import Client

from flopledger.core.facts import (
    ALLOCATIONS,
    CHANGES,
    COLLECTIVES,
    CUT_IMPORT,
    FACT_TABLES,
    GPU_DEVICES,
    GPU_SAMPLES,
    JOB_EVENTS,
    LOG_FACTS,
    RECORDER_ENTRIES,
    RECORDER_GROUPS,
    SPANS,
    STREAM_IMPORTS,
    STREAMS,
)
from flopledger.core.frames import ID, TIME, US_PER_S, Frames, Table
from flopledger.core.health import GPU_SIGNALS
from flopledger.core.place_facts import PLACE_FACTS
from flopledger.core.results import GPUS
from flopledger.core.sdk import SDK_RANKS, SDK_STEPS
from flopledger.sql import inserting, schema
from flopledger.sql.clauses import during, in_chunks
from flopledger.sql.connection import clickhouse_errors, connect
from flopledger.sql.spans_and_changes import changes_of, spans_of
from flopledger.sql.write_gate import WRITES

COMMITTED = "stream IN (SELECT stream FROM streams)"
_SPARSE_TABLES = (SDK_RANKS, LOG_FACTS, JOB_EVENTS, ALLOCATIONS, PLACE_FACTS, SPANS, GPU_DEVICES)
_KEYS_IN_A_QUERY = 500
_WIDE_ROWS_IN_AN_INSERT = 250_000
_NUMBERS_IN_A_QUERY = 10_000
_TRACE_ROWS_IN_A_QUERY = 4_000_000


class Store:
    """One connection, for one thread at a time."""

    def __init__(self, client: Client) -> None:
        self._client = client

    @WRITES.writing()
    def write_facts(
        self, facts: Frames, streams: pl.DataFrame, heard: Collection[tuple[str, int]] = ()
    ) -> None:
        """A fact is invisible until its stream is there, and unanalysed until its change is."""
        facts = {table: frame for table, frame in facts.items() if not frame.is_empty()}
        if STREAM_IMPORTS in facts:
            self.insert(STREAM_IMPORTS.name, facts.pop(STREAM_IMPORTS))
        files = streams.filter(~pl.col("is_live").fill_null(False))
        self._note_imports(files, is_finished=False)
        for table, frame in facts.items():
            (self.insert_in_slices if table is ALLOCATIONS else self.insert)(table.name, frame)
        self.insert(SPANS.name, spans_of(facts))
        self.insert(STREAMS.name, self._after_earlier_imports(streams))
        self.insert(CHANGES.name, changes_of({**facts, STREAMS: streams}, heard))
        self._note_imports(files, is_finished=True)

    def _note_imports(self, files: pl.DataFrame, *, is_finished: bool) -> None:
        self.insert(STREAM_IMPORTS.name, files.with_columns(is_finished=is_finished))

    def settle_imports(self) -> None:
        """Show what killed imports had written, with a warning.

        Their records may have replaced other files' equal ones, which would be hidden for good.
        """
        cut = STREAMS.conform(self.select(STREAM_IMPORTS, "FINAL WHERE NOT is_finished"))
        if cut.is_empty():
            return
        is_cut = f"stream IN (SELECT stream FROM {STREAM_IMPORTS.name} FINAL WHERE NOT is_finished)"
        parts = (f"SELECT DISTINCT stream FROM {t.name} WHERE {is_cut}" for t in FACT_TABLES)
        written = {stream for sql in parts for (stream,) in self.frame(sql).iter_rows()}
        shown = cut.filter(pl.Series([stream in written for stream in cut["stream"]]))
        self.write_facts({}, shown.with_columns(warnings=pl.lit([CUT_IMPORT])))
        self._note_imports(cut, is_finished=True)

    def _after_earlier_imports(self, streams: pl.DataFrame) -> pl.DataFrame:
        """A file's latest row holds, and must also when the clock has been set back."""
        if streams["is_live"].fill_null(False).all():
            return streams
        latest = "SELECT toUnixTimestamp64Micro(max(imported)) FROM streams WHERE NOT is_live"
        imported_us = pl.col("imported").dt.epoch("us")
        behind_us = (self.frame(latest).item() + 1 - imported_us.min()).clip(0)
        return streams.with_columns((imported_us + behind_us).cast(TIME))

    @WRITES.writing()
    def forget_streams(self, streams: Collection[int]) -> None:
        ids = ", ".join(str(int(stream)) for stream in streams)
        self._note_imports(
            self.select(STREAMS, f"FINAL WHERE stream IN ({ids})"), is_finished=False
        )
        self._forget_hours(ids)
        for table in (STREAMS, GPU_SIGNALS, *FACT_TABLES):
            self.command(f"DELETE FROM {table.name} WHERE stream IN ({ids})")
        gone = pl.DataFrame({"stream": list(streams)}, {"stream": ID})
        self.insert(CHANGES.name, changes_of({STREAMS: gone}))

    def _forget_hours(self, stream_ids: str) -> None:
        """Drop the roll-ups that those streams fed, and ask for whatever else was in them again."""
        spans = self.select(SPANS, f"FINAL WHERE stream IN ({stream_ids}) AND gpu != ''")
        if spans.is_empty():
            return
        extent = spans.select(pl.col("start").min().dt.truncate("1h"), pl.col("end").max())
        first_s, last_s = extent.select(pl.all().dt.epoch("s")).row(0)
        gpus = ", ".join(map(format_str, spans["gpu"].unique()))
        self.command(
            f"DELETE FROM gpu_rollups WHERE gpu IN ({gpus}) "
            f"AND hour BETWEEN toDateTime({first_s}) AND toDateTime({last_s})"
        )
        touched = pl.concat([extent.select(time=edge) for edge in extent.columns])
        self.insert(CHANGES.name, changes_of({GPU_SAMPLES: touched.with_columns(stream=0)}))

    def read_streams(self) -> pl.DataFrame:
        return self.select(STREAMS, "FINAL ORDER BY imported, path")

    def read_facts(self) -> Frames:
        """The streams and all the sparse facts. Telemetry is read one job at a time."""
        facts = {table: self.read_table(table) for table in _SPARSE_TABLES}
        facts[SDK_STEPS] = self.read_timelines(facts[SDK_RANKS])
        return {STREAMS: self.read_streams(), **facts}

    def read_timelines(self, sdk_ranks: pl.DataFrame) -> pl.DataFrame:
        """The steps and phases of the few ranks that report them all, in each of these runs."""
        clauses = f"FINAL WHERE {COMMITTED} AND is_timeline AND job IN %(keys)s"
        return self._among(SDK_STEPS, clauses, set(sdk_ranks["job"].unique()))

    def read_table(self, table: Table) -> pl.DataFrame:
        return self.select(table, f"FINAL WHERE {COMMITTED}")

    def read_keys(self, table: Table, column: str, keys: Collection[Any]) -> pl.DataFrame:
        return self._among(table, f"FINAL WHERE {COMMITTED} AND {column} IN %(keys)s", keys)

    def read_traces(self, streams: Collection[int], start_us: int, end_us: int) -> pl.DataFrame:
        if not len(streams):
            return COLLECTIVES.empty()
        # The stream is not in the table's key, so each query is a pass over the whole stretch.
        clauses = "FINAL WHERE {} AND stream IN %(keys)s"
        parts = [
            self._among(COLLECTIVES, clauses.format(during(a, b - 1)), streams, _NUMBERS_IN_A_QUERY)
            for a, b in pairwise([start_us, *self._trace_cuts_us(start_us, end_us), end_us + 1])
        ]
        return pl.concat(parts, rechunk=True)

    def _trace_cuts_us(self, start_us: int, end_us: int) -> Iterator[int]:
        """The engine holds an answer whole, under its cap. A cut follows the table's key."""
        stretches = self.frame(
            "SELECT toUnixTimestamp(toStartOfTenMinutes(time)) AS from_s, count() "
            f"FROM collectives WHERE {during(start_us, end_us)} GROUP BY from_s ORDER BY from_s"
        )
        held = 0
        for from_s, rows in stretches.rows():
            if held and held + rows > _TRACE_ROWS_IN_A_QUERY:
                yield from_s * US_PER_S
                held = 0
            held += rows

    def read_dumps(self, streams: Collection[int]) -> Frames:
        tables = RECORDER_GROUPS, RECORDER_ENTRIES
        return {table: self.read_keys(table, "stream", streams) for table in tables}

    def read_view(self, view: Table) -> pl.DataFrame:
        return self.select(view, "")

    def read_gpus(self) -> pl.DataFrame:
        """The view is slow to plan, and many stores have no GPU in them."""
        any_row = " UNION ALL ".join(
            f"(SELECT 1 FROM {t} LIMIT 1)" for t in ("gpu_devices", "gpu_xids")
        )
        return GPUS.empty() if self.frame(any_row).is_empty() else self.read_view(GPUS)

    def read_job_rows(self, view: Table, job_ids: Collection[str]) -> pl.DataFrame:
        return self._among(view, "WHERE job_id IN %(keys)s", job_ids)

    @WRITES.writing()
    def insert(self, table_name: str, frame: pl.DataFrame) -> None:
        if frame.is_empty():
            return
        with clickhouse_errors(f"cannot write to the store's table {table_name}"):
            inserting.insert(self._client, table_name, frame)

    def insert_in_slices(self, table_name: str, frame: pl.DataFrame) -> None:
        """For very many wide rows. It is not one step."""
        for rows in frame.iter_slices(_WIDE_ROWS_IN_AN_INSERT):
            self.insert(table_name, rows)

    @WRITES.writing()
    def command(self, sql: str) -> None:
        with clickhouse_errors("cannot change the store"):
            schema.execute(self._client, sql)

    def frame(self, sql: str, parameters: Mapping[str, Any] | None = None) -> pl.DataFrame:
        block = self.arrow(sql, parameters)
        return pl.read_ipc_stream(block) if block else pl.DataFrame()

    def arrow(self, sql: str, parameters: Mapping[str, Any] | None = None) -> bytes:
        with clickhouse_errors("cannot read the store"):
            return self._client.raw_query(sql, dict(parameters or {}), fmt="ArrowStream")

    def select(self, table: Table, clauses: str, **parameters: Any) -> pl.DataFrame:
        columns = ", ".join(f"`{name}`" for name in table.columns)
        return table.conform(
            self.frame(f"SELECT {columns} FROM {table.name} {clauses}", parameters)
        )

    def _among(
        self, table: Table, clauses: str, keys: Collection[Any], at_once: int = _KEYS_IN_A_QUERY
    ) -> pl.DataFrame:
        parts = (self.select(table, clauses, keys=own) for own in in_chunks(sorted(keys), at_once))
        return pl.concat([table.empty(), *parts], rechunk=True)


@contextmanager
def open_store(location: str, *, create: bool = False) -> Iterator[Store]:
    """`location` is a folder, or the URL of a ClickHouse server."""
    with connect(location, create=create) as client:
        yield Store(client)
