"""All that a job's dumps, profiler traces and NCCL's reports say, put together."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import polars as pl

from flopledger.analytics.assembly.model import Attempt, Stream
from flopledger.analytics.findings import name_ranks
from flopledger.analytics.ledger.activity import ACTIVITY
from flopledger.analytics.stragglers.launches import Launch
from flopledger.analytics.traces.dump_hangs import find_hang
from flopledger.analytics.traces.dump_sets import DumpSet, split_dump_sets
from flopledger.analytics.traces.merging import merged
from flopledger.analytics.traces.nccl_logs import NcclLogs
from flopledger.analytics.traces.profiles import Profile, split_profiles
from flopledger.analytics.traces.ras import RasVerdict, read_snapshots
from flopledger.analytics.traces.timing import dump_collectives
from flopledger.analytics.traces.waits import Hang
from flopledger.core.facts import RAS_RANKS, RECORDER_ENTRIES, RECORDER_GROUPS
from flopledger.core.frames import US_PER_S, Frames, with_epoch_us
from flopledger.core.results import Entry
from flopledger.core.traces import NCCL_LINES, TRACE_EVENTS

SpanOfRanks = tuple[int, int, int]
"""A start, an end, and the number of ranks."""

# A source with no durations is used over a better one that covers less than this share of it.
_SHORT_SHARE = 0.25
# Fewer finished operations than this are the end of a job, and say nothing of its length.
_MIN_DUMPED_COLLECTIVES = 8
_LAST_STEP_US = 60 * US_PER_S
_PROFILED_ONLY = "The job's length, steps and GPU-hours are those of the profiled stretch alone."
_DUMPED_ONLY = (
    "The dumps hold only the latest operations, so the job's length and GPU-hours are those of "
    "that stretch alone."
)
_ON_GLOO = "The job ran on Gloo; each rank is counted as one GPU."


@dataclass
class Recorded:
    dump_sets: list[DumpSet] = field(default_factory=list)
    profiles: list[Profile] = field(default_factory=list)
    logs: NcclLogs | None = None
    ras: RasVerdict = field(default_factory=RasVerdict)

    @classmethod
    def of(cls, rows: Frames, streams: Mapping[int, Stream]) -> "Recorded":
        """`rows` have their times in microseconds, and a table with none is absent."""
        found = cls()
        if RECORDER_GROUPS in rows:
            entries = rows.get(RECORDER_ENTRIES, with_epoch_us(RECORDER_ENTRIES.empty()))
            found.dump_sets = split_dump_sets(rows[RECORDER_GROUPS], entries, streams)
        if TRACE_EVENTS in rows:
            found.profiles = split_profiles(rows[TRACE_EVENTS])
        if NCCL_LINES in rows:
            found.logs = NcclLogs(rows[NCCL_LINES], streams)
        if RAS_RANKS in rows:
            found.ras = read_snapshots(rows[RAS_RANKS], streams)
        return found

    @property
    def ranks(self) -> int | None:
        sources = (*self.dump_sets, *self.profiles, self.ras, self.logs or self.ras)
        return max(one.ranks or 0 for one in sources) or None

    @property
    def collectives(self) -> int | None:
        """Sources see the same collectives, so the one that sees most is believed."""
        counts = [
            sum(dumps.collectives for dumps in self.dump_sets),
            sum(
                one.operations.filter(~pl.col("is_p2p")).select("group", "seq").n_unique()
                for one in self.profiles
            ),
        ]
        logged = self.logs.collectives if self.logs else None
        return max(*counts, logged or 0) if self.dump_sets or self.profiles else logged

    @property
    def gpu_models(self) -> list[str]:
        return sorted({m for one in self.profiles for m in one.windows["gpu_model"].drop_nulls()})

    @cached_property
    def dump_hangs(self) -> list[Hang | None]:
        return [find_hang(*dumps) for dumps in self.dump_sets]

    def hangs(self, job_ranks: int | None) -> list[Hang]:
        traced = [profile.hang for profile in self.profiles]
        logged = self.logs.hangs(job_ranks) if self.logs else []
        # Dumps that were taken again while the job hung show the same first wait.
        dumped = {hang.start_us: hang for hang in self.dump_hangs if hang}
        return merged([dumped.values(), self.ras.hangs, traced, logged])

    @cached_property
    def _dump_launches(self) -> list[Launch | None]:
        launches: list[Launch | None] = []
        for (groups, entries), hang in zip(self.dump_sets, self.dump_hangs, strict=True):
            if hang and hang.start_us:
                entries = entries.filter(pl.col("time_us") < hang.start_us)
            timed = dump_collectives(groups, entries) if entries["finished"].any() else entries[:0]
            fewest = min(timed["rank"].unique_counts(), default=0)
            launches.append(Launch(timed) if fewest >= _MIN_DUMPED_COLLECTIVES else None)
        return launches

    def launches(self, inspected: Sequence[Launch]) -> list[Launch]:
        """One source for each stretch of time, or its delays would be counted twice."""
        traced = [Launch(one.collectives) for one in self.profiles if len(one.collectives)]
        chosen = [launch for launch in traced if not _overlapping(launch, inspected)]
        # A later set of dumps repeats much of an earlier one.
        for dumped in filter(None, reversed(self._dump_launches)):
            rivals = _overlapping(dumped, chosen)
            is_short = sum(map(_length_us, rivals)) < _SHORT_SHARE * _length_us(dumped)
            if is_short and not _overlapping(dumped, inspected):
                chosen = [*(one for one in chosen if not any(one is r for r in rivals)), dumped]
        return sorted(chosen, key=lambda launch: launch.span_us or (0, 0))

    def stalls(self, launch: Launch) -> pl.DataFrame:
        """As activity: every rank of a launch stood still from its end to that of its hang."""
        last_us = (launch.span_us or (0, 0))[1]
        ends_us = [
            hang.end_us
            for hang in (*self.dump_hangs, *(profile.hang for profile in self.profiles))
            if hang and hang.start_us and hang.end_us and hang.end_us > last_us
            if abs(hang.start_us - last_us) < _LAST_STEP_US
        ]
        if not ends_us:
            return ACTIVITY.empty()
        units = launch.collectives.select(unit=pl.col("process").unique())
        return ACTIVITY.conform(
            units.with_columns(
                entry=pl.lit(Entry.STALL.value), start_us=last_us, end_us=min(ends_us)
            )
        )

    def spans(self, has_others: bool) -> Iterator[SpanOfRanks]:
        for profile in self.profiles:
            yield *profile.span_us, profile.ranks
        parts = zip(self.dump_sets, self.dump_hangs, self._dump_launches, strict=True)
        for dumps, hang, launch in parts:
            if len(dumps.entries) and (launch or has_others or self.profiles):
                times_us = dumps.entries["time_us"].sort()
                yield times_us[0], max(times_us[-1], (hang and hang.end_us) or 0), dumps.ranks

    def describe(self, attempts: list[Attempt], has_others: bool) -> list[Attempt]:
        """For attempts that were made from spans: their steps, and how far to trust them."""
        if not has_others:
            attempts = self._with_steps(attempts)
            if self.profiles and not any(self._dump_launches):
                attempts[0].notes.append(_PROFILED_ONLY)
            elif any(_has_lost_entries(dumps) for dumps in self.dump_sets):
                attempts[0].notes.append(_DUMPED_ONLY)
        used = [one.windows for one in self.profiles] + [one.entries for one in self.dump_sets]
        if {backend for frame in used for backend in frame["backend"].unique()} - {""} == {"gloo"}:
            attempts[0].notes.append(_ON_GLOO)
        return attempts

    def _with_steps(self, attempts: list[Attempt]) -> list[Attempt]:
        """Profiles whose steps go on from one another are of one attempt."""
        joined: list[Attempt] = []
        for attempt in attempts:
            own = [one for one in self.profiles if attempt.overlap_us(*one.span_us) >= 0]
            steps = [one.steps for one in own if len(one.steps)]
            earlier = joined[-1] if joined else None
            if steps and earlier and 0 < (earlier.last_step or 0) < steps[0]["step"][0]:
                attempt.start_us, steps = earlier.start_us, [joined.pop().steps, *steps]
            if steps:
                step = pl.col("step")
                attempt.steps = (
                    pl.concat(steps)
                    .filter(step > step.cum_max().shift(1).fill_null(0))
                    .with_columns(
                        count=step.diff().fill_null(1),
                        start_us=pl.col("end_us").shift(1).fill_null(pl.col("start_us")),
                    )
                )
                if hang := own[-1].hang:
                    # Only now is it known that no step follows, and nothing is known of start-up.
                    attempt.is_watched = attempt.is_stalled = True
                    attempt.start_us, attempt.end_us = attempt.steps["start_us"][0], hang.end_us
            joined.append(attempt)
        return joined

    def notes(self, has_timings: bool) -> Iterator[str]:
        yield from self.ras.notes
        yield from self.logs.notes(has_timings) if self.logs else ()
        for profile in self.profiles:
            yield from profile.notes()
        for dumps, hang in zip(self.dump_sets, self.dump_hangs, strict=True):
            if hang:
                continue
            yield "The Flight Recorder dumps show no unfinished operation."
            missing = sorted(set(range(dumps.ranks)) - set(dumps.groups["rank"]))
            if missing and (dumps.entries["backend"] == "gloo").any():
                yield (
                    f"There is no dump from {name_ranks(missing)}, and Gloo marks a timeout as it "
                    "does a finish, so the dumps cannot tell whether the others waited in vain."
                )


def _has_lost_entries(dumps: DumpSet) -> bool:
    return bool(dumps.entries.select((pl.col("record").min().over("rank") > 0).any()).item())


def _length_us(launch: Launch) -> int:
    start_us, end_us = launch.span_us or (0, 0)
    return end_us - start_us


def _overlapping(launch: Launch, others: Sequence[Launch]) -> list[Launch]:
    start_us, end_us = launch.span_us or (0, 0)
    return [o for o in others if o.span_us and o.span_us[0] <= end_us and start_us <= o.span_us[1]]
