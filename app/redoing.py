"""Analyse the jobs that a pass has found due. Those that may have stopped go first."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from flopledger.analytics.assembly.model import Job, Stream
from flopledger.analytics.assembly.running import Present
from flopledger.analytics.job_telemetry import Summaries
from flopledger.analytics.pipeline import result_of
from flopledger.analytics.stages.case import JobResult
from flopledger.app.summariser import Summariser
from flopledger.app.telemetry_reader import TelemetryReader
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


THOROUGH = Pace()


class Due(NamedTuple):
    job: Job
    options: Options
    fingerprint: int
    earlier_run: int
    """0 for a job with no results."""
    expired_before_us: int
    """If it ended before this and some of its telemetry is gone, its results stand."""


@dataclass
class Pass:
    jobs: int = 0
    redone: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    """By job, why its analysis failed. Its earlier results stand."""
    behind: set[str] = field(default_factory=set)
    """Jobs whose results do not yet hold all their facts."""
    put_off: set[str] = field(default_factory=set)
    """Those of them whose stored results do not say so."""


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
        for one in due:
            self.summariser.note(one.job)
        for one in due if pace.deadline_s else ():
            self.summariser.start(one.job, one.fingerprint, is_thorough=False)
        ready_s = pace.deadline_s and time.monotonic() + _GRACE_S
        urgent = sum(is_urgent.values())
        for one in due[:urgent]:
            self._redo(one, ready_s, is_urgent=True)
        if due[urgent:] and any(result.job["stalled_since"] for result in self._results):
            self._flush({})
            pace.on_stall()
        # However long the rest of the pass has taken, the jobs get some time.
        until_s = pace.deadline_s and max(pace.deadline_s, time.monotonic() + 2 * _GRACE_S)
        for one in due[urgent:]:
            if until_s and time.monotonic() > until_s:
                self._put_off(one.job)
            else:
                self._redo(one, ready_s, is_urgent=False)
        self._flush(retracted)

    def _flush(self, retracted: Mapping[str, int]) -> None:
        self.publish(self._results, {**self._fingerprints, **retracted})
        self.outcome.redone += self._fingerprints
        self._results, self._fingerprints = [], {}

    def _put_off(self, job: Job) -> None:
        self.outcome.behind.add(job.job_id)
        self.outcome.put_off.add(job.job_id)

    def _redo(self, due: Due, ready_s: float | None, *, is_urgent: bool) -> None:
        job = due.job
        try:
            summaries, is_current, is_blank = self.summariser.answer(job, due.fingerprint, ready_s)
            # Results with no telemetry must not replace those with it, unless the job has stopped.
            if is_blank and not (is_urgent or (self._is_running(job) and not due.earlier_run)):
                self._put_off(job)
                return
            frames = self.reader.read(job, summaries)
            if not is_blank and self._has_expired(due, summaries, frames):
                return
            result = result_of(job, frames, self.streams, due.options, self.present, summaries)
        except StoreError:
            raise
        except Exception as error:
            log.debug("the analysis of %r failed", job.job_id, exc_info=True)
            self.outcome.failed[job.job_id] = repr(error)
            return
        if (
            is_blank
            and due.earlier_run
            and self._is_running(job)
            and not result.job["stalled_since"]
        ):
            self._put_off(job)
            return
        if not is_current:
            self.outcome.behind.add(job.job_id)
        self._results.append(result)
        self._fingerprints[job.job_id] = due.fingerprint ^ (0 if is_current else _UNFINISHED)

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
