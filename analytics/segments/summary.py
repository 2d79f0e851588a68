"""All that the analysis needs of a segment's collectives, and of several segments in a row."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import polars as pl

from flopledger.analytics.assembly.model import Job, Stream
from flopledger.analytics.buckets import Buckets
from flopledger.analytics.ledger.activity import collective_activity
from flopledger.analytics.segments.judged import Judged, continued, judged
from flopledger.analytics.spans import Span
from flopledger.analytics.stragglers.attribution import attribute_launch
from flopledger.analytics.stragglers.launches import Launch, record_coverage, split_launches
from flopledger.analytics.stragglers.sampling import Sampling
from flopledger.analytics.traces.impossible import without_impossible
from flopledger.core.frames import US_PER_S
from flopledger.core.places import Places
from flopledger.core.results import Entry

_REACH_US = 300 * US_PER_S
_TELLING_COMMS = 64
_SERIES = ("process", "comm", "op")


class Terms(NamedTuple):
    """What a summary depends on, besides the records."""

    places: Places
    pauses_us: Sequence[Span]
    """The checkpoints and evaluations that other inputs tell of."""
    sampling: Sampling | None
    has_all_steps: bool
    """Then the ledger has no use for the collectives' activity."""
    is_kept: bool = False
    """Then the summary is kept for long, and the records are not."""


def pauses_of(job: Job) -> list[Span]:
    return [
        (phase.start_us, phase.end_us)
        for attempt in job.attempts
        for phase in attempt.phases
        if phase.entry in (Entry.CHECKPOINT, Entry.EVAL) and attempt.is_dated
    ]


def terms_of(job: Job, streams: Iterable[Stream]) -> Terms:
    attempts = job.attempts
    sampled = {stream.sampling_us for stream in streams if stream.sampling_us}
    return Terms(
        job.places,
        pauses_of(job),
        Sampling(*max(sampled)) if sampled else None,
        any(len(one.steps) for one in attempts) and all(one.is_watched for one in attempts),
    )


class JudgedLaunch(Launch):
    """It answers as the whole launch would, though `collectives` may be only its last records."""

    _KEPT = ("is_by_rank", "span_us", "ranks", "records", "longest_gap_us", "first_number")

    def __init__(self, launch: Launch, verdict: Judged) -> None:
        vars(self).update(vars(launch))
        self.verdict = verdict
        self.comms = frozenset[str]()
        """Some of its widest communicators, by which to know it in the next segment."""
        self.ranks_of: dict[str, int] | None = None

    @cached_property
    def records(self) -> int:
        return len(self.collectives)

    @cached_property
    def longest_gap_us(self) -> int:
        """Between any two of its records."""
        return int(self.collectives.select(pl.col("time_us").sort().diff().max()).item() or 0)

    @cached_property
    def first_number(self) -> int:
        """Of its busiest communicator, since one seldom used has low numbers at any time."""
        series = self.collectives.group_by("comm", "op").agg(pl.len(), pl.col("seq").min())
        return int(series.sort("len", "seq")["seq"][-1])

    def global_ranks(self) -> dict[str, int]:
        return super().global_ranks() if self.ranks_of is None else self.ranks_of

    def thinned(self) -> "JudgedLaunch":
        lanes, seq = Buckets(self.lanes.of), self.collectives["seq"].to_numpy()
        rows = self.collectives.filter(seq == lanes.highest(seq)[lanes.of])
        thin = JudgedLaunch(Launch(rows.unique(_SERIES, keep="last")), self.verdict)
        vars(thin).update({name: getattr(self, name) for name in self._KEPT})
        comms = thin.collectives.select("comm", -pl.col("comm_size")).unique()
        thin.comms = frozenset(comms.bottom_k(_TELLING_COMMS, by=("comm_size", "comm"))["comm"])
        thin.ranks_of = self.global_ranks()
        return thin

    def goes_on_in(self, later: "JudgedLaunch") -> bool:
        return bool(self.span_us and later.span_us) and not self.comms.isdisjoint(later.comms)

    def followed_by(self, later: "JudgedLaunch", terms: Terms) -> "JudgedLaunch":
        assert self.span_us
        assert later.span_us
        reach_us = max(terms.sampling.period_us if terms.sampling else 0, _REACH_US)
        verdict = continued(self.verdict, later.verdict, reach_us, terms.pauses_us)
        whole = JudgedLaunch(later, verdict)
        whole.comms, whole.ranks_of = later.comms, later.ranks_of
        between_us = later.span_us[0] - self.span_us[1]
        vars(whole).update(
            span_us=(self.span_us[0], later.span_us[1]),
            ranks=max(self.ranks, later.ranks),
            records=self.records + later.records,
            longest_gap_us=max(self.longest_gap_us, between_us, later.longest_gap_us),
            first_number=self.first_number,
        )
        return whole

    def given_way_to(self, later: "JudgedLaunch") -> "JudgedLaunch":
        """Without what has a row for each rank, where the next segment has the same.

        It is a copy, since another thread may be reading this one.
        """
        if self.collectives.is_empty():
            return self
        rest = JudgedLaunch(Launch(self.collectives.clear()), self.verdict)
        vars(rest).update({name: getattr(self, name) for name in self._KEPT})
        rest.comms, rest.ranks_of = self.comms, {}
        if later.verdict.rank_work is not None:
            rest.verdict = replace(self.verdict, rank_work=None, hosts=frozenset())
        return rest


@dataclass(frozen=True)
class Summary:
    launches: list[JudgedLaunch]
    activity: list[pl.DataFrame]
    distinct: int
    present: int
    implied: int
    """As `record_coverage` counts them."""
    impossible: int
    sampling: Sampling | None
    notes: tuple[str, ...] = ()


def summarise(rows: pl.DataFrame, terms: Terms, before: pl.DataFrame | None = None) -> Summary:
    """`before` are the last records of the segment before, where none was left out between."""
    rows, impossible = without_impossible(rows)
    launches = split_launches(rows)
    if terms.sampling:
        # Only the numbers within a window are expected.
        rows = rows.with_columns(comm=pl.format("{} {}", "comm", terms.sampling.period))
    counts = record_coverage(rows)
    if before is not None:
        # The ranks of one collective can finish it on both sides of the edge.
        together, earlier = record_coverage(pl.concat([before, rows])), record_coverage(before)
        counts = together[0] - earlier[0], counts[1], together[2] - earlier[2]
    activity = [] if terms.has_all_steps else _activity(launches, terms, before)
    done = [JudgedLaunch(one, judge(one, terms.places, terms.pauses_us)) for one in launches]
    done = [one.thinned() for one in done] if terms.is_kept else done
    return Summary(done, activity, *counts, impossible, terms.sampling)


def judge(launch: Launch, places: Places, pauses_us: Sequence[Span]) -> Judged:
    return judged(attribute_launch(launch, places, pauses_us), launch.ranks, places)


def _activity(
    launches: Sequence[Launch], terms: Terms, before: pl.DataFrame | None
) -> list[pl.DataFrame]:
    if not (records := [launch.collectives for launch in launches if launch.span_us]):
        return []
    is_unbroken = not terms.sampling and not any(launch.is_by_rank for launch in launches)
    if before is not None:
        # With no length, a process's last record only marks where its next begins.
        last = before.sort("time_us").unique(("host", "pid"), keep="last")
        marks = split_launches(last.with_columns(duration_us=pl.lit(None, pl.Int64)))
        records += [launch.collectives for launch in marks]
    return [collective_activity(pl.concat(records, how="diagonal"), is_unbroken=is_unbroken)]


def joined(parts: Sequence[Summary], terms: Terms) -> Summary:
    launches: list[JudgedLaunch] = []
    for part in parts:
        first, *rest = part.launches
        if launches and launches[-1].goes_on_in(first):
            first = launches.pop().followed_by(first, terms)
        launches += [first, *rest]
    return Summary(
        launches,
        [frame for part in parts for frame in part.activity],
        sum(part.distinct for part in parts),
        sum(part.present for part in parts),
        sum(part.implied for part in parts),
        sum(part.impossible for part in parts),
        terms.sampling,
    )
