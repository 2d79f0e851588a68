"""What has reached the service and when, as the log of changes tells it."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

import polars as pl

from flopledger.core.facts import COLLECTIVES, HEARD, JOB_EVENTS, LOG_FACTS
from flopledger.core.frames import US_PER_S
from flopledger.core.hosts import short_host
from flopledger.core.sdk import SDK_STEPS

REMEMBERED_US = 900 * US_PER_S
# After an outage a collector's queues come back one by one, within its longest retry of 10 s.
_BREAK_US = 20 * US_PER_S
_SETTLE_US = 15 * US_PER_S
_RECENT_ARRIVALS = 16


@dataclass
class Arrivals:
    """Those of one stream's progress."""

    last_us: int
    lag_us: int = 0
    """How old the latest was when it came."""
    gaps_us: deque[int] = field(default_factory=lambda: deque(maxlen=_RECENT_ARRIVALS))

    @property
    def usual_gap_us(self) -> int:
        """A buffered log comes in bursts, however steady the steps in it."""
        return sorted(self.gaps_us)[-2] if len(self.gaps_us) > 1 else 0


@dataclass
class _Voice:
    heard_us: int
    received_us: int
    before_break_us: int = 0
    settled_us: int = 0


class Hearing:
    def __init__(self) -> None:
        self._voices: dict[str, _Voice] = {}
        self.arrivals: dict[int | str, Arrivals] = {}
        """By stream, or for events by the job that they name."""
        self._now_us = 0

    def heard_us(self, name: str) -> int:
        """How far the sender has got. `name` is a short host name, or a voice of a job."""
        return voice.heard_us if (voice := self._voices.get(name)) else 0

    def vouched_us(self, name: str, now_us: int) -> int:
        """The same, less what came so soon after a break that its other queues may lag."""
        if not (voice := self._voices.get(name)):
            return 0
        return voice.heard_us if now_us >= voice.settled_us else voice.before_break_us

    def take(self, changes: pl.DataFrame, now_us: int) -> None:
        if now_us < self._now_us - _BREAK_US:
            # The clock was set back, and what it had read would outrank all that comes.
            self._voices.clear()
            self.arrivals.clear()
        self._now_us = now_us
        dated = changes.filter(pl.col("end_us").is_not_null()).with_columns(
            pl.col("received_us").clip(upper_bound=now_us)
        )
        source = pl.col("source")
        traced = dated.filter(source == COLLECTIVES.name).group_by("stream")
        for stream, end_us, at_us in traced.agg(pl.col("end_us", "received_us").max()).iter_rows():
            self._arrive(stream, end_us, at_us)
        others = dated.filter(
            source.is_in([HEARD, LOG_FACTS.name, JOB_EVENTS.name, SDK_STEPS.name])
        )
        columns = ("source", "stream", "job", "end_us", "received_us")
        for kind, stream, name, end_us, at_us in others.sort("received_us")[columns].iter_rows():
            if kind == HEARD:
                self._hear(name if "/" in name else short_host(name), min(end_us, at_us), at_us)
            else:
                self._arrive(name if kind == JOB_EVENTS.name else stream, end_us, at_us)

    def forget(self, keys: Iterable[int | str]) -> None:
        for key in keys:
            self.arrivals.pop(key, None)

    def _hear(self, name: str, heard_us: int, received_us: int) -> None:
        voice = self._voices.setdefault(name, _Voice(heard_us, received_us))
        if received_us - voice.received_us > _BREAK_US:
            voice.before_break_us, voice.settled_us = voice.heard_us, received_us + _SETTLE_US
        voice.heard_us = max(voice.heard_us, heard_us)
        voice.received_us = max(voice.received_us, received_us)

    def _arrive(self, key: int | str, end_us: int, received_us: int) -> None:
        arrivals = self.arrivals.setdefault(key, Arrivals(received_us))
        if received_us - arrivals.last_us > US_PER_S:
            arrivals.gaps_us.append(received_us - arrivals.last_us)
        if received_us >= arrivals.last_us:
            arrivals.last_us, arrivals.lag_us = received_us, max(received_us - end_us, 0)
