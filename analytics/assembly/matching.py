"""Find the job that a path or a stretch of time on a host belongs to."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import PurePosixPath

from flopledger.analytics.assembly.logs import stem
from flopledger.analytics.assembly.model import Attempt, Job, Stream
from flopledger.core.hosts import short_host

# Shorter numbers in a path are ranks, nodes and trials far more often than job ids.
_MIN_ID_CHARS = 3


class Directory:
    """Scheduled jobs, by their ids and their hosts."""

    def __init__(self, jobs: Iterable[Job]) -> None:
        self._by_id: dict[str, list[Job]] = defaultdict(list)
        self._by_host: dict[str, list[tuple[Job, Attempt]]] = defaultdict(list)
        self._named: dict[str, list[Job]] = {}
        for job in jobs:
            for alias in job.aliases if job.is_scheduled else ():
                self._by_id[alias].append(job)
            for attempt in job.attempts:
                for host in attempt.hosts:
                    self._by_host[short_host(host)].append((job, attempt))

    def with_id(self, job_id: str) -> list[Job]:
        return self._by_id.get(job_id, [])

    def named_in(self, path: str) -> list[Job]:
        """The innermost part of the path that holds a job's id decides."""
        if not self._by_id:
            return []
        if path not in self._named:
            ids = (word for word in words_in(path) if word in self._by_id)
            self._named[path] = next((self._by_id[word] for word in ids), [])
        return self._named[path]

    def on_host(self, host: str | None, start_us: int, end_us: int) -> list[Job]:
        held = self._by_host.get(short_host(host or ""), [])
        found = {id(job): job for job, a in held if a.overlap_us(start_us, end_us) > 0}
        return list(found.values())


def words_in(path: str) -> Iterator[str]:
    """Those that could be a job's id, the innermost first."""
    for part in reversed(PurePosixPath(path).parts[-3:]):
        words = [part, stem(part), *re.findall(r"(?<!\d)\d+_\d+", part)]
        words += re.findall(r"(?<!\d)(?<!pid)(?<!rank)(?<!node)\d+", part)
        yield from (word for word in words if len(word) >= _MIN_ID_CHARS)


def joined_by_raw_id(jobs: list[Job]) -> list[Job]:
    """A trainer in an array task may know only the task's raw id."""
    by_raw_id = defaultdict(list)
    for job in jobs:
        for raw_id in job.aliases - {job.job_id}:
            by_raw_id[raw_id].append(job)
    kept = []
    for job in jobs:
        tasks = by_raw_id.get(job.job_id, [])
        if len(tasks) == 1 and not any(attempt.record for attempt in job.attempts):
            tasks[0].absorb(job)
        else:
            kept.append(job)
    return kept


def jobs_meant(jobs: list[Job], names: set[str | None]) -> dict[str | None, Job]:
    """For each name that is the id of exactly one scheduled job, that job."""
    found = defaultdict(list)
    for job in jobs:
        for name in job.aliases & names if job.is_scheduled else ():
            found[name].append(job)
    return {name: own[0] for name, own in found.items() if len(own) == 1}


def overlaps(job: Job, start_us: int | None, end_us: int | None) -> bool:
    return any(attempt.overlap_us(start_us, end_us) >= 0 for attempt in job.attempts)


def jobs_by_folder(jobs: Sequence[Job], streams: Mapping[int, Stream]) -> dict[str, list[Job]]:
    found: dict[str, list[Job]] = defaultdict(list)
    for job in jobs:
        for folder in {streams[stream].folder for stream in job.streams}:
            found[folder].append(job)
    return found


def job_beside(
    folder: str, start_us: int | None, end_us: int | None, by_folder: Mapping[str, list[Job]]
) -> Job | None:
    """The one job in this folder or the one above. Further off, their times must overlap too."""
    here = PurePosixPath(folder)
    for place in (here, here.parent):
        near = by_folder.get(str(place), [])
        if len(near) > 1:
            near = [job for job in near if overlaps(job, start_us, end_us)]
        if near:
            return near[0] if len(near) == 1 else None
    related = {
        id(job): job
        for other, jobs in by_folder.items()
        if PurePosixPath(other).parent in (here, here.parent, here.parent.parent)
        for job in jobs
        if overlaps(job, start_us, end_us)
    }
    return next(iter(related.values())) if len(related) == 1 else None
