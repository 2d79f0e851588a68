"""The sparse facts, assembled for each stream and job name, and kept between passes."""

import copy
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Set
from dataclasses import replace
from functools import lru_cache
from typing import Any, TypeVar

import polars as pl

from flopledger.analytics.assembly import allocations, events, logs
from flopledger.analytics.assembly.live_logs import read_live
from flopledger.analytics.assembly.log_facts import Fact
from flopledger.analytics.assembly.model import Attempt, Job, Stream
from flopledger.analytics.sdk import attempts as sdk
from flopledger.core.facts import LIVE_TRAINER
from flopledger.core.frames import US_PER_S, with_epoch_us
from flopledger.core.options import Options
from flopledger.core.places import NO_PLACES

K = TypeVar("K")
V = TypeVar("V")
# Thousands of streams in a row have the same.
_options = lru_cache(1024)(Options.from_json)


class Evidence:
    """Each `set_` method replaces what was known of the streams or names that it is given."""

    def __init__(self) -> None:
        self.streams: dict[int, Stream] = {}
        self.logged: dict[int, list[Attempt]] = {}
        self.side_facts: dict[int, list[Fact]] = {}
        """Those of side files and error streams."""
        self.allocated: dict[str, list[Job]] = {}
        self.from_events: dict[str, list[Job]] = {}
        self.places = NO_PLACES
        self.from_sdk: dict[str, list[Job]] = {}
        self._live_formats: dict[int, str] = {}

    def set_streams(self, streams: pl.DataFrame) -> None:
        """All of them, and before their logs."""
        self.update_streams(streams, list(self.streams))

    def update_streams(self, streams: pl.DataFrame, keys: Collection[int]) -> None:
        """Those of the `keys` that have no row are gone."""
        gone = set(keys)
        kept = [one for key, one in self.streams.items() if key not in gone]
        new = map(self._stream, with_epoch_us(streams).iter_rows(named=True))
        ordered = sorted([*kept, *new], key=lambda one: one.order)
        self.streams = {one.stream: one for one in ordered}

    def without(self, streams: Set[int | str], names: Set[int | str]) -> "Evidence":
        def less(known: Mapping[K, V], keys: Set[int | str]) -> dict[K, V]:
            return {key: value for key, value in known.items() if key not in keys}

        rest = copy.copy(self)
        rest.streams = less(self.streams, streams)
        rest.allocated = less(self.allocated, names)
        rest.from_events = less(self.from_events, names)
        return rest

    def records_of(self, names: Iterable[str]) -> list[Job]:
        """The jobs of those names, as their scheduler's records and events alone have them."""
        known = self.allocated, self.from_events
        return [job for name in names for by_name in known for job in by_name.get(name, ())]

    def forget(self, streams: Set[int], names: Set[str]) -> None:
        self.streams = {key: one for key, one in self.streams.items() if key not in streams}
        for by_stream in (self.logged, self.side_facts, self._live_formats):
            for key in streams & by_stream.keys():
                del by_stream[key]
        for by_name in (self.allocated, self.from_events, self.from_sdk):
            for name in names & by_name.keys():
                del by_name[name]

    def _stream(self, row: dict[str, Any]) -> Stream:
        sampling_s = row["sample_window_s"], row["sample_period_s"]
        window_us, period_us = (round((seconds or 0) * US_PER_S) for seconds in sampling_s)
        is_unnamed = row["format"] == LIVE_TRAINER
        return Stream(
            stream=row["stream"],
            path=row["path"],
            folder=row["folder"],
            format=self._live_formats.get(row["stream"], "job_stderr")
            if is_unnamed
            else row["format"],
            zone_assumed=row["zone_assumed"],
            options=_options(row["options"]),
            order=(row["imported_us"] or 0, row["path"]),
            is_live=bool(row["is_live"]),
            host=row["host"] or "",
            sampling_us=(window_us, period_us) if 0 < window_us < period_us else None,
        )

    def set_logs(self, log_facts: pl.DataFrame) -> None:
        for key, facts in logs.facts_by_stream(with_epoch_us(log_facts)).items():
            if key not in self.streams:
                continue
            if self.streams[key].is_live:
                facts = self._read_live(key, facts)
            self.side_facts.pop(key, None)
            if assemble := logs.ASSEMBLERS.get(self.streams[key].format):
                self.logged[key] = assemble(facts)
            else:
                self.side_facts[key] = facts

    def _read_live(self, key: int, facts: list[Fact]) -> list[Fact]:
        name, facts = read_live(facts)
        if name:
            self._live_formats[key] = name
            self.streams[key] = replace(self.streams[key], format=name)
        return facts

    def set_allocations(self, rows: pl.DataFrame, names: Collection[str] = ()) -> None:
        _replace(self.allocated, names, allocations.jobs(with_epoch_us(rows)))

    def set_events(self, job_events: pl.DataFrame, names: Collection[str] = ()) -> None:
        _replace(self.from_events, names, events.jobs(with_epoch_us(job_events)))

    def set_sdk(
        self, ranks: pl.DataFrame, timelines: pl.DataFrame, names: Collection[str] = ()
    ) -> None:
        _replace(self.from_sdk, names, sdk.jobs(with_epoch_us(ranks), with_epoch_us(timelines)))


def _replace(known: dict[str, list[Job]], names: Collection[str], jobs: list[Job]) -> None:
    fresh = defaultdict(list)
    for job in jobs:
        fresh[job.job_id].append(job)
    for name in names:
        known.pop(name, None)
    known.update(fresh)
