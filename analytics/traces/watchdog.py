"""The hang behind the timeouts that PyTorch's watchdog logged."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import polars as pl

from flopledger.analytics.assembly.model import Stream
from flopledger.analytics.findings import INDIRECT, name_ranks
from flopledger.analytics.traces.dump_sets import DEFAULT_GROUP, ONE_HANG_US
from flopledger.analytics.traces.waits import Hang, Operation, Waits, judge
from flopledger.core.frames import US_PER_S
from flopledger.core.operations import P2P
from flopledger.core.traces import DATED_US, FATAL, Said

# A log often holds one node's ranks only, so more silent ranks than this prove nothing.
_MOST_SILENT = 0.25
_SAME_END_US = 120 * US_PER_S
_KIND = pl.col("kind")
_WHO = pl.coalesce("rank", "comm_rank")

Line = dict[str, Any]


def split_episodes(lines: pl.DataFrame, streams: Mapping[int, Stream]) -> list[pl.DataFrame]:
    """The lines of each hang. One file can hold several launches, and one launch many files."""
    episodes: list[list[pl.DataFrame]] = []
    held: list[tuple[set[int], int | None]] = []
    told = lines.filter(~_KIND.is_in([Said.CALL, Said.AVERAGE])).sort("line", "part")
    # The last repeat of a timeout lacks the global rank that the others have.
    is_repeat = (pl.col("detail") == FATAL) & pl.col("rank").is_null()
    told = told.filter(~(is_repeat & (pl.col("rank").count().over("stream") > 0)).fill_null(False))
    files = told.partition_by("stream", as_dict=True)
    for key in sorted(files, key=lambda key: streams[key[0]].path):
        launches = files[key].with_columns(launch=pl.Series(_launch_numbers(files[key])))
        for part in launches.partition_by("launch", include_key=False):
            said = part.filter(_KIND.is_in([Said.TIMEOUT, Said.PROGRESS]))
            if said.is_empty():
                continue
            ranks = set(said.select(_WHO).to_series())
            at_us = said.select(pl.col("time_us").min()).item()
            for (others, other_us), parts in zip(held, episodes, strict=True):
                is_apart = at_us and other_us and abs(at_us - other_us) > ONE_HANG_US
                if others.isdisjoint(ranks) and not is_apart:
                    others |= ranks
                    parts.append(part)
                    break
            else:
                held.append((ranks, at_us))
                episodes.append([part])
    joined = (pl.concat(parts) for parts in episodes)
    return [episode for episode in joined if Said.TIMEOUT in episode["kind"]]


def _launch_numbers(lines: pl.DataFrame) -> list[int]:
    """A launch is over when a rank is another process, or one that has died times out anew.

    NCCL's own lines are buffered, so the first of a launch can come after its timeouts.
    """
    numbers, launch, last_us = [], 0, None
    dead: set[int] = set()
    timed_out = False
    pids: dict[int, int] = {}
    is_widest = (_KIND == Said.INIT) & (pl.col("comm_size") == pl.col("comm_size").max())
    rows = lines.select("kind", _WHO, "time_us", "detail", pl.when(is_widest).then("pid"))
    for kind, who, time_us, detail, pid in rows.iter_rows():
        is_timeout = kind == Said.TIMEOUT
        if is_timeout and time_us and last_us:
            is_new = abs(time_us - last_us) > (_SAME_END_US if who in dead else ONE_HANG_US)
        else:
            is_new = is_timeout and detail != FATAL and who in dead
        if is_new or (timed_out and pid and pids.get(who, pid) != pid):
            launch, timed_out, last_us, dead, pids = launch + 1, False, None, set(), {}
        if pid:
            pids[who] = pid
        if is_timeout:
            timed_out, last_us = True, time_us or last_us
            dead |= {who} if detail == FATAL else set()
        numbers.append(launch)
    return numbers


def watchdog_hang(lines: pl.DataFrame, world: int | None) -> Hang:
    said = lines.filter(_KIND.is_in([Said.TIMEOUT, Said.PROGRESS])).with_columns(who=_WHO)
    timeouts = said.filter(_KIND == Said.TIMEOUT)
    waits = _waits(said.to_dicts(), world)
    hang = judge(waits)
    # The watchdog tells of one group at a time, and the first rank to die can cut the rest short.
    hang.confidence = min(hang.confidence, INDIRECT)
    everyone = waits.members[DEFAULT_GROUP]
    if not hang.ranks and (silent := sorted(everyone - waits.known)):
        hang.evidence.append(f"There is no timeout from {name_ranks(silent)}: state unknown.")
    hang.waited_us = timeouts.select(pl.col("duration_us").max()).item()
    hang.evidence.append(
        f"The watchdog of {name_ranks(sorted(waits.pending))} gave up after "
        f"{(hang.waited_us or 0) / US_PER_S:,.0f} s."
    )
    dated = timeouts.filter(pl.col("time_us") > DATED_US)
    hang.start_us, hang.end_us = dated.select(
        (pl.col("time_us") - pl.col("duration_us")).min(), end=pl.col("time_us").max()
    ).row(0)
    return hang


def _waits(lines: list[Line], world: int | None) -> Waits:
    _name_groups(lines)
    known = {line["who"] for line in lines}
    everyone = set(range(max(world or 0, max(known) + 1)))
    by_group: dict[str, list[Line]] = defaultdict(list)
    for line in lines:
        by_group[line["comm"]].append(line)
    members, labels = {DEFAULT_GROUP: everyone}, {}
    for group, own in by_group.items():
        # Trainers often work in a copy of the default group. Its ranks are the global ones, as
        # are those of the first of a job's small groups, which is why most must be seen.
        ranks = {line["who"] for line in own}
        is_copy = len(ranks) * 2 > len(everyone) and all(n["who"] == n["comm_rank"] for n in own)
        members[group] = everyone if is_copy or group == DEFAULT_GROUP else ranks
        description = next(filter(None, (line["description"] for line in own)), "undefined")
        name = "an unnamed group" if group.startswith("?") else f"group {group.partition('/')[0]}"
        labels[group] = name if description == "undefined" else f"{name} ({description})"
    pending: dict[int, dict[tuple[str, int], Operation]] = defaultdict(dict)
    entered: dict[tuple[str, int], int] = {}
    passed: dict[str, int] = {}
    for line in lines:
        rank, group, seq = line["who"], line["comm"], -1 if line["seq"] is None else line["seq"]
        if line["kind"] == Said.TIMEOUT:
            size = None if line["elements"] is None else f"{line['elements']:,} elements"
            op = Operation(rank, group, seq, line["op"], line["op"] in P2P, size=size)
            pending[rank].setdefault((group, seq), op)
            done = -1 if op.is_p2p else min(s for g, s in pending[rank] if g == group) - 1
        else:
            entered[group, rank] = line["enqueued"] or 0
            done = -1 if line["completed"] is None else line["completed"]
        # A rank's sends and receives advance the same counters.
        if not any(op.is_p2p for op in pending.get(rank, {}).values()):
            passed[group] = max(passed.get(group, -1), done)
    # Told to dump before its own time was up, such a rank waits like the rest.
    for line in lines:
        if line["kind"] == Said.PROGRESS and line["who"] not in pending:
            _add_unfinished(line, pending)
    return Waits(
        source="watchdog's lines",
        silent="logged no timeout",
        known=known,
        members=members,
        pending={rank: list(ops.values()) for rank, ops in pending.items()},
        entered=entered,
        passed=passed,
        labels=labels,
        most_silent=_MOST_SILENT,
        hides_groups=any(ranks != everyone for ranks in members.values()),
    )


def _add_unfinished(line: Line, pending: dict[int, dict[tuple[str, int], Operation]]) -> None:
    if line["completed"] is not None and line["completed"] < line["enqueued"]:
        key = line["comm"], max(line["completed"], 0) + 1
        same = next((ops[key] for ops in pending.values() if key in ops), None)
        op = same or Operation(line["who"], *key, "")
        pending[line["who"]][key] = op._replace(rank=line["who"], op=op.op or "operation")


def _name_groups(lines: list[Line]) -> None:
    """A timeout's first line names no group, but the lines that follow it do."""
    named = {(n["who"], n["comm_rank"], n["seq"]): n["comm"] for n in lines if n["comm"]}
    holders: dict[tuple[str, int], set[int]] = defaultdict(set)
    for line in lines:
        line["comm"] = line["comm"] or named.get((line["who"], line["comm_rank"], line["seq"]))
    unnamed = [line for line in lines if not line["comm"]]
    groups = {line["comm"] for line in lines if line["comm"] and line["seq"] is not None}
    for line in unnamed:
        is_global = all(one["who"] == one["comm_rank"] for one in unnamed)
        only = next(iter(groups)) if len(groups) == 1 else None
        line["comm"] = only or ("?" if is_global and not groups else f"?{line['who']}")
    for line in lines:
        holders[line["comm"], line["comm_rank"]].add(line["who"])
    # Older versions number groups within each process, so that one number stands for many.
    shared = {group for (group, _), ranks in holders.items() if len(ranks) > 1}
    for line in lines:
        if line["comm"] in shared:
            line["comm"] = f"{line['comm']}/{line['who']}"
