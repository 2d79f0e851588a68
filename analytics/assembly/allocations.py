"""Slurm's saved records to jobs. Several files can describe one job, and one id several jobs."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

import polars as pl

from flopledger.analytics.assembly.model import Attempt, Authority, Job, SchedulerRecord
from flopledger.analytics.assembly.scheduler_signs import signs_of
from flopledger.core.facts import JOB_LABELS
from flopledger.core.frames import S_PER_DAY, S_PER_HOUR, US_PER_DAY, US_PER_S
from flopledger.core.hosts import expand_gpu_indices, expand_hosts

Row = dict[str, Any]

# A requeue is submitted as the attempt before it ends. Only dumps with a hole have a longer gap.
_LONGEST_GAP_US = 90 * US_PER_DAY
_LABELS = (*JOB_LABELS, "cluster")
_BEGAN_US = pl.coalesce("start_us", "submit_us")
ROW_ORDER = ("job", "cluster", _BEGAN_US, "elapsed_s", "gpu_indices", "stream")


def labels_of(row: Mapping[str, Any]) -> dict[str, str]:
    return {name: str(row[name]) for name in _LABELS if row[name]}


def jobs(allocations: pl.DataFrame) -> list[Job]:
    rows = allocations.sort(ROW_ORDER).iter_rows(named=True)
    by_id = groupby(rows, lambda row: (row["job"], row["cluster"]))
    return [_job(own) for _, same_id in by_id for own in _each_use(list(same_id))]


def _each_use(rows: list[Row]) -> Iterator[list[Row]]:
    """Ids wrap around, and start again when a cluster is reinstalled."""
    first = 0
    for at in range(1, len(rows)):
        if _is_another_job(rows[at - 1], rows[at]):
            yield rows[first:at]
            first = at
    yield rows[first:]


def _is_another_job(earlier: Row, later: Row) -> bool:
    ended_us, began_us = earlier["end_us"], later["submit_us"] or later["start_us"]
    if not ended_us or not began_us or began_us - ended_us < US_PER_DAY:
        return False
    # A narrow column cuts a name short.
    pairs = (
        [(row[name] or "").rstrip("+") for row in (earlier, later)] for name in ("user", "name")
    )
    differs = any(not (a.startswith(b) or b.startswith(a)) for a, b in pairs)
    return differs or began_us - ended_us > _LONGEST_GAP_US


def _job(rows: list[Row]) -> Job:
    job = Job(rows[0]["job"], is_scheduled=True)
    for row in rows:
        job.streams.add(row["stream"])
        job.aliases |= {row["job"], row["raw_id"] or row["job"]}
        job.settings |= labels_of(row) | {"state": row["state"] or ""}
        if attempt := _attempt(row):
            job.attempts.append(attempt)
    return job


def _attempt(row: Row) -> Attempt | None:
    start_us, elapsed_s, limit_s = row["start_us"], row["elapsed_s"], row["time_limit_s"]
    has_only_waited = elapsed_s == 0 or (not elapsed_s and row["state"] in ("PENDING", "CANCELLED"))
    if start_us is None and has_only_waited:
        return None
    notes = []
    # OverTimeLimit grants minutes or hours, not days.
    if row["state"] == "RUNNING" and limit_s and (elapsed_s or 0) > limit_s + S_PER_DAY:
        notes.append(
            "This is a runaway job: Slurm shows it RUNNING "
            f"after {elapsed_s / S_PER_DAY:,.0f} days, "
            f"but its time limit is {limit_s / S_PER_HOUR:,.4g} h, and it is billed to that limit. "
            "See `sacctmgr show runawayjobs`."
        )
        elapsed_s = limit_s
    # The controller lists an array's task under its raw id, and sacct as `12_3`.
    listed_as = max(row["job"], row["raw_id"] or row["job"], key=lambda name: not name.isdigit())
    # Elapsed is what Slurm bills. End less Start differs from it across a clock change.
    return Attempt(
        start_us=None if start_us is None and elapsed_s is None else start_us or 0,
        end_us=None if elapsed_s is None else (start_us or 0) + elapsed_s * US_PER_S,
        authority=Authority.SCHEDULER,
        is_dated=start_us is not None or elapsed_s is None,
        submit_us=row["submit_us"],
        state=row["state"],
        has_ended=row["end_us"] is not None,
        signs=signs_of(row, row["end_us"]),
        failed_node=row["failed_node"],
        record=SchedulerRecord(row["cluster"], listed_as, is_from_events=False),
        allocated_gpus=row["gpus"],
        hosts=expand_hosts(row["hosts"]),
        gpu_indices=expand_gpu_indices(row["gpu_indices"]) if row["gpu_indices"] else {},
        notes=notes,
    )


def joined(jobs: list[Job]) -> list[Job]:
    """scontrol's text names no cluster and knows a task by its raw id, unlike sacct."""
    by_alias: dict[str, list[Job]] = defaultdict(list)
    for job in jobs:
        for alias in job.aliases:
            by_alias[alias].append(job)
    absorbed: set[int] = set()
    shared = (alias for alias, own in by_alias.items() if len(own) > 1)
    for alias in sorted(shared):
        # sacct's name for it, in a named cluster, is the one to keep.
        own = sorted(
            by_alias[alias], key=lambda j: (j.job_id.isdigit(), "cluster" not in j.settings)
        )
        for at, job in enumerate(own):
            fitting = [one for one in own[:at] if id(one) not in absorbed and _could_be(job, one)]
            fitting = [one for one in fitting if _starts(one) & _starts(job)] or fitting
            if len(fitting) == 1 and id(job) not in absorbed:
                fitting[0].absorb(job)
                absorbed.add(id(job))
    return [job for job in jobs if id(job) not in absorbed]


def _starts(job: Job) -> set[int | None]:
    return {attempt.start_us for attempt in job.attempts if attempt.is_dated} - {None}


def _could_be(job: Job, other: Job) -> bool:
    clusters = job.settings.get("cluster"), other.settings.get("cluster")
    if (None not in clusters and clusters[0] != clusters[1]) or "[" in other.job_id + job.job_id:
        return False
    if job.job_id == other.job_id and clusters[0] == clusters[1]:
        return False  # an id that was used again
    users = [one.settings.get("user", "").rstrip("+") for one in (job, other)]
    return users[0].startswith(users[1]) or users[1].startswith(users[0])
