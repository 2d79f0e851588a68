"""Add the findings that come of a job's ledger and steps."""

from flopledger.analytics.advice.checkpoints import checkpoint_interval
from flopledger.analytics.advice.data_stall import data_stall
from flopledger.analytics.advice.divergence import diverged
from flopledger.analytics.advice.idle_gpus import idle_gpus
from flopledger.analytics.advice.slowdown import slowdowns
from flopledger.analytics.advice.telemetry_gap import telemetry_gap
from flopledger.analytics.findings import Finding
from flopledger.analytics.stages.case import Case


def advise(case: Case) -> None:
    if case.booked:
        case.findings += filter(None, [idle_gpus(case), telemetry_gap(case)])
    if case.booked and case.runs:
        case.findings += filter(None, [checkpoint_interval(case)])
        case.findings += slowdowns(case)
        if finding := data_stall(case):
            _replace_inferred(case, finding)
    case.findings += filter(None, [diverged(case)])


def _replace_inferred(case: Case, measured: Finding) -> None:
    """Collectives can show the same waits. The trainer's own record of them stands for both."""
    same = [finding for finding in case.findings if finding.kind == measured.kind]
    measured.evidence += [line for finding in same for line in finding.evidence[:1]]
    case.findings[:] = [*(f for f in case.findings if f.kind != measured.kind), measured]
