"""Add what the SDK's ranks say beyond the timeline: their tokens, stalls and lateness."""

from flopledger.analytics.assembly.model import Attempt
from flopledger.analytics.sdk.blocks import add_other_ranks
from flopledger.analytics.sdk.lateness import lateness
from flopledger.analytics.sdk.launches import SdkLaunch
from flopledger.analytics.sdk.stalls import find_stall
from flopledger.analytics.sdk.timings import joined, judge_timings, pause_note
from flopledger.analytics.stages.case import Case


def add_ranks(case: Case) -> None:
    for one in case.telemetry.sdk:
        for attempt in _attempts_of(case, one.launch):
            add_other_ranks(attempt, one.blocks, one.rows, one.block_steps)


def find_stalls(case: Case) -> None:
    for one in case.telemetry.sdk:
        attempt = _attempts_of(case, one.launch)[-1]
        is_over = attempt.has_failed or attempt is not case.attempts[-1]
        if not (finding := find_stall(one.launch, case.job.places, has_failed=is_over)):
            continue
        # The dumps that PyTorch wrote as it gave up show the same hang, but no stack.
        twins = [
            other
            for other in case.findings
            if other.kind == "hang" and attempt.overlap_us(other.start_us, other.start_us) >= 0
        ]
        if finding.ranks or not any(twin.ranks for twin in twins):
            case.findings[:] = [f for f in case.findings if all(f is not twin for twin in twins)]
            case.findings.append(finding)
        attempt.is_stalled = True


def judge_ranks(case: Case) -> None:
    if not case.telemetry.sdk:
        return
    findings = []
    for one in case.telemetry.sdk:
        late = lateness(one.blocks, one.calls, one.block_steps)
        found = judge_timings(one.launch, late, case.job.places, case.gpus or one.launch.world_size)
        findings += found.findings
        case.delays += found.delays
    case.findings += joined(findings)
    if all(finding.kind != "pauses" for finding in findings):
        case.notes += filter(None, [pause_note([one.launch for one in case.telemetry.sdk])])


def _attempts_of(case: Case, launch: SdkLaunch) -> list[Attempt]:
    return [attempt for attempt in case.attempts if attempt.sdk and attempt.sdk.launch is launch]
