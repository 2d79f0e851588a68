"""Times, names and sizes, as a notification gives them."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from flopledger.core.control_characters import CONTROL

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def moment(time_us: int) -> datetime:
    return _EPOCH + timedelta(microseconds=time_us)


def rfc3339(time_us: int) -> str:
    return moment(time_us).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def clock(time_us: int) -> str:
    return f"{moment(time_us):%Y-%m-%d %H:%M:%S} UTC"


def length(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def listed(items: Sequence[object], most: int = 8) -> str:
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more


def clipped(text: str, most_bytes: int) -> str:
    """On one line, so that a job's name cannot forge another."""
    encoded = CONTROL.sub(" ", text).encode(errors="replace")
    if len(encoded) <= most_bytes:
        return encoded.decode()
    return encoded[: most_bytes - 3].decode(errors="ignore") + "…"
