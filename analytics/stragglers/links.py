"""Find groups whose transfers are slow, and what they share: a link, or a bad placement.

A slow GPU arrives late and then transfers as fast as any. A slow link lengthens the operation
even for the last to arrive. One group cannot show which of its links it is; groups that cross can.
"""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flopledger.analytics.findings import DIRECT, INDIRECT, WEAK
from flopledger.analytics.stragglers.causes import Cause, Verdict, share_of_time
from flopledger.analytics.stragglers.layout import Role
from flopledger.analytics.stragglers.persistence import Stretch, stretches
from flopledger.analytics.stragglers.rhythm import MIN_STEPS
from flopledger.analytics.stragglers.robust import Floats, Ints, filled, median, quantile, ratio
from flopledger.analytics.stragglers.trace import Link, Trace, World

_MIN_EXCESS = 0.4
_MIN_COST_UNLOCATED = 0.005
_MAX_NAMED = 8
_FAST = 1.15
# A part of a host's ports carries less, so hosts that reach it share an NVLink domain.
_NVLINK_BYTES_PER_S = 3e11
_LOCAL_ROLES = (Role.TENSOR, Role.EXPERT)

Names = NDArray[Any]


@dataclass
class _Slow:
    link: int
    group: int
    procs: Ints
    stretch: Stretch
    factor: Floats
    """By step: what would bring its transfers to the speed of its like."""


def find_slow_links(trace: Trace, world: World, domains: Names) -> Verdict:
    """`domains` has each process's NVLink domain, which is its host unless more is known."""
    slow = [one for at in range(len(trace.links)) for one in _slow_groups(trace, at)]
    misplaced = [one for one in slow if _is_misplaced(trace, one, domains)]
    is_misplaced = {id(one) for one in misplaced}
    broken = [one for one in slow if id(one) not in is_misplaced]
    causes = []
    for own in (misplaced, broken):
        if not own:
            continue
        cause = (
            _placement(trace, own, domains) if own is misplaced else _slow_link(trace, own, domains)
        )
        fixed = _without(world, own, trace.links)
        cause.delay_s = trace.saving(world, fixed)
        least = -1 if cause.hosts else _MIN_COST_UNLOCATED
        if share_of_time(trace, cause.delay_s, cause.first, cause.last) >= least:
            causes.append(cause)
            world = fixed
    if not any(cause.kind == "placement" for cause in causes):
        causes += _all_split(trace, domains)
    return Verdict(causes, world)


def _cost_s(link: Link) -> Floats:
    """By step and group, the time for a byte, or for a step where sizes are unknown."""
    cost_s = ratio(link.transfer_s, link.size_bytes) if link.size_bytes.any() else link.transfer_s
    return np.where(link.is_whole & (cost_s > 0), cost_s, np.nan)


def _are_alike(one: Link, other: Link) -> bool:
    """The same transfers in another stage. Small messages cost more a byte, so sizes must agree."""
    sizes = [float(np.median(link.size_bytes)) / link.operations for link in (one, other)]
    return (
        (one.role, one.op, len(one.groups[0])) == (other.role, other.op, len(other.groups[0]))
        and max(sizes) <= 2 * min(sizes)
        and (sizes[0] > 0 or one.role == Role.PIPELINE)
    )


def _slow_groups(trace: Trace, at: int) -> list[_Slow]:
    link = trace.links[at]
    cost_s = _cost_s(link)
    pooled_s = np.concatenate(
        [_cost_s(k) for k in trace.links if k is link or _are_alike(link, k)], 1
    )
    # One bad host slows every rail that it is on, so the fast groups set the standard.
    like_s = np.fmin(quantile(cost_s, 0.3, axis=1), quantile(pooled_s, 0.3, axis=1))
    excess = ratio(cost_s, like_s[:, None]) - 1
    found = stretches(excess, _MIN_EXCESS)
    # Small messages, and those within a host, vary with the CPU's load more than with a link.
    is_network = len(set(trace.hosts[link.groups[0]])) > 1
    is_steady = np.ptp(link.size_bytes) == 0 and link.size_bytes.min() >= 2**20 * link.operations
    if not found and len(cost_s) >= 3 * MIN_STEPS and is_network and is_steady:
        # With no faster group beside them, their own earlier steps are the standard.
        excess = ratio(cost_s, median(cost_s[:MIN_STEPS], axis=0)) - 1
        found = [s for one in range(excess.shape[1]) for s in _own_stretch(excess, one)]
    slow = []
    for stretch in found:
        factor = np.ones(len(excess))
        during = slice(stretch.first, stretch.last)
        factor[during] = 1 / (1 + filled(excess[during, stretch.column], stretch.level).clip(0))
        slow.append(_Slow(at, stretch.column, link.groups[stretch.column], stretch, factor))
    return slow


def _own_stretch(excess: Floats, column: int) -> list[Stretch]:
    if not np.sum(excess[:, column] > _MIN_EXCESS) >= MIN_STEPS:
        return []
    return [s._replace(column=column) for s in stretches(excess[:, [column]], _MIN_EXCESS)]


def _without(world: World, slow: list[_Slow], links: list[Link]) -> World:
    factors = list(world.link_factors)
    for at in {one.link for one in slow}:
        changed = np.ones_like(links[at].transfer_s) * factors[at]
        for one in slow:
            if one.link == at:
                changed[:, one.group] *= one.factor
        factors[at] = changed
    return replace(world, link_factors=tuple(factors))


def _spread(procs: Ints, domains: Names) -> int:
    return len(set(domains[procs]))


def _crosses_rails(trace: Trace, procs: Ints) -> bool:
    """Its ranks have a host each, but not the same place in it."""
    return len(set(trace.hosts[procs]) - {""}) == len(procs) and len(set(trace.seats[procs])) > 1


def _is_misplaced(trace: Trace, slow: _Slow, domains: Names) -> bool:
    """The groups that are faster lie closer together."""
    link = trace.links[slow.link]
    like = [g for k in trace.links if k is link or _are_alike(link, k) for g in k.groups]
    if slow.stretch.first > MIN_STEPS:
        return False
    if _spread(slow.procs, domains) > min(_spread(group, domains) for group in like):
        return True
    return _crosses_rails(trace, slow.procs) and not all(_crosses_rails(trace, g) for g in like)


def _tally(trace: Trace, slow: list[_Slow]) -> tuple[str, float, int, int]:
    groups = {(trace.links[one.link].role, *one.procs.tolist()) for one in slow}
    counts = Counter(group[0] for group in groups)
    named = " and ".join(f"{n:,} {role} group{'s' * (n > 1)}" for role, n in sorted(counts.items()))
    level = float(np.median([one.stretch.level for one in slow]))
    first, last = min(one.stretch.first for one in slow), max(one.stretch.last for one in slow)
    return named, 1 + level, first, last


def _listed(trace: Trace, procs: Ints) -> str:
    hosts = sorted(set(trace.hosts[procs]) - {""})
    more = f" and {len(hosts) - _MAX_NAMED:,} more" if len(hosts) > _MAX_NAMED else ""
    return ", ".join(hosts[:_MAX_NAMED]) + more


def _placement(trace: Trace, slow: list[_Slow], domains: Names) -> Cause:
    named, times, first, last = _tally(trace, slow)
    worst = max(
        slow, key=lambda one: (trace.links[one.link].role in _LOCAL_ROLES, one.stretch.level)
    )
    on_rails = trace.links[worst.link].role not in _LOCAL_ROLES and _crosses_rails(
        trace, worst.procs
    )
    how = "cross rails" if on_rails else "span more NVLink domains than their like"
    return Cause(
        "placement",
        DIRECT,
        first,
        last,
        what=f"The transfers of {named} {how}, and take {times:.1f} times as long",
        advice="Give each host the same number of consecutive ranks, in the same order of GPUs, so "
        "that tensor and expert groups stay within one NVLink domain.",
        evidence=[f"One such group lies on {_listed(trace, worst.procs)}."],
    )


def _all_split(trace: Trace, domains: Names) -> list[Cause]:
    """Where every group is split there is nothing to compare with, and so no price."""
    room = max(Counter(domains).values())
    for link in trace.links:
        if link.role in _LOCAL_ROLES and all(domains) and len(link.groups[0]) <= room:
            # nccl-tests' bus bandwidth, which is comparable between operations.
            ranks = len(link.groups[0])
            moved = {"AllReduce": 2 - 2 / ranks, "AllToAll": 1}.get(link.op, ranks - 1)
            bytes_per_s = median(ratio(link.size_bytes, link.transfer_s)) * moved
            is_slow = 0 < bytes_per_s < _NVLINK_BYTES_PER_S
            if is_slow and min(_spread(group, domains) for group in link.groups) > 1:
                cause = Cause("placement", INDIRECT, 0, len(trace.steps))
                cause.what = f"Every {link.role} group spans hosts, though it would fit in one"
                cause.advice = "Order the ranks so that each such group stays within one host."
                cause.evidence = [f"One lies on {_listed(trace, link.groups[0])}."]
                return [cause]
    return []


def _slow_link(trace: Trace, slow: list[_Slow], domains: Names) -> Cause:
    named, times, first, last = _tally(trace, slow)
    cause = Cause("slow_link", INDIRECT, first, last)
    cause.evidence = [
        f"The transfers of {named} take {times:.1f} times as long as like ones, even for the last "
        "rank to arrive. No rank's own work is longer."
    ]
    hosts = trace.hosts
    procs, shared_hosts = _shared(trace, slow, np.arange(len(hosts)), domains), []
    if len(procs) != 1 and all(hosts):
        shared_hosts = _shared(trace, slow, hosts, domains)
    if len(procs) == 1 or len(shared_hosts) == 1:
        cause.procs = procs if len(procs) == 1 else []
        cause.hosts = [hosts[procs[0]]] if len(procs) == 1 else shared_hosts
        cause.what = f"behind a link that is {times:.1f} times slower than its like"
        cause.advice = "Check its ports, cables and NVLinks for errors and a lowered rate."
        cause.suspects_hardware = True
        cause.evidence.append("Those groups have nothing else in common that a fast one lacks.")
    else:
        around = np.unique(np.concatenate([one.procs for one in slow]))
        listed = _listed(
            trace, around[np.isin(hosts[around], shared_hosts)] if shared_hosts else around
        )
        cause.confidence = INDIRECT if len(slow) < sum(len(k.groups) for k in trace.links) else WEAK
        cause.what = f"A slow link makes the transfers of {named} take {times:.1f} times as long"
        cause.advice = (
            "The traces cannot tell which link it is. Import port counters, or run "
            f"nccl-tests on halves of {listed or 'those groups'}."
        )
        cause.searched = around.tolist()
    return cause


def _shared(trace: Trace, slow: list[_Slow], names: Names, domains: Names) -> list[Any]:
    """The processes or hosts that are in every slow group, and in no fast one like it."""
    common = set.intersection(*(set(names[one.procs].tolist()) for one in slow))
    if names.dtype == object or len(common) < 2:
        return sorted(common)
    # A host has many links, but a rank has one to the network and one within its host.
    is_remote = any(_spread(one.procs, domains) > 1 for one in slow)
    for link in trace.links:
        costs_s = median(_cost_s(link), axis=0)
        is_fast = (costs_s < _FAST * quantile(costs_s, 0.3)) & (len(link.groups) > 1)
        for at in np.flatnonzero(is_fast) if any(trace.links[s.link] is link for s in slow) else ():
            if (_spread(link.groups[at], domains) > 1) == is_remote:
                common -= set(link.groups[at].tolist())
    return sorted(common)
