"""Keep finished jobs out of the analysis, so that a pass does not slow down as history grows.

A shelved job's results stay in the views. It is taken down, with its logs and traces, as soon as a
change or a claim reaches it. Only what is to be analysed again makes claims: a job that was taken
down for another's sake, and comes out as it was, takes down no more.
"""

import json
import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import polars as pl

from flopledger.analytics.assembly import claims, shelf_keys
from flopledger.analytics.assembly.evidence import Evidence
from flopledger.analytics.assembly.model import Job, Stream
from flopledger.analytics.assembly.shelf_keys import Belongings
from flopledger.analytics.assembly.telemetry import Piece
from flopledger.analytics.cost.billing import billed
from flopledger.analytics.cost.prices import PriceList
from flopledger.analytics.health.fault import Fault
from flopledger.analytics.health.history import HOUR_US
from flopledger.analytics.plain_jobs import plain_results
from flopledger.app.analysis.shelf_index import ShelfIndex
from flopledger.core.facts import ALLOCATIONS, CONTRACTS, GPU_SAMPLES, JOB_EVENTS, STREAMS
from flopledger.core.frames import INT, TEXT, Frames, Table, with_epoch_us
from flopledger.core.options import Options
from flopledger.core.overlap import overlapped
from flopledger.core.results import ATTEMPTS, DEFINITIONS, JOBS
from flopledger.core.sdk import SDK_RANKS
from flopledger.core.shelf import Key, Kind
from flopledger.sql import publishing, shelf
from flopledger.sql.shelf_keys import JOBS_OF_A_FOLDER
from flopledger.sql.store import Store

FEWEST_JOBS = 200
"""Fewer cost a pass less than shelving them would."""
_STREAMS_WORTH_A_JOB = 10
# A job that is taken down again at once must not be shelved in every pass.
PAUSE_US = HOUR_US // 6
_JOBS_IN_A_BATCH = 100_000
# Until then, late samples and the scheduler's last words are still to be expected.
_SETTLED_AFTER_US = HOUR_US
# Files beside a folder's only job are that job's, so a folder of many must not seem to have one.
_KEPT_OF_A_FOLDER = 64
_TERMS_STATE, _WRITES_STATE = "shelf_terms", "shelf_writes"
_WRITES_KEPT = 1000
_ATTEMPT = {"job_id": TEXT, "hosts": pl.List(TEXT), "start_us": INT, "end_us": INT}

log = logging.getLogger(__name__)


class Wanted(NamedTuple):
    """What must be read before the jobs are grouped."""

    names: Mapping[Table, set[str]]
    streams: set[int]


class Grouping(NamedTuple):
    evidence: Evidence
    jobs: Sequence[Job]
    pieces: Sequence[Piece]

    def without(self, owned: Mapping[str, Belongings]) -> "Grouping":
        streams = set[int]().union(*(own.streams for own in owned.values()))
        names = set[str]().union(*(own.names for own in owned.values()))
        return Grouping(
            self.evidence.without(streams, names),
            [job for job in self.jobs if job.job_id not in owned],
            [piece for piece in self.pieces if piece.stream not in streams],
        )


class Shelf:
    """A pass calls `take_in`, then `claimed` after each grouping, `pointers`, and last `close`.

    Workers that share a store cannot see what the others have yet to publish, so they use none.
    """

    def __init__(self, store: Store, *, is_used: bool) -> None:
        self._store, self._is_used = store, is_used
        self._has_begun = self._has_jobs = False
        self._index = ShelfIndex(store)
        self._resumes_us = 0
        self._extents = pl.DataFrame(schema=claims.STRETCH)
        self._folders: dict[str, tuple[int, int]] = {}
        self._record_streams: set[int] = set()
        self._kept_of: dict[int, set[str]] = {}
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
        self.rewritten: set[str] = set()
        """The names taken down in this pass whose saved records are new."""

    def take_in(
        self, changes: pl.DataFrame, evidence: Evidence, state: Mapping[str, str], flags: Options
    ) -> Wanted:
        """Analyse the plain jobs among the news, and say what must be read of the rest."""
        store, streams = self._store, evidence.streams
        self._bulk, self._state = self._bulk.clear(), {}
        if not self._has_begun and self._is_used and shelf.has_shelved(store):
            self._has_jobs = True
            self._index.open()
            self._note_places(shelf.read_shelved_hosts(store))
            self._note_folders(evidence)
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
        in_files = names
        if not self._has_begun:
            names = pl.concat([names, shelf.read_names(store, with_shelved=not self._is_used)])
        if self._is_used:
            names = self._less_the_plain(names, files, evidence, state, flags)
        if len(self._bulk):
            writes = [*done.to_list(), *written["write"].unique()][-_WRITES_KEPT:]
            self._state[_WRITES_STATE] = json.dumps(writes)
        wanted = set(names)
        self.rewritten = set(in_files.filter(in_files.is_in(names.implode()))) if saved else set()
        touched = set(changes["stream"].unique()) - self._known_streams - {0}
        # The jobs made in bulk were never grouped with the shelved logs and traces.
        keys = [*map(shelf_keys.of_stream, touched), *[Key(Kind.ANY)] * bool(len(self._bulk))]
        self._owed |= self._index.offering(keys) | set(changes.filter(source=SDK_RANKS.name)["job"])
        self._take(wanted | told, evidence)
        self._known_streams = set(streams)
        return Wanted(
            {ALLOCATIONS: wanted | self._unread, JOB_EVENTS: (told | self._unread) - {""}},
            self._unread_streams,
        )

    def _take(self, names: set[str], evidence: Evidence) -> None:
        self._owed |= names
        taken = self._index.take_down(self._owed - {""})
        self._unread |= (self._owed | taken.names) - _in_hand(evidence) - {""}
        self._unread_streams |= taken.streams
        self._taken |= self._unread | taken.jobs
        self._owed = set()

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
    ) -> pl.Series:
        store = self._store
        was = json.loads(state.get(_TERMS_STATE, '["", ""]'))
        if not (files or len(names)) and self._has_begun and was[0] == flags.to_json():
            return names
        prices = PriceList(store.read_view(CONTRACTS))
        if (terms := [flags.to_json(), prices.digest, DEFINITIONS]) != was:
            self._state[_TERMS_STATE] = json.dumps(terms)
            names = pl.concat([names, shelf.shelved_names(store)]) if self._has_jobs else names
        if self._has_jobs and files and (not self._has_begun or files & self._known_streams):
            self._owed.update(shelf.vanished_names(store))
        if len(names := names.unique()) < FEWEST_JOBS:
            return names
        tangled = pl.concat(
            [shelf.tangled_names(store), pl.Series([*_in_hand(evidence)], dtype=TEXT)]
        )
        is_tangled = names.is_in(tangled.implode())
        rest, names = [names.filter(is_tangled)], names.filter(~is_tangled).sort()
        self._bulk_run = publishing.next_run(publishing.latest_run(store))
        cuts = range(0, len(names), _JOBS_IN_A_BATCH)
        slices = (names.slice(at, _JOBS_IN_A_BATCH) for at in cuts)
        batches = ((own, shelf.read_between(store, ALLOCATIONS, own)) for own in slices)
        analyse = partial(_analysed, evidence.streams, flags, prices)
        for others, results in overlapped(analyse, batches):
            rest.append(others)
            if results:
                self._write_unseen(results)
        if len(self._bulk):
            self._has_jobs = self._is_bulk_unchecked = True
            self._note_folders(evidence)
        return pl.concat(rest)

    def _write_unseen(self, results: Frames) -> None:
        """Their pointers move in `close`."""
        publishing.write_results(self._store, results, self._bulk_run)
        self._note_places(with_epoch_us(results[ATTEMPTS]))
        self._bulk = pl.concat([self._bulk, results[JOBS]["job_id"].rename("job")])

    def _note_places(self, attempts: pl.DataFrame) -> None:
        held = claims.by_place(attempts).select(*claims.STRETCH)
        self._extents = claims.extents(pl.concat([self._extents, held]))

    def _note_folders(self, evidence: Evidence) -> None:
        for key, start_us, end_us in shelf.read_stream_spans(self._store).iter_rows():
            if key in evidence.streams:
                self._record_streams.add(key)
                folder = evidence.streams[key].folder
                times_us = [t for t in (*self._folders.get(folder, ()), start_us, end_us) if t]
                self._folders[folder] = min(times_us, default=0), max(times_us, default=0)

    def spans_us(self) -> dict[str, tuple[int, int]]:
        """The first and last time of the shelved jobs, by host and by folder. 0 is unknown."""
        hosts = self._extents.filter(~pl.col("place").is_in((claims.ANYWHERE, claims.NO_HOST)))
        by_host = {host: (first, last) for host, first, last in hosts.fill_null(0).iter_rows()}
        return self._folders | by_host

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
        ids = self._claimed_ids(*news).union(*(job.aliases for job in news.jobs))
        folders = None if self._index.is_filled else self._folders
        stretches = claims.claimed_stretches(*news, self._index.new_faults(faults), folders)
        names = self._held_in(self._grown(stretches, changes), None) - in_hand
        if self._is_bulk_unchecked:
            # Settled or not, none of the others has met them.
            ids |= self._claimed_ids(*grouping).union(*(job.aliases for job in grouping.jobs))
            every = claims.claimed_stretches(*grouping, faults, self._folders)
            names |= self._held_in(every.select(*claims.STRETCH), self._bulk_run)
        asked = ids if self._is_bulk_unchecked else ids - self._ids
        names |= shelf.names_with_ids(self._store, asked)
        keys = set()
        if self._index.is_filled:
            latest_us = self._extents.select(pl.max("end_us")).item() or 0
            keys = {Key(Kind.ID, name) for name in ids} | _folder_keys(news)
            keys |= shelf_keys.asked_by_logs(news.evidence, latest_us)
        names |= self._index.newly_offering(keys, faults)
        self._ids, self._stretches, self._is_bulk_unchecked = ids, stretches, False
        self._take(names - self._taken, grouping.evidence)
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

    def _claimed_ids(
        self, evidence: Evidence, jobs: Sequence[Job], pieces: Sequence[Piece]
    ) -> set[str]:
        ids, streams = claims.claimed_ids(evidence, jobs), evidence.streams
        loose = {
            streams[p.stream].folder for p in pieces if not (p.gpu and streams[p.stream].is_live)
        }
        for key in self._record_streams & streams.keys():
            if any(claims.is_beside(folder, [streams[key].folder]) for folder in loose):
                if key not in self._kept_of:
                    self._kept_of[key] = shelf.some_names(self._store, key, _KEPT_OF_A_FOLDER)
                ids |= self._kept_of[key]
        return ids

    def _held_in(self, stretches: pl.DataFrame, run: int | None) -> set[str]:
        """The present is later than all that is shelved, so most passes need no query."""
        near = stretches.join(self._extents, on="place", suffix="_held").filter(
            (pl.col("start_us") <= pl.col("end_us_held")).fill_null(True),
            (pl.col("end_us") >= pl.col("start_us_held")).fill_null(True),
        )
        if near.is_empty():
            return set()
        from_us, to_us = near.select(pl.col("start_us").min(), pl.col("end_us").max()).row(0)
        return claims.reached(shelf.read_attempts(self._store, from_us, to_us, run), near)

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
        if self._pointed is not None:
            self._pointed = {*unsettled, *(job.job_id for job in jobs)}
        over = [
            job
            for job in (jobs if self._is_used else ())
            if job.job_id not in unsettled and _is_over(job, now_us)
        ]
        for name, value in self._state.items():
            publishing.write_state(store, name, value)
        fresh = (job for job in over if job.job_id not in self._unshelvable)
        worth = sum(1 + len(job.streams) // _STREAMS_WORTH_A_JOB for job in fresh)
        is_pausing = now_us is not None and 0 < self._resumes_us - now_us <= PAUSE_US
        shelved = []
        if worth >= FEWEST_JOBS and not is_pausing:
            shelved = self._shelve(over, grouping)
            self._resumes_us = (now_us or 0) + PAUSE_US
        self._has_begun, self._taken, self._bulk = True, set(), self._bulk.clear()
        return shelved

    def _shelve(self, over: Sequence[Job], grouping: Grouping) -> list[Belongings]:
        evidence = grouping.evidence
        self._note_folders(evidence)
        owned, tried = shelf_keys.belongings(*grouping), {job.job_id for job in over}
        whole = {job.job_id: owned[job.job_id] for job in over if owned[job.job_id].is_whole}
        over = [job for job in over if job.job_id in whole]
        offered = {job.job_id: shelf_keys.offered(job, whole[job.job_id], evidence) for job in over}
        rest = grouping.without(whole)
        ids = self._claimed_ids(*rest)
        folders = None if self._index.is_filled or any(offered.values()) else self._folders
        stretches = claims.claimed_stretches(*rest, (), folders)
        attempts = _attempts(over, whole, evidence)
        needed = claims.reached(attempts, stretches.filter("is_lasting"))
        needed.update(job.job_id for job in over if not ids.isdisjoint({job.job_id, *job.aliases}))
        for key in _folder_keys(rest):
            beside = sorted(name for name, keys in offered.items() if key in keys)
            needed.update(beside[:JOBS_OF_A_FOLDER])
        alone = whole.keys() - needed
        self._index.put({name: offered[name] for name in alone if offered[name]})
        publishing.mark_shelved(self._store, alone)
        self._note_places(attempts.filter(pl.col("job_id").is_in(list(alone))))
        self._unshelvable = tried - alone
        self._has_jobs |= bool(alone)
        # A shelved job's own ids are news again when something else comes to use them.
        self._ids, self._stretches = self._ids & ids, stretches
        self._pointed = self._pointed and self._pointed - alone
        self._known_streams.difference_update(*(whole[name].streams for name in alone))
        return [whole[name] for name in alone]


def _folder_keys(grouping: Grouping) -> set[Key]:
    streams = grouping.evidence.streams
    return shelf_keys.asked_by_folders(streams[p.stream] for p in claims.loose_pieces(*grouping))


def _attempts(
    jobs: Sequence[Job], owned: Mapping[str, Belongings], evidence: Evidence
) -> pl.DataFrame:
    """Also under the scheduler's own names of the hosts, which is how an alias claims them."""
    rows = [
        (job.job_id, a.hosts, *((a.start_us, a.end_us) if a.is_dated else (None, None)))
        for job in jobs
        for by_name in (evidence.allocated, evidence.from_events, {job.job_id: [job]})
        for name in {job.job_id, *owned[job.job_id].names}
        for record in by_name.get(name, ())
        for a in record.attempts
    ]
    return pl.DataFrame(rows, _ATTEMPT, orient="row")


def _analysed(
    streams: Mapping[int, Stream],
    flags: Options,
    prices: PriceList,
    batch: tuple[pl.Series, pl.DataFrame],
) -> tuple[pl.Series, Frames]:
    """Of some names and their records: the names that are not plain, and the others' results."""
    names, rows = batch
    try:
        results = billed(plain_results(rows, streams, flags), prices)
    except Exception:
        log.debug("a batch of jobs is left to be analysed one by one", exc_info=True)
        return names, {}
    return names.filter(~names.is_in(results[JOBS]["job_id"].implode())), results


def _in_hand(evidence: Evidence) -> set[str]:
    return {*evidence.allocated, *evidence.from_events}


def _is_over(job: Job, now_us: int | None) -> bool:
    settled_us = now_us and now_us - _SETTLED_AFTER_US
    return job.is_scheduled and all(
        a.has_ended and not (settled_us and (a.end_us or 0) > settled_us) for a in job.attempts
    )
