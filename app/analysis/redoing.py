"""Analyse the jobs that a pass has found due. Those that may have stopped go first."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from flopledger.analytics.assembly.model import Job, Stream
from flopledger.analytics.assembly.running import Present
from flopledger.analytics.job_telemetry import Summaries
from flopledger.analytics.pipeline import result_of
from flopledger.analytics.stages.case import JobResult
from flopledger.app.analysis.summariser import Answer, Summariser
from flopledger.app.analysis.telemetry_reader import TelemetryReader
from flopledger.core.errors import StoreError
from flopledger.core.facts import RECORDER_GROUPS
from flopledger.core.frames import US_PER_S, Frames
from flopledger.core.options import Options
from flopledger.core.traces import NCCL_LINES, TRACE_EVENTS

# Small jobs' summaries are ready within this, and need not wait for the next pass.
_GRACE_S = 1
_JUST_ENDED_US = 300 * US_PER_S
# Fingerprints are odd. One with this bit turned matches no job, which is therefore redone.
_UNFINISHED = 2

log = logging.getLogger(__name__)


class Pace(NamedTuple):
    deadline_s: float | None = None
    """On the monotonic clock. With none, the pass waits for all its summaries."""
    on_stall: Callable[[], None] = lambda: None
    is_awaited: bool = False
    """Then it waits for the summaries until the deadline, and leaves out no open window."""


THOROUGH = Pace()


class Due(NamedTuple):
    job: Job
    options: Options
    fingerprint: int
    earlier_run: int
    """0 for a job with no results."""
    expired_before_us: int
    """If it ended before this and some of its telemetry is gone, its results stand."""
    is_unread: bool
    """Its latest steps wait for their turn to be read."""


@dataclass
class Pass:
    jobs: int = 0
    redone: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    """By job, why its analysis failed. Its earlier results stand."""
    behind: dict[str, int] = field(default_factory=dict)
    """Jobs whose results lack some facts, each with a pass's time up to which none is lacking."""
    unmarked: set[str] = field(default_factory=set)
    """Those of them in which a new analyst would find nothing to redo."""


@dataclass
class Redoing:
    """One pass's. `publish` stores results under their jobs' fingerprints."""

    summariser: Summariser
    reader: TelemetryReader
    streams: Mapping[int, Stream]
    present: Present | None
    publish: Callable[[list[JobResult], dict[str, int]], None]
    outcome: Pass
    _results: list[JobResult] = field(default_factory=list)
    _fingerprints: dict[str, int] = field(default_factory=dict)

    def redo(self, due: Sequence[Due], pace: Pace, retracted: Mapping[str, int]) -> None:
        """The `retracted` jobs go in the same step as the last results come."""
        is_urgent = {one.job.job_id: self._may_have_stopped(one.job) for one in due}
        due = sorted(due, key=lambda one: (not is_urgent[one.job.job_id], one.earlier_run))
        due = [one for one in due if self._begin(one, pace)]
        ready_s = pace.deadline_s and time.monotonic() + _GRACE_S
        urgent = sum(is_urgent[one.job.job_id] for one in due)
        for one in due[:urgent]:
            self._redo(one, ready_s, is_urgent=True)
        if due[urgent:] and any(result.job["stalled_since"] for result in self._results):
            self._flush({})
            pace.on_stall()
        # However long the rest of the pass has taken, the jobs get some time.
        until_s = pace.deadline_s and max(pace.deadline_s, time.monotonic() + 2 * _GRACE_S)
        patient_s = until_s - _GRACE_S if until_s and pace.is_awaited else None
        for one in due[urgent:]:
            if until_s and time.monotonic() > until_s:
                self._put_off(one.job)
            else:
                self._redo(one, patient_s or ready_s, is_urgent=False)
        self._flush(retracted)

    def _begin(self, due: Due, pace: Pace) -> bool:
        """Set its summaries going, and say whether this pass can analyse it."""
        with self._guarding(due.job):
            self.summariser.note(due.job)
            if pace.deadline_s:
                self.summariser.start(due.job, due.fingerprint, is_thorough=pace.is_awaited)
        if due.is_unread:
            self._put_off(due.job)
        return not due.is_unread and due.job.job_id not in self.outcome.failed

    @contextmanager
    def _guarding(self, job: Job) -> Iterator[None]:
        try:
            yield
        except StoreError:
            raise
        except Exception as error:
            self._fail(job, error)

    def _fail(self, job: Job, error: BaseException) -> None:
        log.debug("the analysis of %r failed", job.job_id, exc_info=error)
        self.outcome.failed[job.job_id] = repr(error)

    def _flush(self, retracted: Mapping[str, int]) -> None:
        self.publish(self._results, {**self._fingerprints, **retracted})
        self.outcome.redone += self._fingerprints
        self._results, self._fingerprints = [], {}

    def _put_off(self, job: Job) -> None:
        self.outcome.behind[job.job_id] = 0
        if not self._is_running(job):
            self.outcome.unmarked.add(job.job_id)

    def _redo(self, due: Due, ready_s: float | None, *, is_urgent: bool) -> None:
        with self._guarding(due.job):
            answer = self.summariser.answer(due.job, due.fingerprint, ready_s)
            # The job goes on with the summaries that it had, so that a stall is still seen.
            if answer.error:
                self._fail(due.job, answer.error)
            self._analyse(due, answer, is_urgent=is_urgent)

    def _analyse(self, due: Due, answer: Answer, *, is_urgent: bool) -> None:
        job, summaries, is_running = due.job, answer.summaries, self._is_running(due.job)
        # Results with no telemetry must not replace those with it, unless the job has stopped.
        if answer.is_blank and not (is_urgent or (is_running and not due.earlier_run)):
            self._put_off(job)
            return
        frames = self.reader.read(job, summaries)
        if not answer.is_blank and self._has_expired(due, summaries, frames):
            return
        result = result_of(job, frames, self.streams, due.options, self.present, summaries)
        if answer.is_blank and due.earlier_run and is_running and not result.job["stalled_since"]:
            self._put_off(job)
            return
        if not answer.is_current:
            self.outcome.behind[job.job_id] = answer.whole_us
        self._results.append(result)
        self._fingerprints[job.job_id] = due.fingerprint ^ (0 if answer.is_current else _UNFINISHED)

    def _is_running(self, job: Job) -> bool:
        return bool(self.present and job.attempts) and job.attempts[-1].state == "RUNNING"

    def _may_have_stopped(self, job: Job) -> bool:
        if not (self.present and job.attempts):
            return False
        attempt, now_us = job.attempts[-1], self.present.now_us
        if not self._is_running(job):
            return attempt.has_failed and now_us - (attempt.end_us or 0) < _JUST_ENDED_US
        traced_us = (piece.end_us or 0 for piece in self.reader.traces(job))
        stepped_us = attempt.steps["end_us"][-1] if len(attempt.steps) else None
        progress_us = stepped_us or max(traced_us, default=0)
        is_watched = bool(progress_us) or attempt.is_watched
        return is_watched and now_us - progress_us > self.present.patience.min_s * US_PER_S

    def _has_expired(self, due: Due, summaries: Summaries, frames: Frames) -> bool:
        """A job that was redone since it ended has a recent run, though its telemetry is gone."""
        job, before_us = due.job, due.expired_before_us
        if before_us <= 0 or any((a.end_us or 0) >= before_us for a in job.attempts):
            return False
        tables = (t for t in (RECORDER_GROUPS, TRACE_EVENTS, NCCL_LINES) if t in frames)
        return (
            bool(job.gpus and not summaries.series)
            or bool(self.reader.traces(job) and not summaries.collectives)
            or any(frames[table].is_empty() for table in tables)
        )
