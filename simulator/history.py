"""Clusters and their jobs over time. Any span of it can be asked for, as a collector sees it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from flopledger.simulator.arrays import Floats, Ints
from flopledger.simulator.faults import STRAGGLERS
from flopledger.simulator.formats import dcgm, events, kernel_log, lines, trainer_log
from flopledger.simulator.formats.inspector import InspectorFiles
from flopledger.simulator.recording import Recording
from flopledger.simulator.run import Attempt, Run
from flopledger.simulator.scheduler import Scheduler

_SCRAPES_AT_ONCE = 20_000
_CLOSE_SCRAPE_S = 30
_STEADY_SCRAPE_S = 120
_CLOSE_MARGIN_S = 300


@dataclass(eq=False)
class History:
    runs: list[Run]
    start_s: float
    end_s: float
    """Jobs may run past it; they are then still running."""

    @classmethod
    def of(cls, *runs: Run) -> "History":
        start_s = min(run.attempts[0].submit_s for run in runs)
        return cls(list(runs), start_s, max(run.attempts[-1].end_s for run in runs) + 1)

    @cached_property
    def schedulers(self) -> list[Scheduler]:
        return list(dict.fromkeys(run.scheduler for run in self.runs))

    def attempts(self, from_s: float, to_s: float) -> Iterator[tuple[Run, Attempt]]:
        for run in self.runs:
            yield from ((run, a) for a in run.attempts if a.start_s < to_s and a.end_s >= from_s)


class Records:
    """What a recording holds of a history. Each method covers from_s <= time < to_s."""

    def __init__(self, history: History, recording: Recording) -> None:
        self.history, self.recording = history, recording
        self._inspectors: dict[Attempt, InspectorFiles] = {}

    def events(self, from_s: float, to_s: float) -> pl.DataFrame:
        """With `sender`: the host that sends it, or null for the scheduler."""
        return _between(self._events, "time", from_s, to_s)

    def logs(self, from_s: float, to_s: float) -> pl.DataFrame:
        """Trainers' and kernels' lines, with their `format` and their `number` in the file."""
        return _between(self._logs, "time_s", from_s, to_s)

    def collectives(self, from_s: float, to_s: float) -> Iterator[pl.DataFrame]:
        if "inspector" not in self.recording.formats:
            return
        self._inspectors = {a: files for a, files in self._inspectors.items() if a.end_s > from_s}
        for _, attempt in self.history.attempts(from_s, to_s):
            files = self._inspectors.pop(attempt, None) or InspectorFiles(attempt, self.recording)
            yield from files.lines(from_s, to_s)
            if attempt.end_s > to_s:
                self._inspectors[attempt] = files

    def samples(self, from_s: float, to_s: float) -> Iterator[pl.DataFrame]:
        if "dcgm" not in self.recording.formats:
            return
        for scheduler in self.history.schedulers:
            hosts, times_s = self._scrapes(scheduler, from_s, to_s)
            for first in range(0, len(hosts), _SCRAPES_AT_ONCE):
                part = slice(first, first + _SCRAPES_AT_ONCE)
                running = self.history.attempts(times_s[part][0], times_s[part][-1] + 1)
                attempts = [attempt for run, attempt in running if run.scheduler is scheduler]
                yield dcgm.samples(scheduler, attempts, hosts[part], times_s[part])

    def _scrapes(self, scheduler: Scheduler, from_s: float, to_s: float) -> tuple[Ints, Floats]:
        """Sparse scrapes would miss most incidents, so their hosts are scraped closely."""
        count, every_s = scheduler.cluster.hosts, self.recording.scrape_s
        grids = [(np.arange(count), _ticks(from_s, to_s, every_s))]
        runs = [run for run in self.history.runs if run.scheduler is scheduler]
        if self.recording.has_steady_scrapes:
            watched = [attempt.hosts for run in runs for attempt in _idle_or_silent(run)]
            grids += [(hosts, _ticks(from_s, to_s, _STEADY_SCRAPE_S)) for hosts in watched]
        elif every_s > _CLOSE_SCRAPE_S:
            for hosts, first_s, last_s in (span for run in runs for span in _incident_spans(run)):
                span = max(first_s - _CLOSE_MARGIN_S, from_s), min(last_s + _CLOSE_MARGIN_S, to_s)
                grids.append((hosts, _ticks(*span, _CLOSE_SCRAPE_S)))
        keys = np.unique(np.concatenate([(t[:, None] * count + h).ravel() for h, t in grids]))
        hosts, times_s = keys % count, (keys // count).astype(np.float64)
        heard = np.ones(len(keys), bool)
        for attempt, first_s, last_s in (silence for run in runs for silence in run.silences):
            heard &= ~np.isin(hosts, attempt.hosts) | (times_s < first_s) | (times_s >= last_s)
        return hosts[heard], times_s[heard]

    @cached_property
    def _events(self) -> pl.DataFrame:
        """They leave out what `sacct` and the trainer's log say, where those are recorded."""
        runs, formats = self.history.runs, self.recording.formats
        frames = [events.frame_of([]).with_columns(sender=pl.lit(None, pl.String))]
        if "events" in formats:
            frames += map(events.of_nodes, self.history.schedulers)
            if "sacct" not in formats:
                frames += map(events.of_scheduler, runs)
            if "trainer_log" not in formats:
                frames += (events.of_trainer(run, self.recording) for run in runs)
        return pl.concat(frames, how="diagonal").sort("time", maintain_order=True)

    @cached_property
    def _logs(self) -> pl.DataFrame:
        runs, formats = self.history.runs, self.recording.formats
        trainers = [trainer_log.lines(r, self.recording) for r in runs if "trainer_log" in formats]
        kernels = [kernel_log.lines(run) for run in runs if "kernel_log" in formats]
        frames = (
            pl.concat([lines.frame_of([]), *own]).with_columns(format=pl.lit(name))
            for name, own in (("trainer", trainers), ("kernel_log", kernels))
        )
        ordered = pl.concat(frames).sort("time_s", maintain_order=True)
        return ordered.with_columns(number=pl.int_range(1, pl.len() + 1).over("path"))


def _between(frame: pl.DataFrame, column: str, from_s: float, to_s: float) -> pl.DataFrame:
    return frame[frame[column].search_sorted(from_s) : frame[column].search_sorted(to_s)]


def _ticks(from_s: float, to_s: float, every_s: int) -> Ints:
    return np.arange(math.ceil(from_s / every_s), math.ceil(to_s / every_s)) * every_s


def _idle_or_silent(run: Run) -> list[Attempt]:
    is_idle = any(fault.kind == "idle_gpus" for fault in run.job.faults)
    return run.attempts if is_idle else [attempt for attempt, _, _ in run.silences]


def _incident_spans(run: Run) -> Iterator[tuple[Ints, float, float]]:
    for attempt in run.attempts:
        launch, hosts = attempt.launch, attempt.launch.seats.hosts
        if attempt.failure and attempt.failure.xid:
            yield hosts[attempt.failure.planted.ranks], attempt.stopped_s, attempt.end_s
        if any(fault.kind == "idle_gpus" for fault in run.job.faults) and not attempt.failure:
            yield attempt.hosts, attempt.stopped_s, attempt.end_s
        if any(planted.fault.kind in STRAGGLERS for planted in launch.planted):
            for steps in launch.traced:
                ends_s = attempt.step_ends_s[steps - launch.first_step]
                yield attempt.hosts, ends_s[0], ends_s[-1]
    for attempt, first_s, last_s in run.silences:
        yield attempt.hosts, first_s, last_s
