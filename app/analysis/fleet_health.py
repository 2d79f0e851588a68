"""Keep the fleet's health up to date, reading only what the changes touch."""

from collections.abc import Mapping

import polars as pl

from flopledger.analytics.assembly.model import Stream
from flopledger.analytics.health.book import FaultBook
from flopledger.analytics.health.fleet import Fleet
from flopledger.analytics.health.host_names import gpu_places
from flopledger.app.analysis.reviewing import Reviewer
from flopledger.app.analysis.sifting import Sifter
from flopledger.core.facts import (
    CHECK_RUNS,
    GPU_DEVICES,
    GPU_XIDS,
    JOB_EVENTS,
    SPANS,
    STREAMS,
)
from flopledger.core.frames import Frames, Table
from flopledger.core.health import FLEET_FINDINGS, FLEET_TABLES, GPU_SIGNALS
from flopledger.core.places import Places
from flopledger.core.results import FINDINGS
from flopledger.sql import fleet_health
from flopledger.sql.store import Store


def _as_findings(rows: pl.DataFrame) -> pl.DataFrame:
    return FINDINGS.conform(rows.with_columns(ranks=pl.lit([], FINDINGS.columns["ranks"])))


class FleetHealth:
    """Every worker needs the faults, for its own jobs. Only the leader writes."""

    def __init__(self, store: Store, *, is_leader: bool) -> None:
        self.book = FaultBook()
        self._store, self._is_leader = store, is_leader
        self._fleet, self._sifter = Fleet(), Sifter(store)
        self._gpus: pl.DataFrame | None = None
        self._files: set[int] = set()
        self._ties_mark: int | None = None
        self._history_mark: int | None = None
        self._reviewer: Reviewer | None = None
        self._published: dict[Table, pl.DataFrame] = {}
        self._unpublished: dict[Table, pl.DataFrame] = {}

    def take_in(self, changes: pl.DataFrame, streams: Mapping[int, Stream], facts: Frames) -> None:
        """Call it before the jobs are assembled. `facts` has all of GPU_DEVICES and SPANS."""
        store, book = self._store, self.book
        gpus = gpu_places(facts[GPU_DEVICES])
        sources = set(changes["source"].unique())
        files = {key for key, stream in streams.items() if not stream.is_live}
        # A file's facts were invisible until its stream came, and are replaced if it is read again.
        new_files = files - self._files
        reread = self._files.intersection(changes.filter(source=STREAMS.name)["stream"])
        is_afresh = self._gpus is None or bool(reread or self._files - files)
        has_moved = self._gpus is None or not gpus.equals(self._gpus)
        book.set_sampled(facts[SPANS])
        if has_moved:
            book.set_gpus(gpus)
        signalled = set(changes.filter(source=GPU_SIGNALS.name)["job"])
        if self._is_leader:
            self._sifter.update(changes, gpus)
        if changed := self._sifter.changed_nodes:
            signalled |= changed
            fleet_health.announce_signals(store, changed)
            changed.clear()
        tables = [GPU_XIDS.name, GPU_SIGNALS.name, CHECK_RUNS.name]
        has_news = signalled or new_files or sources & {*tables, JOB_EVENTS.name}
        if not (is_afresh or has_moved or has_news):
            return
        present = fleet_health.tables_with_rows(store, tables)
        if GPU_XIDS.name in present or book.by_node:
            logging = new_files.union(changes.filter(source=GPU_XIDS.name)["stream"])
            nodes = None if is_afresh or has_moved else fleet_health.logging_nodes(store, logging)
            book.set_bursts(fleet_health.read_bursts(store, nodes), nodes)
        if GPU_SIGNALS.name in present or book.by_node:
            nodes = None if is_afresh else signalled
            book.set_signals(fleet_health.read_signals(store, nodes), nodes)
        if CHECK_RUNS.name in present and (is_afresh or new_files):
            self._fleet.set_facts({CHECK_RUNS: store.read_table(CHECK_RUNS)})
        if is_afresh or new_files or len(changes.filter(source=JOB_EVENTS.name, job="")):
            self._fleet.set_facts(fleet_health.read_node_events(store))
        self._gpus, self._files = gpus, files

    def review_with(self, reviewer: Reviewer) -> None:
        """Without one, each pass that changes a job reviews the whole history."""
        self._reviewer = reviewer

    def results_with(
        self, results: Frames, streams: Mapping[int, Stream], places: Places
    ) -> Frames:
        """The results of every job, with the fleet's added. Nothing is stored."""
        self._fleet.set_history([results])
        self._fleet.set_ties(results[FINDINGS])
        fleet = self._fleet.changed_results(self.book, streams, places)
        findings = pl.concat([results[FINDINGS], _as_findings(fleet.pop(FLEET_FINDINGS))])
        return {**results, **fleet, FINDINGS: findings}

    def publish(self, streams: Mapping[int, Stream], places: Places) -> None:
        """Call it after the jobs' results are stored."""
        if not self._is_leader:
            return
        store = self._store
        if (mark := fleet_health.results_mark(store)) != self._ties_mark:
            self._fleet.set_ties(fleet_health.read_ties(store))
            self._ties_mark = mark
        reviewer = self._reviewer if self._reviewer and self._reviewer.takes_over(store) else None
        if reviewer and (review := reviewer.finished()):
            self._fleet.set_review(review)
        elif not reviewer and mark != self._history_mark:
            self._fleet.set_history(fleet_health.read_job_parts(store))
            self._history_mark = mark
        changed = self._fleet.changed_results(self.book, streams, places, is_hurried=bool(reviewer))
        files = {key for key, stream in streams.items() if not stream.is_live}
        if reviewer and reviewer.is_due(files):
            reviewer.begin(self._fleet.reviewer(streams, places), files)
        # What a failed write leaves here goes with the next.
        self._unpublished |= changed
        for table in (table for table in FLEET_TABLES if table in self._unpublished):
            old = self._published.pop(table, None)
            old = fleet_health.read_results(store, table) if old is None else old
            new, key = self._unpublished[table], next(iter(table.columns))
            fleet_health.write_changed(store, f"result_{table.name}", [key], old, new)
            self._published[table] = self._unpublished.pop(table)
