"""Tie each run to the allocations that held it."""

from collections.abc import Mapping

from flopledger.analytics.assembly.matching import Directory
from flopledger.analytics.assembly.model import Attempt, Job, Stream
from flopledger.analytics.assembly.running import Present
from flopledger.core.frames import US_PER_S
from flopledger.core.hosts import short_host

# The SDK speaks every few seconds, even in a hang.
_GONE_AFTER_US = 300 * US_PER_S
_GONE = (
    "The SDK's ranks all fell silent with no end on record: killed, or cut off from the service."
)


def label_holders(runs: list[Job], scheduled: list[Job]) -> None:
    """Gives them all one `run`, by which they then merge. A scheduler's own label comes first."""
    directory = Directory(scheduled if runs else [])
    for run in runs:
        cluster = run.settings.get("cluster")
        holders = [
            holder
            for alias in sorted(run.aliases)
            for holder in directory.with_id(alias)
            if not cluster or holder.settings.get("cluster") in (None, cluster)
        ]
        # A Slurm id that nothing here knows is still no other job's.
        if not holders and not any(alias[0].isdecimal() for alias in run.aliases - {run.job_id}):
            holders = _by_host_and_time(run, directory)
        labels = (holder.settings["run"] for holder in holders if "run" in holder.settings)
        run.settings["run"] = next(labels, run.settings["run"])
        for holder in holders:
            holder.settings.setdefault("run", run.settings["run"])


def _by_host_and_time(run: Job, directory: Directory) -> list[Job]:
    """The one job that held all of an attempt's hosts, and GPUs enough."""
    holders = []
    for attempt in run.attempts:
        span_us = attempt.start_us or 0, attempt.end_us or 0
        fitting = [
            holder
            for holder in directory.on_host(attempt.hosts[0], *span_us)
            if any(_could_hold(held, attempt) for held in holder.attempts)
        ]
        holders += fitting if len(fitting) == 1 else []
    return holders


def _could_hold(held: Attempt, attempt: Attempt) -> bool:
    gpus = int(attempt.settings["gpus"])
    return (
        held.overlap_us(attempt.start_us, attempt.end_us) >= 0.9 * (attempt.duration_us or 0)
        and (held.allocated_gpus is None or held.allocated_gpus >= gpus)
        and set(map(short_host, attempt.hosts)) <= set(map(short_host, held.hosts))
    )


def end_the_silent(runs: list[Job], streams: Mapping[int, Stream], present: Present) -> None:
    """Otherwise a run that was killed whole would last for ever."""
    for run in runs:
        last = run.attempts[-1]
        is_live = any(streams[stream].is_live for stream in run.streams)
        if is_live and not last.has_ended and present.now_us - (last.end_us or 0) > _GONE_AFTER_US:
            last.has_ended = True
            last.notes.append(_GONE)
