"""Whether a fault ended an attempt, or only happened during it."""

from typing import NamedTuple

import polars as pl

from flopledger.analytics.assembly.model import ORDERLY_STATES, Attempt, Authority, Job
from flopledger.analytics.health.book import AFTER_END_US
from flopledger.analytics.health.fault import Fault
from flopledger.core.frames import US_PER_S
from flopledger.core.hosts import short_host
from flopledger.core.xids import Blame, Severity

# The other ranks wait for their collective's timeout, which is 30 minutes with some launchers.
_HANG_US = 35 * 60 * US_PER_S
# A program that faults dies at once, and its launcher soon after.
_PROGRAM_EXIT_US = 11 * 60 * US_PER_S
_CLOCK_SKEW_US = 10 * US_PER_S
_SAMPLE_LAG_US = 60 * US_PER_S
_NOTICE_LAG_US = 120 * US_PER_S
_STOPPED_BY_OTHERS = (
    *("TIMEOUT", "DEADLINE", "CANCELLED", "CANCELED"),
    *("PREEMPTED", "REQUEUED", "RESIZING"),
)


class Tie(NamedTuple):
    fault: Fault
    has_stopped_it: bool
    is_placed: bool
    """The attempt is known to have held that node or GPU. If not, only time links them."""
    reason: str | None = None


def ties_of(job: Job, attempt: Attempt) -> list[Tie]:
    """At most one of them has stopped it: the gravest, and then the first."""
    if not attempt.is_dated or attempt.start_us is None or attempt.end_us is None:
        return []
    during: list[Tie] = []
    fatal: list[Tie] = []
    for fault in job.faults:
        is_placed = _holds(job, attempt, fault)
        if is_placed is False or not _reaches(fault, attempt):
            continue
        if reason := _stopped_it(fault, attempt):
            fatal.append(Tie(fault, True, bool(is_placed), reason))
        # What did not stop it concerns it only if it is sure to have been on its hardware.
        is_hardware = fault.meaning.blame is Blame.HARDWARE
        overlaps = any(attempt.overlap_us(*stretch) >= 0 for stretch in fault.stretches_us)
        if is_placed and is_hardware and overlaps:
            during.append(Tie(fault, False, True))
    severities = list(Severity)
    cause = max(
        fatal, key=lambda t: (t.is_placed, severities.index(t.fault.meaning.severity)), default=None
    )
    return [cause, *(t for t in during if t.fault is not cause.fault)] if cause else during


def _holds(job: Job, attempt: Attempt, fault: Fault) -> bool | None:
    """None when nothing says where one of the two was."""
    host = fault.host(job.places)
    if not (host and attempt.hosts):
        if not job.gpus.isdisjoint(fault.gpus):
            return True
        traced = {short_host(job.places.host_of(name)) for name in job.traced_hosts}
        if host and traced:
            return short_host(host) in traced
        return False if job.gpus and fault.gpu_indices else None
    if (name := short_host(host)) not in map(short_host, attempt.hosts):
        return False
    held = attempt.gpu_indices.get(name)
    if held and fault.gpu_indices and held.isdisjoint(fault.gpu_indices):
        # A lost GPU can take the driver, and so its neighbours, with it.
        return fault.meaning.severity is Severity.CRITICAL and attempt.state == "NODE_FAIL"
    return True


def _reaches(fault: Fault, attempt: Attempt) -> bool:
    """What began before it, or telemetry saw only just after, could be the job before's."""
    start_us, end_us = attempt.start_us or 0, (attempt.end_us or 0) + AFTER_END_US
    is_own = fault.is_logged and (fault.start_us or 0) >= start_us
    inside_us = start_us + (0 if is_own else _SAMPLE_LAG_US // 2)
    return any(first <= end_us and last >= inside_us for first, last in fault.stretches_us)


def _stopped_it(fault: Fault, attempt: Attempt) -> str | None:
    """The reason to think so."""
    if not fault.meaning.stops_work or attempt.state in ORDERLY_STATES:
        return None
    if attempt.state == "RUNNING" and not attempt.is_stalled:
        return None
    first_us, last_us, end_us = fault.start_us or 0, fault.end_us or 0, attempt.end_us or 0
    is_hardware = fault.meaning.blame is Blame.HARDWARE
    # An eviction can be the drain that answers a hardware fault.
    is_evicted = attempt.state == "EVICTED" and not is_hardware
    was_stopped = is_evicted or attempt.state in _STOPPED_BY_OTHERS
    gap_us = attempt.steps.select((pl.col("end_us") - pl.col("start_us")).max()).item() or 0
    lag_us = _NOTICE_LAG_US if is_hardware else _CLOCK_SKEW_US
    lag_us = max(lag_us, 0 if fault.is_logged else _SAMPLE_LAG_US)
    # A log ends with its last line, and the fault came in the steps that it never printed.
    is_cut_off = attempt.authority is Authority.EVIDENCE or not attempt.has_ended
    if first_us > end_us + min(lag_us + (gap_us if is_cut_off else 0), AFTER_END_US):
        return None
    if not attempt.steps.is_empty():
        progress_us = max([attempt.steps["end_us"][-1], *(p.end_us for p in attempt.phases)])
        if progress_us > last_us + _NOTICE_LAG_US:
            return None
        if first_us - progress_us <= 2 * gap_us + _NOTICE_LAG_US:
            if was_stopped and end_us - progress_us <= 2 * gap_us:
                return None  # it was stopped in full stride, and killing it set off the fault
            return f"Its last progress was {_apart(progress_us, first_us)} the fault."
    is_critical = fault.meaning.severity is Severity.CRITICAL
    if was_stopped and not (is_critical and first_us < end_us - lag_us):
        return None
    if attempt.state in ("PREEMPTED", "OUT_OF_MEMORY", "RUNNING") or not attempt.state:
        return None
    if end_us - last_us > (_HANG_US if is_hardware else _PROGRAM_EXIT_US):
        # No process outlives its GPU, however long the job then hung.
        is_lost = fault.kind == "off_bus" or fault.code == 79
        if not (is_lost and attempt.steps.is_empty() and attempt.state in ("FAILED", "NODE_FAIL")):
            return None
    return f"It ended as {attempt.state}, {_apart(end_us, first_us)} the fault."


def _apart(time_us: int, from_us: int) -> str:
    return (
        f"{abs(time_us - from_us) / US_PER_S:,.0f} s {'after' if time_us > from_us else 'before'}"
    )
