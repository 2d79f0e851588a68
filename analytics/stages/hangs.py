"""Find the hangs in a job's dumps, and price them."""

import polars as pl

from flopledger.analytics.findings import Finding
from flopledger.analytics.stages.case import US_PER_HOUR, Case
from flopledger.analytics.stragglers.hangs import find_hang
from flopledger.core.frames import US_PER_S


def find_hangs(case: Case) -> None:
    for dumps in case.telemetry.dump_sets:
        if finding := find_hang(dumps.groups, dumps.entries):
            case.findings.append(finding)
            _name_hosts(case, finding)
        else:
            case.notes.append("The Flight Recorder dumps show no unfinished operation.")


def _name_hosts(case: Case, finding: Finding) -> None:
    """Dumps name no host, but the Inspector's files of the same launch do."""
    for launch in case.telemetry.launches:
        if launch.span_us and launch.span_us[0] <= (finding.start_us or 0):
            processes = [p for p, rank in launch.global_ranks().items() if rank in finding.ranks]
            own = launch.collectives.filter(pl.col("process").is_in(processes))
            is_same_launch = (finding.start_us or 0) - launch.span_us[1] < 60 * US_PER_S
            finding.hosts = sorted(set(own["host"])) if is_same_launch else []


def price_hangs(case: Case) -> None:
    """From the first unfinished operation to the end of the attempt, if that is known."""
    for finding in case.findings:
        if finding.kind != "hang" or not (start_us := finding.start_us):
            continue
        attempt = next((a for a in case.attempts if a.overlap_us(start_us, start_us) >= 0), None)
        if attempt is None or not attempt.has_failed or not attempt.end_us:
            continue
        gpus = next((one.gpus for one in case.booked if one.attempt is attempt), None)
        finding.end_us = attempt.end_us
        if gpus and case.gpus:
            finding.cost_gpu_hours = (attempt.end_us - start_us) * gpus / US_PER_HOUR
