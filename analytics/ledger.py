"""Give each allocated GPU-microsecond of an attempt exactly one entry."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import polars as pl

from flopledger.analytics.activity import total_us, within
from flopledger.analytics.assembly.model import OPEN_STATES, ORDERLY_STATES, Attempt
from flopledger.analytics.spans import Span, length_within
from flopledger.analytics.steps import blocking_phases
from flopledger.core.frames import US_PER_S
from flopledger.core.results import Entry, Party

# Where phases overlap, the earlier of these has the time.
_PHASE_ORDER = (Entry.RESTORE, Entry.CHECKPOINT, Entry.EVAL, Entry.DATA_WAIT)
_NOTABLE_SHARE = 0.02


class Delay(NamedTuple):
    """Every GPU of the job waited `delay_us` for a straggler, spread over this stretch."""

    start_us: int
    end_us: int
    delay_us: int
    entry: Entry = Entry.STRAGGLER
    charged_to: Party | None = None


@dataclass
class Telemetry:
    """What speaks for the time that steps do not."""

    collectives: pl.DataFrame | None = None
    counters: pl.DataFrame | None = None
    delays: Sequence[Delay] = ()


@dataclass
class AttemptLedger:
    gpu_us: Counter[Entry] = field(default_factory=Counter)
    source: str | None = None
    notes: list[str] = field(default_factory=list)


def attempt_ledger(
    attempt: Attempt,
    steps: pl.DataFrame | None,
    telemetry: Telemetry,
    *,
    gpus: int,
    working_gpus: int,
    was_restarted: bool,
) -> AttemptLedger:
    """`steps` are the attempt's judged steps. `unknown` is what remains, so the sum is exact."""
    assert attempt.start_us is not None
    assert attempt.end_us is not None
    whole = (attempt.start_us, attempt.end_us)
    attempt = replace(attempt, phases=blocking_phases(attempt))
    ledger = AttemptLedger()
    each_gpu_us = _phases_us(attempt, whole)
    unexplained = [] if attempt.phases else [whole]
    if steps is not None and not steps.is_empty():
        ledger.source = "steps"
        each_gpu_us.update(_steps_us(steps, telemetry.delays))
        head = (whole[0], int(steps["start_us"][0]))
        tail = (int(steps["end_us"][-1]), whole[1])
        tail_entry = _tail_entry(attempt, was_restarted) if attempt.is_watched else None
        unexplained = [] if tail_entry or _paused_us(attempt, tail) else [tail]
        if attempt.is_watched:
            each_gpu_us[Entry.STARTUP] += head[1] - head[0] - _paused_us(attempt, head)
        if tail_entry:
            tail_us = tail[1] - tail[0] - _paused_us(attempt, tail)
            each_gpu_us[tail_entry] += tail_us
            ledger.notes += _unlogged_notes(steps, tail_entry, tail_us, whole[1] - whole[0])
    elif attempt.is_watched:
        ledger.source, unexplained = "steps", []
        each_gpu_us[Entry.STARTUP] += whole[1] - whole[0] - _paused_us(attempt, whole)
    ledger.gpu_us.update({entry: us * working_gpus for entry, us in each_gpu_us.items()})
    for span in unexplained if attempt.is_dated else []:
        _add_activity(ledger, span, telemetry, gpus)
    ledger.gpu_us[Entry.UNKNOWN] = (whole[1] - whole[0]) * gpus - ledger.gpu_us.total()
    return ledger


def _paused_us(attempt: Attempt, span: Span) -> int:
    return length_within(((p.start_us, p.end_us) for p in attempt.phases), *span)


def _phases_us(attempt: Attempt, whole: Span) -> Counter[Entry]:
    totals: Counter[Entry] = Counter()
    spans: list[Span] = []
    for entry in _PHASE_ORDER if attempt.phases else ():
        spans += [(p.start_us, p.end_us) for p in attempt.phases if p.entry == entry]
        totals[entry] = length_within(spans, *whole) - totals.total()
    return totals


def _tail_entry(attempt: Attempt, was_restarted: bool) -> Entry | None:
    if attempt.state in ORDERLY_STATES:
        return Entry.TEARDOWN
    if attempt.state not in OPEN_STATES or was_restarted or attempt.is_stalled:
        return Entry.STALL
    return Entry.TEARDOWN if attempt.has_ended else None


def _unlogged_notes(steps: pl.DataFrame, entry: Entry, tail_us: int, whole_us: int) -> list[str]:
    stride, usual_us = steps.select("count", "usual_us").row(-1)
    hidden_us = min((stride - 1) * (usual_us or 0), tail_us)
    if hidden_us <= _NOTABLE_SHARE * whole_us:
        return []
    return [
        f"One step in {stride:,} is logged, so up to {hidden_us / US_PER_S:,.0f} s of an attempt's "
        f"{entry.value} may be steps after the last one logged."
    ]


def _steps_us(steps: pl.DataFrame, delays: Sequence[Delay]) -> dict[Entry, int]:
    work_us = pl.col("free_us") - pl.col("excess_us")
    steps = steps.with_columns(
        work_us=work_us, kept_us=(work_us * (pl.col("kept") / pl.col("count"))).cast(pl.Int64)
    )
    kept_us = int(steps["kept_us"].sum())
    straggler_us = min(sum(_delay_in_kept_us(steps, delay) for delay in delays), kept_us)

    def excess_us(pace: str) -> int:
        return int(steps.filter(pl.col("pace") == pace)["excess_us"].sum())

    return {
        Entry.PRODUCTIVE: kept_us - straggler_us,
        Entry.STRAGGLER: straggler_us,
        Entry.LOST_WORK: int(steps["work_us"].sum()) - kept_us,
        Entry.STARTUP: excess_us("warm_up"),
        Entry.STALL: excess_us("hung"),
    }


def _delay_in_kept_us(steps: pl.DataFrame, delay: Delay) -> int:
    """A lost step is lost whole, so only the delay within kept steps is the straggler's."""
    start, end = pl.col("start_us"), pl.col("end_us")
    clipped_us = end.clip(delay.start_us, delay.end_us) - start.clip(delay.start_us, delay.end_us)
    share = (clipped_us / (end - start)).fill_nan(0)
    inside_us, work_us, kept_us = steps.select(
        clipped_us.sum(),
        (share * pl.col("work_us")).sum().alias("work"),
        (share * pl.col("kept_us")).sum().alias("kept"),
    ).row(0)
    if not work_us:
        return 0
    delay_us = delay.delay_us * inside_us / (delay.end_us - delay.start_us)
    return round(float(min(delay_us / work_us, 1) * kept_us))


def _add_activity(ledger: AttemptLedger, span: Span, telemetry: Telemetry, gpus: int) -> None:
    """Collectives say more than counters. Beside steps or collectives, counters only add idle."""
    spans = [span]
    traced = None if ledger.source else _usable(ledger, telemetry.collectives, span, gpus)
    if traced is not None:
        ledger.source = "collectives"
        work_us = total_us(traced, Entry.PRODUCTIVE)
        delay_us = sum(
            delay.delay_us * length_within([delay[:2]], *span) // (delay.end_us - delay.start_us)
            for delay in telemetry.delays
        )
        straggler_us = min(delay_us * traced["unit"].n_unique(), work_us)
        ledger.gpu_us.update(
            {Entry.PRODUCTIVE: work_us - straggler_us, Entry.STRAGGLER: straggler_us}
        )
        first_us, last_us = traced.select(pl.col("start_us").min(), pl.col("end_us").max()).row(0)
        spans = [(span[0], first_us), (last_us, span[1])]
    for part in spans:
        if (counted := _usable(ledger, telemetry.counters, part, gpus)) is not None:
            ledger.gpu_us[Entry.IDLE] += total_us(counted, Entry.IDLE)
            if not ledger.source:
                ledger.source = "counters"
                ledger.gpu_us[Entry.PRODUCTIVE] += total_us(counted, Entry.PRODUCTIVE)


def _usable(
    ledger: AttemptLedger, activity: pl.DataFrame | None, span: Span, gpus: int
) -> pl.DataFrame | None:
    if activity is None or (inside := within(activity, *span)).is_empty():
        return None
    edges = pl.concat(
        inside.select(at=edge, change=pl.lit(change, pl.Int64))
        for edge, change in (("start_us", 1), ("end_us", -1))
    )
    seen = edges.sort("at", "change").select(pl.col("change").cum_sum().max()).item()
    if seen > gpus:
        ledger.notes.append(
            f"Telemetry shows {seen:,} GPUs where the job held {gpus:,}, and not which were its "
            "own, so it is left out of the ledger."
        )
        return None
    return inside
