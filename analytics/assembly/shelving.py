"""Which finished jobs can leave the grouping."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import polars as pl

from flopledger.analytics.assembly import claims, shelf_keys
from flopledger.analytics.assembly.evidence import Evidence
from flopledger.analytics.assembly.model import Job
from flopledger.analytics.assembly.shelf_keys import Belongings
from flopledger.analytics.assembly.telemetry import Piece
from flopledger.core.frames import INT, TEXT, US_PER_HOUR
from flopledger.core.options import ANNOTATION
from flopledger.core.shelf import JOBS_OF_A_FOLDER, Key

# Until then, late samples and the scheduler's last words are still to be expected.
_SETTLED_AFTER_US = US_PER_HOUR
_ATTEMPT = {"job_id": TEXT, "hosts": pl.List(TEXT), "start_us": INT, "end_us": INT}


class Grouping(NamedTuple):
    evidence: Evidence
    jobs: Sequence[Job]
    pieces: Sequence[Piece]

    def without(self, owned: Mapping[str, Belongings]) -> "Grouping":
        streams = set[int]().union(*(own.streams for own in owned.values()))
        names = set[str]().union(*(own.names for own in owned.values()))
        return Grouping(
            self.evidence.without(streams, names),
            [job for job in self.jobs if job.job_id not in owned],
            [piece for piece in self.pieces if piece.stream not in streams],
        )

    def aliases(self) -> set[str]:
        return set[str]().union(*(job.aliases for job in self.jobs))

    def name_keys(self) -> set[Key]:
        """An annotation can call a job by the name of its log."""
        notes = (one for one in self.evidence.streams.values() if one.format == ANNOTATION)
        noted = (name for note in notes for name in (note.path, note.options.run) if name)
        return shelf_keys.asked_by_names([*self.aliases(), *noted])

    def folder_keys(self) -> set[Key]:
        loose = claims.loose_pieces(*self)
        return shelf_keys.asked_by_folders(self.evidence.streams[p.stream] for p in loose)


def is_over(job: Job, now_us: int | None) -> bool:
    settled_us = now_us and now_us - _SETTLED_AFTER_US
    return job.is_scheduled and all(
        a.has_ended and not (settled_us and (a.end_us or 0) > settled_us) for a in job.attempts
    )


def kept_for_folders(rest: Grouping, offered: Mapping[str, set[Key]]) -> set[str]:
    beside = (sorted(job for job in offered if key in offered[job]) for key in rest.folder_keys())
    return {job for jobs in beside for job in jobs[:JOBS_OF_A_FOLDER]}


def attempts_of(
    jobs: Sequence[Job], owned: Mapping[str, Belongings], evidence: Evidence
) -> pl.DataFrame:
    """Also under the scheduler's own names of the hosts, which is how an alias claims them."""
    rows = [
        (job.job_id, a.hosts, *((a.start_us, a.end_us) if a.is_dated else (None, None)))
        for job in jobs
        for record in (job, *evidence.records_of({job.job_id, *owned[job.job_id].names}))
        for a in record.attempts
    ]
    return pl.DataFrame(rows, _ATTEMPT, orient="row")
