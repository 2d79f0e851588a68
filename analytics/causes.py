"""Why an attempt ended, how long that took to notice, and who answers for it."""

from typing import NamedTuple

from flopledger.analytics.assembly.model import OPEN_STATES, ORDERLY_STATES, Attempt, Sign
from flopledger.core.results import Cause, Party

_OF_STATE = {
    "TIMEOUT": Cause.TIME_LIMIT,
    "DEADLINE": Cause.TIME_LIMIT,
    "PREEMPTED": Cause.PREEMPTED,
    "NODE_FAIL": Cause.NODE_FAILURE,
    "BOOT_FAIL": Cause.NODE_FAILURE,
    "OUT_OF_MEMORY": Cause.OUT_OF_MEMORY,
    "CANCELLED": Cause.CANCELLED,
    "REQUEUED": Cause.REQUEUED,
    "RESIZING": Cause.RESIZED,
}
# A root cause comes before what it sets off: one rank's Xid is the watchdog timeout of the rest.
_PARTIES = {
    Cause.XID: Party.PROVIDER,
    Cause.NODE_FAILURE: Party.PROVIDER,
    Cause.HARDWARE_ERROR: Party.PROVIDER,
    Cause.PREEMPTED: Party.PLATFORM,
    Cause.OUT_OF_MEMORY: Party.USER,
    Cause.STORAGE_ERROR: Party.PLATFORM,
    Cause.PROGRAM_ERROR: Party.USER,
    Cause.NETWORK_ERROR: Party.UNKNOWN,
    Cause.WATCHDOG: Party.UNKNOWN,
    Cause.TIME_LIMIT: Party.USER,
    Cause.RESIZED: Party.PLATFORM,
    Cause.REQUEUED: Party.PLATFORM,
    Cause.CANCELLED: Party.USER,
    Cause.CRASH: Party.UNKNOWN,
    Cause.UNKNOWN: Party.UNKNOWN,
}
_RANKS = {cause: rank for rank, cause in enumerate(_PARTIES)}
_PLANNED = (Cause.TIME_LIMIT, Cause.CANCELLED, Cause.PREEMPTED, Cause.RESIZED, Cause.REQUEUED)
INTERRUPTIONS = frozenset(_PARTIES).difference(_PLANNED)


class Ending(NamedTuple):
    cause: Cause | None = None
    detail: str | None = None
    charged_to: Party | None = None
    detection_us: int | None = None


def ending_of(attempt: Attempt, was_restarted: bool) -> Ending:
    if attempt.state in ORDERLY_STATES:
        return Ending(Cause.COMPLETED)
    if attempt.state in OPEN_STATES and not was_restarted:
        return Ending()
    signs = [*attempt.signs, Sign(_OF_STATE.get(attempt.state or "", Cause.UNKNOWN))]
    sign = min(signs, key=lambda sign: _RANKS[sign.cause])
    detection_us = None
    if attempt.is_watched and attempt.end_us is not None and not attempt.steps.is_empty():
        detection_us = max(attempt.end_us - attempt.steps["end_us"][-1], 0)
    return Ending(sign.cause, sign.detail, sign.charged_to or _PARTIES[sign.cause], detection_us)


def charged_for(entry: str, ending: Ending) -> Party | None:
    if entry in ("stall", "lost_work"):
        return ending.charged_to or Party.UNKNOWN
    if entry in ("straggler", "unknown"):
        return Party.UNKNOWN
    return None if entry == "productive" else Party.USER
