"""Split a stage's time into own work, transfer and waiting.

A rank's own work is the gap since its last operation ended. A collective's shortest duration is
its transfer, and what a rank spent beyond that is waiting. Neither needs a shared clock.
"""

from dataclasses import dataclass

import numpy as np

from flopledger.analytics.stragglers import overlap
from flopledger.analytics.stragglers.folding import Folded, sample
from flopledger.analytics.stragglers.layout import Layout, Role
from flopledger.analytics.stragglers.robust import (
    Flags,
    Floats,
    Groups,
    Ints,
    filled,
    mean,
    median,
)
from flopledger.analytics.stragglers.trace import Stage

_MODEL_ROLES = (Role.TENSOR, Role.CONTEXT, Role.EXPERT, Role.PIPELINE)
_ENDS_AT_ONCE = ("AllReduce", "AllGather", "ReduceScatter", "Barrier")
_MATERIAL_SHARE = 0.005
# The Inspector is best set to write every 0.5 ms, and its delays can hide from `jitter_s`.
_WRITE_DELAY_S, _WRITE_DELAY_SHARE = 1e-3, 0.002
_ASYNC_SHARE = 0.03


@dataclass
class Program:
    """A stage's blocking operations, in kernels that run one after another."""

    kernels: list[list[int]]
    """Slots of the folded records. A row of `stage.work_s` comes before each kernel."""
    passes: Flags
    """By slot: the rank goes on without waiting for it to end."""
    is_hidden: Flags
    """By slot: compute runs beside it."""
    stage: Stage


def read_program(folded: Folded, layout: Layout, number: int) -> Program:
    roles = [layout.kinds[slot.kind].role for slot in folded.slots]
    step_s = float(median(folded.end_s - folded.begin_s))
    tolerance_s = max(3 * folded.jitter_s, min(_WRITE_DELAY_S, _WRITE_DELAY_SHARE * step_s))
    material_s = max(_MATERIAL_SHARE * step_s, tolerance_s)
    end_s = _with_lost_ends(folded, layout)
    is_data_only = not any(role in _MODEL_ROLES for role in roles)
    if is_data_only:
        passes = np.zeros(len(roles), bool)
        kernels = [[at] for at in range(len(roles))]
    else:
        passes = _run_beside(folded, roles, tolerance_s, material_s)
        kernels = _kernels(folded, passes, tolerance_s)
    work_s = _gaps(folded, end_s, kernels, passes, tolerance_s, is_data_only)
    before = [roles[kernel[0]] for kernel in kernels[-1:] + kernels[:-1]]
    fetches = (Role.DATA, Role.OTHER, *([Role.PIPELINE] if number == 0 else []))
    passing = {slot.op for slot, goes_on in zip(folded.slots, passes, strict=True) if goes_on}

    def groups(role: Role) -> list[Groups]:
        kinds = layout.kinds_of(number, role)
        return [Groups(layout.column(kind)[folded.members]) for kind in kinds]

    stage = Stage(
        folded.members,
        work_s,
        np.zeros(work_s[:, 0].shape),
        loads_data=np.array([role in fetches for role in before]),
        holds_experts=_between_exchanges(
            [folded.slots[k[0]].op for k in kernels], work_s, material_s
        ),
        updates=np.array(
            [
                role not in _MODEL_ROLES
                and (roles[first] not in _MODEL_ROLES or folded.slots[first].op == "Recv")
                for role, (first, *_) in zip(before, kernels, strict=True)
            ]
        ),
        mates=next(iter(groups(Role.TENSOR)), None),
        replicas=groups(Role.DATA),
        hides_waits=layout.hides_pipeline or bool(passing & {"Recv", "AllGather"}),
        hides_gathers="AllGather" in passing,
    )
    is_hidden = _undo_overlap(folded, stage, tolerance_s, material_s) if is_data_only else passes
    return Program(kernels, passes, is_hidden, stage)


def _run_beside(folded: Folded, roles: list[Role], tolerance_s: float, material_s: float) -> Flags:
    """The slots in whose course the rank starts something else."""
    start_s, duration_s = sample(folded.start_s), sample(folded.duration_s)
    seen = np.zeros((2, len(roles)))
    for ahead in (1, 2, 3):
        after_s = start_s[ahead:] - start_s[:-ahead]
        is_inside = (after_s > tolerance_s) & (after_s < duration_s[:-ahead] - tolerance_s)
        seen[0, :-ahead] = np.maximum(seen[0, :-ahead], is_inside.sum(axis=1))
        seen[1, :-ahead] = np.maximum(seen[1, :-ahead], np.sum(~np.isnan(after_s), axis=1))
    passes = np.zeros(len(roles), bool)
    for key in {(slot.kind, slot.op) for slot in folded.slots}:
        own = np.flatnonzero([(slot.kind, slot.op) == key for slot in folded.slots])
        role, is_seen = roles[own[0]], seen[0, own] > _ASYNC_SHARE * seen[1, own]
        if role == Role.DATA:
            # Gradients and parameters that are sent between bouts of work are sent beside it.
            between_s = median(start_s[own[1:]] - start_s[own[:-1]] - duration_s[own[:-1]], axis=1)
            passes[own] = is_seen
            passes[own[:-1]] |= is_seen.any() or bool(np.any(between_s > material_s))
            passes[own[-1]] |= key[1] == "AllGather" and bool(passes[own].any())
        elif role != Role.TENSOR:
            passes[own] = seen[0, own].sum() > _ASYNC_SHARE * seen[1, own].sum()
    return passes & (not passes.all())


def _kernels(folded: Folded, passes: Flags, tolerance_s: float) -> list[list[int]]:
    """Sends and receives that start together are one kernel. A passing send keeps its place."""
    start_s = sample(folded.start_s)
    kernels: list[list[int]] = []
    for at, slot in enumerate(folded.slots):
        if passes[at] and slot.op != "Send":
            continue
        last = kernels[-1][-1] if kernels else at
        are_sends = kernels and {slot.op, folded.slots[last].op} <= {"Send", "Recv"}
        if are_sends and median(np.abs(start_s[at] - start_s[last])) <= tolerance_s:
            kernels[-1].append(at)
        else:
            kernels.append([at])
    return kernels


def _gaps(
    folded: Folded,
    end_s: Floats,
    kernels: list[list[int]],
    passes: Flags,
    tolerance_s: float,
    may_overlap: bool,
) -> Floats:
    firsts = [kernel[0] for kernel in kernels]
    begun_s = folded.start_s[:, firsts]
    done_s = np.where(passes[firsts][:, None], begun_s, end_s[:, firsts])
    for at, kernel in enumerate(kernels):
        if len(kernel) > 1:
            begun_s[:, at] = np.fmin.reduce(folded.start_s[:, kernel], axis=1)
            waited = [slot for slot in kernel if not passes[slot]]
            ends_s = end_s[:, waited] if waited else begun_s[:, [at]]
            # Where they end together too, any one of them that was recorded will do.
            apart = mean(np.sign(np.ptp(sample(ends_s), axis=0) - 2 * tolerance_s))
            done_s[:, at] = (np.fmax if apart < -0.9 else np.maximum).reduce(ends_s, axis=1)
    if may_overlap:
        lasts = np.diff(sample(done_s), axis=0)
        # An operation that can outlast the next must be known too.
        for at in np.flatnonzero(np.any(lasts < -tolerance_s, axis=1)).tolist():
            done_s[:, at + 1] = np.maximum(done_s[:, at + 1], done_s[:, at])
        done_s = np.where(np.isnan(done_s), np.nan, np.fmax.accumulate(done_s, axis=1))
    work_s = np.maximum(begun_s - _one_back(done_s, folded.steps), 0).astype(np.float32)
    work_s[np.logical_or.reduceat(folded.follows_stray, firsts, axis=1)] = np.nan
    return work_s


def _one_back(values: Floats, steps: Ints) -> Floats:
    """Each slot's predecessor, which for the first is the last of the step before."""
    before = np.full_like(values, np.nan)
    before[:, 1:] = values[:, :-1]
    follows = np.flatnonzero(np.diff(steps) == 1)
    before[follows + 1, 0] = values[follows, -1]
    return before


def _undo_overlap(folded: Folded, stage: Stage, tolerance_s: float, material_s: float) -> Flags:
    """With no tensor group to keep them in step, ranks may work through their transfers.

    Returns the slots whose transfers would then be hidden.
    """
    is_bulk = np.array([slot.is_bulk for slot in folded.slots])
    is_trigger = overlap.triggers(stage.work_s, material_s)
    is_hidden = np.zeros_like(is_bulk)
    if is_trigger.any() and stage.replicas:
        opening = overlap.opening_slot(stage.work_s, is_trigger)
        is_hidden[opening : np.flatnonzero(is_trigger)[-1]] = True
    if not (is_hidden & is_bulk).any():
        return np.zeros_like(is_bulk)
    stage.work_s = overlap.true_work_s(stage.work_s, folded.start_s, is_trigger, tolerance_s)
    stage.overlaps = True
    return is_hidden


def _between_exchanges(ops: list[str], work_s: Floats, material_s: float) -> Flags:
    """Experts work from one all-to-all to the next. Those with no work between are as one."""
    is_exchange = np.array([op == "AllToAll" for op in ops])
    if not is_exchange.any():
        return is_exchange
    worked_s = np.cumsum(filled(median(sample(work_s), axis=1), 0))
    opens = is_exchange.copy()
    opens[np.flatnonzero(is_exchange)[1:]] = np.diff(worked_s[is_exchange]) > material_s / 10
    if opens.sum() % 2:
        return np.roll(is_exchange, 1)
    return np.roll(np.asarray(np.cumsum(opens) % 2 == 1), 1)


def _with_lost_ends(folded: Folded, layout: Layout) -> Floats:
    """A collective ends on all its ranks at once, so any of them can give a lost record's end."""
    end_s = folded.start_s + folded.duration_s
    for kind in {slot.kind for slot in folded.slots}:
        own = [at for at, s in enumerate(folded.slots) if s.kind == kind and s.op in _ENDS_AT_ONCE]
        if own and np.isnan(seen_s := end_s[:, own] - folded.ahead_s).any():
            groups = Groups(layout.column(kind)[folded.members])
            shared_s = groups.lowest(seen_s)[..., groups.of]
            later_s = median((seen_s - shared_s).reshape(-1, len(groups.of)), axis=0)
            shared_s = groups.lowest(seen_s - later_s)[..., groups.of] + later_s
            end_s[:, own] = filled(seen_s, shared_s) + folded.ahead_s
        own = [at for at, s in enumerate(folded.slots) if s.kind == kind and s.op == "AllToAll"]
        if own:
            # A rank that lost the records of its slowest peer seems to have left early.
            groups = Groups(layout.column(kind)[folded.members])
            seen_s = end_s[:, own] - folded.ahead_s
            shared_s = groups.median_of_others(seen_s)
            transfer_s = groups.lowest(folded.duration_s[:, own])[..., groups.of]
            is_early = ~(seen_s > shared_s - 2 * transfer_s - _WRITE_DELAY_S)
            end_s[:, own] = np.where(is_early, filled(shared_s, seen_s), seen_s) + folded.ahead_s
    return end_s
