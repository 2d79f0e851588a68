"""Price a change to a trace of collectives, by replaying its steps."""

from collections.abc import Sequence
from graphlib import CycleError

import numpy as np

from flopledger.analytics.stragglers.replay import Graph, Meeting, Node, latest
from flopledger.analytics.stragglers.robust import Floats, filled, median, ratio
from flopledger.analytics.stragglers.timeline import Program
from flopledger.analytics.stragglers.trace import Link, Stage, World
from flopledger.analytics.stragglers.transfers import Transfers

# The ByteDance study rejects a replay that is 5% off; lost records add to that here.
_MAX_ERROR = 0.08
_NO_TIME = np.zeros((), np.float32)


class Replay:
    """Each step is run twice in a row, so that stages start it as far apart as they end it."""

    def __init__(
        self, programs: dict[int, Program], transfers: Transfers, buffers_sends: bool
    ) -> None:
        self._transfers = transfers
        self._nodes: list[Node] = []
        self._rows: list[int | None] = []
        """By node: the row of its stage's work that comes before it."""
        self._node: dict[tuple[int, int], int] = {}
        self._last: list[tuple[World, Floats]] = []
        self._last_own: tuple[object, list[Floats]] | None = None
        for position, (stage, program) in enumerate(programs.items()):
            ends: tuple[int, ...] = ()
            starts: tuple[int, ...] = ()
            for row, kernel in enumerate(program.kernels):
                first = len(self._nodes)
                self._nodes.append(Node(position, ends, starts))
                self._nodes += [Node(position, (), (first,))] * (len(kernel) - 1)
                self._rows += [row, *[None] * (len(kernel) - 1)]
                self._node |= {(stage, slot): first + at for at, slot in enumerate(kernel)}
                ends = tuple(self._node[stage, s] for s in kernel if not program.passes[s])
                starts = (first,)
        meetings = []
        for party in transfers.parties:
            for slots in zip(*party.slots.values(), strict=True):
                nodes = dict(zip(party.slots, zip(party.slots, slots, strict=True), strict=True))
                if all(key in self._node for key in nodes.values()):
                    is_early = buffers_sends and party.sender is not None
                    early = (self._node[nodes[party.sender or 0]],) if is_early else ()
                    met = tuple(self._node[key] for key in nodes.values())
                    meetings.append(Meeting(met, party.groups, early))
        self._graph = Graph(self._nodes, meetings)
        self._members = {stage: len(program.stage.members) for stage, program in programs.items()}

    def step_s(self, world: World) -> Floats:
        for known, step_s in self._last:
            if known is world:
                return step_s
        lead_s = [
            _NO_TIME if row is None else world.work_s[node.stage][:, row]
            for node, row in zip(self._nodes, self._rows, strict=True)
        ]
        own_s = self._own_s(world.link_factors)
        begin_s = [np.zeros_like(work_s[:, 0]) for work_s in world.work_s]
        first_s = self._graph.finish(lead_s, own_s, begin_s)
        step_s = self._graph.step_s(lead_s, own_s, first_s) - latest(first_s)
        self._last = [*self._last[-2:], (world, step_s)]
        return step_s

    def _own_s(self, factors: tuple[Floats | float, ...]) -> list[Floats]:
        """By node, its transfer. Most worlds differ only in their work, and share these."""
        if self._last_own and self._last_own[0] is factors:
            return self._last_own[1]
        own_s: list[Floats] = [_NO_TIME] * len(self._nodes)
        for party in self._transfers.parties:
            factor = np.asarray(1.0 if party.link is None else factors[party.link])
            transfer_s = party.transfer_s * (factor[:, None] if factor.ndim else factor)
            transfer_s, offset = transfer_s.astype(np.float32), 0
            for stage, slots in party.slots.items():
                own = party.groups.of[offset : offset + self._members[stage]]
                offset += len(own)
                for at, slot in enumerate(slots):
                    if (stage, slot) in self._node:
                        own_s[self._node[stage, slot]] = transfer_s[:, at].take(own, axis=-1)
        self._last_own = factors, own_s
        return own_s

    def saving(self, before: World, after: World) -> Floats:
        return self.step_s(before) - self.step_s(after)


def faithful_replay(
    programs: dict[int, Program], transfers: Transfers, world: World, step_s: Floats
) -> Replay | None:
    """One that gives the real step times, if the records hold all that the ranks wait for."""
    stages = [program.stage for program in programs.values()]
    if not transfers.is_paired or any(stage.hides_waits or stage.overlaps for stage in stages):
        return None
    best, least = None, _MAX_ERROR
    has_sends = any(party.sender is not None for party in transfers.parties)
    for buffers_sends in (False, True) if has_sends else (False,):
        try:
            replay = Replay(programs, transfers, buffers_sends)
        except CycleError:
            continue
        if (error := abs(float(median(ratio(replay.step_s(world), step_s))) - 1)) < least:
            best, least = replay, error
        if least < _MAX_ERROR / 8:
            break
    return best


def summed_saving(
    stages: Sequence[Stage], links: Sequence[Link], before: World, after: World
) -> Floats:
    """With no graph to replay, a step is taken to last as long as its busiest rank works."""
    was_s, is_s = (
        [
            (work_s if stage.mates is None else stage.mates.highest(work_s)).sum(axis=1)
            for stage, work_s in zip(stages, world.work_s, strict=True)
        ]
        for world in (before, after)
    )
    if any(stage.hides_gathers for stage in stages):
        # The others' work includes their waiting, which would shrink too.
        floors_s = map(_with_luck, stages, after.work_s, is_s)
        saved_s = latest([was - now for was, now in zip(was_s, floors_s, strict=True)]).clip(0)
    elif any(stage.hides_waits for stage in stages):
        # Work is then a whole pipeline's time, and the other pipelines show how low that can go.
        by_stage = zip(was_s, is_s, strict=True)
        saved_s = np.max([was.max(axis=1) - now.max(axis=1) for was, now in by_stage], axis=0)
    else:
        saved_s = latest(was_s) - latest(is_s)
    by_role: dict[str, dict[int, Floats]] = {}
    for link, was, now in zip(links, before.link_factors, after.link_factors, strict=True):
        if was is not now:
            less_s = (link.transfer_s * was).max(axis=1) - (link.transfer_s * now).max(axis=1)
            own = by_role.setdefault(link.role, {})
            own[link.stage] = own.get(link.stage, 0) + less_s * link.exposed_share
    for own in by_role.values():
        saved_s = saved_s + np.max(list(own.values()), axis=0)
    return saved_s


def _with_luck(stage: Stage, work_s: Floats, by_group_s: Floats) -> Floats:
    """No group ends a step before the one that waited longest for its own ranks."""
    if stage.mates is None:
        return by_group_s
    mean_s = np.nanmean(stage.mates.split(work_s), axis=-1).sum(axis=1)
    luck = filled(ratio(by_group_s, mean_s), 1)
    return np.asarray(by_group_s * luck.max(axis=1, keepdims=True) / luck)
