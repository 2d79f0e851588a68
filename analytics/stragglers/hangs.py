"""The culprits of a hang, from one set of Flight Recorder dumps.

Reporting a timeout does not make a rank guilty, nor does having enqueued an operation clear it.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import polars as pl

from flopledger.analytics.findings import DIRECT, INDIRECT, WEAK, Finding, name_ranks

Operation = dict[str, Any]

# One member can finish these without the others, so its progress proves nothing about them.
_ROOTED = ("broadcast", "reduce", "gather", "scatter", "_broadcast_oop", "_reduce_oop")
_MAX_EVIDENCE = 8
_DEFAULT_GROUP = "0"


@dataclass
class _Dumps:
    dumped: set[int]
    members: dict[str, set[int]]
    labels: dict[str, str]
    pending: dict[int, list[Operation]]
    """Unfinished operations of each rank that has any, oldest first."""
    entered: dict[tuple[str, int], int]
    """By group and rank, the number of the last collective enqueued."""
    passed: dict[str, dict[int, int]]
    """By group and rank, the number of the last collective known to have finished."""

    def describe(self, op: Operation) -> str:
        return f"{op['op']} {op['seq']} of {self.labels.get(op['group'], 'group ' + op['group'])}"

    def partners(self, op: Operation) -> set[int]:
        if op["is_p2p"]:
            return set() if op["peer"] is None else {op["peer"]}
        return self.members[op["group"]]


def find_hang(groups: pl.DataFrame, entries: pl.DataFrame) -> Finding | None:
    timed_out = _timed_out(groups, entries)
    entries = entries.with_columns(finished=pl.col("finished") & ~timed_out)
    dumps = _read(groups, entries)
    if not dumps.pending:
        return None
    blamed = _mismatched(dumps)
    # Culprits are the few. When most ranks have nothing pending, the dumps were not taken
    # together, or it is the waiting ranks that strayed.
    if len(dumps.pending) * 2 >= len(dumps.dumped):
        blamed = _stuck(dumps) | _absent(dumps) | blamed
    missing = sorted(set().union(*dumps.members.values()) - dumps.dumped)
    if blamed:
        finding = _blaming(blamed, DIRECT, "stopped")
    elif len(missing) <= len(dumps.dumped) and (suspects := _undumped(dumps)):
        finding = _blaming(suspects, WEAK, "wrote no dump and may have stopped")
    else:
        finding = _blaming_nobody(dumps)
    if missing:
        finding.evidence.append(f"There is no dump from {name_ranks(missing)}: state unknown.")
        finding.confidence = min(finding.confidence, INDIRECT)
    if timed_out.any():
        finding.evidence.append("An operation that ended without one member is read as timed out.")
        finding.confidence = min(finding.confidence, INDIRECT)
    finding.start_us = min(ops[0]["time_us"] for ops in dumps.pending.values())
    return finding


def _timed_out(groups: pl.DataFrame, entries: pl.DataFrame) -> pl.Series:
    """Gloo retires what timed out just as what finished. But nothing finishes a member short."""
    listed = groups.filter(pl.col("members").list.len() > 0)["group"].implode()
    seq, is_collective = pl.col("seq"), ~pl.col("is_p2p")
    # Dumps of a healthy job, taken at different moments, are further apart than one operation.
    behind = (
        entries.filter(is_collective)
        .group_by("group", "rank")
        .agg(seq.max())
        .group_by("group")
        .agg(seq.min())
    )
    return entries.select(
        pl.col("finished")
        & is_collective
        & ~pl.col("group").is_in(listed)
        & ~pl.col("op").is_in(_ROOTED)
        & (pl.col("record") == pl.col("record").max().over("rank"))
        & (seq - 1 == pl.col("group").replace_strict(dict(behind.iter_rows()), default=-2))
    ).to_series()


def _read(groups: pl.DataFrame, entries: pl.DataFrame) -> _Dumps:
    members: dict[str, set[int]] = defaultdict(set)
    labels = {}
    for group, description, ranks in (
        groups.unique("group").select("group", "description", "members").iter_rows()
    ):
        members[group].update(ranks)
        labels[group] = f"group {group}" + (f" ({description})" if description else "")
    # Gloo's dumps list no members, but a rank with an operation in a group is in it.
    for group, rank in entries.select("group", "rank").unique().iter_rows():
        members[group].add(rank)
    # The default group holds everyone, also a frozen rank whose dump is empty.
    if _DEFAULT_GROUP in members:
        members[_DEFAULT_GROUP].update(groups["rank"])
    pending: dict[int, list[Operation]] = defaultdict(list)
    for op in entries.filter(~pl.col("finished")).sort("rank", "record").iter_rows(named=True):
        pending[op["rank"]].append(op)
    seq, finished = pl.col("seq"), pl.col("finished")
    progress = (
        entries.filter(~pl.col("is_p2p"))
        .group_by("group", "rank")
        .agg(entered=seq.max(), passed=(seq.filter(~finished).min() - 1).fill_null(seq.max()))
    )
    entered, passed = {}, defaultdict[str, dict[int, int]](dict)
    for group, rank, last_entered, last_passed in progress.iter_rows():
        entered[group, rank], passed[group][rank] = last_entered, last_passed
    return _Dumps(set(groups["rank"]), members, labels, dict(pending), entered, passed)


def _stuck(dumps: _Dumps) -> dict[int, str]:
    """Ranks still inside a collective that a peer has finished: their GPU stopped."""
    furthest = {group: max(ranks.values()) for group, ranks in dumps.passed.items()}
    blamed = {}
    for rank, ops in dumps.pending.items():
        for op in ops:
            if not op["is_p2p"] and op["op"] not in _ROOTED and op["seq"] <= furthest[op["group"]]:
                blamed[rank] = (
                    f"Rank {rank} is still in {dumps.describe(op)}, which a peer finished."
                )
                break
    return blamed


def _absent(dumps: _Dumps) -> dict[int, str]:
    """Ranks with nothing pending while a peer waits for them: their process stopped."""
    idle = dumps.dumped - dumps.pending.keys()
    blamed: dict[int, str] = {}
    for waiter, ops in dumps.pending.items():
        for op in ops:
            for rank in (idle & dumps.partners(op)) - blamed.keys():
                if op["is_p2p"] or dumps.entered.get((op["group"], rank), -1) < op["seq"]:
                    blamed[rank] = (
                        f"Rank {rank} has nothing pending, while rank {waiter} waits for it in "
                        f"{dumps.describe(op)}."
                    )
    return blamed


def _mismatched(dumps: _Dumps) -> dict[int, str]:
    """Ranks that called another operation than most of their group did."""
    calls: dict[tuple[str, int], dict[int, Operation]] = defaultdict(dict)
    for rank, ops in dumps.pending.items():
        for op in ops:
            if not op["is_p2p"]:
                calls[op["group"], op["seq"]].setdefault(rank, op)
    blamed: dict[int, str] = {}
    for _, by_rank in sorted(calls.items()):
        usual, votes = Counter(op["op"] for op in by_rank.values()).most_common(1)[0]
        for rank, op in by_rank.items() if votes * 2 > len(by_rank) else ():
            if op["op"] != usual:
                reason = f"Rank {rank} called {dumps.describe(op)}, where its peers called {usual}."
                blamed.setdefault(rank, reason)
    return blamed


def _undumped(dumps: _Dumps) -> dict[int, str]:
    """Ranks with no dump, when all the rest of a group is blocked on one collective with them."""
    blocked: dict[tuple[str, int], list[Operation]] = defaultdict(list)
    for op in (ops[0] for ops in dumps.pending.values() if not ops[0]["is_p2p"]):
        blocked[op["group"], op["seq"]].append(op)
    suspects = {}
    for ops in blocked.values():
        others = dumps.partners(ops[0]) - {op["rank"] for op in ops}
        if others.isdisjoint(dumps.dumped) and len(others) <= len(ops):
            for rank in others:
                suspects[rank] = f"Every other member waits in {dumps.describe(ops[0])}."
    return suspects


def _blaming(reasons: dict[int, str], confidence: float, what: str) -> Finding:
    ranks = sorted(reasons)
    return Finding(
        kind="hang",
        summary=f"The job hung: {name_ranks(ranks)} {what}, and the others waited.",
        action=f"Read the stderr of {name_ranks(ranks)} and the kernel log of the same hosts "
        "(dmesg | grep -i xid) before running there again.",
        confidence=confidence,
        ranks=ranks,
        evidence=list(dict.fromkeys(reasons[rank] for rank in ranks))[:_MAX_EVIDENCE],
    )


def _blaming_nobody(dumps: _Dumps) -> Finding:
    waiting: dict[str, list[int]] = defaultdict(list)
    for rank, ops in sorted(dumps.pending.items()):
        waiting[dumps.describe(ops[0])].append(rank)
    ordered = sorted(waiting.items(), key=lambda item: -len(item[1]))
    return Finding(
        kind="hang",
        summary=f"The dumps show an unfinished {ordered[0][0]}, but single out no rank.",
        action="Collect every rank's dump from the same moment. If all are there, check the "
        "network between that group's hosts.",
        confidence=WEAK,
        evidence=[
            f"Waiting in {op}: {name_ranks(ranks)}." for op, ranks in ordered[:_MAX_EVIDENCE]
        ],
    )
