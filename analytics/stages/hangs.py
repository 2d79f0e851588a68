"""Find the hangs in a job's dumps, traces and logs, name their machines, and price them."""

import polars as pl

from flopledger.analytics.assembly.model import Attempt
from flopledger.analytics.segments.summary import JudgedLaunch
from flopledger.analytics.stages.case import Case
from flopledger.analytics.traces.silence import silent_hang
from flopledger.analytics.traces.waits import Hang
from flopledger.core.frames import US_PER_HOUR, US_PER_S
from flopledger.core.remedies import take_out
from flopledger.core.results import Cause
from flopledger.core.xids import Severity

_SAME_LAUNCH_US = 60 * US_PER_S
_SAME_FAULT_US = 300 * US_PER_S


def find_hangs(case: Case) -> None:
    hangs = case.telemetry.recorded.hangs(case.gpus)
    stopped = [
        a for a in case.attempts if a.has_failed or a.is_stalled or a is not case.attempts[-1]
    ]
    _date(case, hangs, stopped or case.attempts[-1:])
    for attempt in stopped:
        homes = [_attempt_at(case, hang.start_us) for hang in hangs]
        if not any(home is attempt or home is None for home in homes):
            hangs += _silences(case, attempt)
    for hang in hangs:
        _name_hosts(case, hang)
        case.findings.append(hang)


def _date(case: Case, hangs: list[Hang], stopped: list[Attempt]) -> None:
    """The watchdog's lines have no year. Their hang began when its attempt's steps ended."""
    undated = [hang for hang in hangs if hang.start_us is None and hang.waited_us]
    taken = [_attempt_at(case, hang.start_us) for hang in hangs]
    free = [a for a in stopped if a.is_dated and not any(a is other for other in taken)]
    if len(free) > len(undated):
        free = [a for a in free if any(sign.cause == Cause.WATCHDOG for sign in a.signs)]
    if len(free) != len(undated):
        return
    for hang, attempt in zip(undated, free, strict=True):
        if attempt.start_us and attempt.end_us:
            began_us = attempt.steps["end_us"][-1] if len(attempt.steps) else None
            waited_us = hang.waited_us or 0
            hang.start_us = began_us or max(attempt.end_us - waited_us, attempt.start_us)
            hang.end_us = hang.start_us + waited_us


def _silences(case: Case, attempt: Attempt) -> list[Hang]:
    sampling = case.telemetry.sampling
    own = [
        launch
        for launch in case.telemetry.launches
        if isinstance(launch, JudgedLaunch) and not launch.is_by_rank
        if launch.span_us and attempt.overlap_us(*launch.span_us) > 0
    ]
    hang = silent_hang(attempt, own[-1], sampling.period_us if sampling else 0) if own else None
    return [hang] if hang else []


def _name_hosts(case: Case, hang: Hang) -> None:
    """Dumps name no host, but other records of the same launch do."""
    start_us, names, logs = hang.start_us or 0, hang.hosts, case.telemetry.recorded.logs
    for launch in [] if names else case.telemetry.launches:
        if launch.span_us and launch.span_us[0] <= start_us < launch.span_us[1] + _SAME_LAUNCH_US:
            processes = [p for p, rank in launch.global_ranks().items() if rank in hang.ranks]
            own = launch.collectives.filter(pl.col("process").is_in(processes))
            names = sorted(set(own["host"]) - {""})
    names = names or (logs.hosts_of(hang.ranks) if logs else [])
    places = (
        [] if hang.is_the_programs else [case.job.places.locate(n, hang.start_us) for n in names]
    )
    hang.hosts = sorted({place.host for place in places})
    if places:
        during_us = start_us - _SAME_FAULT_US, hang.end_us or start_us
        hang.evidence += case.telemetry.port_evidence(hang.hosts, *during_us)
        remedy = take_out(places, "a job hung on it")
        hang.action += f" If they show a fault: {remedy[:1].lower()}{remedy[1:]}"


def _attempt_at(case: Case, time_us: int | None) -> Attempt | None:
    return next((a for a in case.attempts if a.overlap_us(time_us, time_us) >= 0), None)


def price_hangs(case: Case) -> None:
    """From the first unfinished operation to the end of the attempt, or else of the evidence."""
    for hang in case.findings:
        if not isinstance(hang, Hang):
            continue
        attempt = _attempt_at(case, hang.start_us)
        if attempt and (attempt.has_failed or attempt.is_stalled):
            # A log can end at its last step, though the watchdog says how long the job went on.
            hang.end_us = max(attempt.end_us or 0, (hang.waited_us and hang.end_us) or 0)
        lasted_us = hang.end_us - hang.start_us if hang.start_us and hang.end_us else hang.waited_us
        gpus = next((one.gpus for one in case.booked if one.attempt is attempt), case.gpus)
        if gpus and case.gpus and lasted_us and lasted_us > 0:
            hang.cost_gpu_hours = lasted_us * gpus / US_PER_HOUR
        hang.evidence += _faults_at(hang, case)


def _faults_at(hang: Hang, case: Case) -> list[str]:
    """A GPU that dies inside a collective leaves its whole group looking alike."""
    nodes = {
        fault.node
        for fault in case.job.faults
        if fault.meaning.severity is Severity.CRITICAL and fault.start_us and hang.start_us
        if abs(fault.start_us - hang.start_us) < _SAME_FAULT_US and not hang.ranks
    }
    return [
        f"A critical GPU fault on {node} came at the same time, and is the likely cause."
        for node in sorted(nodes)
    ]
