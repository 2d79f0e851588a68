"""What each operation of a pipelined step waits for.

The rules are those of Lin et al., "Understanding Stragglers in Large Model Training Using What-if
Analysis" (OSDI 2025).
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

GATHER, SCATTER = "params-all-gather", "grads-reduce-scatter"
_EMBEDDING, _CLIP = "embedding-grads-all-reduce", "optimizer-clip-main-grad"
_SEPARATE = "separate-grads-all-reduce"
_TAIL = ("gc", "layernorm-grads-all-reduce", _EMBEDDING, SCATTER, _SEPARATE, _CLIP, "optimizer")
_ACROSS_REPLICAS = (GATHER, SCATTER, _SEPARATE)


class Op(NamedTuple):
    stage: int
    name: str
    seq: int
    chunk: int


class Rendezvous(NamedTuple):
    ops: tuple[int, ...]
    joins_replicas: bool


def predecessors(ops: Sequence[Op], stages: int) -> list[set[int]]:
    """`ops` are one replica's, by stage and then in the order in which they began."""
    after: list[set[int]] = [set() for _ in ops]
    last_chunk = max(op.chunk for op in ops)

    def chain(run: Sequence[int]) -> None:
        for earlier, later in pairwise(run):
            after[later].add(earlier)

    for stage in range(stages):
        named = _by_name(ops, stage)
        computes = sorted(named["forward-compute"] + named["backward-compute"])
        chain(computes)
        for way, source, sink in (("forward", 0, last_chunk), ("backward", last_chunk, 0)):
            own, receives, sends = (named[f"{way}-{part}"] for part in ("compute", "recv", "send"))
            chain(receives)
            chain(sends)
            fed = [turn for turn, at in enumerate(own) if ops[at].chunk != source]
            for receive, turn in zip(receives, fed, strict=False):
                chain([*own[max(turn - 1, 0) : turn], receive, own[turn]])
            feeding = [at for at in own if ops[at].chunk != sink]
            for at, send in zip(feeding, sends, strict=False):
                chain([at, send])
        warm_up = [at for at in computes if at < min(named["backward-compute"], default=0)]
        for first in named["backward-recv"][:1] + named["backward-send"][:1]:
            chain([*warm_up[-2:-1], first])
        chunks = sorted({ops[at].chunk for at in computes})
        chain(named[GATHER])
        for gather, chunk in zip(named[GATHER], chunks, strict=False):
            chain([gather, next(at for at in computes if ops[at].chunk == chunk)])
        overlaps = bool(named[_SEPARATE])
        tail = [at for name in _TAIL for at in named[name] if not (overlaps and name == SCATTER)]
        chain(computes[-1:] + tail)
        if overlaps:
            # Each chunk's gradients leave as soon as its last backward pass is done.
            done = sorted(max(at for at in computes if ops[at].chunk == one) for one in chunks)
            for at, scatter in zip(reversed(done), reversed(named[SCATTER]), strict=False):
                chain([at, scatter])
            chain(named[GATHER] + named[SCATTER] + [at for at in tail if ops[at].name != "gc"][:1])
    return after


def _by_name(ops: Sequence[Op], stage: int) -> dict[str, list[int]]:
    named: dict[str, list[int]] = defaultdict(list)
    for at in sorted(range(len(ops)), key=lambda at: ops[at].seq):
        if ops[at].stage == stage:
            named[ops[at].name].append(at)
    return named


def rendezvous(ops: Sequence[Op], stages: int) -> list[Rendezvous]:
    together: dict[tuple[str, int, int], list[int]] = defaultdict(list)
    for at, op in enumerate(ops):
        way, _, part = op.name.partition("-")
        if part in ("send", "recv"):
            onward = 1 if way == "forward" else -1
            sender = op.stage if part == "send" else (op.stage - onward) % stages
            together[way, sender, op.seq].append(at)
        elif op.name in _ACROSS_REPLICAS:
            together[op.name, op.stage, op.seq].append(at)
        elif op.name in (_EMBEDDING, _CLIP):
            together[op.name, -1, op.seq].append(at)
    return [
        Rendezvous(tuple(own), name in (*_ACROSS_REPLICAS, _CLIP))
        for (name, _, _), own in together.items()
    ]
