"""Find the stragglers in a job's traces, and the delays that the ledger books for them."""

from statistics import median

import polars as pl

from flopledger.analytics.findings import Finding
from flopledger.analytics.ledger import Delay
from flopledger.analytics.sdk.telemetry import name_gpus
from flopledger.analytics.stages.case import Case
from flopledger.analytics.stragglers.attribution import Attribution, attribute_launch, attribute_ops
from flopledger.analytics.stragglers.heat import rank_work
from flopledger.analytics.stragglers.restarts import Verdicts, follow_faults, weigh_restart
from flopledger.analytics.stragglers.slow_rank import BLURRED, NOBODY
from flopledger.analytics.stragglers.witnesses import add_gpu_evidence
from flopledger.analytics.stragglers.wording import Priced, findings_of
from flopledger.core.frames import US_PER_S
from flopledger.core.places import LEVELS
from flopledger.core.results import Entry, Party

# Imbalance is the workload's own, so it lowers MFU and has no entry.
_ENTRIES = dict.fromkeys(("slow_rank", "drift", "pauses", "slow_link"), Entry.STRAGGLER) | {
    "data_stall": Entry.DATA_WAIT
}
_CURED_BY_A_RESTART = ("slow_rank", "drift", "slow_link")
_STILL_THERE_STEPS = 3


def find_stragglers(case: Case) -> None:
    places = case.job.places
    pauses_us = [
        (phase.start_us, phase.end_us)
        for attempt in case.attempts
        for phase in attempt.phases
        if phase.entry in (Entry.CHECKPOINT, Entry.EVAL) and attempt.is_dated
    ]
    judged = [
        (attribute_launch(launch, places, pauses_us), launch.ranks)
        for launch in case.telemetry.launches
    ]
    judged += [(attribute_ops(rows), rows["world_size"][0]) for rows in case.telemetry.op_traces]
    verdicts, notes = [], []
    for number, (found, ranks) in enumerate(judged, 1):
        priced = findings_of(found, places, max(case.gpus or 0, ranks))
        for one in priced:
            _corroborate(case, found, one)
        case.findings += [one.finding for one in priced]
        notes += found.notes if found.trace or len(judged) == 1 else []
        if found.trace:
            processes = _placed(case, found, priced).with_columns(launch=number)
            case.result.rank_work.append(rank_work(found.trace, processes))
            hosts = set(processes["host"].drop_nulls())
            verdicts.append((Verdicts([one.finding for one in priced], hosts), priced))
        else:
            case.delays += _delays(priced)
    follow_faults([launch for launch, _ in verdicts])
    case.delays += [delay for _, priced in verdicts for delay in _delays(priced)]
    notes = notes or [note for found, _ in judged for note in found.notes]
    is_blamed = any(cause.procs or cause.hosts for found, _ in judged for cause in found.causes)
    case.notes += [note for note in notes if not (is_blamed and note in (NOBODY, BLURRED))]
    _add_figures(case, [found for found, _ in judged])


def _corroborate(case: Case, found: Attribution, priced: Priced) -> None:
    finding = priced.finding
    name_gpus(finding, case.telemetry.sdk, case.job.places)
    if finding.hosts and case.telemetry.metrics is not None:
        add_gpu_evidence(finding, case.telemetry.metrics, case.job.places)
    if finding.kind == "slow_link" and finding.start_us and finding.end_us:
        searched = found.processes["host"].gather(priced.cause.searched).unique().sort()
        hosts = finding.hosts or [
            case.job.places.host_of(host, finding.end_us) for host in searched
        ]
        finding.evidence[1:1] = case.telemetry.port_evidence(
            hosts, finding.start_us, finding.end_us
        )


def _placed(case: Case, found: Attribution, priced: list[Priced]) -> pl.DataFrame:
    places, at_us = case.job.places, found.span_us[1] if found.span_us else None
    processes = found.processes
    machines = {host: places.host_of(host, at_us) or None for host in set(processes["host"])}
    with_gpus = {host for host in machines if host and places.gpus_of(host, at_us)}
    gpus = [
        places.gpu_of(host, at_us, index=index, pid=pid) if host in with_gpus else None
        for host, index, pid in processes.select("host", "gpu_index", "pid").iter_rows()
    ]
    blamed = [proc for one in priced for proc in one.cause.procs]
    located = {host: places.locate(host, at_us) for host in machines}
    return processes.with_columns(
        *(
            pl.Series(name, [getattr(located[host], name) for host in processes["host"]], pl.String)
            for name in ("pod", "slurm_node", *LEVELS)
        ),
        host=pl.col("host").replace_strict(machines, return_dtype=pl.String),
        gpu=pl.Series(gpus, dtype=pl.String),
        is_blamed=pl.row_index().is_in(blamed),
    )


def _delays(priced: list[Priced]) -> list[Delay]:
    delays = []
    for one in priced:
        finding, entry = one.finding, _ENTRIES.get(one.finding.kind)
        if entry and one.delay_s and finding.start_us and finding.end_us:
            party = _party(one) if entry == Entry.STRAGGLER else None
            delay_us = round(one.delay_s * US_PER_S)
            delays.append(Delay(finding.start_us, finding.end_us, delay_us, entry, party))
    return delays


def _party(priced: Priced) -> Party:
    cause, finding = priced.cause, priced.finding
    if cause.kind == "slow_link" or (cause.suspects_hardware and finding.hosts):
        return Party.PROVIDER
    return Party.UNKNOWN if cause.procs else Party.USER


def _add_figures(case: Case, judged: list[Attribution]) -> None:
    """`slowdown` is 1 where the steps could be judged and nothing was found."""
    took_s = needed_s = 0.0
    for found in judged:
        delay_s = sum(float(c.delay_s.sum()) for c in found.causes if c.delay_s is not None)
        if found.trace and found.trace.is_blind and not found.causes:
            continue
        if trace := found.trace:
            judged_s = float(trace.step_s.sum())
            own_s = judged_s * (trace.steps[-1] - trace.steps[0] + 1) / len(trace.steps)
            share = 1 - 1 / trace.ideal_slowdown if trace.ideal_slowdown else delay_s / judged_s
        elif found.span_us and delay_s:
            own_s = (found.span_us[1] - found.span_us[0]) / US_PER_S
            share = delay_s / own_s
        else:
            continue
        took_s, needed_s = took_s + own_s, needed_s + own_s * (1 - max(share, 0))
    is_priced = all(cause.delay_s is not None for found in judged for cause in found.causes)
    if needed_s > 0 and is_priced:
        case.row["slowdown"] = float(took_s / needed_s)
    traces = [found.trace for found in judged if found.trace]
    if traces and all(attempt.steps.is_empty() for attempt in case.attempts):
        counts = (
            len(t.steps) if t.end_us is None else t.steps[-1] - t.steps[0] + 1 for t in traces
        )
        case.row.setdefault("steps", int(sum(counts)))
        case.row.setdefault("median_step_s", float(median(s for t in traces for s in t.step_s)))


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
                "trainer's log."
            )
            continue
        unsaved_s = ((latest.end_us or 0) - (saved_us or latest.end_us or 0)) / US_PER_S
        redone_s = max(unsaved_s, 0) / (finding.slowdown or 1)
        remaining_s = case.row.get("remaining_s") if is_running else None
        weigh_restart(finding, median(startups_s) + redone_s, remaining_s)
        finding.restart_pays = finding.restart_pays if is_running else None
        if saved_us is None:
            finding.evidence[-1] += " That assumes a checkpoint is saved first."


def _still_lasts(case: Case, finding: Finding) -> bool:
    if finding.kind not in _CURED_BY_A_RESTART or not finding.hosts or not finding.end_us:
        return False
    last_us = max((one.span_us[1] for one in case.telemetry.launches if one.span_us), default=0)
    slack_us = _STILL_THERE_STEPS * (case.row.get("median_step_s") or 0) * US_PER_S
    return finding.end_us >= max(last_us - slack_us, case.attempts[-1].start_us or 0)
