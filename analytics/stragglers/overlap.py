"""Recover each rank's work where transfers run beside compute, as in DDP and FSDP.

There, a rank that is ahead goes on computing while its transfer waits, so its gaps understate its
work, and a slow rank's lead would be counted again at each transfer. The work before an operation
is at least the gap, and at most the time since the last operation began. For the rank that is
last, the two nearly agree. For the others, the step's first stretch of work, which all begin
together, says where between them it lies.
"""

import numpy as np

from flopledger.analytics.stragglers.robust import Flags, Floats, filled, median, ratio

_OPENING_SHARE = 0.3
_NARROW = 1.1


def triggers(gaps_s: Floats, material_s: float) -> Flags:
    """The slots that some rank reaches by working, and not only by finishing the one before."""
    return np.asarray(median(np.fmax.reduce(gaps_s, axis=2), axis=0) > material_s)


def opening_slot(gaps_s: Floats, is_trigger: Flags) -> int:
    usual_s = filled(median(median(gaps_s, axis=0), axis=1), 0)
    return int(np.argmax(is_trigger & (usual_s >= _OPENING_SHARE * np.median(usual_s[is_trigger]))))


def true_work_s(gaps_s: Floats, start_s: Floats, is_trigger: Flags, tolerance_s: float) -> Floats:
    opening = opening_slot(gaps_s, is_trigger)
    pace = ratio(gaps_s[:, opening], median(gaps_s[:, opening], axis=1)[:, None])
    is_guess = np.isnan(pace)
    pace = filled(pace, median(pace, axis=0), 1).clip(0.2)
    work_s, earlier = gaps_s.copy(), opening
    for slot in (np.flatnonzero(is_trigger[opening + 1 :]) + opening + 1).tolist():
        least_s, beat_s = gaps_s[:, slot], start_s[:, slot] - start_s[:, earlier]
        # An operation that had to queue began later than the work that follows it.
        most_s = np.where(gaps_s[:, earlier] > tolerance_s, beat_s, np.inf)
        last = filled(least_s - beat_s, -np.inf).argmax(axis=1)[:, None]
        of_the_last_s = median(np.take_along_axis(beat_s / pace, last, axis=1))
        usual_s = np.fmax(np.fmin(of_the_last_s, median(most_s / pace)), median(least_s / pace))
        work_s[:, slot] = np.maximum(np.fmin(usual_s * pace, most_s), least_s)
        # Without this step's own pace, only a narrow interval is a measurement.
        work_s[:, slot][is_guess & ~(most_s < least_s * _NARROW)] = np.nan
        earlier = slot
    return work_s
