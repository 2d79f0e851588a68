"""A log is assembled whole, so long ones take turns. One that has gone quiet never waits."""

import time
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import polars as pl

from flopledger.analytics.assembly.model import Job
from flopledger.analytics.assembly.running import Present
from flopledger.core.facts import JOB_EVENTS
from flopledger.core.frames import US_PER_S, Table

LONG_ROWS = 1000
# Of the time that a pass has left. The rest is for the jobs that were read.
_READING_SHARE = 0.3
# Of the shortest stall. A step is stamped a little before a collector reads it.
_QUIET_SHARE = 2 / 3

Source = tuple[Table, Any]
"""A table of steps, and the stream or the name of some rows in it."""


class Turns:
    def __init__(self) -> None:
        self._voices: dict[Source, frozenset[int | str]] = {}
        """Of each long source, the keys of `Hearing.arrivals` under which its steps come."""
        self._waiting: dict[Source, None] = {}
        """Those with rows unread, the longest waiting first."""
        self._together: dict[Source, list[Source]] = {}
        self._hurried: set[Source] = set()

    def note_read(self, table: Table, keys: Collection[Any], rows: pl.DataFrame) -> None:
        """`rows` has the `key` and the `stream` of every row that those keys have."""
        self.forget(table, keys)
        sized = rows.group_by("key").agg(pl.len(), streams=pl.col("stream").unique())
        for key, _, streams in sized.filter(pl.col("len") >= LONG_ROWS).iter_rows():
            self._voices[table, key] = frozenset([key] if table is JOB_EVENTS else [key, *streams])

    def forget(self, table: Table, keys: Collection[Any]) -> None:
        for key in keys:
            self._waiting.pop((table, key), None)
            self._voices.pop((table, key), None)

    def less_the_long(self, table: Table, keys: Collection[Any]) -> set[Any]:
        """The others now wait for their turn."""
        self._waiting |= {(table, key): None for key in keys if (table, key) in self._voices}
        return {key for key in keys if (table, key) not in self._voices}

    def due(self, present: Present | None, deadline_s: float | None) -> Iterator[Source]:
        """To be read one by one, since the time that each takes decides how many more there are."""
        if not (present and deadline_s):
            yield from list(self._waiting)
            return
        until_s = time.monotonic() + _READING_SHARE * (deadline_s - time.monotonic())
        for source in list(self._waiting):
            if source in self._hurried or self._is_quiet(source, present):
                yield from self._with_its_jobs_others(source)
        while self._waiting:
            yield from self._with_its_jobs_others(next(iter(self._waiting)))
            if time.monotonic() > until_s:
                return

    def unread(self, jobs: Iterable[Job]) -> set[str]:
        """The jobs that must wait too: without their latest steps they would seem stalled."""
        by_voice = {voice: source for source, own in self._voices.items() for voice in own}
        self._together, self._hurried, unread = {}, set(), set()
        for job in jobs if by_voice else ():
            sources = list({by_voice[v] for v in by_voice.keys() & {*job.streams, *job.aliases}})
            self._together |= dict.fromkeys(sources, sources)
            if any(source in self._waiting for source in sources):
                unread.add(job.job_id)
                if not job.attempts or job.attempts[-1].state != "RUNNING":
                    self._hurried.update(sources)
        return unread

    def _with_its_jobs_others(self, source: Source) -> list[Source]:
        return [one for one in self._together.get(source, [source]) if one in self._waiting]

    def _is_quiet(self, source: Source, present: Present) -> bool:
        arrivals = filter(None, map(present.hearing.arrivals.get, self._voices.get(source, ())))
        stepped_us = max((one.last_us - one.lag_us for one in arrivals), default=0)
        return present.now_us - stepped_us > _QUIET_SHARE * present.patience.min_s * US_PER_S
