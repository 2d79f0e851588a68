"""What a restart showed about a fault, and whether another would pay."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from flopledger.analytics.findings import DIRECT, Finding

_ONE_PROCESS = ("slow_rank", "drift", "pauses")


class Verdicts(NamedTuple):
    """Of one launch that could be judged."""

    findings: list[Finding]
    hosts: set[str]


def follow_faults(launches: Sequence[Verdicts]) -> None:
    """Hardware stays slow under another rank. Work stays slow on another host."""
    for before, after in pairwise(launches):
        for old in before.findings:
            if old.kind not in _ONE_PROCESS or not old.hosts:
                continue
            later = [new for new in after.findings if new.kind in _ONE_PROCESS]
            on_host = [new for new in later if set(new.hosts) & set(old.hosts)]
            on_rank = [new for new in later if set(new.ranks) & set(old.ranks)]
            if on_host:
                _stayed(old, on_host[0])
            elif on_rank:
                _moved(old, on_rank[0])
            elif after.hosts.isdisjoint(old.hosts):
                old.evidence.append(
                    "The job restarted on other hosts, and the fault did not follow."
                )
            else:
                old.evidence.append("After a restart the same host kept pace.")
                old.action = (
                    "Nothing now, since a restart cured it. Test the host if it comes back."
                )


def _stayed(old: Finding, new: Finding) -> None:
    has_moved = bool(old.ranks and new.ranks) and set(old.ranks).isdisjoint(new.ranks)
    for finding in (old, new):
        finding.confidence = DIRECT if has_moved else finding.confidence
        finding.evidence.insert(
            1,
            "After a restart the fault followed the host, which then held another rank."
            if has_moved
            else "It came back after a restart on the same host; only moving the rank can show "
            "which of the two it follows.",
        )


def _moved(old: Finding, new: Finding) -> None:
    for finding in (old, new):
        finding.hosts, finding.gpus = [], []
        finding.evidence.insert(1, "After a restart the fault followed the rank to another host.")
        finding.action = (
            "Drain nothing: the cause is in what that rank does. Look at its share of the data, "
            "and at any work that only it has."
        )


def weigh_restart(
    finding: Finding, restart_s: float, remaining_s: float | None, *, has_saved: bool = True
) -> None:
    """`restart_s` is what a restart would lose, and `remaining_s` what is left at today's pace."""
    if not finding.slowdown or finding.slowdown <= 1:
        finding.restart_pays = False
        return
    finding.restart_pays_after_s = restart_s / (1 - 1 / finding.slowdown)
    advice = (
        f"A restart loses about {restart_s / 60:,.1f} min, and pays if the job has more than "
        f"{finding.restart_pays_after_s / 60:,.1f} min left to run"
    )
    if remaining_s is not None:
        finding.restart_pays = remaining_s > finding.restart_pays_after_s
        advice += f"; it has {remaining_s / 60:,.1f} min"
    caveat = "" if has_saved else " That assumes a checkpoint is saved first."
    finding.evidence.append(f"{advice}.{caveat}")
