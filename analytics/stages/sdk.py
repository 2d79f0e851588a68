"""Add what the SDK's ranks say beyond the timeline: their tokens, stalls and lateness."""

from flopledger.analytics.assembly.model import Attempt
from flopledger.analytics.findings import Finding
from flopledger.analytics.sdk.blocks import add_other_ranks
from flopledger.analytics.sdk.lateness import lateness
from flopledger.analytics.sdk.launches import SdkLaunch
from flopledger.analytics.sdk.stalls import find_stall
from flopledger.analytics.sdk.timings import Timings, joined, judge_timings, pause_note
from flopledger.analytics.stages.case import Case
from flopledger.core.results import STRAGGLER_KINDS, Entry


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
            _withdraw(case, twins)
            case.findings.append(finding)
        attempt.is_stalled = True


def judge_ranks(case: Case) -> None:
    if not (sent := case.telemetry.sdk):
        return
    findings: list[Finding] = []
    stepping_us = delay_us = 0.0
    for one in sent:
        late = lateness(one.blocks, one.calls if one.is_plain else None, one.block_steps)
        found = judge_timings(one.launch, late, case.job.places, case.gpus or one.launch.world_size)
        _settle_with_collectives(case, one.launch, found)
        findings += found.findings
        case.delays += found.delays
        if found.could_tell or found.delays:
            stepping_us += found.stepping_us
            delay_us += sum(delay.delay_us for delay in found.delays)
    case.findings += joined(findings)
    if delay_us < stepping_us and not case.row.get("slowdown"):
        case.row["slowdown"] = stepping_us / (stepping_us - delay_us)
    if all(finding.kind != "pauses" for finding in findings):
        case.notes += filter(None, [pause_note([one.launch for one in sent])])


def _settle_with_collectives(case: Case, launch: SdkLaunch, found: Timings) -> None:
    """Collectives show that a rank is late, and its own timers can show why. Both are one loss."""
    first_us, last_us = launch.ranks["opened_us"][0], launch.last_heard_us

    def is_during(start_us: int | None, end_us: int | None) -> bool:
        return (start_us or 0) < last_us and first_us < (end_us or 0)

    inferred = [
        f for f in case.findings if f.kind in STRAGGLER_KINDS and is_during(f.start_us, f.end_us)
    ]
    explained = [f for f in inferred if f.ranks and found.explained_ranks.issuperset(f.ranks)]
    _withdraw(case, explained)
    is_theirs = len(explained) < len(inferred)
    if is_theirs:
        found.findings = [f for f in found.findings if f.kind not in STRAGGLER_KINDS]
        found.delays = []
    replaced = {Entry.STRAGGLER} if (explained or found.delays) and not is_theirs else set()
    replaced |= {Entry.DATA_WAIT} if launch.timeline["wait_us"].sum() else set()
    case.delays[:] = [
        d for d in case.delays if d.entry not in replaced or not is_during(d.start_us, d.end_us)
    ]


def _withdraw(case: Case, findings: list[Finding]) -> None:
    case.findings[:] = [f for f in case.findings if all(f is not other for other in findings)]


def _attempts_of(case: Case, launch: SdkLaunch) -> list[Attempt]:
    return [attempt for attempt in case.attempts if attempt.sdk and attempt.sdk.launch is launch]
