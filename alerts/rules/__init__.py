"""The built-in rules. Each finds episodes in the views, past and present alike."""

from flopledger.alerts.rules.base import Rule
from flopledger.alerts.rules.losses import Diverged, IdleAllocation, LowGoodput, MfuDrop, Straggler
from flopledger.alerts.rules.nodes import GpuFault, LemonNode
from flopledger.alerts.rules.silence import TelemetrySilent
from flopledger.alerts.rules.stopped import CrashLoop, JobStalled, RunDown

_KINDS: tuple[type[Rule], ...] = (
    JobStalled,
    RunDown,
    CrashLoop,
    Diverged,
    Straggler,
    MfuDrop,
    LowGoodput,
    IdleAllocation,
    GpuFault,
    LemonNode,
    TelemetrySilent,
)
RULES = {kind.__name__: kind for kind in _KINDS}
