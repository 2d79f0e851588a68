"""Tie the faults of a job's nodes to the attempts that they ended, and price them."""

from flopledger.analytics.assembly.model import Sign
from flopledger.analytics.findings import INDIRECT, Finding
from flopledger.analytics.health.ties import Tie, ties_of
from flopledger.analytics.stages.case import Case
from flopledger.core.frames import US_PER_HOUR
from flopledger.core.results import Cause, Entry, Party
from flopledger.core.xids import Blame

_PARTIES = {
    Blame.HARDWARE: Party.PROVIDER,
    Blame.APPLICATION: Party.USER,
    Blame.UNKNOWN: Party.UNKNOWN,
}
_BY_TIME_ALONE = (
    "No input says that the job ran on that node: only the time and the folder link them."
)


def tie_faults(case: Case) -> None:
    if not case.job.faults:
        return
    survived, fatal = {}, set()
    for number, attempt in enumerate(case.attempts, 1):
        for tie in ties_of(case.job, attempt):
            fault = tie.fault
            if not tie.has_stopped_it:
                survived[fault.fault_id] = fault
                continue
            fatal.add(fault.fault_id)
            case.findings.append(_fatal_finding(case, tie, number))
            cause = Cause.XID if fault.code else Cause.HARDWARE_ERROR
            summary, party = fault.summary(case.job.places), _PARTIES[fault.meaning.blame]
            attempt.signs.append(Sign(cause, fault.start_us, summary, party))
    case.findings += [f.finding(case.job.places) for key, f in survived.items() if key not in fatal]


def _fatal_finding(case: Case, tie: Tie, number: int) -> Finding:
    finding = tie.fault.finding(case.job.places)
    is_running = case.attempts[number - 1].state == "RUNNING"
    finding.attempt = number
    finding.summary += f" It {'has stalled' if is_running else 'ended'} attempt {number}."
    finding.evidence[1:1] = filter(None, [tie.reason, None if tie.is_placed else _BY_TIME_ALONE])
    if not tie.is_placed:
        finding.confidence = min(finding.confidence, INDIRECT)
    return finding


def price_faults(case: Case) -> None:
    """The wait for its end, the steps thrown away, and the next attempt's start."""
    for finding in case.findings:
        if finding.kind != "gpu_fault" or finding.attempt is None or not case.result.ledger:
            continue
        ended, *later = case.booked[finding.attempt - 1 : finding.attempt + 1]
        lost_us = ended.gpu_us.get(Entry.STALL, 0) + ended.gpu_us.get(Entry.LOST_WORK, 0)
        if ended.attempt.steps.is_empty():
            after_us = max((ended.attempt.end_us or 0) - (finding.start_us or 0), 0)
            lost_us = max(lost_us, min(after_us, ended.attempt.duration_us or 0) * ended.gpus)
            finding.evidence.append("With no steps, its cost leaves out the work not yet saved.")
        for entry in (Entry.STARTUP, Entry.RESTORE):
            lost_us += sum(one.gpu_us.get(entry, 0) for one in later)
        finding.cost_gpu_hours = lost_us / US_PER_HOUR
        if ended.attempt.state == "RUNNING":
            finding.lost_gpu_hours_per_hour = ended.gpus
        _take_over_hangs(case, finding.attempt)


def _take_over_hangs(case: Case, number: int) -> None:
    """The fault's price holds the last stall of the attempt, so its hang has none of its own."""
    attempt = case.attempts[number - 1]
    last_step_us = 0 if attempt.steps.is_empty() else attempt.steps["start_us"][-1]
    for hang in case.findings:
        if hang.kind != "hang" or not hang.cost_gpu_hours:
            continue
        is_inside = attempt.overlap_us(hang.start_us, hang.start_us) >= 0
        if is_inside and (hang.end_us is None or hang.end_us > (last_step_us or 0)):
            hang.evidence.append(
                f"Its {hang.cost_gpu_hours:,.2f} GPU-hours are in the price of the GPU fault "
                f"that stopped attempt {number}."
            )
            hang.attempt, hang.cost_gpu_hours = number, None
