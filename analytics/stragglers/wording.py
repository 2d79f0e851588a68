"""Turn causes into findings: who, where, since when, and at what price."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from flopledger.analytics.findings import Finding, name_ranks
from flopledger.analytics.spans import Span
from flopledger.analytics.stragglers.attribution import Attribution
from flopledger.analytics.stragglers.causes import Cause
from flopledger.core.frames import S_PER_HOUR, US_PER_S
from flopledger.core.places import LEVELS, Places
from flopledger.core.remedies import describe, take_out

_MAX_NAMED = 4
_MAX_SHARE = 0.99


@dataclass
class Priced:
    cause: Cause
    finding: Finding
    delay_s: float
    """Over the finding's whole stretch, sampled or not."""


def findings_of(found: Attribution, places: Places, gpus: int) -> list[Priced]:
    at_us = found.span_us[1] if found.span_us else None
    priced = []
    for cause in _by_rack(found, places, at_us):
        finding = _named(cause, found.processes, places, at_us)
        delay_s = _price(finding, cause, found, gpus)
        if finding.slowdown is not None:
            share = 1 - 1 / finding.slowdown
            cost = f"costs {share:.0%} of the time" if share >= 0.005 else "costs little so far"
            finding.summary += f", which {cost}"
        finding.summary += "."
        priced.append(Priced(cause, finding, delay_s))
    return priced


def _hosts(cause: Cause, processes: pl.DataFrame) -> list[str]:
    return sorted({*cause.hosts, *processes["host"].gather(cause.procs)} - {""})


def _by_rack(found: Attribution, places: Places, at_us: int | None) -> list[Cause]:
    """Hosts that are at fault in the same way, and are most of the job's hosts in one rack or
    under one switch, are one finding."""
    causes = found.causes
    if sum(bool(cause.procs) for cause in causes) < 2:
        return causes
    every = sorted(set(found.processes["host"]) - {""})
    for level in LEVELS:
        for name, hosts in places.grouped(every, level, at_us).items():
            inside = [c for c in causes if c.procs and {*_hosts(c, found.processes)} <= {*hosts}]
            own = [cause for cause in inside if cause.kind == inside[0].kind]
            # Records with no usable times give a cause for each process, and perhaps no price.
            at_fault = {host for cause in own for host in _hosts(cause, found.processes)}
            delays_s = [cause.delay_s for cause in own if cause.delay_s is not None]
            if name and min(len(own), len(at_fault)) > max(len(hosts) / 2, 1):
                where = f"the {level.replace('nvlink_', 'NVLink ')} {name}"
                merged = replace(
                    own[0],
                    procs=sorted(proc for cause in own for proc in cause.procs),
                    first=min(cause.first for cause in own),
                    last=max(cause.last for cause in own),
                    delay_s=np.sum(delays_s, axis=0) if delays_s else None,
                    advice=f"They share {where}: check its cooling, power and network first.",
                    evidence=[
                        f"They are {len(at_fault)} of the job's {len(hosts)} hosts in {where}.",
                        *own[0].evidence,
                    ],
                )
                causes = [merged, *(c for c in causes if all(c is not one for one in own))]
    return causes


def _named(cause: Cause, processes: pl.DataFrame, places: Places, at_us: int | None) -> Finding:
    own = processes[cause.procs]
    located = [places.locate(host, at_us) for host in _hosts(cause, processes)]
    ranks = own["rank"].drop_nulls().sort().to_list()
    finding = Finding(cause.kind, cause.what, cause.advice, cause.confidence, ranks)
    finding.evidence = list(cause.evidence)
    finding.hosts = sorted({place.host for place in located})
    used = (
        places.gpu_of(host, at_us, index=index, pid=pid)
        for host, index, pid in own.select("host", "gpu_index", "pid").iter_rows()
        if host
    )
    finding.gpus = sorted({gpu for gpu in used if gpu})
    if finding.gpus and own["is_seat_assumed"].any():
        finding.evidence.append("Its GPU is named by the order of the ranks on its host.")
    where = ", ".join(describe(place) for place in located[:_MAX_NAMED])
    where += f" and {len(located) - _MAX_NAMED:,} more hosts" if len(located) > _MAX_NAMED else ""
    if cause.procs:
        who = name_ranks(ranks).capitalize() if ranks else ""
        if len(ranks) < len(own):
            who = f"The process {own['pid'][0]}" if len(own) == 1 else f"{len(own):,} processes"
            finding.evidence.append("No traced communicator spans the job, so ranks are unknown.")
        verb = "is" if len(own) == 1 else "are"
        finding.summary = f"{who}{f' on {where}' if where else ''} {verb} {cause.what}"
    elif cause.hosts:
        finding.summary = f"The host {where} is {cause.what}"
    if located and cause.suspects_hardware:
        finding.action += " " + take_out(located, cause.kind.replace("_", " "))
    elif cause.procs and not located:
        finding.action += " The traces name no host; the launcher's log says where the rank ran."
    return finding


def _price(finding: Finding, cause: Cause, found: Attribution, gpus: int) -> float:
    span_us = _stretch_us(cause, found)
    finding.start_us, finding.end_us = span_us or (None, None)
    if cause.delay_s is None:
        return 0.0
    delay_s = max(float(cause.delay_s[cause.first : cause.last].sum()), 0.0)
    share = None
    if trace := found.trace:
        during = slice(cause.first, cause.last)
        judged_s, steps = float(trace.step_s[during].sum()), trace.steps[during]
        share = min(delay_s / judged_s, _MAX_SHARE)
        if span_us:
            # What the judged steps show is taken to hold for those between and beside them.
            edges_us = (
                span_us[1] - span_us[0] - (trace.ends_us[during][-1] - trace.starts_us[during][0])
            )
            scale = (steps[-1] - steps[0] + 1) / len(steps) + edges_us / US_PER_S / judged_s
            delay_s *= float(scale)
            if scale > 1.5:
                finding.evidence.append(f"The cost is {scale:.1f} times that in the sampled steps.")
        else:
            finding.evidence.append(f"The cost is that of the {len(steps):,} traced steps alone.")
    elif span_us:
        share = min(delay_s * US_PER_S / (span_us[1] - span_us[0]), _MAX_SHARE)
    finding.cost_gpu_hours = delay_s * gpus / S_PER_HOUR
    if share is not None:
        finding.slowdown, finding.lost_gpu_hours_per_hour = 1 / (1 - share), share * gpus
    return delay_s


def _stretch_us(cause: Cause, found: Attribution) -> Span | None:
    trace, span_us = found.trace, found.span_us
    if trace is None or span_us is None:
        return span_us
    start_us, end_us = int(trace.starts_us[cause.first]), int(trace.ends_us[cause.last - 1])
    # The steps that the trace begins and ends in are seen only in part, and were not judged.
    reach_us = 1.5 * trace.usual_step_s * US_PER_S
    if cause.first == 0 and start_us - span_us[0] < reach_us:
        start_us = span_us[0]
    if cause.last == len(trace.steps) and span_us[1] - end_us < reach_us:
        end_us = span_us[1]
    return start_us, max(end_us, start_us + 1)
