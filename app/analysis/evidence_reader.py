"""Keep the sparse facts assembled, reading again only the logs and jobs that a write touched."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import polars as pl

from flopledger.analytics.assembly.evidence import Evidence
from flopledger.analytics.assembly.running import Present
from flopledger.app.analysis.turns import Turns
from flopledger.core.facts import ALLOCATIONS, JOB_EVENTS, LOG_FACTS, STREAMS
from flopledger.core.frames import Table
from flopledger.core.sdk import SDK_RANKS
from flopledger.sql import inventory
from flopledger.sql.shelf import read_records
from flopledger.sql.store import Store


class EvidenceReader:
    def __init__(self, store: Store, on_failure: Callable[[int | str, str], None]) -> None:
        """`on_failure` is told of each stream or name that cannot be assembled, and why."""
        self._store, self._on_failure = store, on_failure
        self.turns = Turns()

    def read_all_steps(self, evidence: Evidence, *, with_shelved: bool) -> None:
        """The trainers' logs and the SDK's records."""
        for table in (SDK_RANKS, LOG_FACTS):
            rows = inventory.read_table(self._store, table, with_shelved=with_shelved)
            self._take(evidence, table, (), rows)

    def read_steps_of(self, evidence: Evidence, streams: set[int]) -> None:
        known = (evidence.streams[key] for key in streams & evidence.streams.keys())
        # Traces are most of the streams, and have no steps.
        keys = {stream.stream for stream in known if stream.format != "nccl_inspector"}
        self._read(evidence, LOG_FACTS, keys)
        self._read(
            evidence, SDK_RANKS, set(self._store.read_keys(SDK_RANKS, "stream", keys)["job"])
        )

    def forget(self, evidence: Evidence, streams: set[int], names: set[str]) -> None:
        evidence.forget(streams, names)
        for table, keys in ((LOG_FACTS, streams), (JOB_EVENTS, names), (SDK_RANKS, names)):
            self.turns.forget(table, keys)

    def read_new_steps(self, evidence: Evidence, changes: pl.DataFrame) -> None:
        def touched(table: Table, key: str) -> list[Any]:
            return changes.filter(source=table.name)[key].unique().to_list()

        # A file's facts can come well before its stream, and were invisible until then.
        streams = evidence.streams
        files = [k for k in touched(STREAMS, "stream") if k in streams and not streams[k].is_live]
        in_files = self._store.read_keys(SDK_RANKS, "stream", files)["job"]
        for table, keys in (
            (LOG_FACTS, {*touched(LOG_FACTS, "stream"), *files}),
            (SDK_RANKS, {*touched(SDK_RANKS, "job"), *in_files}),
        ):
            self._read(evidence, table, self.turns.less_the_long(table, keys))

    def read_records(self, evidence: Evidence, names: Mapping[Table, set[str]]) -> None:
        self._read(evidence, ALLOCATIONS, names[ALLOCATIONS])
        known = names[JOB_EVENTS] & evidence.from_events.keys()
        short = self.turns.less_the_long(JOB_EVENTS, known)
        self._read(evidence, JOB_EVENTS, short | (names[JOB_EVENTS] - known))

    def read_in_turn(
        self, evidence: Evidence, present: Present | None, deadline_s: float | None
    ) -> None:
        for table, key in self.turns.due(present, deadline_s):
            self._read(evidence, table, {key})

    def _read(self, evidence: Evidence, table: Table, keys: set[Any]) -> None:
        if not keys:
            return
        if table in (ALLOCATIONS, JOB_EVENTS):
            rows = read_records(self._store, table, keys)
        else:
            rows = self._store.read_keys(table, _key_of(table), keys)
        self._take(evidence, table, keys, rows)

    def _take(
        self, evidence: Evidence, table: Table, keys: Collection[Any], rows: pl.DataFrame
    ) -> None:
        by, steps = _key_of(table), [rows]

        def take(own: pl.DataFrame, gone: Collection[str] = ()) -> None:
            if table is LOG_FACTS:
                evidence.set_logs(own)
            elif table is SDK_RANKS:
                steps.append(self._store.read_timelines(own))
                evidence.set_sdk(own, steps[-1], gone)
            else:
                put = evidence.set_events if table is JOB_EVENTS else evidence.set_allocations
                put(own, gone)

        if table is not LOG_FACTS and (gone := set(keys) - set(rows[by])):
            take(table.empty(), gone)
        # One log or job that cannot be assembled must not stop the analysis of all the others.
        try:
            take(rows)
        except Exception:
            for (name,), own in rows.partition_by(by, as_dict=True).items():
                try:
                    take(own)
                except Exception as error:
                    self._on_failure(name, repr(error))
        if table is not ALLOCATIONS:
            read = pl.concat(part.select(key=by, stream="stream") for part in steps)
            self.turns.note_read(table, keys, read)


def _key_of(table: Table) -> str:
    return "stream" if table is LOG_FACTS else "job"
