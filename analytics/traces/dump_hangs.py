"""The hang in one set of Flight Recorder dumps, if they show one."""

from collections import defaultdict

import polars as pl

from flopledger.analytics.findings import INDIRECT, name_ranks
from flopledger.analytics.traces.dump_sets import members_of
from flopledger.analytics.traces.waits import Hang, Operation, Waits, judge
from flopledger.core.frames import US_PER_S
from flopledger.core.operations import ROOTED, SAME_INPUT, nccl_name

_MAX_STACKS = 2
_STACK_LINES = 4
_LONGEST_PATTERN = 500
_SEQ, _FINISHED, _IS_COLLECTIVE = pl.col("seq"), pl.col("finished"), ~pl.col("is_p2p")


def find_hang(groups: pl.DataFrame, entries: pl.DataFrame) -> Hang | None:
    members = members_of(groups, entries)
    entries = entries.sort("rank", "record").with_columns(
        name=pl.col("op").replace({op: nccl_name(op) for op in entries["op"].unique()})
    )
    timed_out = _gloo_timeouts(entries, members, set(groups["rank"]))
    entries = entries.with_columns(finished=_FINISHED & ~timed_out)
    if entries["finished"].all():
        return None
    finding = judge(waits_of(groups, entries, members))
    finding.evidence += _whereabouts(finding.ranks, groups, entries)
    if missing := sorted(set().union(*members.values()) - set(groups["rank"])):
        finding.evidence.append(f"There is no dump from {name_ranks(missing)}: state unknown.")
        finding.confidence = min(finding.confidence, INDIRECT)
    if timed_out.any():
        finding.evidence.append("Gloo ended operations that cannot have finished: they timed out.")
        finding.confidence = min(finding.confidence, INDIRECT)
    own = groups.filter(pl.col("rank").is_in(finding.ranks))
    finding.hosts = sorted(set(own["host"].drop_nulls()) - {""})
    unfinished, time_us = entries.filter(~_FINISHED), pl.col("time_us")
    gave_up_us = (time_us + pl.col("timeout_us")).filter("retired").min()
    finding.start_us, gave_up = unfinished.select(time_us.min(), end=gave_up_us).row(0)
    finding.end_us = gave_up or groups.select(pl.col("taken_us").max()).item()
    return finding


def waits_of(groups: pl.DataFrame, entries: pl.DataFrame, members: dict[str, set[int]]) -> Waits:
    """`entries` are in the order of their ranks' calls."""
    described = groups.filter(~pl.col("description").is_in(["", "undefined"])).unique("group")
    labels = {
        group: f"group {group} ({description})"
        for group, description in described.select("group", "description").iter_rows()
    }
    pending: dict[int, list[Operation]] = defaultdict(list)
    unfinished = entries.filter(~_FINISHED).with_columns(size=pl.format("{} bytes", "size_bytes"))
    for row in unfinished.select(Operation._fields).iter_rows():
        pending[row[0]].append(Operation(*row))
    progress = (
        entries.filter(_IS_COLLECTIVE)
        .group_by("group", "rank")
        .agg(entered=_SEQ.max(), passed=(_SEQ.filter(~_FINISHED).min() - 1).fill_null(_SEQ.max()))
    )
    return Waits(
        source="dumps",
        silent="wrote no dump",
        known=set(groups["rank"]),
        members=members,
        pending=dict(pending),
        entered={(group, rank): seq for group, rank, seq, _ in progress.iter_rows()},
        passed=dict(progress.group_by("group").agg(pl.col("passed").max()).iter_rows()),
        labels=labels,
    )


def _gloo_timeouts(
    entries: pl.DataFrame, members: dict[str, set[int]], dumped: set[int]
) -> pl.Series:
    """Gloo retires what timed out just as what finished. But nothing finishes a member short, or
    with members that disagree on what it is."""
    first_failed: dict[str, int | None] = {}
    gloo = entries.filter(_IS_COLLECTIVE, pl.col("backend") == "gloo")
    for (group,), own in gloo.partition_by("group", as_dict=True).items():
        last = dict(own.group_by("rank").agg(_SEQ.max()).iter_rows())
        # A ring can have lost all of a quiet group's entries, but an empty dump has lost none.
        frozen = (members[group] & dumped) - set(entries["rank"].unique())
        entered = 0 if frozen else min(last.values())
        tail = own.filter(pl.col("seq") >= entered)
        if (seq := _first_disagreement(tail)) is not None:
            first_failed[group] = seq
        elif _stopped_short(own, entered):
            beyond = tail.filter(pl.col("seq") > entered, ~pl.col("name").is_in(ROOTED))
            first_failed[group] = beyond.select(_SEQ.min()).item()
    failed_from = pl.col("group").replace_strict(first_failed, default=None, return_dtype=pl.Int64)
    return entries.select(
        (_FINISHED & _IS_COLLECTIVE & (failed_from <= _SEQ)).fill_null(False)
    ).to_series()


def _first_disagreement(entries: pl.DataFrame) -> int | None:
    size = pl.col("size_bytes").filter(pl.col("name").is_in(SAME_INPUT)).drop_nulls()
    differs = (pl.col("name").n_unique() > 1) | (size.n_unique() > 1)
    seq: int | None = entries.group_by("seq").agg(differs).select(_SEQ.filter("name").min()).item()
    return seq


def _stopped_short(entries: pl.DataFrame, entered: int) -> bool:
    """Others went past a member by no more than a step. Further, and its dump is just older."""
    furthest = entries.filter(pl.col("rank") == pl.col("rank").get(_SEQ.arg_max()))
    done, beyond = furthest.filter(entered >= _SEQ), furthest.filter(entered < _SEQ)
    if len(beyond) <= 1:
        return len(beyond) == 1
    calls = done.select(pl.concat_str("name", "shape", pl.col("caller").fill_null(""))).to_series()
    if len(beyond) <= _pattern_length(calls.tail(3 * _LONGEST_PATTERN).to_list()):
        return True
    # A step's calls can all be alike, and then only their times tell that they are one burst.
    gaps_us = beyond.select(gap=pl.col("time_us").diff(), limit="timeout_us").drop_nulls("gap")
    busy_us = gaps_us.filter((pl.col("gap") < pl.col("limit")).fill_null(True))["gap"].sum()
    usual_us = done.select(pl.col("time_us").diff().top_k(3).min()).item()
    return bool(busy_us < (usual_us or 0) / 2)


def _pattern_length(calls: list[str]) -> int:
    """That of the longest-lived pattern with which the calls end, or 1."""

    def repeated(length: int) -> int:
        pairs = zip(reversed(calls), reversed(calls[:-length]), strict=False)
        return next((n for n, (a, b) in enumerate(pairs) if a != b), len(calls) - length)

    runs = {length: repeated(length) for length in range(1, len(calls) // 2 + 1)}
    whole = [length for length, run in runs.items() if run >= length]
    return max(whole, key=lambda length: (runs[length] + length, -length), default=1)


def _whereabouts(ranks: list[int], groups: pl.DataFrame, entries: pl.DataFrame) -> list[str]:
    """Where in the program the first culprits were, and how long the others had waited."""
    evidence = []
    for rank in ranks[:_MAX_STACKS]:
        is_own = pl.col("rank") == rank
        if stack := next(iter(groups.filter(is_own)["stack"].drop_nulls()), None):
            lines = [line.strip() for line in stack.strip().splitlines()[-_STACK_LINES:]]
            evidence.append(f"Rank {rank} was in: {' > '.join(lines)}")
        elif len(last := entries.filter(is_own).tail(1).drop_nulls("caller")):
            evidence.append(f"Rank {rank} last called {last['op'][0]}, from {last['caller'][0]}.")
    taken_us = groups.select(pl.col("taken_us").max()).item()
    if taken_us:
        since_us = entries.filter(~_FINISHED).select(pl.col("time_us").min()).item()
        evidence.append(f"The wait had lasted {max(taken_us - since_us, 0) / US_PER_S:,.0f} s.")
    return evidence
