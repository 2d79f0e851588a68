"""Find who meets whom at each operation of a step, and how long the transfer itself takes."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from flopledger.analytics.stragglers.folding import Folded
from flopledger.analytics.stragglers.layout import Layout, Role
from flopledger.analytics.stragglers.robust import (
    Floats,
    Groups,
    Ints,
    filled,
    mean,
    median,
    quantile,
    rolling_median,
)
from flopledger.analytics.stragglers.trace import Link
from flopledger.core.operations import ROOTED


@dataclass
class Party:
    """Operations of one series, at each of which the same ranks meet."""

    slots: dict[int, list[int]]
    """By stage; the lists are of one length, and meet in order."""
    groups: Groups
    """Over the stages' members, laid end to end."""
    transfer_s: Floats
    """By step, operation and group."""
    sender: int | None = None
    link: int | None = None


@dataclass
class Transfers:
    parties: list[Party] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    is_paired: bool = True
    """Every receive was matched with a send."""


def find_transfers(stages: dict[int, Folded], layout: Layout) -> Transfers:
    series: dict[tuple[int, str, int, int], dict[int, list[int]]] = defaultdict(dict)
    found = Transfers()
    stage_at = {
        kind: _stage_by_rank(layout, kind)
        for kind, one in enumerate(layout.kinds)
        if one.role == Role.PIPELINE
    }
    for stage, folded in stages.items():
        for at in sorted(range(len(folded.slots)), key=lambda at: folded.slots[at].turn):
            slot = folded.slots[at]
            key = (slot.kind, slot.op, -1, -1)
            if slot.op in ("Send", "Recv"):
                peer = stage_at.get(slot.kind, {}).get(slot.peer, -1)
                ends = (stage, peer) if slot.op == "Send" else (peer, stage)
                key = (slot.kind, "Send", *ends)
            series[key].setdefault(stage, []).append(at)
    comms = {kind: layout.column(kind) for kind in {key[0] for key in series}}
    for (kind, op, sender, _), slots in sorted(series.items()):
        is_even = len({len(own) for own in slots.values()}) == 1
        if op == "Send" and (len(slots) != 2 or not is_even):
            found.is_paired = False
            continue
        for part in [slots] if is_even else [{stage: own} for stage, own in slots.items()]:
            procs = np.concatenate([stages[stage].members for stage in part])
            groups = Groups(comms[kind][procs])
            size = 2 if op == "Send" else layout.kinds[kind].size
            durations_s, sizes = (
                np.concatenate([getattr(stages[s], name)[:, own] for s, own in part.items()], 2)
                for name in ("duration_s", "size_bytes")
            )
            party = Party(part, groups, _transfer_s(durations_s, groups, size, op == "Send"))
            party.sender = sender if op == "Send" else None
            first = min(part)
            is_bulk = any(stages[first].slots[at].is_bulk for at in part[first])
            role = layout.kinds[kind].role
            # A root need not wait for the other ranks, so its duration says nothing of a link.
            if is_bulk and op not in ROOTED and (op == "Send" or len(part) == 1):
                party.link = len(found.links)
                found.links.append(_link(party, (role, op, first), procs, sizes, size))
            found.parties.append(party)
    return found


def _stage_by_rank(layout: Layout, kind: int) -> dict[int | None, int]:
    ranks = layout.column(kind, "comm_rank")
    pairs = zip(ranks[ranks >= 0].tolist(), layout.stage_of[ranks >= 0].tolist(), strict=True)
    return dict(pairs)


def _transfer_s(durations_s: Floats, groups: Groups, size: int, is_send: bool) -> Floats:
    """The last to arrive does not wait. Where its record may be lost, nearby steps stand in."""
    least_s = groups.lowest(durations_s)
    is_whole = np.sum(~np.isnan(groups.split(durations_s)), axis=-1) >= size
    whole_s = np.where(is_whole, least_s, np.nan)
    if is_send:
        # A send shares its kernel with others, and lasts as long as the last of them.
        usual_s = quantile(whole_s, 0.3, axis=1)
        usual_s = filled(usual_s, median(usual_s, axis=0), median(usual_s), 0)[:, None]
        return np.broadcast_to(usual_s, least_s.shape)
    nearby_s = rolling_median(least_s if size > 4 else whole_s, 5)
    usual_s = filled(nearby_s, median(whole_s, axis=0), quantile(least_s, 0.25, axis=0), 0)
    return np.where(is_whole, least_s, np.fmin(least_s, usual_s))


def _link(party: Party, what: tuple[Role, str, int], procs: Ints, sizes: Floats, size: int) -> Link:
    groups, operations = party.groups, party.transfer_s.shape[1]
    largest = groups.highest(sizes)
    size_bytes = filled(largest, median(largest, axis=0), mean(largest), 0).sum(axis=1)
    members = [procs[row[:count]] for row, count in zip(groups.members, groups.sizes, strict=True)]
    transfer_s = party.transfer_s.sum(axis=1)
    return Link(*what, members, transfer_s, size_bytes, operations, groups.sizes >= size)
