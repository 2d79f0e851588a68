"""Frames into and out of ClickHouse."""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import polars as pl
from clickhouse_connect.driver.client import Client

from flopledger.core.facts import FACT_TABLES, GPU_SAMPLES, STREAMS
from flopledger.core.frames import Frames, Table
from flopledger.core.results import GPU_METRICS, JOBS, RESULT_TABLES
from flopledger.sql.connection import clickhouse_errors, connect
from flopledger.sql.read_only import run_read_only


class Store:
    def __init__(self, client: Client) -> None:
        self._client = client

    def write_facts(self, facts: Frames, streams: pl.DataFrame) -> None:
        """Streams go last: until its stream is there, a fact is invisible."""
        for table, frame in facts.items():
            self._insert(table.name, frame)
        self._insert(STREAMS.name, streams)

    def forget_streams(self, streams: Collection[int]) -> None:
        ids = ", ".join(str(int(stream)) for stream in streams)
        for table in (STREAMS, *FACT_TABLES):
            self._delete(table.name, f"stream IN ({ids})")

    def read_streams(self) -> pl.DataFrame:
        return self._select(STREAMS, "FINAL ORDER BY imported, path")

    def read_facts(self) -> Frames:
        """All that the analysis needs. GPU samples come with their MIG slices merged."""
        facts = {
            table: self._select(table, "FINAL WHERE stream IN (SELECT stream FROM streams)")
            for table in FACT_TABLES
            if table is not GPU_SAMPLES
        }
        metrics = self._select(GPU_METRICS, "WHERE time IS NOT NULL")
        return {STREAMS: self.read_streams(), GPU_METRICS: metrics, **facts}

    def read_view(self, view: Table) -> pl.DataFrame:
        return self._select(view, "")

    def publish(self, results: Frames) -> None:
        """Replace all results in one step. Jobs that `results` lacks are retracted."""
        with clickhouse_errors("cannot read the store"):
            pointers = self._client.query("SELECT job_id, run FROM result_pointers FINAL")
        earlier = dict(tuple(row) for row in pointers.result_rows)
        # Run ids must rise even if the clock steps back.
        run = max(time.time_ns(), max(earlier.values(), default=0) + 1)
        run_column = pl.lit(run, pl.UInt64).alias("run")
        for table in RESULT_TABLES:
            self._insert(f"result_{table.name}", results[table].with_columns(run_column))
        job_ids = pl.Series("job_id", [*{*earlier, *results[JOBS]["job_id"]}], pl.String)
        self._insert("result_pointers", job_ids.to_frame().with_columns(run_column))
        if earlier:
            for table in RESULT_TABLES:
                self._delete(f"result_{table.name}", f"run < {run}")

    def query(self, sql: str, output_format: str) -> tuple[bytes, str]:
        """A user's query, which may only read: its output, and the format of that."""
        return run_read_only(self._client, sql, output_format)

    def _insert(self, table_name: str, frame: pl.DataFrame) -> None:
        if frame.is_empty():
            return
        block = frame.write_ipc_stream(None).getvalue()
        with clickhouse_errors(f"cannot write to the store's table {table_name}"):
            self._client.raw_insert(table_name, frame.columns, block, fmt="ArrowStream")

    def _delete(self, table_name: str, condition: str) -> None:
        with clickhouse_errors(f"cannot write to the store's table {table_name}"):
            self._client.command(f"DELETE FROM {table_name} WHERE {condition}")

    def _select(self, table: Table, clauses: str) -> pl.DataFrame:
        columns = ", ".join(f"`{name}`" for name in table.columns)
        with clickhouse_errors(f"cannot read the store's table {table.name}"):
            block = self._client.raw_query(
                f"SELECT {columns} FROM {table.name} {clauses}", fmt="ArrowStream"
            )
        return table.conform(pl.read_ipc_stream(block)) if block else table.empty()


@contextmanager
def open_store(location: str, *, create: bool = False) -> Iterator[Store]:
    """`location` is a folder, or the URL of a ClickHouse server."""
    with connect(location, create=create) as client:
        yield Store(client)
