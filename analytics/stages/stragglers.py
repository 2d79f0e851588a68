"""Find the stragglers in a job's traces, and the delays that the ledger books for them."""

from dataclasses import replace
from statistics import median

import numpy as np

from flopledger.analytics.findings import Finding
from flopledger.analytics.ledger.bookkeeper import Delay
from flopledger.analytics.sdk.telemetry import name_gpus
from flopledger.analytics.segments.judged import Blame, Judged, judged
from flopledger.analytics.segments.summary import JudgedLaunch, judge, pauses_of
from flopledger.analytics.stages.case import Case
from flopledger.analytics.stragglers.attribution import attribute_ops
from flopledger.analytics.stragglers.restarts import Verdicts, follow_faults, weigh_restart
from flopledger.analytics.stragglers.slow_rank import BLURRED, NOBODY
from flopledger.analytics.stragglers.witnesses import add_gpu_evidence
from flopledger.core.frames import US_PER_S
from flopledger.core.results import STRAGGLER_KINDS, Entry, Party

# Imbalance is the workload's own, so it lowers MFU and has no entry.
_ENTRIES = dict.fromkeys(STRAGGLER_KINDS, Entry.STRAGGLER) | {"data_stall": Entry.DATA_WAIT}
_CURED_BY_A_RESTART = ("slow_rank", "drift", "slow_link")
_STILL_THERE_STEPS = 3


def find_stragglers(case: Case) -> None:
    places, pauses_us = case.job.places, pauses_of(case.job)
    launches = [
        one.verdict if isinstance(one, JudgedLaunch) else judge(one, places, pauses_us)
        for one in case.telemetry.launches
    ]
    launches += [
        judged(attribute_ops(rows), rows["world_size"][0], places)
        for rows in case.telemetry.op_traces
    ]
    blames, verdicts, notes = [], [], []
    for number, launch in enumerate(launches, 1):
        own = [_corroborated(case, blame, launch.ranks) for blame in launch.blames]
        blames += own
        notes += launch.notes if launch.rank_work is not None or len(launches) == 1 else []
        if launch.rank_work is not None:
            case.result.rank_work.append(launch.rank_work.with_columns(launch=number))
            verdicts.append(Verdicts([blame.finding for blame in own], set(launch.hosts)))
    follow_faults(verdicts)
    case.findings += [blame.finding for blame in blames]
    case.delays += [delay for blame in blames for delay in _delays(blame)]
    notes = notes or [note for launch in launches for note in launch.notes]
    is_blamed = any(blame.names_culprits for blame in blames)
    case.notes += [note for note in notes if not (is_blamed and note in (NOBODY, BLURRED))]
    _add_figures(case, launches)


def _corroborated(case: Case, blame: Blame, ranks: int) -> Blame:
    """With a finding of its own, since the verdict serves later passes too."""
    finding = replace(blame.finding, evidence=list(blame.finding.evidence))
    if (case.gpus or 0) > ranks > 0:
        scale = (case.gpus or 0) / ranks
        finding.cost_gpu_hours = finding.cost_gpu_hours and finding.cost_gpu_hours * scale
        rate = finding.lost_gpu_hours_per_hour
        finding.lost_gpu_hours_per_hour = rate and rate * scale
    name_gpus(finding, case.telemetry.sdk, case.job.places)
    if finding.hosts and case.telemetry.series:
        add_gpu_evidence(finding, case.telemetry.series, case.job.places)
    if finding.kind == "slow_link" and finding.start_us and finding.end_us:
        hosts = finding.hosts or [
            case.job.places.host_of(host, finding.end_us) for host in blame.searched_hosts
        ]
        finding.evidence[1:1] = case.telemetry.port_evidence(
            hosts, finding.start_us, finding.end_us
        )
    return blame._replace(finding=finding)


def _delays(blame: Blame) -> list[Delay]:
    if not (entry := _ENTRIES.get(blame.finding.kind)):
        return []
    party = _party(blame) if entry == Entry.STRAGGLER else None
    return [delay._replace(entry=entry, charged_to=party) for delay in blame.delays]


def _party(blame: Blame) -> Party:
    if blame.finding.kind == "slow_link" or (blame.suspects_hardware and blame.finding.hosts):
        return Party.PROVIDER
    return Party.UNKNOWN if blame.names_processes else Party.USER


def _add_figures(case: Case, launches: list[Judged]) -> None:
    """`slowdown` is 1 where the steps could be judged and nothing was found."""
    needed_s = sum(launch.needed_s for launch in launches)
    if needed_s > 0 and all(launch.is_priced for launch in launches):
        case.row["slowdown"] = sum(launch.took_s for launch in launches) / needed_s
    steps_s = [launch.step_s for launch in launches if len(launch.step_s)]
    if steps_s and all(attempt.steps.is_empty() for attempt in case.attempts):
        case.row.setdefault("steps", sum(launch.steps for launch in launches))
        case.row.setdefault("median_step_s", float(np.median(np.concatenate(steps_s))))


def weigh_restarts(case: Case) -> None:
    """For faults that still last. The job's own start-ups say what a restart would cost."""
    if not case.booked or not (lasting := [f for f in case.findings if _still_lasts(case, f)]):
        return
    startups_s = [
        (one.gpu_us[Entry.STARTUP] + one.gpu_us[Entry.RESTORE]) / one.gpus / US_PER_S
        for one in case.booked
        if one.gpus and one.gpu_us[Entry.STARTUP]
    ]
    latest = case.attempts[-1]
    saved_us = max((p.end_us for p in latest.phases if p.entry == Entry.CHECKPOINT), default=None)
    is_running = not latest.has_ended and latest.state in (None, "RUNNING")
    for finding in lasting:
        if not startups_s:
            finding.evidence.append(
                "Whether a restart would pay is unknown without the job's start-up time: add the "
                "scheduler's record and the trainer's log."
            )
            continue
        unsaved_s = ((latest.end_us or 0) - (saved_us or latest.end_us or 0)) / US_PER_S
        redone_s = max(unsaved_s, 0) / (finding.slowdown or 1)
        remaining_s = case.row.get("remaining_s") if is_running else None
        restart_s = median(startups_s) + redone_s
        weigh_restart(finding, restart_s, remaining_s, has_saved=saved_us is not None)
        finding.restart_pays = finding.restart_pays if is_running else None


def _still_lasts(case: Case, finding: Finding) -> bool:
    if finding.kind not in _CURED_BY_A_RESTART or not finding.hosts or not finding.end_us:
        return False
    last_us = max((one.span_us[1] for one in case.telemetry.launches if one.span_us), default=0)
    slack_us = _STILL_THERE_STEPS * (case.row.get("median_step_s") or 0) * US_PER_S
    return finding.end_us >= max(last_us - slack_us, case.attempts[-1].start_us or 0)
