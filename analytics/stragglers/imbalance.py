"""Find work that is dealt out unevenly, to experts, replicas or stages. No rank is at fault."""

import numpy as np

from flopledger.analytics.findings import DIRECT, INDIRECT, WEAK
from flopledger.analytics.stragglers.causes import Cause, Verdict, share_of_time
from flopledger.analytics.stragglers.pace import expert_slots, material_slots
from flopledger.analytics.stragglers.robust import Floats, filled, mean, median, ratio, sigma
from flopledger.analytics.stragglers.trace import Stage, Trace, World

_MIN_COST = 0.025
_MIN_STAGE_EXCESS = 0.03
# One operation's length varies by 2.0% and 2.7% in ByteDance's traces of even batches.
_HEALTHY_SPREAD = 0.02
# And a whole step's, between replicas, by 0.3% and 0.4%.
_HEALTHY_STEP_SPREAD = 0.004
_MIN_CORRELATION = 0.6
_MIN_REPLICA_EXCESS = 0.05
_EARLY_SLOTS = 4
_SAMPLED_MEMBERS = 256


def _if_costly(trace: Trace, world: World, changed: dict[int, Floats], cause: Cause) -> Verdict:
    fixed = world.with_work(changed)
    cause.delay_s = trace.saving(world, fixed)
    is_costly = share_of_time(trace, cause.delay_s) >= _MIN_COST
    return Verdict([cause], fixed) if is_costly else Verdict([], world)


def _evened(stage: Stage, work_s: Floats, kept: float, hides_waits: bool) -> Floats:
    """Each tensor group brought toward the mean work, with the differences within it kept."""
    own_s = work_s
    if stage.mates is not None:
        own_s = np.nanmean(stage.mates.split(work_s), axis=-1)[..., stage.mates.of]
    by_step = filled(ratio(work_s.mean(axis=(1, 2)), work_s.mean()), 1)
    mean_s = (by_step[:, None] * work_s.mean(axis=(0, 2)))[..., None]
    off_s = own_s - mean_s
    if hides_waits:
        # Light groups' work includes their waiting, except where all set out together.
        first_s = own_s[:, np.argmax(stage.usual_s > stage.usual_s.mean() / 2)]
        shares = (ratio(s.mean(axis=1), s.max(axis=1)).mean() for s in (first_s, own_s.sum(axis=1)))
        mean_s = mean_s * np.fmin(ratio(*shares), 1)
    even_s = filled(work_s * ratio(mean_s + kept * off_s, own_s), work_s)
    return np.where(stage.holds_experts[:, None], work_s, even_s)


def find_expert_imbalance(trace: Trace, world: World) -> Verdict:
    changed, excess = {}, []
    for at, stage in enumerate(trace.stages):
        if (slots := expert_slots(stage, trace.usual_step_s)).any():
            work_s = world.work_s[at][:, slots]
            changed[at] = world.work_s[at].copy()
            mean_s = work_s.mean(axis=2, keepdims=True)
            kept = min(_HEALTHY_SPREAD / max(float(np.nanstd(ratio(work_s, mean_s))), 1e-9), 1)
            changed[at][:, slots] = mean_s + kept * (work_s - mean_s)
            excess.append(median(ratio(work_s.max(axis=2), work_s.mean(axis=2))) - 1)
    if not changed:
        return Verdict([], world)
    cause = Cause(
        "expert_imbalance",
        INDIRECT,
        0,
        len(trace.steps),
        what=f"The busiest experts have {max(excess):.0%} more work than the mean",
        advice="Raise the router's load-balancing loss, cap the experts' capacity, or spread the "
        "popular experts over more ranks.",
        evidence=[
            "Ranks differ between one all-to-all and the next, and not in the rest of the step, "
            "as they would if a GPU were slow."
        ],
    )
    return _if_costly(trace, world, changed, cause)


def find_sequence_imbalance(trace: Trace, world: World) -> Verdict:
    """A long batch slows both passes of one replica, and another replica in the next step."""
    spreads, correlations, lasting = [], [], []
    for stage, work_s in zip(trace.stages, world.work_s, strict=True):
        slots = material_slots(stage, trace.usual_step_s) & ~stage.holds_experts
        if not stage.replicas or not slots.any():
            continue
        if stage.overlaps:
            # The other slots were inferred from this one.
            slots &= np.cumsum(slots) == 1
        work_s = np.where(np.isnan(stage.work_s[:, slots]), np.nan, work_s[:, slots])
        relative = ratio(work_s, mean(work_s, axis=2)[..., None]) - 1
        own = filled(median(relative, axis=0), 0)
        lasting.append(np.average(own, axis=0, weights=stage.usual_s[slots]).max())
        spreads.append(sigma(relative - own))
        correlations += _echo(relative - own)
    is_lasting = trace.shows_pipeline and min(lasting, default=0) >= _MIN_REPLICA_EXCESS
    echo = max(correlations, default=None)
    is_varying = max(spreads, default=0) >= _HEALTHY_SPREAD * (1.5 if echo else 2.5)
    if not is_lasting and not (is_varying and (echo is None or echo >= _MIN_CORRELATION)):
        return Verdict([], world)
    evidence = (
        f"A replica that is late in one part of a step is late in the rest (correlation "
        f"{echo:.2f}), and no GPU is slow throughout."
        if echo is not None
        else "The traces show one stretch of work a step, so any uneven work looks the same."
    )
    cause = Cause(
        "sequence_imbalance",
        WEAK if echo is None else DIRECT if echo > 0.85 else INDIRECT,
        0,
        len(trace.steps),
        what=f"One replica has {min(lasting):.0%} more work in every stage"
        if is_lasting and not is_varying
        else f"Replicas' batches differ in work by {max(spreads):.0%} from step to step",
        advice="Balance the batches by the sum of their squared sequence lengths, not by tokens.",
        evidence=[evidence],
    )
    # What does not echo is noise, which balanced batches would have too.
    healthy = _HEALTHY_SPREAD if echo else _HEALTHY_STEP_SPREAD
    kept = 0.0 if is_lasting else min(np.sqrt(1 - (echo or 0)), healthy / max(spreads))
    changed = {
        at: _evened(stage, world.work_s[at], kept, stage.hides_waits and len(trace.stages) == 1)
        for at, stage in enumerate(trace.stages)
    }
    return _if_costly(trace, world, changed, cause)


def _echo(excess: Floats) -> list[float]:
    """How well an early slot foretells some later one, as a forward pass does its backward."""
    steps, slots, members = excess.shape
    if slots < 2:
        return []
    # Ranks, not values, so that one long pause makes no correlation.
    cells = np.nan_to_num(np.moveaxis(excess[:, :, :_SAMPLED_MEMBERS], 1, 0)).reshape(slots, -1)
    cells = cells.argsort(axis=1).argsort(axis=1) / cells.shape[1] - 0.5
    early = min(slots - 1, _EARLY_SLOTS)
    products = 12 * cells[:early] @ cells.T / cells.shape[1]
    best = float(np.triu(products, 1).max())
    is_sure = best * np.sqrt(steps * min(members - 1, _SAMPLED_MEMBERS)) > 4
    return [min(best / max(float(np.mean(~np.isnan(excess))), 0.7), 1.0) * is_sure]


def find_stage_imbalance(trace: Trace, world: World) -> Verdict:
    if not trace.shows_pipeline or any(stage.hides_waits for stage in trace.stages):
        return Verdict([], world)
    # Around the optimizer, stages wait for one another in collectives too small to be recorded.
    passes = [~stage.updates for stage in trace.stages]
    totals_s = np.array(
        [np.median(w[:, own].sum(axis=1)) for w, own in zip(world.work_s, passes, strict=True)]
    )
    heavy, mean_s = int(totals_s.argmax()), totals_s.mean()
    if totals_s.min() <= 0 or totals_s[heavy] < mean_s * (1 + _MIN_STAGE_EXCESS):
        return Verdict([], world)
    others_s = np.median(np.delete(totals_s, heavy))
    listed = ", ".join(f"{total_s:,.3f}" for total_s in totals_s[:16])
    cause = Cause(
        "stage_imbalance",
        DIRECT,
        0,
        len(trace.steps),
        what=f"Pipeline stage {heavy} is overloaded, with {totals_s[heavy] / others_s - 1:.0%} "
        "more work than the others",
        advice=f"Move layers out of stage {heavy}. No hardware is at fault.",
        evidence=[f"From stage 0 on, a typical rank works {listed} s a step."],
    )
    if len(trace.stages[heavy].members) < 2 or not trace.stages[heavy].replicas:
        cause.confidence = WEAK
        cause.advice = f"Move layers out of stage {heavy}, or swap its host to rule that out."
        cause.evidence.append("The stage has no replica, so a slow host would look the same.")
    changed = {
        at: work_s * np.where(passes[at], mean_s / totals_s[at], 1).astype(np.float32)[:, None]
        for at, work_s in enumerate(world.work_s)
    }
    return _if_costly(trace, world, changed, cause)
