"""Give durations to records that have only the time at which each operation was called.

A collective cannot end before its last rank calls it, so the others wait at least that long.
This alone compares clocks, so what could be a clock's error is taken to be one.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flopledger.analytics.stragglers.folding import Folded
from flopledger.analytics.stragglers.layout import Layout
from flopledger.analytics.stragglers.robust import Floats, Groups, filled, median, sigma

_SAME_CLOCK = 0.25
_MIN_SIGMAS = 10


def with_waits(folded: Folded, layout: Layout, hosts: NDArray[Any]) -> Folded:
    start_s = folded.start_s - _ahead_s(folded, hosts[folded.members])
    duration_s = np.zeros_like(folded.duration_s)
    for kind in {slot.kind for slot in folded.slots}:
        own = [
            at
            for at, slot in enumerate(folded.slots)
            if slot.kind == kind and slot.op not in ("Send", "Recv")
        ]
        groups = Groups(layout.column(kind)[folded.members])
        duration_s[:, own] = groups.highest(start_s[:, own])[..., groups.of] - start_s[:, own]
    # A rank that makes its next call sooner than that did not wait.
    until_next_s = np.diff(start_s, axis=1, append=np.inf)
    duration_s = np.where(np.isnan(start_s), np.nan, np.fmin(duration_s, until_next_s))
    duration_s, ahead_s = duration_s.astype(np.float32), np.zeros(len(folded.members))
    return replace(folded, start_s=start_s, duration_s=duration_s, ahead_s=ahead_s, jitter_s=0.0)


def _ahead_s(folded: Folded, hosts: NDArray[Any]) -> Floats:
    """How late a rank is at every one of its calls, if the rest of its host is as late."""
    late_s = median(folded.start_s - median(folded.start_s, axis=2)[..., None], axis=0)
    least = np.abs(filled(late_s, np.inf)).argmin(axis=0)
    always_s = filled(late_s[least, np.arange(len(least))], 0)
    if len(set(hosts)) == 1 and hosts[0]:
        return np.zeros(len(always_s))
    # With no hosts named, neighbouring ranks are the ones that may share a clock.
    may_share = (hosts[1:] == hosts[:-1]) | (hosts[1:] == "")
    agree = may_share & (np.abs(np.diff(always_s)) <= _SAME_CLOCK * np.abs(always_s[1:]))
    is_alone = ~np.append(may_share, False) & ~np.append(False, may_share)
    is_clock = np.append(agree, False) | np.append(False, agree) | is_alone
    # Clocks that are this far apart among the rest could be as far out here.
    is_clock |= np.abs(always_s) < _MIN_SIGMAS * sigma(always_s)
    step_s = median(folded.end_s - folded.begin_s)
    return np.where(is_clock | (np.abs(always_s) > step_s), always_s, 0)
