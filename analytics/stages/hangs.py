"""Find the hangs in a job's dumps, traces and logs, name their machines, and price them."""

import polars as pl

from flopledger.analytics.assembly.model import Attempt
from flopledger.analytics.stages.case import US_PER_HOUR, Case
from flopledger.analytics.stragglers.waits import Hang
from flopledger.core.frames import US_PER_S
from flopledger.core.remedies import take_out

_SAME_LAUNCH_US = 60 * US_PER_S


def find_hangs(case: Case) -> None:
    for hang in case.telemetry.recorded.hangs():
        _name_hosts(case, hang)
        case.findings.append(hang)


def _name_hosts(case: Case, hang: Hang) -> None:
    """Dumps name no host, but other records of the same launch do."""
    start_us, names = hang.start_us or 0, hang.hosts
    for launch in [] if names else case.telemetry.launches:
        if launch.span_us and launch.span_us[0] <= start_us < launch.span_us[1] + _SAME_LAUNCH_US:
            processes = [p for p, rank in launch.global_ranks().items() if rank in hang.ranks]
            own = launch.collectives.filter(pl.col("process").is_in(processes))
            names = sorted(set(own["host"]) - {""})
    places = [case.job.places.locate(name, hang.start_us) for name in names]
    hang.hosts = sorted({place.host for place in places})
    if hang.is_the_programs:
        hang.hosts = []
    elif places:
        hang.evidence += case.telemetry.port_evidence(hang.hosts, start_us, hang.end_us or start_us)
        hang.action += f" If they show a fault: {take_out(places, 'a job hung on it')}"


def _attempt_at(case: Case, time_us: int) -> Attempt | None:
    return next((a for a in case.attempts if a.overlap_us(time_us, time_us) >= 0), None)


def price_hangs(case: Case) -> None:
    """From the first unfinished operation to the end of the attempt, or else of the evidence."""
    for finding in case.findings:
        if finding.kind != "hang" or not (start_us := finding.start_us):
            continue
        attempt = _attempt_at(case, start_us)
        if attempt and (attempt.has_failed or attempt.is_stalled):
            finding.end_us = attempt.end_us
        gpus = next((one.gpus for one in case.booked if one.attempt is attempt), case.gpus)
        if gpus and case.gpus and (finding.end_us or 0) > start_us:
            finding.cost_gpu_hours = ((finding.end_us or 0) - start_us) * gpus / US_PER_HOUR
