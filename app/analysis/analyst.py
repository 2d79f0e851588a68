"""Keep the stored results up to date, redoing only the jobs that something has touched."""

import logging
import time
import zlib
from collections.abc import Iterator

import polars as pl

from flopledger.analytics.assembly.evidence import Evidence
from flopledger.analytics.assembly.model import Job
from flopledger.analytics.assembly.running import Present
from flopledger.analytics.assembly.telemetry import find_pieces
from flopledger.analytics.cost.billing import billed
from flopledger.analytics.cost.prices import PriceList
from flopledger.analytics.job_telemetry import Summaries
from flopledger.analytics.pipeline import NO_OPTIONS, analyse, result_frames
from flopledger.analytics.progress.hearing import REMEMBERED_US, Hearing
from flopledger.analytics.stages.case import JobResult
from flopledger.app.analysis.fleet_health import FleetHealth
from flopledger.app.analysis.grouper import Grouped, Grouper, Standing
from flopledger.app.analysis.news import News
from flopledger.app.analysis.redoing import THOROUGH, Due, Pace, Pass, Redoing
from flopledger.app.analysis.restating import Restatement, restate
from flopledger.app.analysis.reviewing import Reviewer
from flopledger.app.analysis.summariser import Summariser
from flopledger.app.analysis.telemetry_reader import TelemetryReader
from flopledger.core.facts import (
    CHANGES,
    CONTRACTS,
    GPU_DEVICES,
    SPANS,
    STREAMS,
)
from flopledger.core.frames import S_PER_DAY, Frames, with_epoch_us
from flopledger.core.options import Options
from flopledger.core.patience import Patience
from flopledger.core.places import Places
from flopledger.sql import inventory, publishing
from flopledger.sql.expiry import RETENTION_STATE
from flopledger.sql.following import Follower
from flopledger.sql.publishing import DEFAULTS_STATE, PATIENCE_STATE
from flopledger.sql.store import Store

_NO_PRICES = PriceList(CONTRACTS.empty()).digest
_NS_PER_DAY = S_PER_DAY * 10**9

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


def _is_running(job: Job) -> bool:
    return any(attempt.state == "RUNNING" for attempt in job.attempts)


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
        self._hearing = Hearing()
        self._health = FleetHealth(store, is_leader=index == 0)
        self._grouper = Grouper(store, self._health, has_shelf=workers == 1)
        self._last = Pass()
        self._priced: str | None = None
        """The prices of the last pass. The store is told once no job is waiting for them."""
        self._any_running = True

    def run_pass(self, now_us: int | None = None, pace: Pace = THOROUGH) -> Pass:
        """With `now_us`, live jobs that have not ended last until then."""
        outcome = self._pass(now_us, pace)
        while pace.deadline_s is None and self._grouper.waiting:
            earlier, outcome = outcome, self._pass(now_us, pace)
            outcome.redone += earlier.redone
        return outcome

    def _pass(self, now_us: int | None, pace: Pace) -> Pass:
        state = publishing.read_state(self._store)
        stored_us = int(state.get(self._state_name, 0))
        changes = self._follower.unseen(stored_us)
        if changes.is_empty() and not (self._any_running or self._grouper.waiting):
            self._publish_health()  # another worker may have published since
            return Pass(self._last.jobs)
        if now_us is not None:
            self._listen(changes, self._follower.followed_us, now_us)
        present = None if now_us is None else _present(now_us, self._hearing, state)
        # Read once: the shelf must give up its jobs in the very pass that restates the others.
        prices = PriceList(self._store.read_view(CONTRACTS))
        grouped = self._grouper.group(changes, state, prices, present, pace.deadline_s)
        self._last = outcome = self._redo(grouped, state, prices, present, pace)
        self._grouper.close(grouped.grouping, {*outcome.failed, *outcome.behind}, present)
        self._publish_health()
        outcome.failed |= self._grouper.take_failures()
        self._follower.acted_on(changes)
        if waiting := self._grouper.waiting:
            outcome.behind |= dict.fromkeys(waiting, 0)
            outcome.unmarked |= waiting
        # After a restart, only the changes would tell of a job that was put off.
        if self._follower.followed_us != stored_us and not self._last.unmarked:
            publishing.write_state(self._store, self._state_name, self._follower.followed_us)
        return self._last

    def review_with(self, reviewer: Reviewer) -> None:
        self._health.review_with(reviewer)

    def _listen(self, changes: pl.DataFrame, followed_us: int, now_us: int) -> None:
        if not self._grouper.has_begun and inventory.has_live_streams(self._store):
            since_us = min(followed_us or now_us, now_us) - REMEMBERED_US
            changes = publishing.read_changes(self._store, since_us)
        self._hearing.take(changes, now_us)

    def _publish_health(self) -> None:
        evidence = self._grouper.evidence
        with self._grouper.guarding_health():
            self._health.publish(evidence.streams, evidence.places)

    def _redo(
        self,
        grouped: Grouped,
        state: dict[str, str],
        prices: PriceList,
        present: Present | None,
        pace: Pace,
    ) -> Pass:
        store, streams = self._store, self._grouper.evidence.streams
        own = [one for one in grouped.standings if self._owns(one.job.job_id)]
        latest_run, now_us = publishing.latest_run(store), present.now_us if present else None
        retention_ns = int(state.get(RETENTION_STATE, 0)) * _NS_PER_DAY
        expired_before = (
            (now_us * 1000 if now_us else latest_run) - retention_ns if retention_ns else 0
        )
        are_prices_new = (self._priced or state.get(self._prices_name, _NO_PRICES)) != prices.digest

        def publish(results: list[JobResult], fingerprints: dict[str, int]) -> None:
            if fingerprints:
                frames = billed(result_frames(results), prices)
                publishing.publish(store, frames, fingerprints, latest_run)

        current = {one.job.job_id for one in own} | self._grouper.left_standing()
        retracted = {
            job_id: publishing.RETRACTED
            for job_id, pointer in grouped.pointers.items()
            if pointer.fingerprint and job_id not in current and self._owns(job_id)
        }
        outcome = Pass(len(own))
        self._summariser.begin(grouped.telemetry, streams, grouped.news, now_us)
        redoing = Redoing(self._summariser, grouped.telemetry, streams, present, publish, outcome)
        redoing.redo(list(self._due(own, grouped, expired_before)), pace, retracted)
        settled = {*outcome.redone, *outcome.failed, *outcome.behind}
        restated = [
            Restatement(job, options.price, fingerprint)
            for job, options, fingerprint, _, earlier in own
            if earlier and earlier.fingerprint and job.job_id not in settled
            if are_prices_new or earlier.fingerprint != fingerprint or job.job_id in grouped.overdue
        ]
        restate(store, restated, prices, latest_run)
        self._priced = prices.digest
        if state.get(self._prices_name, _NO_PRICES) != prices.digest and not self._grouper.waiting:
            publishing.write_state(store, self._prices_name, prices.digest)
        is_running = any(_is_running(one.job) for one in own)
        self._any_running = bool((present and is_running) or outcome.behind)
        return outcome

    def _due(self, own: list[Standing], grouped: Grouped, expired_before: int) -> Iterator[Due]:
        """Telemetry received before the run `expired_before` may be gone."""
        unread = self._grouper.turns.unread(grouped.grouping.jobs)
        unfinished = {*self._last.failed, *(self._last.behind.keys() - grouped.overdue), *unread}
        for standing in own:
            job, options, fingerprint, is_touched, earlier = standing
            if standing.is_current and job.job_id not in unfinished:
                continue
            run = earlier.run if earlier and earlier.fingerprint else 0
            # Redoing it without the telemetry that has expired would only make it worse.
            is_old = 0 < run < expired_before and not _is_running(job)
            if is_old and grouped.telemetry.has_any(job):
                continue
            expired_us = expired_before // 1000 if run and not is_touched else 0
            yield Due(job, options, fingerprint, run, expired_us, job.job_id in unread)

    def _owns(self, job_id: str) -> bool:
        return zlib.crc32(job_id.encode()) % self._workers == self._index
