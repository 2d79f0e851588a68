"""Find the ranks whose own work persistently takes longer than that of their like.

Victims arrive late too, but their time goes into waiting, which is not counted as work. Where some
waiting is not recorded it does look like work, and then only ranks that wait alike are compared.
"""

from dataclasses import dataclass

import numpy as np

from flopledger.analytics.findings import DIRECT, INDIRECT
from flopledger.analytics.stragglers.causes import Cause, Verdict, share_of_time, share_out
from flopledger.analytics.stragglers.pace import expert_slots, material_slots, pace
from flopledger.analytics.stragglers.persistence import MIN_Z, Stretch, noise, ramp_start, stretches
from flopledger.analytics.stragglers.robust import (
    Flags,
    Floats,
    Ints,
    filled,
    mean,
    median,
    median_of_others,
    ratio,
)
from flopledger.analytics.stragglers.trace import Stage, Trace, World

MIN_EXCESS = 0.03
# The ranks are cleared only by traces in which an excess this large would have shown.
_CLEARED_EXCESS = 0.06
_MIN_COST = 0.02
_MANY_SLOTS = 4
# Two ranks with jitter of their own differ by √2 times that of one.
_LOCKSTEP_NOISE = 0.4

_PIPELINE = (
    "One rank is late in each of several groups that no record links, as in a pipeline with one "
    "slow stage replica. Which is the source cannot be told without point-to-point records "
    "(Inspector from NCCL 2.30), so nobody is blamed."
)
_WHOLE_GROUP = (
    "No single rank is slow, but all the ranks of one group are persistently late together. That "
    "is a slow host, a replica with more work, or waiting that is not recorded; a profiler trace "
    "of those ranks can tell which."
)
_LOCKSTEP = (
    "Several of its ranks are late in lockstep, so they meet in operations that are not recorded, "
    "and any one of them may be the source."
)
NOBODY = "No rank is persistently slower than its peers in the traces."
BLURRED = "The traces single out no slow rank, but are too few or too noisy to rule one out."
_PEERLESS = "Some ranks have no traced peer that does the same work, so they cannot be judged."
SLOW_ADVICE = "Check the GPU's clocks and temperature, and what else runs on its host."
_FIRST_ADVICE = (
    "Rank 0 often logs or saves for the whole job, so look at what only it does before checking "
    "its GPU's clocks and temperature."
)
_NARROW_ADVICE = (
    "The time goes in one part of the step, so look at what that process does there (loading "
    "data, logging, a busy CPU) before suspecting its GPU."
)


@dataclass
class _Suspect:
    stage: int
    member: int
    proc: int
    stretch: Stretch
    excess: Floats
    """By step."""
    fixed_s: Floats
    """By step and slot: its work at the pace of its like."""
    is_broad: bool
    """It is slow throughout the step, as a GPU is."""
    is_drifting: bool


def find_slow_ranks(trace: Trace, world: World) -> Verdict:
    suspects: list[_Suspect] = []
    notes: list[str] = []
    views = [_views(stage, trace.usual_step_s) for stage in trace.stages]
    for at, stage in enumerate(trace.stages):
        own, doubt = _in_stage(trace, at, *views[at])
        suspects += own
        notes += [doubt] if doubt else []
        notes += [_PEERLESS] if len(stage.members) < 2 else []
    excess = [against_all for against_all, _ in views]
    if _could_be_victims(trace, suspects, excess):
        return Verdict([], world, (_PIPELINE,))
    replicas = _slow_replicas(trace, suspects)
    suspects = [suspect for suspect in suspects if suspect.proc not in replicas]
    # What merely looks like work holds nobody back, so removing it saves nothing.
    if narrow := [suspect for suspect in suspects if not suspect.is_broad]:
        saved_s = trace.saving(world, _without(world, narrow))
        suspects = [
            one
            for one in suspects
            if one.is_broad
            or share_of_time(trace, saved_s, one.stretch.first, one.stretch.last) >= _MIN_COST
        ]
    in_lockstep = _in_lockstep(trace, suspects, excess)
    if len(set(trace.hosts[list(in_lockstep)])) > 1 or "" in trace.hosts[list(in_lockstep)]:
        suspects = [suspect for suspect in suspects if suspect.proc not in in_lockstep]
        notes.append(_WHOLE_GROUP)
    if not suspects:
        is_clear = not trace.is_blind and all(
            min(_least_visible(view) for view in own if view is not None) < _CLEARED_EXCESS
            for own in views
        )
        return Verdict([], world, tuple(dict.fromkeys(notes)) or (NOBODY if is_clear else BLURRED,))
    fixed = _without(world, suspects)
    groups = _by_host(trace, suspects)
    causes = [_cause(trace, group) for group in groups]
    for cause in causes:
        if in_lockstep.intersection(cause.procs):
            cause.hosts, cause.procs, cause.confidence = [trace.hosts[cause.procs[0]]], [], INDIRECT
            cause.evidence.append(_LOCKSTEP)
    weights_s = [np.max([_excess_s(world, one) for one in group], axis=0) for group in groups]
    share_out(causes, weights_s, trace.saving(world, fixed))
    return Verdict(causes, fixed)


def _views(stage: Stage, step_s: float) -> tuple[Floats, Floats | None]:
    """Each rank's excess over the rest of its stage, and over its tensor group."""
    own = pace(stage, step_s, ~expert_slots(stage, step_s))
    mates = None if stage.mates is None else ratio(own, stage.mates.median_of_others(own)) - 1
    return ratio(own, median_of_others(own)) - 1, mates


def _least_visible(excess: Floats) -> float:
    seen = float(median(np.sum(~np.isnan(excess), axis=0).astype(float)))
    return MIN_Z * noise(excess) / np.sqrt(seen) if seen else np.inf


def _in_stage(
    trace: Trace, at: int, against_all: Floats, against_mates: Floats | None
) -> tuple[list[_Suspect], str | None]:
    stage = trace.stages[at]
    found: dict[int, _Suspect] = {}
    late = stretches(against_all, MIN_EXCESS)
    if against_mates is None or not stage.hides_waits:
        for stretch in late:
            others = np.delete(np.arange(len(stage.members)), stretch.column)
            if suspect := _suspect(trace, at, stretch, against_all, others):
                found[suspect.member] = suspect
    if against_mates is not None and stage.mates is not None:
        # Unrecorded waiting lengthens everyone's work, and so shrinks the excess.
        for stretch in stretches(against_mates, MIN_EXCESS * (0.7 if stage.hides_waits else 1)):
            mates = np.setdiff1d(stage.mates.with_item(stretch.column), [stretch.column])
            if suspect := _suspect(trace, at, stretch, against_mates, mates):
                found.setdefault(suspect.member, suspect)
    unsure = _unsure_groups(trace, stage, found)
    kept = [suspect for member, suspect in found.items() if member not in unsure]
    is_group_late = unsure or (stage.hides_waits and against_mates is not None and len(late) > 1)
    return kept, _WHOLE_GROUP if is_group_late else None


def _suspect(
    trace: Trace, at: int, stretch: Stretch, excess: Floats, peers: Ints
) -> _Suspect | None:
    stage, member = trace.stages[at], stretch.column
    if _is_its_part(trace, stage, stretch, excess):
        return None
    ramp = ramp_start(excess[:, member], trace.steps.astype(float))
    if ramp is not None:
        stretch = stretch._replace(first=min(ramp, stretch.first))
    during = slice(stretch.first, stretch.last)
    peers = peers[np.linspace(0, len(peers) - 1, min(len(peers), 65)).astype(int)]
    own_s = stage.whole_s[:, :, member]
    like_s = np.median(stage.whole_s[:, :, peers], axis=2)
    level, fixed_s = stretch.level, own_s.copy()
    fixed_s[during] = like_s[during]
    material = material_slots(stage, trace.usual_step_s) & ~expert_slots(stage, trace.usual_step_s)
    by_slot = median(ratio(stage.work_s[during, :, member], like_s[during]), axis=0)[material] - 1
    slow_share = np.mean(filled(by_slot, level) >= level / 3) if material.any() else 1.0
    proc = int(stage.members[member])
    is_broad = bool(slow_share > 0.5)
    return _Suspect(
        at, member, proc, stretch, excess[:, member], fixed_s, is_broad, ramp is not None
    )


def _is_its_part(trace: Trace, stage: Stage, stretch: Stretch, excess: Floats) -> bool:
    """The ranks that hold the same part of the model in other replicas take as long."""
    hosts = trace.hosts[stage.members]
    for groups in stage.replicas:
        group = groups.with_item(stretch.column)
        is_one_host = len(set(hosts[group])) == 1 < len(set(hosts)) and len(stage.replicas) > 1
        others = excess[stretch.first : stretch.last, group[group != stretch.column]]
        if not is_one_host and median(median(others, axis=0)) > stretch.level / 2:
            return True
    return False


def _unsure_groups(trace: Trace, stage: Stage, found: dict[int, _Suspect]) -> set[int]:
    """A whole tensor group may just have more data, unless it is a host or a pipeline's stage."""
    unsure: set[int] = set()
    if stage.mates is None or not found:
        return unsure
    hosts = trace.hosts
    is_slow: Flags = np.isin(np.arange(len(hosts)), [suspect.proc for suspect in found.values()])
    for member, suspect in found.items():
        if all(mate in found for mate in stage.mates.with_item(member).tolist()):
            is_host = bool(hosts[suspect.proc]) and is_slow[hosts == hosts[suspect.proc]].all()
            if not (suspect.is_broad and (is_host or trace.shows_pipeline)):
                unsure.add(member)
    return unsure


def _could_be_victims(trace: Trace, suspects: list[_Suspect], excess: list[Floats]) -> bool:
    """Unrecorded waiting makes a slow rank's neighbours in the pipeline look slow too."""
    for suspect in suspects:
        stage, stretch = trace.stages[suspect.stage], suspect.stretch
        if stage.hides_waits and stage.mates is None:
            for at, other in enumerate(excess):
                levels = median(other[stretch.first : stretch.last], axis=0)
                if at != suspect.stage and np.any(levels > stretch.level / 3):
                    return True
    return False


def _in_lockstep(trace: Trace, suspects: list[_Suspect], excess: list[Floats]) -> set[int]:
    """Ranks that wait for one another unrecorded, as in an all-to-all before NCCL 2.30, share
    their jitter. Ranks that are each slow do not."""
    found: set[int] = set()
    for at, stage in enumerate(trace.stages):
        own = sorted((one for one in suspects if one.stage == at), key=lambda one: one.proc)
        if len(own) > 1 and stage.mates is None:
            apart = np.diff([one.excess for one in own], axis=0)
            jitter = np.sqrt(mean(np.diff(apart, axis=1) ** 2, axis=1) / 2)
            if median(jitter) < _LOCKSTEP_NOISE * noise(excess[at]):
                found.update(one.proc for one in own)
    return found


def _slow_replicas(trace: Trace, suspects: list[_Suspect]) -> set[int]:
    """Replicas that are slow in every stage, on several hosts, have more data to get through."""
    if not suspects or not trace.shows_pipeline:
        return set()
    replica, hosts = (trace.processes[name].to_numpy() for name in ("replica", "host"))
    is_slow = np.isin(np.arange(len(replica)), [suspect.proc for suspect in suspects])
    whole: set[int] = set()
    for one in set(replica[is_slow]):
        own = replica == one
        if own.any() and is_slow[own].mean() > 0.7 and len({*hosts[own]} - {""}) != 1:
            whole.update(np.flatnonzero(own).tolist())
    return whole


def _without(world: World, suspects: list[_Suspect]) -> World:
    changed = {at: world.work_s[at].copy() for at in {suspect.stage for suspect in suspects}}
    for suspect in suspects:
        changed[suspect.stage][:, :, suspect.member] = suspect.fixed_s
    return world.with_work(changed)


def _excess_s(world: World, suspect: _Suspect) -> Floats:
    own_s = world.work_s[suspect.stage][:, :, suspect.member]
    return np.asarray((own_s - suspect.fixed_s).sum(axis=1))


def _by_host(trace: Trace, suspects: list[_Suspect]) -> list[list[_Suspect]]:
    groups: dict[str | int, list[_Suspect]] = {}
    for suspect in sorted(suspects, key=lambda suspect: (-suspect.stretch.level, suspect.proc)):
        groups.setdefault(trace.processes["host"][suspect.proc] or suspect.proc, []).append(suspect)
    return list(groups.values())


def _cause(trace: Trace, group: list[_Suspect]) -> Cause:
    worst = group[0]
    stage, stretch = trace.stages[worst.stage], worst.stretch
    during = slice(stretch.first, stretch.last)
    waits_s = median(stage.wait_s[during], axis=0)
    excess = worst.excess[during]
    evidence = [
        f"Its own work took {stretch.level:.1%} longer than that of like ranks, and was longer in "
        f"{np.sum(excess > 0):,} of {np.sum(~np.isnan(excess)):,} steps.",
        f"It waited {waits_s[worst.member]:,.3f} s a step for others, where a typical rank of its "
        f"stage waited {median(waits_s):,.3f} s.",
    ]
    what = f"slow by {stretch.level:.0%}"
    if worst.is_drifting:
        latest = float(median(excess[-3:]))
        what = f"slowing down, by {latest:.0%} so far"
    elif stretch.first > 1:
        evidence.append(f"It kept pace for the first {stretch.first:,} steps that were judged.")
    has_many_slots = material_slots(stage, trace.usual_step_s).sum() >= _MANY_SLOTS
    is_in_one_place = not worst.is_broad and has_many_slots
    # With few stretches of work, the first rank's chores cannot be told from a slow GPU.
    has_chores = (
        not has_many_slots
        and [trace.processes["rank"][suspect.proc] for suspect in group] == [0]
        and not worst.is_drifting
    )
    is_whole_group = stage.mates is not None and len(group) >= stage.mates.sizes.max()
    is_plain = not (trace.trusts_clocks or stage.overlaps or is_whole_group)
    return Cause(
        "drift" if worst.is_drifting else "slow_rank",
        DIRECT if is_plain and stretch.z >= 2 * MIN_Z else INDIRECT,
        min(suspect.stretch.first for suspect in group),
        max(suspect.stretch.last for suspect in group),
        procs=sorted(suspect.proc for suspect in group),
        what=what,
        advice=_NARROW_ADVICE if is_in_one_place else _FIRST_ADVICE if has_chores else SLOW_ADVICE,
        suspects_hardware=not (is_in_one_place or has_chores),
        evidence=evidence,
    )
