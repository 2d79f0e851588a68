"""How long each rank's work takes, against what is usual in its stage."""

import numpy as np

from flopledger.analytics.stragglers.robust import (
    Flags,
    Floats,
    filled,
    mean,
    median,
    quantile,
    ratio,
)
from flopledger.analytics.stragglers.trace import Stage

_MIN_SEEN_SHARE = 0.3
# Work is measured against at least this much of the step, lest tiny gaps make large ratios.
_MIN_WORK_SHARE = 0.1


def material_slots(stage: Stage, step_s: float) -> Flags:
    """Those with real work in them: together they hold nearly all of it."""
    usual_s = stage.usual_s
    by_length_s = np.sort(usual_s)
    typical_s = by_length_s[np.searchsorted(np.cumsum(by_length_s), 0.1 * by_length_s.sum())]
    return np.asarray((usual_s >= typical_s / 8) & (usual_s > 1e-5 * step_s))


def pace(stage: Stage, step_s: float, slots: Flags | None = None) -> Floats:
    """By step and member, 1 for the usual work. Only what was recorded is compared."""
    work_s = stage.work_s if slots is None or slots.all() else stage.work_s[:, slots]
    usual_s = stage.usual_s if slots is None else stage.usual_s[slots]
    weights_s = usual_s + 1e-9
    is_seen = ~np.isnan(work_s)
    seen_s = np.einsum("tsm,s->tm", is_seen, weights_s)
    seen_share = seen_s / weights_s.sum()
    against_s = np.maximum(seen_s, _MIN_WORK_SHARE * step_s * seen_share)
    own = 1 + ratio(np.nansum(work_s, axis=1) - seen_s, against_s)
    is_enough = seen_share >= _MIN_SEEN_SHARE * quantile(seen_share, 0.75)
    return np.where(is_enough, own, np.nan)


def expert_slots(stage: Stage, step_s: float) -> Flags:
    """Slots after an all-to-all in which ranks differ far more than in the rest of the step.

    A popular expert lengthens only those, where a slow GPU lengthens all.
    """
    material = material_slots(stage, step_s)
    if not (stage.holds_experts & material).any():
        return np.zeros_like(material)
    relative = ratio(stage.work_s, median(stage.work_s, axis=2)[..., None]) - 1
    lasting = np.sqrt(mean(median(relative, axis=0) ** 2, axis=1))
    passing = median(quantile(np.abs(relative), 0.85, axis=2), axis=0) / 1.44
    spread = filled(np.fmax(lasting, passing), 0)
    return stage.holds_experts & material & (spread > 2 * quantile(spread[material], 0.2) + 0.01)
