"""Lengths of time, in words."""

from flopledger.core.frames import S_PER_HOUR


def duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.3g} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 2 * S_PER_HOUR:
        return f"{seconds / 60:.0f} min"
    if seconds < 96 * S_PER_HOUR:
        return f"{seconds / S_PER_HOUR:.1f} h"
    return f"{seconds / S_PER_HOUR / 24:,.1f} days"
