"""What a scheduler says of an ending, as signs of its cause."""

from collections.abc import Mapping
from typing import Any

from flopledger.analytics.assembly.model import OPEN_STATES, ORDERLY_STATES, Sign
from flopledger.core.failures import cause_of_state
from flopledger.core.frames import S_PER_HOUR
from flopledger.core.results import Cause, Party

# Linux's numbers, whatever system this runs on.
_SIGNALS = {2: "INT", 6: "ABRT", 7: "BUS", 9: "KILL", 11: "SEGV", 15: "TERM"}
_BY_THE_ADMINISTRATOR = ("cancelled by 0", "cancelled by root")


def signs_of(ending: Mapping[str, Any], time_us: int | None) -> list[Sign]:
    """`ending` is an allocation or an `end` event. Nothing is added to what its state says."""
    state, reason = ending["state"], ending["reason"] or ""
    if state in (*OPEN_STATES, *ORDERLY_STATES):
        return []
    if node := ending["failed_node"]:
        return [Sign(Cause.NODE_FAILURE, time_us, f"the scheduler names {node} as the failed node")]
    cause = cause_of_state(state)
    # A step that was killed early in a long job did not end it.
    if state == "FAILED" and ("OUT_OF_MEMORY" in reason or reason == "OutOfMemory"):
        cause = Cause.OUT_OF_MEMORY
    details = [reason] if "OUT_OF_MEMORY" not in reason or cause is Cause.OUT_OF_MEMORY else []
    if cause is Cause.CRASH:
        details.append(_exit(ending["exit_code"], ending["signal"]))
    if cause is Cause.TIME_LIMIT and (limit_s := ending.get("time_limit_s")):
        details.append(f"the time limit was {limit_s / S_PER_HOUR:.4g} h")
    if not (detail := ", ".join(filter(None, details))):
        return []
    party = Party.PLATFORM if reason.lower() in _BY_THE_ADMINISTRATOR else None
    return [Sign(cause, time_us, detail, party)]


def _exit(code: int | None, signal: int | None) -> str:
    if signal:
        return f"signal {signal}" + (f" (SIG{_SIGNALS[signal]})" if signal in _SIGNALS else "")
    if not code:
        return ""
    # A shell or a container's runtime adds 128 to the signal that killed its child.
    killer = _SIGNALS.get(code - 128)
    return f"exit code {code}" + (f" (SIG{killer})" if killer else "")
