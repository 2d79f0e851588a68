"""The culprits of a hang, from where each rank waits. Any source that says so can fill `Waits`.

Reporting a timeout does not make a rank guilty, nor does having enqueued an operation clear it.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from flopledger.analytics.findings import DIRECT, INDIRECT, WEAK, Finding, name_ranks
from flopledger.core.operations import RECV, ROOTED, SAME_INPUT, SEND, nccl_name

MAX_EVIDENCE = 8
_CHECK_THE_PROGRAM = (
    "Every member of a group must call the same operations, in one order and with the same sizes: "
    "look for a branch that depends on the rank or its data. TORCH_DISTRIBUTED_DEBUG=DETAIL checks "
    "each call."
)


class Operation(NamedTuple):
    rank: int
    group: str
    seq: int
    op: str
    is_p2p: bool = False
    peer: int | None = None
    size: str | None = None
    """In words, such as `4,096 bytes`."""
    caller: str | None = None

    @property
    def key(self) -> tuple[str, int, int]:
        """The same for all who take part. Each end numbers its own sends and receives."""
        if not self.is_p2p:
            return self.group, -1, self.seq
        peer = -1 if self.peer is None else self.peer
        sends = nccl_name(self.op) != RECV
        return (self.group, self.rank, peer) if sends else (self.group, peer, self.rank)


@dataclass
class Waits:
    source: str
    """Such as `dumps`."""
    silent: str
    """What a rank that is not `known` failed to do, such as `wrote no dump`."""
    known: set[int]
    members: Mapping[str, set[int]]
    pending: dict[int, list[Operation]]
    """Unfinished operations of each rank that has any, oldest first."""
    entered: dict[tuple[str, int], int]
    """By group and rank, the number of the last collective enqueued."""
    passed: dict[str, int]
    """By group, the last collective that any member is known to have finished."""
    labels: dict[str, str] = field(default_factory=dict)
    most_silent: float = 0.5
    """When more than this share of a group is not known, the sources are merely incomplete."""
    hides_groups: bool = False
    """A rank with nothing pending may be waiting in a group that the source does not tell of."""

    def describe(self, op: Operation) -> str:
        group = self.labels.get(op.group, f"group {op.group}")
        if op.is_p2p and op.peer is not None:
            towards = "from" if nccl_name(op.op) == RECV else "to"
            return f"{op.op} {towards} rank {op.peer} in {group}"
        return f"{op.op} {op.seq} of {group}" if op.seq >= 0 else f"{op.op} of {group}"

    def partners(self, op: Operation) -> set[int]:
        if op.is_p2p:
            return set() if op.peer is None else {op.peer}
        return self.members.get(op.group, set())

    def distinct(self, ops: Iterable[Operation]) -> Iterable[Operation]:
        """One member speaks for each collective, or the work would grow with ranks squared."""
        first: dict[Hashable, Operation] = {}
        for op in ops:
            first.setdefault(op.key, op)
        return first.values()


@dataclass
class Hang(Finding):
    is_the_programs: bool = False
    """Its ranks called the wrong thing, and their machines are sound."""
    waited_us: int | None = None
    """How long it lasted at least, where that is known and its time may not be."""


def judge(waits: Waits) -> Hang:
    """At least one rank must have something pending."""
    finding = _mismatch(waits) or _stopped(waits) or _cycle(waits) or _silent(waits)
    return finding or _nobody(waits)


def _every_pending(waits: Waits) -> Iterable[Operation]:
    return (op for _, ops in sorted(waits.pending.items()) for op in ops)


def _stopped(waits: Waits) -> Hang | None:
    # Culprits are the few. When most ranks have nothing pending, the sources were not taken
    # together, or it is the waiting ranks that strayed.
    if len(waits.pending) * 2 < len(waits.known):
        return None
    stuck = _stuck(waits)
    reasons = (stuck if len(stuck) * 2 <= len(waits.known) else {}) | _absent(waits)
    return blaming(reasons, DIRECT, "stopped") if reasons else None


def _stuck(waits: Waits) -> dict[int, str]:
    """Ranks still inside a collective that a peer has finished: their GPU stopped."""
    blamed: dict[int, str] = {}
    for op in _every_pending(waits):
        is_passed = not op.is_p2p and 0 <= op.seq <= waits.passed.get(op.group, -1)
        if is_passed and op.rank not in blamed and nccl_name(op.op) not in ROOTED:
            blamed[op.rank] = (
                f"Rank {op.rank} is still in {waits.describe(op)}, which a peer finished."
            )
    return blamed


def _absent(waits: Waits) -> dict[int, str]:
    """Ranks with nothing pending while a peer waits for them: their process stopped."""
    idle = waits.known - waits.pending.keys()
    if waits.hides_groups and len(idle) > 1:
        return {}
    blamed: dict[int, str] = {}
    for op in waits.distinct(_every_pending(waits)):
        for rank in (idle & waits.partners(op)) - blamed.keys():
            if op.is_p2p or waits.entered.get((op.group, rank), -1) < op.seq:
                blamed[rank] = (
                    f"Rank {rank} has nothing pending, while rank {op.rank} waits for it in "
                    f"{waits.describe(op)}."
                )
    return blamed


def _mismatch(waits: Waits) -> Hang | None:
    """The first collective of a group on which its members disagree. The rest follow from it."""
    calls: dict[tuple[str, int], dict[int, Operation]] = defaultdict(dict)
    for op in _every_pending(waits):
        if not op.is_p2p and op.seq >= 0:
            calls[op.group, op.seq].setdefault(op.rank, op)
    blamed: set[int] = set()
    evidence: dict[str, str] = {}
    for (group, seq), by_rank in sorted(calls.items()):
        ops = list(by_rank.values())
        sides = _sides(ops, lambda op: nccl_name(op.op))
        if len(sides) == 1 and nccl_name(ops[0].op) in SAME_INPUT and all(op.size for op in ops):
            sides = _sides(ops, lambda op: op.size)
        if len(sides) == 1 or group in evidence:
            continue
        if len(sides[0]) * 2 > len(ops):
            blamed.update(op.rank for side in sides[1:] for op in side)
        label = waits.labels.get(group, f"group {group}")
        evidence[group] = f"As operation {seq} of {label}, " + (
            "; ".join(_called(side) for side in sides[:MAX_EVIDENCE]) + "."
        )
    return mismatched(sorted(blamed), list(evidence.values())) if evidence else None


def mismatched(ranks: list[int], evidence: list[str]) -> Hang:
    who = f"{name_ranks(ranks)} did not call what its group did" if ranks else "ranks disagree"
    return of_the_program(f"on mismatched operations: {who}", DIRECT, ranks, evidence)


def of_the_program(how: str, confidence: float, ranks: list[int], evidence: list[str]) -> Hang:
    return Hang(
        kind="hang",
        summary=f"The job hung {how}.",
        action=_CHECK_THE_PROGRAM,
        confidence=confidence,
        ranks=ranks,
        evidence=evidence[:MAX_EVIDENCE],
        is_the_programs=True,
    )


def _sides(ops: list[Operation], by: Callable[[Operation], Hashable]) -> list[list[Operation]]:
    sides = defaultdict(list)
    for op in ops:
        sides[by(op)].append(op)
    return sorted(sides.values(), key=len, reverse=True)


def _called(side: list[Operation]) -> str:
    op = side[0]
    size, caller = f" with {op.size}" if op.size else "", f" from {op.caller}" if op.caller else ""
    return f"{name_ranks([one.rank for one in side])} called {op.op}{size}{caller}"


def _cycle(waits: Waits) -> Hang | None:
    """Operations that each lack a member who is held in the next."""
    heads = {rank: ops[0] for rank, ops in sorted(waits.pending.items())}
    posted = {(op.rank, op.key) for op in _every_pending(waits) if op.is_p2p}
    needs: dict[Hashable, dict[Hashable, int]] = {}
    for op in waits.distinct(heads.values()):
        needs[op.key] = {
            head.key: rank
            for rank in sorted(waits.partners(op), reverse=True)
            if (head := heads.get(rank)) and (rank, op.key) not in posted
            # Within one group a rank is only ahead or behind, unless two ends both send.
            if head.group != op.group or (_is_one_way(op) and _is_one_way(head))
        }
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as error:
        keys = error.args[1][:0:-1]
    else:
        return None
    held = {key: [rank for rank, head in heads.items() if head.key == key] for key in keys}
    evidence = [
        f"In {waits.describe(heads[held[key][0]])}: {name_ranks(held[key])}, waiting for rank "
        f"{needs[key][following]}."
        for key, following in zip(keys, [*keys[1:], keys[0]], strict=True)
    ]
    fewest, *others = sorted(held.values(), key=len)
    ranks = fewest if others and len(fewest) < len(others[0]) else []
    who = f"; {name_ranks(ranks)} took them in another order than the rest" if ranks else ""
    how = f"in a wait cycle of {len(keys)} operations{who}"
    return of_the_program(how, INDIRECT, ranks, evidence)


def _is_one_way(op: Operation) -> bool:
    return op.is_p2p and op.peer is not None and nccl_name(op.op) in (SEND, RECV)


def _silent(waits: Waits) -> Hang | None:
    """Ranks that said nothing, when all the rest of a group is blocked on one operation."""
    everyone = waits.known.union(*waits.members.values())
    if len(everyone - waits.known) > max(waits.most_silent * len(everyone), 1):
        return None
    heads = [ops[0] for _, ops in sorted(waits.pending.items())]
    blocked = Counter(op.key for op in heads)
    suspects = {}
    # A member can be past a rooted operation, and have been killed before its own time was up.
    for op in (op for op in waits.distinct(heads) if nccl_name(op.op) not in ROOTED):
        partners = waits.partners(op) | {op.rank}
        silent = partners - waits.known
        if len(silent) + blocked[op.key] == len(partners) and len(silent) <= blocked[op.key]:
            reason = f"Every other member waits in {waits.describe(op)}."
            suspects.update(dict.fromkeys(silent, reason))
    return blaming(suspects, WEAK, f"{waits.silent} and may have stopped") if suspects else None


def blaming(reasons: Mapping[int, str], confidence: float, what: str) -> Hang:
    ranks = sorted(reasons)
    return Hang(
        kind="hang",
        summary=f"The job hung: {name_ranks(ranks)} {what}, and the others waited.",
        action=f"Read the stderr of {name_ranks(ranks)} and the kernel log of the same hosts "
        "(dmesg | grep -i xid) before running there again.",
        confidence=confidence,
        ranks=ranks,
        evidence=list(dict.fromkeys(reasons[rank] for rank in ranks))[:MAX_EVIDENCE],
    )


def _nobody(waits: Waits) -> Hang:
    waiting: dict[str, list[int]] = defaultdict(list)
    for rank, ops in sorted(waits.pending.items()):
        waiting[waits.describe(ops[0])].append(rank)
    ordered = sorted(waiting.items(), key=lambda item: -len(item[1]))
    return Hang(
        kind="hang",
        summary=f"The {waits.source} show an unfinished {ordered[0][0]}, but single out no rank.",
        action="Collect every rank's Flight Recorder dump from the same moment "
        "(TORCH_NCCL_DUMP_ON_TIMEOUT=1). If every rank waits alike, check the network between "
        "that group's hosts.",
        confidence=WEAK,
        evidence=[f"Waiting in {op}: {name_ranks(ranks)}." for op, ranks in ordered[:MAX_EVIDENCE]],
    )
