"""What a summary of samples depends on, besides the samples."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import polars as pl

from flopledger.analytics.assembly.model import Job
from flopledger.analytics.ledger.steps import judge_steps
from flopledger.analytics.spans import Span, merged
from flopledger.core.frames import US_PER_S
from flopledger.core.hosts import short_host

WINDOW_US = 300 * US_PER_S
"""Summaries hold whole windows, aligned to the epoch."""
ALL_TIME: Span = (0, 2**62)
_SLOTS_S = (300, 60, 10, 1)
_FEWEST_SLOTS = 60
_WHOLE_STEP = 0.98
_TIME_US = pl.col("time_us")


class Hold(NamedTuple):
    """These GPUs are the job's from the start to the end, which is included."""

    start_us: int
    end_us: int
    gpus: frozenset[str]


@dataclass(frozen=True)
class Terms:
    holds: Sequence[Hold]
    attempts: dict[int, Span] | None
    """The dated ones, by number. None for a job whose attempts will be made from its telemetry."""
    steps_us: Sequence[Span] | None
    """The time that MFU divides by: no warm-up, hang or pause. None for a job with no steps."""
    slot_us: int
    """Of the chart."""

    def within(self, from_us: int, until_us: int) -> object:
        """A summary of that stretch stands for as long as this stays the same."""

        def clipped(start_us: int, end_us: int) -> Span | None:
            is_inside = start_us < until_us and end_us >= from_us
            return (max(start_us, from_us), min(end_us, until_us)) if is_inside else None

        steps_us = self.steps_us or ()
        first = max(bisect_left(steps_us, (from_us, 0)) - 1, 0)
        near = steps_us[first : bisect_left(steps_us, (until_us, 0))]
        attempts = self.attempts or {}
        return (
            (self.slot_us, self.attempts is None, self.steps_us is None),
            [(span, hash(hold.gpus)) for hold in self.holds if (span := clipped(*hold[:2]))],
            [(number, span) for number, one in attempts.items() if (span := clipped(*one))],
            [span for one in near if (span := clipped(*one))],
        )

    def held(self, samples: pl.DataFrame, from_us: int, until_us: int) -> pl.DataFrame:
        """Those of the samples of that stretch that are the job's."""
        own = [
            _TIME_US.is_between(start_us, end_us) & pl.col("gpu").is_in(pl.Series(gpus).implode())
            for start_us, end_us, held in self.holds
            if start_us < until_us and end_us >= from_us and (gpus := list(held))
        ]
        is_then = _TIME_US.is_between(from_us, until_us, "left")
        return samples.filter(is_then, pl.any_horizontal(own)) if own else samples.clear()


def series_span_us(job: Job) -> Span:
    """A scheduler's GPUs go on to other jobs; series among a job's files are all its own."""
    attempts = job.attempts
    if not attempts or not all(
        a.hosts and a.is_dated and a.duration_us is not None for a in attempts
    ):
        return ALL_TIME
    return min(a.start_us or 0 for a in attempts), max(a.end_us or 0 for a in attempts)


def terms_of(job: Job, devices: pl.DataFrame, length_us: int) -> Terms:
    """`devices` are the job's GPU_DEVICES, and its samples span `length_us`."""
    dated = {
        number: (one.start_us, one.end_us)
        for number, one in enumerate(job.attempts, 1)
        if one.is_dated and one.start_us is not None and one.end_us
    }
    slots_us = (slot_s * US_PER_S for slot_s in _SLOTS_S)
    return Terms(
        holds=_holds(job, devices),
        attempts=dated if job.attempts or job.is_scheduled else None,
        steps_us=_ordinary_us(job) if any(len(one.steps) for one in job.attempts) else None,
        slot_us=next((us for us in slots_us if us * _FEWEST_SLOTS <= length_us), US_PER_S),
    )


def _holds(job: Job, devices: pl.DataFrame) -> list[Hold]:
    """A GPU on one of the job's hosts counts only during the attempts that held it."""
    start_us = next((attempt.start_us for attempt in job.attempts if attempt.is_dated), None)
    # An exporter inside a Slurm pod, or on a node with two names, gives another name.
    names = devices["host"].drop_nulls().unique()
    machines = {name: short_host(job.places.host_of(name, start_us)) for name in names}
    on_host: dict[str, list[tuple[str, int | None]]] = {}
    for gpu, name, index in devices.select("gpu", "host", "index").iter_rows():
        on_host.setdefault(machines.get(name, ""), []).append((gpu, index))
    holds, hosts = [], set[str]()
    for attempt in job.attempts:
        indices = dict.fromkeys(map(short_host, attempt.hosts))
        hosts.update(indices)
        own = frozenset(
            gpu
            for host, held in (indices | attempt.gpu_indices).items()
            for gpu, index in on_host.get(host, ())
            if not held or index in held
        )
        if own and attempt.start_us is not None and attempt.end_us is not None:
            holds.append(Hold(attempt.start_us, attempt.end_us, own))
    placed = {gpu for host in hosts for gpu, _ in on_host.get(host, ())}
    if unplaced := frozenset(job.gpus - placed):
        holds.append(Hold(*series_span_us(job), unplaced))
    return holds


def _ordinary_us(job: Job) -> list[Span]:
    start_us, end_us = pl.col("start_us"), pl.col("end_us")
    is_ordinary = pl.col("run_us") >= _WHOLE_STEP * (end_us - start_us)
    steps = pl.concat(
        own.filter(is_ordinary).select(start_us, end_us) for own in judge_steps(job.attempts)
    )
    is_apart = (start_us != end_us.shift(1)).fill_null(True)
    stretches = steps.group_by(run=is_apart.cum_sum()).agg(start_us.min(), end_us.max())
    return merged(stretches.drop("run").rows())
