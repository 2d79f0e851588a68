"""Scores reports against the simulator's truth, for benchmarks/accuracy.py."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from flopledger.simulator.faults import IMBALANCES
from flopledger.simulator.truth import Truth

# Every kind that is scored, and the real data that it has been checked on.
KINDS = {
    "slow_rank": "ByteDance's trace, Gloo runs",
    "pauses": "Gloo runs",
    "slow_link": None,
    "drift": None,
    "hang": "NVIDIA's dumps, Gloo runs",
    "stage_imbalance": "ByteDance's trace",
    "sequence_imbalance": "ByteDance's trace",
    "expert_imbalance": None,
    "data_stall": None,
    "placement": None,
}
BLAMES_A_RANK = ("slow_rank", "pauses", "drift", "hang")
SMALLEST_SLOW_RANK = 0.05
SLOWDOWN_TOLERANCE = 0.03
_Z_95 = 1.96


@dataclass(frozen=True)
class Trial:
    seed: int
    ranks: int
    kind: str | None
    size: float | None
    late: bool = False


@dataclass(frozen=True)
class Outcome:
    trial: Trial
    truth: Truth
    jobs: list[dict[str, Any]]
    """What the report made of the trial's files: one job, if it grouped them rightly."""

    def __str__(self) -> str:
        trial, ranks = self.trial, [rank for one in self.truth.incidents for rank in one.ranks]
        what = f"{trial.kind or 'healthy'} {trial.size or ''} {ranks or ''}".rstrip()
        what += " from half way" * trial.late
        return f"seed {trial.seed}, {self.truth.layout}, {what}"

    @property
    def findings(self) -> list[dict[str, Any]]:
        return [f for job in self.jobs for f in job["findings"] if f["kind"] in KINDS]

    def claims(self, kind: str) -> set[object]:
        own = (f for f in self.findings if f["kind"] == kind)
        return {claim for f in own for claim in _subjects(kind, f["ranks"], f["hosts"])}

    def planted(self, kind: str) -> set[object]:
        own = (one for one in self.truth.incidents if one.kind == kind)
        return {claim for one in own for claim in _subjects(kind, one.ranks, one.hosts)}

    @property
    def is_found(self) -> bool:
        kind = self.trial.kind
        return kind is not None and bool(self.planted(kind) & self.claims(kind))

    @property
    def blames_someone(self) -> bool:
        return any(finding["ranks"] or finding["hosts"] for finding in self.findings)

    @property
    def slowdown_error(self) -> float | None:
        stated = self.jobs[0]["slowdown"] if len(self.jobs) == 1 else None
        return stated / self.truth.slowdown - 1 if stated and self.truth.slowdown else None

    @property
    def is_priced(self) -> bool:
        return self.slowdown_error is not None and abs(self.slowdown_error) <= SLOWDOWN_TOLERANCE


def _subjects(kind: str, ranks: Sequence[int], hosts: Sequence[str]) -> Sequence[object]:
    """A finding that ought to name someone and does not claims nothing."""
    if kind == "slow_link":
        return hosts
    return ranks if kind in BLAMES_A_RANK else [kind]


def complaints(outcome: Outcome) -> list[str]:
    found = [f"{len(outcome.jobs)} jobs"] * (len(outcome.jobs) != 1)
    found += ["missed"] * (outcome.trial.kind is not None and not outcome.is_found)
    for kind in KINDS:
        if wrong := sorted(map(str, outcome.claims(kind) - outcome.planted(kind))):
            found.append(f"false {kind} {' '.join(wrong[:6])} ({len(wrong)})")
    if not outcome.is_priced:
        error = outcome.slowdown_error
        stated = "unknown" if error is None else f"{error:+.1%}"
        found.append(f"slowdown {stated} of {outcome.truth.slowdown:.3f}")
    return found


def share(hits: Iterable[bool]) -> str:
    """Its count, and Wilson's 95% interval."""
    results = list(hits)
    if not (n := len(results)):
        return "–"
    rate, weight = sum(results) / n, _Z_95**2 / n
    middle = (rate + weight / 2) / (1 + weight)
    half = math.sqrt(weight * rate * (1 - rate) + weight**2 / 4) / (1 + weight)
    return f"{sum(results)}/{n} ({100 * max(middle - half, 0):.0f}–{middle + half:.0%})"


def precision(outcomes: list[Outcome], kind: str) -> str:
    return share(claim in o.planted(kind) for o in outcomes for claim in o.claims(kind))


def tables(outcomes: list[Outcome]) -> str:
    scales = _grouped(outcomes, lambda o: o.trial.ranks)
    layouts = _grouped(outcomes, lambda o: re.sub(r"dp\d+ ", "", o.truth.layout))
    cases = _grouped(outcomes, lambda o: (o.trial.kind or "", o.trial.size or 0, o.trial.late))
    headline = (
        *("Slow rank (5% or more): recall", "Slow rank: precision"),
        *("Healthy or imbalanced job blames someone", "Slow link taken for a slow rank"),
        "`slowdown` within 3%",
    )
    by_scale = [(f"{ranks:,}", *_headline(own)) for ranks, own in scales.items()]
    return "\n\n".join(
        [
            _table("By scale", ("Ranks", *headline), [*by_scale, ("All", *_headline(outcomes))]),
            _table(
                "By kind",
                ("Kind", "Recall", "Precision", "Checked on real data"),
                [_kind_row(kind, outcomes) for kind in KINDS],
            ),
            _table(
                "By size of fault",
                (
                    *("Planted", "Size", "True slowdown, median", "Recall", "Blames someone else"),
                    *("`slowdown` within 3%", "Its error: median, largest"),
                ),
                [_case_row(*case, own) for case, own in cases.items()],
            ),
            _table(
                "By layout",
                ("Layout", *headline),
                [(layout, *_headline(own)) for layout, own in layouts.items()],
            ),
        ]
    )


def _headline(outcomes: list[Outcome]) -> tuple[str, ...]:
    slow = [o for o in outcomes if o.trial.kind == "slow_rank"]
    return (
        share(o.is_found for o in slow if (o.trial.size or 0) >= SMALLEST_SLOW_RANK),
        precision(outcomes, "slow_rank"),
        share(o.blames_someone for o in outcomes if o.trial.kind in (None, *IMBALANCES)),
        share(bool(o.claims("slow_rank")) for o in outcomes if o.trial.kind == "slow_link"),
        share(o.is_priced for o in outcomes),
    )


def _kind_row(kind: str, outcomes: list[Outcome]) -> tuple[str, ...]:
    recall = share(o.is_found for o in outcomes if o.trial.kind == kind)
    return f"`{kind}`", recall, precision(outcomes, kind), KINDS[kind] or "No: simulation only"


def _case_row(kind: str, size: float, late: bool, own: list[Outcome]) -> tuple[str, ...]:
    errors = [abs(o.slowdown_error) for o in own if o.slowdown_error is not None]
    return (
        f"`{kind}`{', from half way' * late}" if kind else "nothing",
        f"{size:.0%}" if size else "–",
        f"{statistics.median(o.truth.slowdown or 1 for o in own):.3f}",
        share(o.is_found for o in own if o.trial.kind),
        share(map(_blames_the_innocent, own)),
        share(o.is_priced for o in own),
        f"{statistics.median(errors):.1%}, {max(errors):.1%}" if errors else "–",
    )


def _blames_the_innocent(outcome: Outcome) -> bool:
    ranks = {rank for incident in outcome.truth.incidents for rank in incident.ranks}
    hosts = {host for incident in outcome.truth.incidents for host in incident.hosts}
    return any(set(f["ranks"]) - ranks or set(f["hosts"]) - hosts for f in outcome.findings)


def _grouped(outcomes: list[Outcome], key: Callable[[Outcome], Any]) -> dict[Any, list[Outcome]]:
    groups = defaultdict(list)
    for outcome in outcomes:
        groups[key(outcome)].append(outcome)
    return dict(sorted(groups.items()))


def _table(title: str, head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (head, *rows)]
    lines.insert(1, "|---" * len(head) + "|")
    return f"### {title}\n\n" + "\n".join(lines)
