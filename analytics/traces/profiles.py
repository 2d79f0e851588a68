"""Profiler traces of the same stretch on different ranks: their collectives, steps and hang."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from flopledger.analytics.assembly.model import STEP_ROWS
from flopledger.analytics.findings import INDIRECT, name_ranks
from flopledger.analytics.traces.dump_hangs import waits_of
from flopledger.analytics.traces.timing import as_collectives
from flopledger.analytics.traces.waits import Hang, judge
from flopledger.core.frames import INT, TEXT, US_PER_S
from flopledger.core.operations import P2P
from flopledger.core.traces import Traced

WORLD = "world"
"""Stands for the group of operations that name none, once they prove to be of all ranks."""

_CLOCK_SLACK_US = 60 * US_PER_S
# Members leave a collective together. Ends may differ by this share of its usual length.
_END_SPREAD_SHARE = 0.1
_HUNG_FLOOR_US, _HUNG_STEPS = US_PER_S, 5
_STUB_SHARE = 0.1
_KIND, _RANK, _END = pl.col("kind"), pl.col("rank"), pl.col("end_us")


@dataclass
class Profile:
    events: pl.DataFrame

    @cached_property
    def windows(self) -> pl.DataFrame:
        return self.events.filter(_KIND == Traced.WINDOW)

    @cached_property
    def ranks(self) -> int:
        stated, highest = self.windows.select(pl.col("world_size").max(), _RANK.max()).row(0)
        return int(stated or max(len(self.windows), (highest or 0) + 1))

    @cached_property
    def span_us(self) -> tuple[int, int]:
        start_us, end_us = self.windows.select(pl.col("time_us").min(), _END.max()).row(0)
        return start_us, end_us

    @cached_property
    def operations(self) -> pl.DataFrame:
        """Those that were timed, with a `seq` that the members of a named group share."""
        return _numbered(self._of_kind(Traced.TIMED), self.ranks)

    def _of_kind(self, kind: Traced) -> pl.DataFrame:
        own = self.events.filter(kind == _KIND, _RANK.is_not_null()).sort("rank", "time_us")
        return own.with_columns(is_p2p=pl.col("op").is_in(P2P))

    @cached_property
    def collectives(self) -> pl.DataFrame:
        operations = self.operations
        if self.hang:
            operations = operations.join(self._unfinished, on=("stream", "record"), how="anti")
        group_rank = pl.coalesce("group_rank", _RANK.rank("dense").over("group").cast(INT) - 1)
        is_placed = ~pl.col("group").is_in(["", WORLD])
        return as_collectives(
            operations.with_columns(
                comm="group",
                comm_rank=pl.when(is_placed).then(group_rank).otherwise("rank"),
                comm_size=pl.col("group_size").fill_null(self.ranks),
                start="time_us",
                time="end_us",
                duration_us=pl.col("duration_us").round(),
                gpu_timed=True,
            )
        )

    @cached_property
    def steps(self) -> pl.DataFrame:
        """As the lowest rank marked them, without one that hung or had only just begun."""
        marks = self.events.filter(_KIND == Traced.STEP).sort("rank", "stream", "step")
        marks = (
            marks.filter(pl.col("stream") == pl.col("stream").first()).unique("step").sort("step")
        )
        is_stub = pl.col("duration_us") < _STUB_SHARE * pl.col("duration_us").median()
        marks = marks.filter(~(is_stub & (pl.col("step") == pl.col("step").max())))
        if self.hang and len(self._unfinished):
            marks = marks.filter(pl.col("step") < (self._unfinished["step"].min() or 0))
        return STEP_ROWS.conform(
            marks.select(
                "end_us",
                # The profiler counts from 0.
                step=pl.col("step") + 1,
                count=1,
                start_us=_END.shift(1).fill_null(pl.col("time_us")),
                reported_s=pl.col("duration_us") / US_PER_S,
            )
        )

    def notes(self) -> Iterator[str]:
        traced = self.windows["rank"].count()
        if 0 < traced < self.ranks:
            yield f"Profiler traces cover {traced:,} of the {self.ranks:,} ranks."
        if unmatched := len(self.operations.filter(~pl.col("is_p2p"), pl.col("group") == "")):
            yield (
                f"{unmatched:,} traced operations name no process group, and their order does not "
                "match them across ranks, so they cannot point to a rank. PyTorch 2.3 and later "
                "name the group of an NCCL kernel."
            )
        timed = self.events.filter(_KIND == Traced.TIMED).drop_nulls("overlapped_us")
        if total_us := timed["duration_us"].sum():
            share = float(timed["overlapped_us"].sum()) / float(total_us)
            yield f"In the traces, other kernels ran during {share:.1%} of NCCL's kernel time."

    @cached_property
    def _calls(self) -> pl.DataFrame:
        """A kernel that never ends is in no trace, so under NCCL only its call shows a hang."""
        if (self.windows["backend"] == "gloo").any():
            return self.operations
        return _numbered(self._of_kind(Traced.CALL), self.ranks)

    @cached_property
    def _unfinished(self) -> pl.DataFrame:
        """The operations in which ranks spent the end of their traces, far beyond a step."""
        calls, time_us = self._calls, pl.col("time_us")
        steps = self.events.filter(_KIND == Traced.STEP)
        # The longest stretches are a step or less, but for the few that hold a pause or the hang.
        usual_us = (
            steps.select(pl.col("duration_us").quantile(0.5, "lower")).item()
            if steps["step"].n_unique() > 2
            else calls.select(time_us.diff().over("rank").quantile(0.9, "lower")).item()
        )
        limit_us = max(_HUNG_FLOOR_US, _HUNG_STEPS * (usual_us or 0))
        if calls is self.operations:
            ran_long = pl.col("duration_us") > limit_us
            # The job lived on if anything that began afterwards was quick, and is not an error.
            since_us = time_us.filter(ran_long).max().over("rank")
            until_us = _END.filter(ran_long).max().over("rank")
            is_last = time_us.max().over("rank") < until_us + (usual_us or 0) / 2
            began_us = time_us.filter(ran_long & (_END > since_us)).min().over("rank")  # noqa: SIM300
            return calls.filter(is_last & (time_us >= began_us))
        ran = self._of_kind(Traced.TIMED).group_by("rank").agg(ran_us=_END.max())
        ends = self.windows.select("rank", closed_us="end_us").join(ran, on="rank")
        return calls.join(ends, on="rank", maintain_order="left").filter(
            time_us > pl.col("ran_us"),
            pl.col("closed_us") - time_us.max().over("rank") > limit_us,
        )

    @cached_property
    def hang(self) -> Hang | None:
        if self._calls.is_empty() or self._unfinished.is_empty():
            return None
        entries = self._calls.with_columns(
            finished=~pl.struct("stream", "record").is_in(
                self._unfinished.select(pl.struct("stream", "record")).to_series().implode()
            ),
            caller=pl.lit(None, TEXT),
            peer=pl.lit(None, INT),
        )
        # A rank whose trace closed early has nothing to say, unless it closed in the same step.
        began_us, step = self._unfinished.select(pl.col("time_us", "step").min()).row(0)
        reach = (
            self.events.group_by("rank").agg(_END.max(), pl.col("step").max()).drop_nulls("rank")
        )
        is_near = pl.col("step") >= step - 1 if step else began_us - _CLOCK_SLACK_US < _END
        groups = reach.filter(is_near).select("rank", group=pl.lit(""), description=pl.lit(""))
        users = entries.group_by("group").agg(_RANK.unique(), pl.col("group_size").max())
        members = {
            group: set(range(self.ranks) if group == WORLD or size == self.ranks else ranks)
            for group, ranks, size in users.iter_rows()
            if group
        }
        waits = waits_of(groups, entries.filter(pl.col("group") != ""), members)
        if not waits.pending:
            return None
        waits.source, waits.silent = "traces", "left no trace"
        finding = judge(waits)
        is_gloo = self._calls is self.operations
        # Where every member took part, a long last operation may well have finished.
        if is_gloo and not (finding.ranks or finding.is_the_programs):
            return None
        finding.start_us = began_us
        finding.end_us = self._unfinished.select(_END.max()).item() if is_gloo else self.span_us[1]
        waiting = name_ranks(sorted(waits.pending))
        waited_s = ((finding.end_us or 0) - began_us) / US_PER_S
        finding.evidence.append(f"The traces of {waiting} end with a wait of {waited_s:,.1f} s.")
        finding.confidence = min(finding.confidence, INDIRECT)
        hosts = self.windows.filter(_RANK.is_in(finding.ranks))["host"]
        finding.hosts = sorted(set(hosts) - {""})
        return finding


def _numbered(operations: pl.DataFrame, ranks: int) -> pl.DataFrame:
    """By the trace's own numbers, or else by order, which each marked step sets right again."""
    group, step, is_p2p = pl.col("group"), pl.col("step"), pl.col("is_p2p")
    series = ("group", "is_p2p")
    own = pl.len().over(*series, "rank")
    # Windows that open at different operations differ in length.
    by_step = (own.n_unique().over(series) > 1) & step.is_not_null().all().over(series)
    order = pl.int_range(pl.len(), dtype=INT)
    keyed = operations.with_columns(part=pl.when(by_step).then(step).otherwise(0)).with_columns(
        at=pl.when(pl.col("seq").is_not_null().all().over(series) & ~is_p2p)
        .then(pl.struct(part=pl.lit(0, INT), n="seq"))
        .otherwise(pl.struct("part", n=order.over(*series, "rank", "part")))
    )
    numbered = keyed.with_columns(seq=pl.col("at").rank("dense").over(series).cast(INT))
    is_nameless = (group == "") & ~is_p2p
    if _are_of_one_group(numbered.filter(is_nameless), ranks):
        numbered = numbered.with_columns(
            group=pl.when(is_nameless).then(pl.lit(WORLD)).otherwise(group)
        )
    return numbered.drop("part", "at")


def _are_of_one_group(operations: pl.DataFrame, ranks: int) -> bool:
    """Every rank ran them in one order, and left each with the others, whatever its clock."""
    if operations["rank"].n_unique() < max(ranks, 2):
        return False
    shared = operations.filter(pl.len().over("seq") == ranks)
    if (
        len(shared) * 2 < len(operations)
        or shared.select((pl.col("op").n_unique().over("seq") > 1).mean() > 0.1).item()
    ):
        return False
    late_us = pl.col("late_us")
    spreads = (
        shared.with_columns(late_us=_END - _END.min().over("seq"))
        .with_columns(late_us=late_us - late_us.median().over("rank"))
        .group_by("seq")
        .agg(spread_us=late_us.max() - late_us.min(), longest_us=pl.col("duration_us").max())
    )
    is_together = pl.col("spread_us") <= _END_SPREAD_SHARE * pl.col("longest_us")
    return bool(spreads.select(is_together.mean() >= 0.75).item())


def split_profiles(events: pl.DataFrame) -> list[Profile]:
    """A profile has one trace of each rank. A schedule that repeats gives several."""
    events = events.with_columns(end_us=pl.col("time_us") + pl.col("duration_us").round().cast(INT))
    first_steps = events.filter(_KIND == Traced.STEP).group_by("stream").agg(pl.col("step").min())
    windows = (
        events.filter(_KIND == Traced.WINDOW)
        .select("stream", "rank", "pid", "time_us", "end_us")
        .sort("time_us", "stream")
        .unique(["rank", "pid", "time_us"], keep="first", maintain_order=True)
        .join(first_steps, on="stream", how="left", maintain_order="left")
    )
    sets: list[tuple[int | None, int, dict[object, int]]] = []
    for stream, rank, pid, start_us, end_us, step in windows.iter_rows():
        who = ("pid", pid) if rank is None else rank
        for first_step, until_us, held in reversed(sets):
            if who not in held and first_step == step and start_us < until_us + _CLOCK_SLACK_US:
                held[who] = stream
                break
        else:
            sets.append((step, end_us, {who: stream}))
    profile_of = {stream: n for n, (*_, held) in enumerate(sets) for stream in held.values()}
    parts = events.with_columns(
        profile=pl.col("stream").replace_strict(
            pl.Series(list(profile_of), dtype=pl.UInt64), list(profile_of.values()), default=None
        )
    ).partition_by("profile", as_dict=True, include_key=False)
    return [Profile(parts[n,]) for n in range(len(sets))]
