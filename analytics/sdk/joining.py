"""Tie each run to the allocations that held it."""

from collections.abc import Mapping

from flopledger.analytics.assembly.matching import Directory
from flopledger.analytics.assembly.model import Job, Stream
from flopledger.analytics.assembly.running import Present
from flopledger.core.frames import US_PER_S
from flopledger.core.places import Places

# The SDK speaks every few seconds, even in a hang.
_GONE_AFTER_US = 300 * US_PER_S
_GONE = "The SDK's ranks all fell silent with no end on record: killed, or cut off from the service."


def label_holders(runs: list[Job], scheduled: list[Job], places: Places) -> None:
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
        holders = holders or _by_host_and_time(run, directory, places)
        labels = (holder.settings["run"] for holder in holders if "run" in holder.settings)
        run.settings["run"] = next(labels, run.settings["run"])
        for holder in holders:
            holder.settings.setdefault("run", run.settings["run"])


def _by_host_and_time(run: Job, directory: Directory, places: Places) -> list[Job]:
    """The one job that held all of an attempt's hosts. One under way holds them from its start."""
    holders = []
    for attempt in run.attempts:
        hosts = {places.host_of(host, attempt.start_us) for host in attempt.hosts}
        on_each = [directory.holding(host, attempt.start_us or 0, attempt.end_us or 0) for host in hosts]
        common = set.intersection(*({id(job) for job in jobs} for jobs in on_each))
        if len(common) == 1:
            holders += [job for job in on_each[0] if id(job) in common]
    return holders


def end_the_silent(runs: list[Job], streams: Mapping[int, Stream], present: Present) -> None:
    """Otherwise a run that was killed whole would last for ever."""
    for run in runs:
        last = run.attempts[-1]
        is_live = any(streams[stream].is_live for stream in run.streams)
        if is_live and not last.has_ended and present.now_us - (last.end_us or 0) > _GONE_AFTER_US:
            last.has_ended = True
            last.notes.append(_GONE)
