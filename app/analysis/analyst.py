"""Keep the stored results up to date, redoing only the jobs that something has touched."""

import hashlib
import logging
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import polars as pl

from flopledger.analytics.assembly import placing
from flopledger.analytics.assembly.evidence import Evidence
from flopledger.analytics.assembly.isolation import Input, assemble_what_can_be, name_of
from flopledger.analytics.assembly.model import Job
from flopledger.analytics.assembly.running import Present
from flopledger.analytics.assembly.telemetry import Piece, find_pieces
from flopledger.analytics.cost.billing import billed
from flopledger.analytics.cost.prices import PriceList
from flopledger.analytics.job_telemetry import Summaries
from flopledger.analytics.pipeline import NO_OPTIONS, analyse, options_of, result_frames
from flopledger.analytics.progress.hearing import REMEMBERED_US, Hearing
from flopledger.analytics.stages.case import JobResult
from flopledger.app.analysis.evidence_reader import EvidenceReader
from flopledger.app.analysis.fleet_health import FleetHealth
from flopledger.app.analysis.news import News, with_files_samples
from flopledger.app.analysis.redoing import THOROUGH, Due, Pace, Pass, Redoing
from flopledger.app.analysis.restating import Restatement, restate
from flopledger.app.analysis.reviewing import Reviewer
from flopledger.app.analysis.shelf import Shelf
from flopledger.app.analysis.summariser import Summariser
from flopledger.app.analysis.telemetry_reader import TelemetryReader
from flopledger.core.errors import StoreError
from flopledger.core.facts import (
    ALLOCATIONS,
    CHANGES,
    CONTRACTS,
    GPU_DEVICES,
    JOB_EVENTS,
    SPANS,
    STREAMS,
)
from flopledger.core.frames import S_PER_HOUR, Frames, Table, with_epoch_us
from flopledger.core.options import Options
from flopledger.core.patience import Patience
from flopledger.core.places import Places
from flopledger.sql import publishing
from flopledger.sql.expiry import RETENTION_STATE
from flopledger.sql.following import Follower
from flopledger.sql.publishing import DEFAULTS_STATE, PATIENCE_STATE
from flopledger.sql.store import Store

_NO_PRICES = PriceList(CONTRACTS.empty()).digest
_NS_PER_DAY = 24 * S_PER_HOUR * 10**9

log = logging.getLogger(__name__)


def analyse_all(store: Store, overrides: Options = NO_OPTIONS, *, is_new: bool = False) -> Frames:
    """Every job afresh, with no result stored. Live jobs last until now.

    A store that `is_new` has had no analysis yet, so its samples are still to be sifted for faults.
    """
    facts = store.read_facts()
    telemetry = TelemetryReader(store, find_pieces(facts[SPANS], facts[GPU_DEVICES]), facts)
    state = publishing.read_state(store)
    defaults = Options.from_json(state.get(DEFAULTS_STATE, "{}"))
    present = _present(time.time_ns() // 1000, Hearing(), state)
    if facts[STREAMS]["is_live"].any():
        recent = publishing.read_changes(store, present.now_us - REMEMBERED_US)
        present.hearing.take(recent, present.now_us)
    health, evidence = FleetHealth(store, is_leader=is_new), Evidence()
    evidence.set_streams(facts[STREAMS])
    changes = publishing.read_changes(store, 0) if is_new else with_epoch_us(CHANGES.empty())
    health.take_in(changes, evidence.streams, facts)
    summariser = Summariser(store)
    summariser.begin(telemetry, evidence.streams, News(changes.clear()), None)

    def telemetry_of(job: Job) -> tuple[Frames, Summaries]:
        summaries = summariser.of(job)
        return telemetry.read(job, summaries), summaries

    results = analyse(facts, telemetry_of, overrides, defaults, present, _warn_of, health.book)
    results = health.results_with(results, evidence.streams, Places.from_facts(facts))
    return billed(results, PriceList(store.read_view(CONTRACTS)))


def _warn_of(name: str, error: Exception) -> None:
    log.warning("warning: %r was left out, because its analysis failed: %r", name, error)


def _present(now_us: int, hearing: Hearing, state: dict[str, str]) -> Present:
    return Present(now_us, hearing, Patience.from_json(state.get(PATIENCE_STATE, "{}")))


class Analyst:
    """Worker `index` of `workers` owns the jobs whose ids hash to it."""

    def __init__(
        self, store: Store, index: int = 0, workers: int = 1, summariser: Summariser | None = None
    ) -> None:
        self._store, self._summariser = store, summariser or Summariser(store)
        self._follower = Follower(store)
        self._index, self._workers = index, workers
        self._state_name = f"followed_us/{index}/{workers}"
        self._prices_name = f"prices/{index}/{workers}"
        self._evidence: Evidence | None = None
        self._hearing = Hearing()
        self._unassembled: dict[int | str, str] = {}
        self._reader = EvidenceReader(store, self._unassembled.__setitem__)
        self._set_aside: dict[Input, Exception] = {}
        self._health = FleetHealth(store, is_leader=index == 0)
        self._shelf = Shelf(store, is_used=workers == 1)
        self._last = Pass()
        self._any_running = True

    def run_pass(self, now_us: int | None = None, pace: Pace = THOROUGH) -> Pass:
        """With `now_us`, live jobs that have not ended last until then."""
        state = publishing.read_state(self._store)
        stored_us = int(state.get(self._state_name, 0))
        changes = self._follower.unseen(stored_us)
        if changes.is_empty() and self._evidence and not self._any_running:
            # Another worker may have published since.
            with self._guarding_health():
                self._health.publish(self._evidence.streams, self._evidence.places)
            return Pass(self._last.jobs)
        if now_us is not None:
            self._listen(changes, self._follower.followed_us, now_us)
        evidence = self._refreshed(changes, state)
        self._last = self._redo(evidence, changes, state, now_us, pace)
        with self._guarding_health():
            self._health.publish(evidence.streams, evidence.places)
        for key, reason in self._unassembled.items():
            self._last.failed[name_of(key, evidence)] = reason
        self._unassembled.clear()
        self._follower.acted_on(changes)
        # After a restart, only the changes would tell of a job that was put off.
        if self._follower.followed_us != stored_us and not self._last.unmarked:
            publishing.write_state(self._store, self._state_name, self._follower.followed_us)
        return self._last

    def review_with(self, reviewer: Reviewer) -> None:
        self._health.review_with(reviewer)

    def _listen(self, changes: pl.DataFrame, followed_us: int, now_us: int) -> None:
        if self._evidence is None and any(self._store.read_streams()["is_live"]):
            since_us = min(followed_us or now_us, now_us) - REMEMBERED_US
            changes = publishing.read_changes(self._store, since_us)
        self._hearing.take(changes, now_us)

    def _refreshed(self, changes: pl.DataFrame, state: dict[str, str]) -> Evidence:
        store, evidence = self._store, self._evidence or Evidence()
        evidence.set_streams(store.read_streams())
        if self._evidence is None:
            self._reader.read_all_steps(evidence)
        else:
            self._reader.read_new_steps(evidence, changes)
        defaults = Options.from_json(state.get(DEFAULTS_STATE, "{}"))
        self._read_records(evidence, self._shelf.take_in(changes, evidence, state, defaults))
        evidence.places = store.read_places()
        self._evidence = evidence
        return evidence

    def _read_records(self, evidence: Evidence, names: Mapping[Table, set[str]]) -> None:
        self._reader.read_records(evidence, names)
        self._shelf.note_read()

    def _grouped(
        self,
        evidence: Evidence,
        pieces: Sequence[Piece],
        changes: pl.DataFrame,
        present: Present | None,
    ) -> list[Job]:
        """All but the shelved jobs that nothing bears on."""
        book = self._health.book
        while True:
            jobs, self._set_aside = assemble_what_can_be(evidence, pieces, present, self._set_aside)
            with self._guarding_health():
                book.shelved_spans = self._shelf.spans_us()
                book.attach(jobs, evidence.streams, evidence.places)
            if not (names := self._shelf.claimed(evidence, jobs, pieces, book, changes)):
                self._unassembled |= {one: repr(error) for one, error in self._set_aside.items()}
                return jobs
            self._read_records(evidence, dict.fromkeys((ALLOCATIONS, JOB_EVENTS), names))

    def _redo(
        self,
        evidence: Evidence,
        changes: pl.DataFrame,
        state: dict[str, str],
        now_us: int | None,
        pace: Pace,
    ) -> Pass:
        store, streams = self._store, evidence.streams
        present = None if now_us is None else _present(now_us, self._hearing, state)
        self._reader.read_in_turn(evidence, present, pace.deadline_s)
        sampled = {table: store.read_table(table) for table in (SPANS, GPU_DEVICES)}
        pieces = find_pieces(sampled[SPANS], sampled[GPU_DEVICES])
        # A stream that began since the streams were read waits for the next pass.
        pieces = [piece for piece in pieces if piece.stream in streams]
        telemetry = TelemetryReader(store, pieces, sampled)
        changes = with_files_samples(changes, sampled[SPANS], streams)
        with self._guarding_health():
            self._health.take_in(changes, streams, sampled)
        jobs = self._grouped(evidence, pieces, changes, present)
        unread = self._reader.turns.unread(jobs)
        jobs = [job for job in jobs if self._owns(job.job_id)]
        pointers = self._shelf.pointers(jobs)
        defaults = Options.from_json(state.get(DEFAULTS_STATE, "{}"))
        latest_run = publishing.latest_run(store)
        retention_ns = int(state.get(RETENTION_STATE, 0)) * _NS_PER_DAY
        expired_before = (
            (now_us * 1000 if now_us else latest_run) - retention_ns if retention_ns else 0
        )
        news = News(changes, self._shelf.rewritten)

        outcome, due = Pass(len(jobs)), []
        prices = PriceList(store.read_view(CONTRACTS))
        are_prices_new = state.get(self._prices_name, _NO_PRICES) != prices.digest
        restated = []
        any_running, unfinished = False, {*self._last.failed, *self._last.behind, *unread}
        for job in jobs:
            options = options_of(job, streams, defaults)
            any_running |= bool(present) and any(a.state == "RUNNING" for a in job.attempts)
            fingerprint = _fingerprint(job, options)
            if earlier := pointers.get(job.job_id):
                is_current = earlier.fingerprint == fingerprint and not news.touches(job)
                if earlier.fingerprint and (are_prices_new or earlier.fingerprint != fingerprint):
                    restated.append(Restatement(job, options.price, fingerprint))
                if is_current and job.job_id not in unfinished:
                    continue
                # Redoing it without the telemetry that has expired would only make it worse.
                if earlier.fingerprint and earlier.run < expired_before and telemetry.has_any(job):
                    continue
            run = earlier.run if earlier and earlier.fingerprint else 0
            is_kept_if_expired = bool(run) and not news.touches(job)
            expired_us = expired_before // 1000 * is_kept_if_expired
            due.append(Due(job, options, fingerprint, run, expired_us, job.job_id in unread))

        def publish(results: list[JobResult], fingerprints: dict[str, int]) -> None:
            if fingerprints:
                frames = billed(result_frames(results), prices)
                publishing.publish(store, frames, fingerprints, latest_run)

        self._summariser.begin(telemetry, streams, news, now_us)
        current = {job.job_id for job in jobs} | self._left_standing(evidence)
        retracted = {
            job_id: publishing.RETRACTED
            for job_id, pointer in pointers.items()
            if pointer.fingerprint and job_id not in current and self._owns(job_id)
        }
        redoing = Redoing(self._summariser, telemetry, streams, present, publish, outcome)
        redoing.redo(due, pace, retracted)
        settled = {*outcome.redone, *outcome.failed, *outcome.behind}
        restate(store, [r for r in restated if r.job.job_id not in settled], prices, latest_run)
        if are_prices_new:
            publishing.write_state(store, self._prices_name, prices.digest)
        unsettled = {*outcome.failed, *outcome.behind}
        self._shelf.close(evidence, jobs, pieces, self._health.book, unsettled, now_us)
        self._any_running = any_running or bool(outcome.behind)
        return outcome

    def _left_standing(self, evidence: Evidence) -> set[str]:
        """A job whose input was set aside keeps the results that it had."""
        if not (names := {name_of(one, evidence) for one in self._set_aside}):
            return names
        stored = self._store.frame("SELECT job_id, inputs FROM jobs").iter_rows()
        return names | {job_id for job_id, inputs in stored if not names.isdisjoint(inputs)}

    @contextmanager
    def _guarding_health(self) -> Iterator[None]:
        """A fault in the analysis of the nodes must not stop that of the jobs."""
        try:
            yield
        except StoreError:
            raise
        except Exception as error:
            log.debug("the analysis of the nodes failed", exc_info=True)
            self._unassembled["(the nodes' health)"] = repr(error)

    def _owns(self, job_id: str) -> bool:
        return zlib.crc32(job_id.encode()) % self._workers == self._index


def _fingerprint(job: Job, options: Options) -> int:
    """What grouping made of the job. It changes when a fact elsewhere moves something in or out."""
    attempts = [(a.start_us, a.end_us, a.state, len(a.steps), a.signs) for a in job.attempts]
    parts = (
        sorted(job.streams),
        sorted(job.aliases),
        sorted(job.gpus),
        [(f.fault_id, f.end_us, f.records, f.gpus, f.gpu_indices, f.evidence) for f in job.faults],
        attempts,
        placing.signature(job),
        options.to_json(),
    )
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) | 1
