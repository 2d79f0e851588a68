"""Run the graph of one step, for all steps and all like ranks at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter

import numpy as np

from flopledger.analytics.stragglers.robust import Floats, Groups

Times = Sequence[Floats]
"""For each node, an array of steps by ranks."""


@dataclass(frozen=True)
class Node:
    """One operation of one stage. It starts its lead after everything that it follows."""

    stage: int
    after_ends: tuple[int, ...] = ()
    after_starts: tuple[int, ...] = ()


@dataclass(frozen=True)
class Meeting:
    """Nodes that transfer only once every rank of their group has started."""

    nodes: tuple[int, ...]
    groups: Groups
    """Over the nodes' ranks, laid end to end."""
    leaves_early: tuple[int, ...] = ()
    """Those that wait for nobody, as a buffered send."""


class Graph:
    def __init__(self, nodes: Sequence[Node], meetings: Sequence[Meeting]) -> None:
        """Raises graphlib.CycleError if the operations would wait for one another."""
        self._nodes = nodes
        self._meeting = {node: meeting for meeting in meetings for node in meeting.nodes}
        # The start of node n is the event 2n, and its end 2n + 1.
        needs: dict[int, list[int]] = {}
        for at, node in enumerate(nodes):
            needs[2 * at] = [2 * n + 1 for n in node.after_ends]
            needs[2 * at] += [2 * n for n in node.after_starts]
            meeting = self._waits_at(at)
            needs[2 * at + 1] = [2 * n for n in meeting.nodes] if meeting else [2 * at]
        self._order = list(TopologicalSorter(needs).static_order())

    def _waits_at(self, node: int) -> Meeting | None:
        meeting = self._meeting.get(node)
        return meeting if meeting and node not in meeting.leaves_early else None

    def finish(self, lead_s: Times | None, own_s: Times, begin_s: Times) -> list[Floats]:
        """When each stage's ranks are done. `begin_s` is when they began, by stage."""
        at_s: dict[int, Floats] = {}
        met_s: dict[int, Floats] = {}
        done_s = list(begin_s)
        for event in self._order:
            index, is_end = divmod(event, 2)
            node = self._nodes[index]
            if not is_end:
                earlier = [at_s[2 * n + 1] for n in node.after_ends]
                earlier += [at_s[2 * n] for n in node.after_starts]
                start_s = earlier.pop() if earlier else begin_s[node.stage]
                for other_s in earlier:
                    start_s = np.maximum(start_s, other_s)
                at_s[event] = start_s if lead_s is None else start_s + lead_s[index]
                continue
            if (meeting := self._waits_at(index)) and index not in met_s:
                starts_s = [at_s[2 * n] for n in meeting.nodes]
                last_s = meeting.groups.highest(np.concatenate(starts_s, axis=-1))
                offset = 0
                for member, start_s in zip(meeting.nodes, starts_s, strict=True):
                    ranks = start_s.shape[-1]
                    met_s[member] = last_s.take(meeting.groups.of[offset : offset + ranks], -1)
                    offset += ranks
            at_s[event] = (met_s.pop(index) if meeting else at_s[event - 1]) + own_s[index]
            done_s[node.stage] = np.maximum(done_s[node.stage], at_s[event])
        return done_s

    def step_s(self, lead_s: Times | None, own_s: Times, begin_s: Times) -> Floats:
        return latest(self.finish(lead_s, own_s, begin_s))


def latest(by_stage_s: Times) -> Floats:
    return np.asarray(np.max([times_s.max(axis=-1) for times_s in by_stage_s], axis=0))
