"""Keep finished jobs out of the analysis, so that a pass does not slow down as history grows.

A shelved job's results stay in the views. It is taken down, with its logs and traces, as soon as a
change or a claim reaches it. Only what is to be analysed again makes claims: a job that was taken
down for another's sake, and comes out as it was, takes down no more.
"""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import polars as pl

from flopledger.analytics.assembly import claims, shelf_keys, shelving
from flopledger.analytics.assembly.evidence import Evidence
from flopledger.analytics.assembly.model import Job
from flopledger.analytics.assembly.shelf_keys import Belongings
from flopledger.analytics.assembly.shelving import Grouping
from flopledger.analytics.cost.prices import PriceList
from flopledger.analytics.health.fault import Fault
from flopledger.app.analysis.plain_batches import plain_batches
from flopledger.app.analysis.shelf_index import ShelfIndex
from flopledger.app.analysis.shelf_machines import ROUTES_STATE, ShelfMachines
from flopledger.app.analysis.shelf_map import ShelfMap
from flopledger.core.facts import ALLOCATIONS, GPU_SAMPLES, JOB_EVENTS, STREAMS
from flopledger.core.frames import TEXT, US_PER_HOUR, Frames, Table, with_epoch_us
from flopledger.core.options import Options
from flopledger.core.results import ATTEMPTS, DEFINITIONS, JOBS
from flopledger.core.sdk import SDK_RANKS
from flopledger.core.shelf import Key, Kind
from flopledger.sql import publishing, shelf
from flopledger.sql.store import Store

FEWEST_JOBS = 200
"""Fewer cost a pass less than shelving them would."""
_STREAMS_WORTH_A_JOB = 10
# A job that is taken down again at once must not be shelved in every pass.
PAUSE_US = US_PER_HOUR // 6
# New prices or a long export can reach every job, and their traces would not fit in memory.
STREAMS_IN_A_PASS = 50_000
_TERMS_STATE, _WRITES_STATE = "shelf_terms", "shelf_writes"
_WRITES_KEPT = 1000


class Wanted(NamedTuple):
    """What must be read before the jobs are grouped."""

    names: Mapping[Table, set[str]]
    streams: set[int]


class Shelf:
    """A pass calls `take_in`, then `claimed` after each grouping, `pointers`, and last `close`.

    Workers that share a store cannot see what the others have yet to publish, so they use none.
    """

    def __init__(self, store: Store, *, is_used: bool) -> None:
        self._store, self._is_used = store, is_used
        self._has_begun = self._has_jobs = False
        self._index = ShelfIndex(store)
        self._machines = ShelfMachines(store)
        self._resumes_us = 0
        self.map = ShelfMap(store)
        self._known_streams: set[int] = set()
        # What has been looked for, and what was found claimed when it might have been shelved.
        self._ids: set[str] = set()
        self._stretches: pl.DataFrame | None = None
        self._unshelvable: set[str] = set()
        self._pointed: set[str] | None = None
        # The work of the pass that is under way.
        self._taken: set[str] = set()
        # These outlast an outage of the store: names to take down, and what then is to be read.
        self._owed: set[str] = set()
        self._unread: set[str] = set()
        self._unread_streams: set[int] = set()
        self._bulk, self._bulk_run = pl.Series("job", dtype=TEXT), 0
        self._is_bulk_unchecked = False
        self._state: dict[str, str] = {}
        self._unwritten: dict[str, str] = {}
        self._touched: set[str] = set()
        self.waiting: set[str] = set()
        """Jobs, and their names, that are left on the shelf until a pass has room for them."""
        self.overdue: set[str] = set()
        """Those that have now had their turn. The prices may have changed meanwhile."""

    def take_in(
        self,
        changes: pl.DataFrame,
        evidence: Evidence,
        state: Mapping[str, str],
        flags: Options,
        prices: PriceList,
    ) -> Wanted:
        """Analyse the plain jobs among the news, and say what must be read of the rest."""
        store, streams = self._store, evidence.streams
        self._bulk = self._bulk.clear()
        self._state, state = dict(self._unwritten), {**state, **self._unwritten}
        if not self._has_begun and self._is_used and shelf.has_shelved(store):
            self._has_jobs = True
            self._index.open()
            self._machines.open(state.get(ROUTES_STATE, "{}"))
            self.map.note_attempts(shelf.read_shelved_hosts(store))
            self.map.note_folders(evidence)
        # The last writes are followed again after a restart, and a large file must not be.
        done = pl.Series(json.loads(state.get(_WRITES_STATE, "[]")), dtype=pl.UInt64)
        written = changes.filter(
            pl.col("source").is_in((STREAMS.name, ALLOCATIONS.name)),
            ~pl.col("write").is_in(done.implode()),
        )
        saved = set(written.filter(source=ALLOCATIONS.name)["stream"]) & streams.keys()
        # A file's facts can come well before its stream, and were invisible until then.
        files = {key for key in written["stream"] if key in streams and not streams[key].is_live}
        told = set(changes.filter(source=JOB_EVENTS.name)["job"])
        names = self._bulk.clear()
        if files | saved:
            told.update(shelf.names_in(store, JOB_EVENTS, files | saved))
            names = shelf.names_in(store, ALLOCATIONS, files | saved)
        if reread := files & self._known_streams:
            # With other columns, it may no longer have the names that it had.
            told |= _names_from(evidence.from_events, reread)
            had = pl.Series([*_names_from(evidence.allocated, reread)], dtype=TEXT)
            names = pl.concat([names, had])
        in_files = names
        if not self._has_begun:
            names = pl.concat([names, shelf.read_names(store, with_shelved=not self._is_used)])
        if self._is_used:
            names = self._less_the_plain(names, files, evidence, state, flags, prices)
        if len(self._bulk):
            writes = [*done.to_list(), *written["write"].unique()][-_WRITES_KEPT:]
            self._state[_WRITES_STATE] = json.dumps(writes)
        if saved:
            self._touched.update(in_files.filter(in_files.is_in(names.implode())))
        self._touched |= told
        new = map(shelf_keys.of_stream, set(changes["stream"].unique()) - self._known_streams - {0})
        runs = changes.filter(source=SDK_RANKS.name)["job"]
        self._take(self._index.offering(list(new)).union(runs), evidence)
        wanted = set(names) | self.waiting | self._touched - told
        waited, self.waiting = self.waiting, self._take(wanted | told, evidence, STREAMS_IN_A_PASS)
        # A file that is read again can be gone for some passes.
        self._known_streams.update(streams)
        self.overdue |= waited - self.waiting
        return Wanted(
            {
                ALLOCATIONS: (wanted | self._unread) - self.waiting,
                JOB_EVENTS: (told | self._unread) - self.waiting - {""},
            },
            self._unread_streams,
        )

    @property
    def rewritten(self) -> set[str]:
        """The names in hand that have news, though perhaps no change of this pass says so."""
        return self._touched - self.waiting

    def _take(self, names: set[str], evidence: Evidence, most_streams: int = 2**62) -> set[str]:
        """Gives the names that must wait for a later pass."""
        self._owed |= names
        taken = self._index.take_down(self._owed - {""}, most_streams)
        self._unread |= (self._owed | taken.names) - taken.waiting - _in_hand(evidence) - {""}
        self._unread_streams |= taken.streams
        self._taken |= self._unread | taken.jobs
        self._owed = set()
        return taken.waiting

    def note_read(self) -> None:
        self._known_streams |= self._unread_streams
        self._unread, self._unread_streams = set(), set()

    def _less_the_plain(
        self,
        names: pl.Series,
        files: set[int],
        evidence: Evidence,
        state: Mapping[str, str],
        flags: Options,
        prices: PriceList,
    ) -> pl.Series:
        store, terms = self._store, json.dumps([flags.to_json(), prices.digest, DEFINITIONS])
        if terms != state.get(_TERMS_STATE):
            self._state[_TERMS_STATE] = terms
            names = pl.concat([names, shelf.shelved_names(store)]) if self._has_jobs else names
        if self._has_jobs and files and (not self._has_begun or files & self._known_streams):
            self._owed.update(shelf.vanished_names(store))
        if len(names := names.unique()) < FEWEST_JOBS:
            return names
        tangled = pl.concat(
            [shelf.tangled_names(store), pl.Series([*_in_hand(evidence)], dtype=TEXT)]
        )
        is_tangled = names.is_in(tangled.implode())
        rest, names = [names.filter(is_tangled)], names.filter(~is_tangled)
        self._bulk_run = publishing.next_run(publishing.latest_run(store))
        for others, results in plain_batches(store, names, evidence.streams, flags, prices):
            rest.append(others)
            if results:
                self._write_unseen(results)
        if len(self._bulk):
            self._has_jobs = self._is_bulk_unchecked = True
            self.map.note_folders(evidence)
        return pl.concat(rest)

    def _write_unseen(self, results: Frames) -> None:
        """Their pointers move in `close`."""
        publishing.write_results(self._store, results, self._bulk_run)
        attempts, names = with_epoch_us(results[ATTEMPTS]), results[JOBS]["job_id"]
        if self._index.is_filled:
            # They may have a right to the logs or traces of a shelved job.
            met = self.map.held_in(claims.insides(attempts), shelf.HAS_KEYS)
            self._touched |= met | self._index.offering(shelf_keys.asked_by_names(names))
        self.map.note_attempts(attempts)
        self._bulk = pl.concat([self._bulk, names.rename("job")])

    def claimed(
        self,
        grouping: Grouping,
        settled: Collection[str],
        faults: Iterable[Fault],
        changes: pl.DataFrame,
    ) -> Wanted | None:
        """What the jobs must be grouped with. Call again until there is no more.

        The `settled` jobs are as their stored results have them.
        """
        if not self._has_jobs:
            return None
        in_hand = {job.job_id for job in grouping.jobs}
        owned = shelf_keys.belongings(*grouping) if settled else {}
        news = grouping.without({name: owned[name] for name in settled})
        ids = self.map.claimed_ids(news) | news.aliases()
        folders = None if self._index.is_filled else self.map.folders
        stretches = claims.claimed_stretches(*news, self._index.new_faults(faults), folders)
        aliased = self.map.alias_claims(places := grouping.evidence.places)
        stretches = pl.concat([stretches, aliased])
        names = self.map.held_in(self._grown(stretches, changes)) - in_hand
        if self._is_bulk_unchecked:
            # Settled or not, none of the others has met them.
            ids |= self.map.claimed_ids(grouping) | grouping.aliases()
            every = claims.claimed_stretches(*grouping, faults, self.map.folders).vstack(aliased)
            names |= self.map.held_in(every.select(*claims.STRETCH), shelf.of_run(self._bulk_run))
        asked = ids if self._is_bulk_unchecked else ids - self._ids
        names |= shelf.names_with_ids(self._store, asked)
        keys, by_logs = set[Key](), set[tuple[int, Key]]()
        if self._index.is_filled:
            keys = {Key(Kind.ID, name) for name in ids} | news.name_keys() | news.folder_keys()
            written = set(changes.filter(source=STREAMS.name)["stream"])
            by_logs = set(shelf_keys.asked_by_logs(news.evidence, self.map.latest_us, written))
        names |= self._index.newly_offering(keys, by_logs, faults)
        self._owed |= names - self._taken
        moved, routes = self._machines.moved(places)
        self._state |= routes
        self._ids, self._stretches, self._is_bulk_unchecked = ids, stretches, False
        self._take(moved - self._taken, grouping.evidence)
        if not (self._unread or self._unread_streams):
            return None
        return Wanted(dict.fromkeys((ALLOCATIONS, JOB_EVENTS), self._unread), self._unread_streams)

    def _grown(self, stretches: pl.DataFrame, changes: pl.DataFrame) -> pl.DataFrame:
        scraped = stretches.filter(~pl.col("is_lasting"))
        # Of scraped GPUs, the changes tell what is new since the last run of the program.
        earlier = scraped if self._stretches is None else self._stretches
        sampled = changes.filter(source=GPU_SAMPLES.name).select(
            "start_us", "end_us", key=pl.col("stream").cast(TEXT)
        )
        sampled = sampled.join(scraped.select("key", "place"), on="key")
        return pl.concat([claims.growth(stretches, earlier), sampled.select(*claims.STRETCH)])

    def pointers(self, jobs: Iterable[Job]) -> dict[str, publishing.Pointer]:
        """Those of these jobs, and of any that these may have replaced."""
        if not self._has_jobs:
            return publishing.read_pointers(self._store)
        pointers = {}
        if self._pointed is None:
            pointers = publishing.read_pointers(self._store, publishing.NOT_SHELVED)
        self._pointed = {*(self._pointed or pointers), *self._taken, *(j.job_id for j in jobs)}
        return pointers | publishing.read_pointers_of(self._store, self._pointed - pointers.keys())

    def close(
        self,
        grouping: Grouping,
        unsettled: Collection[str],
        now_us: int | None,
    ) -> list[Belongings]:
        """After the jobs' results are published. The `unsettled` have none that are current.

        Gives what has been shelved, for the caller to forget.
        """
        store, jobs = self._store, grouping.jobs
        plain = self._bulk.filter(
            ~self._bulk.is_in(pl.Series([*self._taken], dtype=TEXT).implode())
        )
        publishing.point_in_bulk(store, plain, self._bulk_run)
        if self._has_jobs:
            publishing.unmark_shelved(store, unsettled)  # or a new process would not find them
        if self._pointed is not None:
            self._pointed = {*unsettled, *(job.job_id for job in jobs)}
        over = [
            job
            for job in (jobs if self._is_used else ())
            if job.job_id not in unsettled and shelving.is_over(job, now_us)
        ]
        # Until none is waiting, a new process would have to begin again.
        self._unwritten = self._state if self.waiting else {}
        for name, value in () if self.waiting else self._state.items():
            publishing.write_state(store, name, value)
        fresh = (job for job in over if job.job_id not in self._unshelvable)
        worth = sum(1 + len(job.streams) // _STREAMS_WORTH_A_JOB for job in fresh)
        is_pausing = now_us is not None and 0 < self._resumes_us - now_us <= PAUSE_US
        shelved = []
        if worth >= FEWEST_JOBS and (self.waiting or not is_pausing):
            shelved = self._shelve(over, grouping)
            self._resumes_us = (now_us or 0) + PAUSE_US
        self._has_begun, self._taken, self._bulk = True, set(), self._bulk.clear()
        self._touched, self.overdue = self._touched & self.waiting, set()
        return shelved

    def _shelve(self, over: Sequence[Job], grouping: Grouping) -> list[Belongings]:
        evidence = grouping.evidence
        self.map.note_folders(evidence)
        owned, tried = shelf_keys.belongings(*grouping), {job.job_id for job in over}
        keys = {job.job_id: shelf_keys.offered(job, owned[job.job_id], evidence) for job in over}
        offered = {name: own for name, own in keys.items() if own is not None}
        whole = {name: owned[name] for name in offered}
        over = [job for job in over if job.job_id in whole]
        rest = grouping.without(whole)
        ids = self.map.claimed_ids(rest)
        folders = None if self._index.is_filled or any(offered.values()) else self.map.folders
        stretches = claims.claimed_stretches(*rest, (), folders)
        attempts = shelving.attempts_of(over, whole, evidence)
        needed = claims.reached(attempts, stretches.filter("is_lasting"))
        needed.update(job.job_id for job in over if not ids.isdisjoint({job.job_id, *job.aliases}))
        alone = whole.keys() - needed - shelving.kept_for_folders(rest, offered)
        self._index.put({name: offered[name] for name in alone if offered[name]})
        self._machines.note(key for name in alone for key in offered[name])
        publishing.mark_shelved(self._store, alone)
        self.map.note_attempts(attempts.filter(pl.col("job_id").is_in(list(alone))))
        self._unshelvable = tried - alone
        self._has_jobs |= bool(alone)
        # A shelved job's own ids are news again when something else comes to use them.
        self._ids &= ids
        self._stretches = pl.concat([stretches, self.map.alias_claims(evidence.places)])
        self._pointed = self._pointed and self._pointed - alone
        self._known_streams.difference_update(*(whole[name].streams for name in alone))
        return [whole[name] for name in alone]


def _names_from(by_name: Mapping[str, list[Job]], streams: set[int]) -> set[str]:
    return {name for name, own in by_name.items() if any(job.streams & streams for job in own)}


def _in_hand(evidence: Evidence) -> set[str]:
    return {*evidence.allocated, *evidence.from_events}
