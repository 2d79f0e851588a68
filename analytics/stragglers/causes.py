"""What a detector finds, before it is put into words."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from flopledger.analytics.stragglers.robust import Floats
from flopledger.analytics.stragglers.trace import Trace, World


@dataclass
class Cause:
    kind: str
    confidence: float
    first: int
    last: int
    """The steps in which it was seen, as places in the trace, without `last`."""
    procs: list[int] = field(default_factory=list)
    """The processes at fault."""
    hosts: list[str] = field(default_factory=list)
    """Machines at fault where no one process is."""
    searched: list[int] = field(default_factory=list)
    """Processes among which the fault lies, where the traces cannot single it out."""
    what: str = ""
    """The summary, or for a cause with culprits, what follows their names."""
    advice: str = ""
    suspects_hardware: bool = False
    evidence: list[str] = field(default_factory=list)
    delay_s: Floats | None = None
    """By step, the time that it cost."""


class Verdict(NamedTuple):
    causes: list[Cause]
    world: World
    """With those causes removed."""
    notes: tuple[str, ...] = ()


def share_of_time(trace: Trace, delay_s: Floats, first: int = 0, last: int | None = None) -> float:
    return float(delay_s[first:last].sum() / trace.step_s[first:last].sum())


def share_out(causes: list[Cause], weights_s: list[Floats], delay_s: Floats) -> None:
    """The job waits only for the slowest, so causes that act together share one delay."""
    total_s = np.maximum(np.sum(np.maximum(weights_s, 0), axis=0), 1e-12)
    for cause, weight_s in zip(causes, weights_s, strict=True):
        cause.delay_s = delay_s * np.maximum(weight_s, 0) / total_s
