"""Why an attempt ended, how long that took to notice, and who answers for it."""

from typing import NamedTuple

from flopledger.analytics.assembly.model import OPEN_STATES, ORDERLY_STATES, Attempt, Sign
from flopledger.core.failures import cause_of_state
from flopledger.core.frames import US_PER_S
from flopledger.core.results import HARDWARE_CAUSES, Cause, Party

# A root cause comes before what it sets off: one rank's Xid is the watchdog timeout of the rest,
# and one rank's exception their closed connection.
_PARTIES = {
    Cause.XID: Party.PROVIDER,
    Cause.NODE_FAILURE: Party.PROVIDER,
    Cause.HARDWARE_ERROR: Party.PROVIDER,
    Cause.OUT_OF_MEMORY: Party.USER,
    Cause.PREEMPTED: Party.PLATFORM,
    Cause.STORAGE_ERROR: Party.PLATFORM,
    Cause.WATCHDOG: Party.UNKNOWN,
    Cause.PROGRAM_ERROR: Party.USER,
    Cause.CUDA_ERROR: Party.UNKNOWN,
    Cause.NETWORK_ERROR: Party.UNKNOWN,
    Cause.TIME_LIMIT: Party.USER,
    Cause.RESIZED: Party.PLATFORM,
    Cause.REQUEUED: Party.PLATFORM,
    Cause.CANCELLED: Party.USER,
    Cause.CRASH: Party.UNKNOWN,
    Cause.UNKNOWN: Party.UNKNOWN,
}
_RANKS = {cause: rank for rank, cause in enumerate(_PARTIES)}
_PLANNED = (Cause.TIME_LIMIT, Cause.CANCELLED, Cause.PREEMPTED, Cause.RESIZED, Cause.REQUEUED)

# A job that is told to stop has this long to do so, beyond the time between its logged steps.
_GRACE_US = 180 * US_PER_S


class Ending(NamedTuple):
    cause: Cause | None = None
    detail: str | None = None
    charged_to: Party | None = None
    detection_us: int | None = None
    is_interruption: bool = False


def ending_of(
    attempt: Attempt, progress_us: int | None, *, was_restarted: bool, steps_redone: int
) -> Ending:
    """`progress_us` is when it last made any, where some input would have shown more."""
    if attempt.state in ORDERLY_STATES:
        return Ending(Cause.COMPLETED)
    was_killed = attempt.state is None and any(s.cause in HARDWARE_CAUSES for s in attempt.signs)
    if attempt.state in OPEN_STATES and not (was_restarted or was_killed):
        return Ending()
    detection_us = None
    if progress_us is not None and attempt.end_us is not None:
        detection_us = max(attempt.end_us - progress_us, 0)
        if not detection_us and not attempt.authority:
            detection_us = None  # nothing dates the end
    has_hung = detection_us is not None and detection_us > _GRACE_US + 2 * _last_row_us(attempt)

    signs = [*attempt.signs, Sign(cause_of_state(attempt.state))]
    if signs[-1].cause in _PLANNED and not has_hung:
        # It was stopped at work, so its errors were harmless or came of the stopping.
        signs = [sign for sign in signs if sign.cause in (*_PLANNED, *HARDWARE_CAUSES)]
    sign = min(signs, key=lambda s: (_RANKS[s.cause], s.detail is None))
    charged_to = sign.charged_to or _PARTIES[sign.cause]
    if has_hung and sign.cause in (Cause.TIME_LIMIT, Cause.CANCELLED):
        detail = "It had stopped making progress long before, for a reason that no input shows."
        return Ending(sign.cause, detail, Party.UNKNOWN, detection_us)
    # Many trainers say nothing as they stop, and a clean resume shows that this one meant to.
    is_handover = attempt.state in OPEN_STATES and sign.cause is Cause.UNKNOWN and not steps_redone
    is_interruption = sign.cause not in _PLANNED and (has_hung or not is_handover)
    return Ending(sign.cause, sign.detail, charged_to, detection_us, is_interruption)


def _last_row_us(attempt: Attempt) -> int:
    if attempt.steps.is_empty():
        return 0
    return int((attempt.steps["end_us"] - attempt.steps["start_us"]).tail(3).sort()[0] or 0)
