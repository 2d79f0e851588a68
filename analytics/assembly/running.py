"""Jobs that are still running: they last until now, and may have stalled."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import polars as pl

from flopledger.analytics.assembly.model import OPEN_STATES, Attempt, Authority, Job, Stream
from flopledger.core.frames import S_PER_HOUR, US_PER_S
from flopledger.core.hosts import short_host

# With no scheduler to say that a job ended, a log that has been silent this long is over.
ABANDONED_AFTER_US = S_PER_HOUR * US_PER_S
CURRENT_WITHIN_US = 90 * US_PER_S
_STALL_FLOOR_US = 120 * US_PER_S
_STALL_GAPS = 3
_CLOCK_SLACK_US = 300 * US_PER_S


@dataclass(frozen=True)
class Present:
    """The explicit time that a live analysis is made as of."""

    now_us: int
    heard_us: Mapping[str, int] = field(default_factory=dict)
    """By short host name, the time that its collector has got to."""


def last_until_now(job: Job, streams: Mapping[int, Stream], present: Present) -> None:
    if not job.attempts or not any(streams[stream].is_live for stream in job.streams):
        return
    latest = max(job.attempts, key=lambda attempt: attempt.start_us or 0)
    # Jobs that share a run can hold GPUs side by side, and their scheduler tells of each end.
    for attempt in job.attempts:
        if attempt is latest or (attempt.record and attempt.record[2]):
            _last_until_now(attempt, present)


def _last_until_now(attempt: Attempt, present: Present) -> None:
    if attempt.has_ended or attempt.state not in OPEN_STATES or not attempt.is_dated:
        return
    silence_us = present.now_us - (attempt.end_us or 0)
    if attempt.end_us is None or silence_us < -_CLOCK_SLACK_US:
        return
    if attempt.authority is not Authority.EVIDENCE or silence_us < ABANDONED_AFTER_US:
        attempt.end_us = max(attempt.end_us, present.now_us)
        attempt.state = "RUNNING"


def mark_stall(
    job: Job, streams: Mapping[int, Stream], last_collective_us: int | None, present: Present | None
) -> int | None:
    """Marks the last attempt if it has stalled, and says since when."""
    since_us = _stalled_since_us(job, streams, last_collective_us, present) if present else None
    if since_us is not None:
        job.attempts[-1].is_stalled = True
    return since_us


def _stalled_since_us(
    job: Job, streams: Mapping[int, Stream], last_collective_us: int | None, present: Present
) -> int | None:
    """Silence is a stall only while the collectors that would report progress are current."""
    attempt = job.attempts[-1] if job.attempts else None
    if attempt is None or attempt.state != "RUNNING" or attempt.has_ended:
        return None
    progress_us = max(_last_progress_us(attempt), last_collective_us or 0)
    if progress_us <= (attempt.start_us or 0):
        return None
    own = [streams[stream] for stream in job.streams]
    unsampled_us = max((s.sampling_us[1] for s in own if s.sampling_us), default=0)
    longest_us = attempt.steps.select((pl.col("end_us") - pl.col("start_us")).max()).item() or 0
    if present.now_us - progress_us < max(
        _STALL_FLOOR_US, _STALL_GAPS * longest_us, 2 * unsampled_us
    ):
        return None
    # GPU metrics tell of no progress, and a provider's come minutes late.
    hosts = [s.host for s in own if s.is_live and s.host and s.format != "gpu_metrics"]
    hosts = hosts or list(attempt.hosts)
    heard_us = [present.heard_us.get(short_host(host), 0) for host in hosts]
    return progress_us if heard_us and present.now_us - min(heard_us) < CURRENT_WITHIN_US else None


def _last_progress_us(attempt: Attempt) -> int:
    if attempt.steps.is_empty():
        return 0
    return max([attempt.steps["end_us"][-1] or 0, *(phase.end_us for phase in attempt.phases)])
