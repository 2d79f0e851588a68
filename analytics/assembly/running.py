"""Jobs that are still running: they last until now."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from flopledger.analytics.assembly.model import OPEN_STATES, Attempt, Authority, Job, Stream
from flopledger.analytics.progress.hearing import Hearing
from flopledger.core.frames import US_PER_HOUR, US_PER_S
from flopledger.core.patience import Patience

# With no scheduler to say that a job ended, a log that has been silent this long is over.
ABANDONED_AFTER_US = US_PER_HOUR
_END_SLACK_US = 30 * US_PER_S
_CLOCK_SLACK_US = 300 * US_PER_S


@dataclass(frozen=True)
class Present:
    """The explicit time that a live analysis is made as of."""

    now_us: int
    hearing: Hearing = field(default_factory=Hearing)
    patience: Patience = field(default_factory=Patience)


def last_until_now(job: Job, streams: Mapping[int, Stream], present: Present) -> None:
    if not job.attempts or not any(streams[stream].is_live for stream in job.streams):
        return
    latest = max(job.attempts, key=lambda attempt: attempt.start_us or 0)
    is_over = any(_has_ended_around(attempt, latest) for attempt in job.attempts)
    # Jobs that share a run can hold GPUs side by side, and their scheduler tells of each end.
    for attempt in job.attempts:
        would_tell_its_end = attempt.record and attempt.record.is_from_events
        if (attempt is latest and not is_over) or would_tell_its_end:
            _last_until_now(attempt, present)


def _has_ended_around(allocation: Attempt, own: Attempt) -> bool:
    """A trainer's own events need no end, once the scheduler has told of its allocation's."""
    if own.record or not (allocation.record and allocation.has_ended and allocation.end_us):
        return False
    is_inside = (own.end_us or 0) <= allocation.end_us + _END_SLACK_US
    return is_inside and allocation.overlap_us(own.start_us, own.end_us) > 0


def _last_until_now(attempt: Attempt, present: Present) -> None:
    if attempt.has_ended or attempt.state not in OPEN_STATES or not attempt.is_dated:
        return
    silence_us = present.now_us - (attempt.end_us or 0)
    if attempt.end_us is None or silence_us < -_CLOCK_SLACK_US:
        return
    if attempt.authority is not Authority.EVIDENCE or silence_us < ABANDONED_AFTER_US:
        attempt.end_us = max(attempt.end_us, present.now_us)
        attempt.state = "RUNNING"
