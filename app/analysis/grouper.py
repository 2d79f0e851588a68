"""Keep the evidence that is not on the shelf in memory, and group it into jobs."""

import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import polars as pl

from flopledger.analytics.assembly.evidence import Evidence
from flopledger.analytics.assembly.fingerprint import fingerprint_of
from flopledger.analytics.assembly.isolation import Input, assemble_what_can_be, name_of
from flopledger.analytics.assembly.model import Job
from flopledger.analytics.assembly.running import Present
from flopledger.analytics.assembly.shelving import Grouping
from flopledger.analytics.assembly.telemetry import find_pieces
from flopledger.analytics.cost.prices import PriceList
from flopledger.analytics.pipeline import options_of
from flopledger.app.analysis.evidence_reader import EvidenceReader
from flopledger.app.analysis.fleet_health import FleetHealth
from flopledger.app.analysis.inventory import Inventory
from flopledger.app.analysis.news import News, with_files_samples
from flopledger.app.analysis.shelf import Shelf, Wanted
from flopledger.app.analysis.telemetry_reader import TelemetryReader
from flopledger.core.errors import StoreError
from flopledger.core.facts import GPU_DEVICES, SPANS
from flopledger.core.options import Options
from flopledger.sql.publishing import DEFAULTS_STATE, Pointer
from flopledger.sql.store import Store

log = logging.getLogger(__name__)


class Standing(NamedTuple):
    """A job, beside its stored results."""

    job: Job
    options: Options
    fingerprint: int
    is_touched: bool
    earlier: Pointer | None

    @property
    def is_current(self) -> bool:
        is_same = self.earlier is not None and self.earlier.fingerprint == self.fingerprint
        return is_same and not self.is_touched


class Grouped(NamedTuple):
    standings: list[Standing]
    pointers: Mapping[str, Pointer]
    """Also those of any jobs that these have replaced."""
    news: News
    telemetry: TelemetryReader
    grouping: Grouping
    overdue: set[str]
    """Jobs that have waited on the shelf, and so may have missed a change of prices."""


class Grouper:
    def __init__(self, store: Store, health: FleetHealth, *, has_shelf: bool) -> None:
        self._store, self._health, self._has_shelf = store, health, has_shelf
        self.evidence = Evidence()
        self._inventory: Inventory | None = None
        self._shelf = Shelf(store, is_used=has_shelf)
        self._failed: dict[str, str] = {}
        self._reader = EvidenceReader(store, self._fail)
        self.turns = self._reader.turns
        self._set_aside: dict[Input, Exception] = {}

    @property
    def has_begun(self) -> bool:
        return self._inventory is not None

    @property
    def waiting(self) -> set[str]:
        """Jobs that the shelf has yet to give up, for a later pass."""
        return self._shelf.waiting

    def group(
        self,
        changes: pl.DataFrame,
        state: Mapping[str, str],
        prices: PriceList,
        present: Present | None,
        deadline_s: float | None,
    ) -> Grouped:
        """All but the shelved jobs that nothing bears on."""
        evidence, inventory, book = self.evidence, self._followed(changes), self._health.book
        defaults = Options.from_json(state.get(DEFAULTS_STATE, "{}"))
        self._read(inventory, self._shelf.take_in(changes, evidence, state, defaults, prices))
        self._reader.read_in_turn(evidence, present, deadline_s)
        changes = with_files_samples(changes, inventory.facts[SPANS], evidence.streams)
        with self.guarding_health():
            self._health.take_in(changes, evidence.streams, inventory.facts)
        news = News(changes, self._shelf.rewritten)
        while True:
            facts, streams = dict(inventory.facts), evidence.streams
            # A file's spans come before its stream.
            pieces = [
                p for p in find_pieces(facts[SPANS], facts[GPU_DEVICES]) if p.stream in streams
            ]
            jobs, self._set_aside = assemble_what_can_be(evidence, pieces, present, self._set_aside)
            with self.guarding_health():
                book.shelved_spans = self._shelf.map.spans_us()
                book.attach(jobs, streams, evidence.places)
            pointers, standings = self._shelf.pointers(jobs), []
            for job in jobs:
                options = options_of(job, streams, defaults)
                now = fingerprint_of(job, options), news.touches(job)
                standings.append(Standing(job, options, *now, pointers.get(job.job_id)))
            grouping = Grouping(evidence, jobs, pieces)
            settled = [one.job.job_id for one in standings if one.is_current]
            if not (wanted := self._shelf.claimed(grouping, settled, book, changes)):
                for one, error in self._set_aside.items():
                    self._fail(one, repr(error))
                telemetry = TelemetryReader(self._store, pieces, facts)
                return Grouped(standings, pointers, news, telemetry, grouping, self._shelf.overdue)
            self._read(inventory, wanted)

    def _followed(self, changes: pl.DataFrame) -> Inventory:
        if inventory := self._inventory:
            inventory.follow(changes)
            self._reader.read_new_steps(self.evidence, changes)
        else:
            inventory = Inventory(self._store, self.evidence, with_shelved=not self._has_shelf)
            self._reader.read_all_steps(self.evidence, with_shelved=not self._has_shelf)
            self._inventory = inventory
        return inventory

    def _read(self, inventory: Inventory, wanted: Wanted) -> None:
        inventory.add(wanted.streams)
        self._reader.read_steps_of(self.evidence, wanted.streams)
        self._reader.read_records(self.evidence, wanted.names)
        self._shelf.note_read()

    def close(
        self, grouping: Grouping, unsettled: Collection[str], present: Present | None
    ) -> None:
        """After the results are published. The `unsettled` jobs have none that are current."""
        shelved = self._shelf.close(grouping, unsettled, present.now_us if present else None)
        streams = set[int]().union(*(own.streams for own in shelved))
        names = set[str]().union(*(own.names for own in shelved))
        if shelved and self._inventory:
            self._reader.forget(self.evidence, streams, names)
            self._inventory.drop(streams)
            if present:
                present.hearing.forget([*streams, *names])

    def left_standing(self) -> set[str]:
        """A job whose input was set aside keeps the results that it had."""
        if not (names := {name_of(one, self.evidence) for one in self._set_aside}):
            return names
        stored = self._store.frame("SELECT job_id, inputs FROM jobs").iter_rows()
        return names | {job_id for job_id, inputs in stored if not names.isdisjoint(inputs)}

    def take_failures(self) -> dict[str, str]:
        """By the input that could not be assembled, why."""
        failed, self._failed = self._failed, {}
        return failed

    def _fail(self, one: Input, reason: str) -> None:
        self._failed[name_of(one, self.evidence)] = reason

    @contextmanager
    def guarding_health(self) -> Iterator[None]:
        """A fault in the analysis of the nodes must not stop that of the jobs."""
        try:
            yield
        except StoreError:
            raise
        except Exception as error:
            log.debug("the analysis of the nodes failed", exc_info=True)
            self._failed["(the nodes' health)"] = repr(error)
