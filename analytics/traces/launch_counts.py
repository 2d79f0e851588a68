"""The culprits of a hang, from how many collectives each rank of each communicator has launched.

The lowest count is blamed, whoever reported it. But a rank that is ahead in another communicator
is waiting there, and is a victim.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import NamedTuple

import polars as pl

from flopledger.analytics.findings import DIRECT, WEAK
from flopledger.analytics.traces.waits import (
    MAX_EVIDENCE,
    Hang,
    blaming,
    mismatched,
    of_the_program,
)
from flopledger.core.traces import UNLISTED

_FAILED_STATES = {
    "dead": "is dead",
    "unresponsive": "does not answer",
    "error": "reports an NCCL error",
}


class Member(NamedTuple):
    comm: str
    comm_rank: int
    comm_size: int
    host: str
    pid: int
    gpu_index: int | None
    state: str
    launches: int | None
    counts: str

    @property
    def process(self) -> Hashable:
        return (self.host, self.pid, self.gpu_index) if self.host else (self.comm, self.comm_rank)


class Counts:
    """One moment of one job."""

    def __init__(self, rows: pl.DataFrame) -> None:
        ordered = rows.sort("comm", "comm_rank").select(Member._fields)
        self._members = [Member(*row) for row in ordered.iter_rows()]
        self._by_comm: dict[str, list[Member]] = defaultdict(list)
        for member in self._members:
            self._by_comm[member.comm].append(member)
        processes = {member.process for member in self._members if member.host}
        self.ranks = max(len(processes), *(member.comm_size for member in self._members))
        spanning = [member for member in self._members if member.comm_size == self.ranks]
        self._rank_of = {member.process: member.comm_rank for member in reversed(spanning)}

    def failed(self) -> Hang | None:
        """An error reaches a failed process's peers too, so only a few errors point to anyone."""
        for states in (("dead", "unresponsive"), ("error",)):
            own = {m.process: m for m in self._members if m.state in states}
            if own and ("dead" in states or len(own) * 2 < self.ranks):
                reasons = {m: f"{self._name(m)} {_FAILED_STATES[m.state]}." for m in own.values()}
                return self._blaming(reasons, "failed")
        return None

    def uneven(self) -> Hang | None:
        behind: dict[Hashable, list[tuple[Member, int]]] = defaultdict(list)
        waits_in: dict[Hashable, set[str]] = defaultdict(set)
        for comm, members in self._by_comm.items():
            counted = [member for member in members if member.launches is not None]
            if not counted:
                continue
            launches = [member.launches or 0 for member in counted]
            fewest, most = min(launches), max(launches)
            if fewest == most and (mismatch := self._mismatch(counted)):
                return mismatch
            for member in counted if fewest < most else ():
                if member.launches == fewest:
                    behind[member.process].append((member, most))
                else:
                    waits_in[member.process].add(comm)
        if not behind:
            return None
        roots = [lags for process, lags in behind.items() if process not in waits_in]
        if not roots:
            return self._cycle(behind, waits_in)
        # Sends and receives are not counted, so the rest of a culprit's pipeline lags as well,
        # but in fewer communicators.
        deepest = max(map(len, roots))
        lags = [min(own, key=lambda lag: lag[0].comm_size) for own in roots if len(own) == deepest]
        lags = [lag for lag in lags if lag[0].host] or lags
        if any(member.state == UNLISTED for member, _ in lags):
            return _undecided("RAS's text does not list the ranks that are furthest behind")
        hang = self._blaming(
            {
                member: f"{self._name(member)} has launched {member.launches:,} collectives in "
                f"communicator {_short(member.comm)}, and its peers up to {most:,}."
                for member, most in lags
            },
            "stopped launching collectives",
        )
        if len(lags) * 2 > self.ranks:
            hang.confidence = WEAK
            hang.evidence.insert(0, "Most ranks are behind, so those ahead may have strayed.")
        return hang

    def _mismatch(self, members: list[Member]) -> Hang | None:
        """Equal totals that are made of different operations."""
        sides = Counter(member.counts for member in members).most_common()
        if len(sides) == 1 or any(member.state == UNLISTED for member in members):
            return None
        has_majority = sides[0][1] * 2 > len(members)
        odd = [member for member in members if has_majority and member.counts != sides[0][0]]
        ranks = sorted(self._rank_of[m.process] for m in odd if m.process in self._rank_of)
        launched = "; ".join(f"{n} launched {counts}" for counts, n in sides[:MAX_EVIDENCE])
        comm = _short(members[0].comm)
        return mismatched(ranks, [f"Of the ranks of communicator {comm}, {launched}."])

    def _cycle(
        self, behind: dict[Hashable, list[tuple[Member, int]]], waits_in: dict[Hashable, set[str]]
    ) -> Hang:
        """Every laggard waits elsewhere, so the communicators must wait for one another."""
        needs: dict[str, dict[str, Member]] = defaultdict(dict)
        for process, lags in behind.items():
            for member, _ in lags:
                needs[member.comm].update(dict.fromkeys(sorted(waits_in[process]), member))
        try:
            TopologicalSorter(needs).prepare()
        except CycleError as error:
            comms = error.args[1][::-1]
        else:
            return _undecided("every rank that is behind waits in another communicator")
        evidence = [
            f"{self._name(needs[comm][following])} is awaited in communicator {_short(comm)}, "
            f"and waits in {_short(following)}."
            for comm, following in pairwise(comms[:MAX_EVIDENCE])
        ]
        how = f"in a wait cycle of {len(comms) - 1} communicators"
        return of_the_program(how, DIRECT, [], evidence)

    def _name(self, member: Member) -> str:
        rank = self._rank_of.get(member.process)
        name = f"Rank {rank}"
        if rank is None:
            name = f"Rank {member.comm_rank} of communicator {_short(member.comm)}"
        return f"{name} (process {member.pid} on {member.host})" if member.host else name

    def _blaming(self, reasons: dict[Member, str], what: str) -> Hang:
        ranked = {
            self._rank_of[m.process]: r for m, r in reasons.items() if m.process in self._rank_of
        }
        hosts = sorted({member.host for member in reasons} - {""})
        if ranked:
            hang = blaming(ranked, DIRECT, what)
        else:
            hang = _undecided("no communicator gives the global rank of those that stopped")
            hang.evidence = list(reasons.values())[:MAX_EVIDENCE]
        hang.hosts = hosts
        return hang


def _short(comm: str) -> str:
    return comm.partition(":")[0]


def _undecided(why: str) -> Hang:
    return Hang(
        kind="hang",
        summary=f"The ranks' counts of collectives differ, but name no rank: {why}.",
        action="Run `ncclras -f json` twice, some seconds apart, or collect Flight Recorder dumps.",
        confidence=WEAK,
    )
