"""Find work that now and then takes far longer in one place: pauses, and waits for data."""

from typing import NamedTuple

import numpy as np

from flopledger.analytics.findings import DIRECT, INDIRECT, WEAK
from flopledger.analytics.stragglers.causes import Cause, Verdict, share_of_time, share_out
from flopledger.analytics.stragglers.pace import material_slots
from flopledger.analytics.stragglers.persistence import binomial_tail
from flopledger.analytics.stragglers.robust import (
    Flags,
    Floats,
    Ints,
    filled,
    median,
    median_of_others,
    quantile,
)
from flopledger.analytics.stragglers.trace import Stage, Trace, World

_MIN_EVENTS = 3
# Shorter ones are the operating system's.
_MIN_PAUSE_S = 0.03
_MIN_MEMBERS = 6
_MIN_SIGMAS = 8
# Smaller ones count only toward a culprit, whose test allows for chance.
_MIN_SIGMAS_OF_A_CULPRIT = 3.5
_MIN_STEP_SHARE = 0.02
_ISOLATED_SHARE = 0.6
_MIN_COST, _MIN_COST_OF_ONE_RANK = 0.02, 0.003

_SCHEDULED = (
    "Some steps are longer at a fixed interval, on the first rank or on all, as when a checkpoint "
    "is written. Nobody is blamed for that."
)
_LOCKSTEP = (
    "Several ranks pause together, so they may meet in operations that are not recorded, and any "
    "one of them may be the source."
)
_PAUSE_ADVICE = (
    "Look for garbage collection, logging or a slow data loader in that process, and for other "
    "work on its host."
)
_SCATTER_ADVICE = (
    "If it is Python's garbage collector, collect on all ranks at the same step: "
    "`--manual-gc` in Megatron, or gc.disable() and gc.collect() every few hundred steps."
)
_DATA_ADVICE = "Add loader workers or prefetching, or move the data closer."


class _Spikes(NamedTuple):
    """An item for each: a rank's step with one slot far longer than usual."""

    stage: Ints
    step: Ints
    slot: Ints
    member: Ints
    proc: Ints
    excess_s: Floats
    is_plain: Flags
    """It stands far out of the noise."""
    loads_data: Flags
    with_mates: Flags
    with_stage: Flags
    """Half of the stage or more has one of a like size in that step."""
    is_passed_on: Flags
    """It may be a wait for another replica, which is not recorded."""

    def where(self, chosen: Flags) -> "_Spikes":
        return _Spikes._make(column[chosen] for column in self)


def find_spikes(trace: Trace, world: World, is_explained: Flags) -> Verdict:
    """`is_explained` marks the steps that hold a known checkpoint or evaluation."""
    parts = [_in_stage(trace, at, world.work_s[at]) for at in range(len(trace.stages))]
    spikes = _Spikes._make(np.concatenate(columns) for columns in zip(*parts, strict=True))
    spikes = spikes.where(~is_explained[spikes.step])
    causes: list[Cause] = []
    notes = []

    def charge(found: list[Cause], own: list[_Spikes], *, has_culprits: bool = False) -> None:
        nonlocal world
        waits = spikes.is_passed_on & ~is_culprits & np.isin(spikes.step, spikes.step[is_culprits])
        fixed = _without(world, [*own, spikes.where(waits & has_culprits)])
        delay_s = np.maximum(trace.saving(world, fixed), 0)
        if has_culprits:
            delay_s += _unseen_s(trace, own)
        if share_of_time(trace, delay_s) >= (_MIN_COST_OF_ONE_RANK if has_culprits else _MIN_COST):
            share_out(found, [_by_step_s(trace, one) + 1e-9 for one in own], delay_s)
            causes.extend(found)
            world = fixed

    culprits = _culprits(trace, spikes.where(~spikes.with_stage))
    is_culprits = np.isin(spikes.proc, culprits) & ~spikes.with_stage
    for proc in culprits:
        is_own = is_culprits & (spikes.proc == proc)
        is_culprits &= ~is_own | (spikes.excess_s >= _least_s(spikes.excess_s[is_own]))
    first_replica = trace.processes["replica"].fill_null(0).to_numpy() == 0
    is_writer = culprits == [0] or (len(culprits) > 1 and first_replica[culprits].all())
    if culprits and is_writer and _is_periodic(trace, spikes.where(is_culprits)):
        notes.append(_SCHEDULED)
    elif culprits:
        hosts, victims = trace.hosts, _in_lockstep(trace, spikes.where(is_culprits))
        names = np.array([host or str(proc) for proc, host in enumerate(hosts)])[spikes.proc]
        own = [
            spikes.where(is_culprits & (names == name)) for name in np.unique(names[is_culprits])
        ]
        charge([_pauses(trace, one, victims) for one in own], own, has_culprits=True)
    rest = spikes.where(~is_culprits & spikes.is_plain & (spikes.excess_s >= _MIN_PAUSE_S))
    if any(stage.hides_waits for stage in trace.stages):
        # The others stood still too, waiting for it.
        rest = rest.where(~np.isin(rest.step, spikes.step[is_culprits]))
        rest = rest.where(rest.loads_data | ~rest.with_mates)
    if trace.trusts_clocks:
        # With no durations, a slow transfer looks like a stall on all its ranks.
        rest = rest.where(~rest.with_stage)
    if len(np.unique(rest.step)) >= _MIN_EVENTS:
        is_shared = rest.with_stage.mean() > 0.5
        in_first_stage = trace.shows_pipeline and np.mean(rest.stage == 0) > 0.9
        if is_shared and not in_first_stage and _is_periodic(trace, rest):
            notes.append(_SCHEDULED)
        elif _is_for_data(trace, rest, is_shared):
            charge([_data_stall(trace, rest)], [rest])
        elif not is_shared and (trace.shows_pipeline or len(trace.stages) == 1):
            charge([_scattered(trace, rest)], [rest])
    return Verdict(causes, world, tuple(dict.fromkeys(notes)))


def _in_stage(trace: Trace, at: int, work_s: Floats) -> _Spikes:
    stage = trace.stages[at]
    steps, slots, members = work_s.shape
    # Spikes only add time, so the short side of each slot shows its usual length and its noise.
    cells_s = np.moveaxis(work_s, 1, 0).reshape(slots, -1)
    low_s, short_s, usual_s = (quantile(cells_s, share, axis=1) for share in (0.05, 0.25, 0.5))
    noise_s = short_s - low_s
    usual_s = np.minimum(usual_s, short_s + 2 * noise_s)
    excess_s = work_s - usual_s[:, None]
    own_s = median(excess_s, axis=0)
    excess_s -= np.minimum(own_s, _MIN_SIGMAS * noise_s[:, None])
    slot = excess_s.argmax(axis=1)
    top_s = np.take_along_axis(excess_s, slot[:, None], axis=1)[:, 0]
    is_alone = _stands_out(excess_s, slot, top_s, noise_s)
    is_plain = top_s >= _MIN_SIGMAS * noise_s[slot]
    # A long batch lengthens the backward pass as well.
    is_spike = (is_plain | is_alone) & (top_s >= _MIN_STEP_SHARE * trace.usual_step_s)
    is_spike &= top_s >= _ISOLATED_SHARE * excess_s.sum(axis=1)
    is_spike &= ~np.isnan(np.take_along_axis(stage.work_s, slot[:, None], axis=1)[:, 0])
    # What most steps have is the rank's usual work, unless it comes and goes on all ranks.
    is_spike &= is_spike.mean(axis=0) <= 0.5 + 2 * np.median(is_spike.mean(axis=0))
    sizes_s = np.where(is_spike, top_s, 0.0)
    with_mates = np.zeros((steps, members), bool)
    if stage.mates is not None:
        with_mates = filled(stage.mates.median_of_others(sizes_s), 0) > sizes_s / 3
    with_stage = filled(median_of_others(sizes_s), 0) > sizes_s / 3
    if stage.hides_waits and stage.mates is not None:
        with_stage = with_stage & with_mates
    is_passed_on = _passed_on(stage, np.where(is_spike, slot, np.nan))
    step, member = np.nonzero(is_spike)
    return _Spikes(
        np.full(len(step), at),
        step,
        slot[is_spike],
        member,
        stage.members[member],
        top_s[is_spike],
        is_plain[is_spike],
        stage.loads_data[slot[is_spike]] & (with_mates | ~is_passed_on)[is_spike],
        with_mates[is_spike],
        with_stage[is_spike],
        is_passed_on[is_spike],
    )


def _passed_on(stage: Stage, slot: Floats) -> Flags:
    """Where gathers hide waiting, a pause is a rank's own only if no replica's comes as early."""
    is_passed_on = np.zeros(slot.shape, bool)
    for groups in stage.replicas if stage.hides_gathers else ():
        is_first = slot == groups.lowest(slot)[:, groups.of]
        firsts = np.nansum(groups.split(is_first.astype(float)), axis=-1)[:, groups.of]
        is_passed_on |= ~is_first | (firsts > 1)
    return is_passed_on


def _stands_out(excess_s: Floats, slot: Ints, top_s: Floats, noise_s: Floats) -> Flags:
    """What a whole step has more or less of is no noise in comparing its ranks."""
    _, slots, members = excess_s.shape
    if members >= _MIN_MEMBERS:
        common_s = median(excess_s, axis=2)
        off_s = np.moveaxis(np.abs(excess_s - common_s[..., None]), 1, 0).reshape(slots, -1)
        noise_s = quantile(off_s, 0.8, axis=1) / 1.28
        top_s = top_s - np.take_along_axis(common_s, slot, axis=1)
    return top_s >= _MIN_SIGMAS_OF_A_CULPRIT * noise_s[slot]


def _culprits(trace: Trace, spikes: _Spikes) -> list[int]:
    """Processes that have more of the pauses than chance would give them."""
    hides = np.array([stage.hides_waits for stage in trace.stages])[spikes.stage]
    has_mates = np.array([stage.mates is not None for stage in trace.stages])[spikes.stage]
    # A group that stops together is waiting for its data, or for something unrecorded.
    is_own = np.where(
        hides, has_mates & ~spikes.with_mates, ~(spikes.with_mates & spikes.loads_data)
    )
    is_own &= ~spikes.is_passed_on
    processes = sum(len(stage.members) for stage in trace.stages)
    procs, counts = np.unique(spikes.proc[is_own], return_counts=True)
    culprits = []
    for proc in procs[counts >= _MIN_EVENTS].tolist() if processes > 1 else []:
        sizes_s = spikes.excess_s[is_own & (spikes.proc == proc)]
        least_s = _least_s(sizes_s)
        own = int(np.sum(sizes_s >= least_s))
        every = int(np.sum((spikes.excess_s >= least_s) & (is_own | ~hides)))
        luck = binomial_tail(own, every, 1 / processes) * processes
        if luck <= (0.02 if own >= 0.8 * every else 1e-3):
            culprits.append(proc)
    return culprits


def _in_lockstep(trace: Trace, spikes: _Spikes) -> set[int]:
    """Processes that pause in the same steps as another: one may wait for the other unrecorded, as
    in an all-to-all before NCCL 2.30."""
    procs, column = np.unique(spikes.proc, return_inverse=True)
    paused = np.zeros((len(trace.steps), len(procs)), np.float32)
    paused[spikes.step, column] = 1
    together = paused.T @ paused - np.diag(paused.sum(axis=0))
    return set(procs[together.max(axis=1) > paused.sum(axis=0) * 0.6].tolist())


def _least_s(sizes_s: Floats) -> float:
    """A rank's much smaller spikes are noise beside its real pauses."""
    return float(np.sort(sizes_s)[-_MIN_EVENTS]) / 2


def _is_periodic(trace: Trace, spikes: _Spikes) -> bool:
    """Allowing for those that were lost or not sampled."""
    large = spikes.excess_s >= np.median(spikes.excess_s) / 2
    apart = np.diff(trace.steps[np.unique(spikes.step[large])])
    return len(apart) > 0 and apart.min() > 1 and bool(np.all(apart % apart.min() == 0))


def _is_for_data(trace: Trace, spikes: _Spikes, is_shared: bool) -> bool:
    """They fall where batches are fetched, and that is not simply where all the work is."""
    if any(stage.hides_waits for stage in trace.stages) and len(trace.stages) > 1:
        spikes = spikes.where(spikes.stage == 0)
    if not len(spikes.step) or np.average(spikes.loads_data, weights=spikes.excess_s) < 0.8:
        return False
    stage = trace.stages[int(np.median(spikes.stage))]
    material = material_slots(stage, trace.usual_step_s)
    in_one_slot = np.bincount(spikes.slot).max() > 0.8 * len(spikes.slot) and material.sum() > 2
    in_first_stage = trace.shows_pipeline and np.mean(spikes.stage == 0) > 0.9
    return bool(is_shared or in_one_slot or in_first_stage or spikes.with_mates.mean() > 0.5)


def _without(world: World, groups: list[_Spikes]) -> World:
    changed: dict[int, Floats] = {}
    for spikes in groups:
        for at in np.unique(spikes.stage).tolist():
            own = spikes.where(spikes.stage == at)
            work_s = changed.setdefault(at, world.work_s[at].copy())
            cells = own.step, own.slot, own.member
            # Where most ranks stalled, so did those whose records were lost or fell short.
            shared = own.where(own.with_stage)
            steps, slots = np.unique([shared.step, shared.slot], axis=1)
            work_s[cells] -= own.excess_s
            for step, slot in zip(steps, slots, strict=True):
                same = (own.step == step) & (own.slot == slot)
                rest = np.delete(np.arange(work_s.shape[2]), own.member[same])
                usual_s = np.median(work_s[step, slot, own.member[same]])
                work_s[step, slot, rest] = np.minimum(work_s[step, slot, rest], usual_s)
    return world.with_work(changed)


def _unseen_s(trace: Trace, groups: list[_Spikes]) -> Floats:
    """Steps that are a pause too long, and in which a culprit's record is missing."""
    longer_s = trace.step_s - quantile(trace.step_s, 0.3)
    is_unseen = np.zeros(len(longer_s), bool)
    for spikes in groups:
        stage, member, size_s = (
            trace.stages[spikes.stage[0]],
            spikes.member[0],
            np.median(spikes.excess_s),
        )
        is_lost = np.isnan(stage.work_s[:, np.unique(spikes.slot), member]).any(axis=1)
        is_unseen |= is_lost & (longer_s > size_s / 2) & (longer_s < 2 * size_s)
    is_unseen[np.concatenate([spikes.step for spikes in groups])] = False
    return np.where(is_unseen, longer_s, 0)


def _by_step_s(trace: Trace, spikes: _Spikes) -> Floats:
    longest_s = np.zeros(len(trace.steps))
    np.maximum.at(longest_s, spikes.step, spikes.excess_s)
    return longest_s


def _tally(trace: Trace, spikes: _Spikes) -> str:
    return (
        f"for {np.median(spikes.excess_s):,.2f} s at a time, in {len(np.unique(spikes.step)):,} of "
        f"{len(trace.steps):,} steps"
    )


def _pauses(trace: Trace, spikes: _Spikes, in_lockstep: set[int]) -> Cause:
    """`spikes` are those of one host."""
    procs = np.unique(spikes.proc).tolist()
    cause = Cause(
        "pauses",
        INDIRECT if trace.trusts_clocks else DIRECT,
        0,
        len(trace.steps),
        procs=procs,
        what=f"pausing {_tally(trace, spikes)}",
        advice=_PAUSE_ADVICE,
        evidence=[
            f"It kept pace in the other steps. The longest pause took {spikes.excess_s.max():,.2f} "
            "s, and like ranks have too few for this to be chance."
        ],
    )
    host = trace.hosts[procs[0]]
    is_whole_host = len(procs) == np.sum(trace.hosts == host) > 1
    # Tensor groups record their meetings, and a source that knows ranks records them all.
    may_hide = trace.stages[spikes.stage[0]].mates is None and not trace.records_all
    if may_hide and in_lockstep.issuperset(procs) and not is_whole_host:
        cause.procs, cause.confidence = [], INDIRECT
        cause.evidence.append(_LOCKSTEP)
        if host and set(trace.hosts[list(in_lockstep)]) == {host}:
            cause.hosts = [host]
        else:
            cause.what = f"A group of ranks is {cause.what}"
    return cause


def _scattered(trace: Trace, spikes: _Spikes) -> Cause:
    is_one_slot = material_slots(trace.stages[0], trace.usual_step_s).sum() < 2
    evidence = [f"They fall on {len(np.unique(spikes.proc)):,} ranks, on none beyond chance."]
    if is_one_slot:
        evidence.append("With one collective a step, a late or a long batch looks the same.")
    return Cause(
        "pauses",
        WEAK if is_one_slot else INDIRECT,
        0,
        len(trace.steps),
        what=f"One rank or another pauses {_tally(trace, spikes)}",
        advice=_SCATTER_ADVICE,
        evidence=evidence,
    )


def _data_stall(trace: Trace, spikes: _Spikes) -> Cause:
    is_one_slot = material_slots(trace.stages[0], trace.usual_step_s).sum() < 2
    return Cause(
        "data_stall",
        WEAK if is_one_slot else INDIRECT,
        0,
        len(trace.steps),
        what=f"Ranks stand still where they fetch a batch, {_tally(trace, spikes)}",
        advice=_DATA_ADVICE,
        evidence=[
            f"It befalls {len(np.unique(spikes.proc)):,} ranks, and the rest of their step is "
            "no longer than usual. Timing the loader would confirm it.",
            *["With one stretch of work a step, a busy host looks the same."] * bool(is_one_slot),
        ],
    )
