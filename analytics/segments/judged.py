"""The verdict on a launch's collectives, without the records that it was drawn from."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import polars as pl

from flopledger.analytics.findings import Finding
from flopledger.analytics.ledger.bookkeeper import Delay
from flopledger.analytics.spans import Span, length_within
from flopledger.analytics.stragglers.attribution import Attribution
from flopledger.analytics.stragglers.heat import rank_work
from flopledger.analytics.stragglers.robust import Floats
from flopledger.analytics.stragglers.wording import Priced, findings_of
from flopledger.core.frames import S_PER_HOUR, US_PER_S
from flopledger.core.places import LEVELS, Places

# Delays whose rates differ by less than this share are spread as one.
_LIKE_RATES = 0.1
_SCALED = "The cost is "


class Blame(NamedTuple):
    finding: Finding
    """Priced for as many GPUs as the launch has ranks."""
    delays: list[Delay]
    names_processes: bool
    names_culprits: bool
    suspects_hardware: bool
    searched_hosts: list[str]

    @property
    def identity(self) -> tuple[str, tuple[int, ...], tuple[str, ...]]:
        """A rank that slows steadily looks merely slow in some segments."""
        finding = self.finding
        kind = "slow_rank" if finding.kind == "drift" else finding.kind
        return kind, tuple(finding.ranks), tuple(finding.hosts)


@dataclass(frozen=True)
class Judged:
    ranks: int
    span_us: Span | None
    blames: list[Blame]
    notes: list[str]
    took_s: float = 0.0
    needed_s: float = 0.0
    """What those steps would have taken with nothing to slow them."""
    is_priced: bool = True
    steps: int = 0
    step_s: Floats = field(default_factory=lambda: np.empty(0))
    """Of the steps that were judged. With none, the launch had no trace."""
    hosts: frozenset[str] = frozenset()
    rank_work: pl.DataFrame | None = None


def judged(found: Attribution, ranks: int, places: Places) -> Judged:
    priced = findings_of(found, places, ranks)
    verdict = Judged(
        ranks,
        found.span_us,
        [_blame(one, found) for one in priced],
        found.notes,
        *_took_and_needed_s(found),
        is_priced=all(cause.delay_s is not None for cause in found.causes),
    )
    if not (trace := found.trace):
        return verdict
    processes = _placed(found, priced, places)
    steps = len(trace.steps) if trace.end_us is None else trace.steps[-1] - trace.steps[0] + 1
    return replace(
        verdict,
        steps=int(steps),
        step_s=trace.step_s,
        hosts=frozenset(processes["host"].drop_nulls()),
        rank_work=rank_work(trace, processes),
    )


def _blame(priced: Priced, found: Attribution) -> Blame:
    cause, start_us, end_us = priced.cause, priced.finding.start_us, priced.finding.end_us
    delay_us = round(priced.delay_s * US_PER_S)
    return Blame(
        priced.finding,
        [Delay(start_us, end_us, delay_us)] if delay_us and start_us and end_us else [],
        names_processes=bool(cause.procs),
        names_culprits=bool(cause.procs or cause.hosts),
        suspects_hardware=cause.suspects_hardware,
        searched_hosts=found.processes["host"].gather(cause.searched).unique().sort().to_list(),
    )


def _took_and_needed_s(found: Attribution) -> tuple[float, float]:
    delay_s = sum(float(c.delay_s.sum()) for c in found.causes if c.delay_s is not None)
    if found.trace and found.trace.is_blind and not found.causes:
        return 0.0, 0.0
    if trace := found.trace:
        judged_s = float(trace.step_s.sum())
        took_s = judged_s * (trace.steps[-1] - trace.steps[0] + 1) / len(trace.steps)
        share = 1 - 1 / trace.ideal_slowdown if trace.ideal_slowdown else delay_s / judged_s
    elif found.span_us and delay_s:
        took_s = (found.span_us[1] - found.span_us[0]) / US_PER_S
        share = delay_s / took_s
    else:
        return 0.0, 0.0
    return float(took_s), float(took_s * (1 - max(share, 0)))


def _placed(found: Attribution, priced: list[Priced], places: Places) -> pl.DataFrame:
    at_us, processes = found.span_us[1] if found.span_us else None, found.processes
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


def continued(earlier: Judged, later: Judged, reach_us: int, pauses_us: Sequence[Span]) -> Judged:
    """Of one launch. What both show is taken to hold between them, if they are within reach."""
    if not (earlier.span_us and later.span_us):
        return later if later.span_us else earlier
    if not len(later.step_s) and not later.blames and len(earlier.step_s):
        return earlier
    gap: Span = earlier.span_us[1], max(later.span_us[0], earlier.span_us[1])
    is_near = gap[1] - gap[0] <= reach_us
    between_us = (gap[1] - gap[0] - length_within(pauses_us, *gap)) * is_near
    blames = list(earlier.blames)
    # A fault that an earlier segment's successor did not show has ended.
    lasting = {
        one.identity: at
        for at, one in enumerate(blames)
        if gap[0] - (one.finding.end_us or 0) <= reach_us
    }
    for one in later.blames:
        at = lasting.pop(one.identity, None)
        if at is None or (one.finding.start_us or 0) - gap[1] > reach_us:
            blames.append(one)
        else:
            blames[at] = _lasting(blames[at], one, gap, between_us, later.ranks)
    took_s, needed_s = earlier.took_s + later.took_s, earlier.needed_s + later.needed_s
    between_s = between_us / US_PER_S if len(earlier.step_s) and len(later.step_s) else 0
    return Judged(
        ranks=max(earlier.ranks, later.ranks),
        span_us=(earlier.span_us[0], later.span_us[1]),
        blames=blames,
        notes=later.notes,
        took_s=took_s + (between_s if later.took_s else 0),
        needed_s=needed_s + between_s * (later.needed_s / later.took_s if later.took_s else 0),
        is_priced=earlier.is_priced and later.is_priced,
        steps=earlier.steps + later.steps + round(between_s and between_s / later.step_s.mean()),
        step_s=np.concatenate([earlier.step_s, later.step_s]),
        hosts=later.hosts or earlier.hosts,
        rank_work=earlier.rank_work if later.rank_work is None else later.rank_work,
    )


def _lasting(earlier: Blame, later: Blame, gap: Span, between_us: int, ranks: int) -> Blame:
    """It is worded as it is now, and priced from when it began."""
    old, new = earlier.finding, later.finding
    shares = [1 - 1 / (one.slowdown or 1) for one in (old, new)]
    bridge = Delay(*gap, round(between_us * sum(shares) / 2))
    delays = list(earlier.delays)
    for delay in [bridge, *later.delays] if bridge.delay_us else later.delays:
        delays[-1:] = _spread(delays[-1], delay) if delays else [delay]
    cost = sum(delay.delay_us for delay in delays) / US_PER_S * ranks / S_PER_HOUR
    finding = replace(
        new,
        start_us=old.start_us,
        confidence=max(old.confidence, new.confidence),
        cost_gpu_hours=None if new.cost_gpu_hours is None else cost,
        evidence=[
            *(line for line in new.evidence if not line.startswith(_SCALED)),
            f"{_SCALED}that of its whole length; the other figures are those of its latest steps.",
        ],
    )
    return later._replace(finding=finding, delays=delays)


def _spread(earlier: Delay, later: Delay) -> list[Delay]:
    rates = [one.delay_us / (one.end_us - one.start_us) for one in (earlier, later)]
    if later.start_us != earlier.end_us or max(rates) - min(rates) > _LIKE_RATES * max(rates):
        return [earlier, later]
    return [Delay(earlier.start_us, later.end_us, earlier.delay_us + later.delay_us)]
