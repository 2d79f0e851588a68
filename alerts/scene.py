"""What the rules see: the views, as plain rows with their times in epoch microseconds."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import polars as pl

from flopledger.alerts.symptoms import Condition, Subject, Suspects
from flopledger.alerts.wording import clock
from flopledger.core.frames import TIME, with_epoch_us
from flopledger.core.hosts import short_host
from flopledger.core.places import Place, Places
from flopledger.core.remedies import drain_commands
from flopledger.core.results import Cause, Entry
from flopledger.sql.clauses import time_sql
from flopledger.sql.place_reads import read_places
from flopledger.sql.store import Store

Row = dict[str, Any]

_IS_FATAL = "ifNull(fault_id, '') IN (SELECT fault_id FROM faults WHERE severity = 'critical')"
_WITH_AN_OPEN_INCIDENT = (
    "SELECT ifNull(any(job_id), '') FROM incidents GROUP BY alert_id "
    "HAVING countIf(status != 'firing') = 0"
)
# ClickHouse limits a query's text to 256 KiB.
_MAX_NAMED_BYTES = 50_000
_JOB_COLUMNS = "job_id, cluster, user, team, state, gpus, is_live"


@dataclass
class Run:
    """One job, with its rows of the views."""

    job: Row
    attempts: list[Row] = field(default_factory=list)
    progress: list[Row] = field(default_factory=list)
    findings: list[Row] = field(default_factory=list)
    periods: list[Row] = field(default_factory=list)

    @cached_property
    def subject(self) -> Subject:
        return subject_of(self.job)

    @cached_property
    def worked_us(self) -> list[tuple[int, int]]:
        """From the first progress to the last of each stretch; with none, the productive time."""
        productive = (row for row in self.periods if row["entry"] == Entry.PRODUCTIVE)
        rows = self.progress or productive
        return sorted((row["start_us"], row["end_us"]) for row in rows if row["start_us"])

    def resumed_us(self, after_us: int) -> int | None:
        later = (max(start, after_us) for start, end in self.worked_us if end > after_us)
        return min(later, default=None)

    def attempt_at(self, time_us: int) -> Row | None:
        """The last to have started by then."""
        return next((a for a in reversed(self.attempts) if a["start_us"] <= time_us), None)

    def condition(self, now_us: int) -> Condition:
        worked_us = (min(end, now_us) for start, end in self.worked_us if start <= now_us)
        progress_us = max(worked_us, default=0)
        if not (attempt := self.attempt_at(now_us)):
            return Condition(progress_us)
        if (end_us := ended_us(attempt)) is None or now_us < end_us:
            return Condition(progress_us, is_running=True)
        if attempt["cause"] == Cause.COMPLETED:
            return Condition(progress_us, orderly_end=f"It completed at {clock(end_us)}.")
        if was_cancelled(attempt):
            return Condition(progress_us, orderly_end=f"It was cancelled at {clock(end_us)}.")
        return Condition(progress_us)


def subject_of(job: Row) -> Subject:
    return Subject(job_id=job["job_id"], cluster=job["cluster"], user=job["user"], team=job["team"])


def ended_us(attempt: Row) -> int | None:
    return None if attempt["state"] == "RUNNING" else int(attempt["end_us"])


def was_cancelled(attempt: Row) -> bool:
    """By somebody, who therefore knows. Schedulers also preempt under that name."""
    is_the_schedulers = attempt["cause"] in (Cause.PREEMPTED, Cause.REQUEUED, Cause.NODE_FAILURE)
    return attempt["state"] in ("CANCELLED", "CANCELED") and not is_the_schedulers


class Scene:
    """The present reads live jobs that ran since `since_us`, or that have an open incident.

    A replay reads all that ran since then. Each view is read once, and only if a rule asks.
    """

    def __init__(
        self,
        store: Store,
        since_us: int,
        now_us: int,
        *,
        is_replay: bool = False,
        listening_since_us: int = 0,
    ) -> None:
        self._store, self.since_us, self.now_us = store, since_us, now_us
        self.is_replay, self.listening_since_us = is_replay, listening_since_us
        is_recent = f"end >= {time_sql(since_us)}"
        is_open = f"job_id IN ({_WITH_AN_OPEN_INCIDENT})"
        self._wanted = is_recent if is_replay else f"is_live AND {is_recent} OR {is_open}"
        self._places: Places | None = None
        self._placed_since_us = since_us

    def rows(self, sql: str, **parameters: object) -> list[Row]:
        frame = self._store.frame(sql, parameters)
        return with_epoch_us(frame.with_columns(pl.col(pl.Datetime).cast(TIME))).to_dicts()

    @cached_property
    def runs(self) -> dict[str, Run]:
        # A pass that is published between two of these reads is put right by the next.
        jobs = self.rows(f"SELECT {_JOB_COLUMNS} FROM jobs WHERE {self._wanted}")
        runs = {job["job_id"]: Run(job) for job in jobs}
        # Naming them spares each query a pass over all the jobs that have ever run.
        own, ids = "job_id IN %(ids)s", {"ids": sorted(runs)}
        if sum(len(job_id.encode()) + 4 for job_id in runs) > _MAX_NAMED_BYTES:
            own, ids = f"job_id IN (SELECT job_id FROM jobs WHERE {self._wanted})", {}
        dated = f"{own} AND start IS NOT NULL AND end IS NOT NULL"
        queries = {
            "attempts": f"SELECT * FROM attempts WHERE {dated} ORDER BY start, attempt",
            "progress": f"SELECT * FROM progress WHERE {own} ORDER BY end",
            "findings": f"SELECT *, {_IS_FATAL} AS is_fatal FROM findings "
            f"WHERE {own} AND start IS NOT NULL",
            "periods": "SELECT job_id, entry, start, end, gpu_seconds FROM ledger_periods "
            f"WHERE {dated} AND entry != 'unknown' AND end >= {time_sql(self.since_us)}",
        }
        for name, sql in queries.items() if runs else ():
            for row in self.rows(sql, **ids):
                if row["job_id"] in runs:
                    getattr(runs[row["job_id"]], name).append(row)
        return runs

    def jobs_named(self, job_ids: Iterable[str]) -> dict[str, Row]:
        sql = f"SELECT {_JOB_COLUMNS} FROM jobs WHERE job_id IN %(ids)s"
        ids = sorted(job_ids)
        parts = (
            self._store.frame(sql, {"ids": ids[at : at + 200]}) for at in range(0, len(ids), 200)
        )
        return {row["job_id"]: row for part in parts for row in part.to_dicts()}

    def condition_of(self, subject: Subject, now_us: int) -> Condition:
        run = None if subject.job_id is None else self.runs.get(subject.job_id)
        return run.condition(now_us) if run else Condition()

    @cached_property
    def holders(self) -> dict[str, list[tuple[Run, Row]]]:
        """By short host name, the attempts that held it."""
        held = defaultdict(list)
        for run in self.runs.values():
            for attempt in run.attempts:
                for host in attempt["hosts"]:
                    held[short_host(host)].append((run, attempt))
        return dict(held)

    @cached_property
    def outages(self) -> dict[str, list[Row]]:
        by_host = defaultdict(list)
        for row in self.rows("SELECT host, start, back_by AS end FROM node_outages"):
            by_host[row["host"]].append(row)
        return dict(by_host)

    @cached_property
    def feeds(self) -> dict[str, Row]:
        return {row["host"]: row for row in self.rows("SELECT * FROM gpu_feeds")}

    def _locate(self, host: str, time_us: int | None = None) -> Place:
        since_us = min(time_us or self.since_us, self.since_us)
        if self._places is None or since_us < self._placed_since_us:
            # Twice as far back, so that each older finding does not read them again.
            self._placed_since_us = max(since_us - (self.now_us - since_us), 0)
            self._places = read_places(self._store, self._placed_since_us)
        return self._places.locate(host, time_us)

    def node(self, host: str) -> Subject:
        name = short_host(host)
        held = (run.job["cluster"] for run, _ in self.holders.get(name, ()))
        return Subject(host=name, cluster=self._locate(host).cluster or next(held, None))

    def gpus_of(self, host: str) -> int | None:
        return self._locate(host).gpus or self.feeds.get(short_host(host), {}).get("gpus")

    def suspects(self, finding: Row, hosts: Sequence[str] | None = None) -> Suspects:
        """From a row of `findings` or `faults`."""
        hosts = finding["hosts"] if hosts is None else hosts
        places = [self._locate(host, finding["start_us"]) for host in hosts]
        commands = drain_commands(places, finding["kind"])
        # Only where the finding itself advises it: a slow GPU is drained, a hung rank may not be.
        advised = [one for one in commands if " ".join(one.split()[:2]) in finding["action"]]
        return Suspects(
            ranks=tuple(finding.get("ranks", ())),
            hosts=tuple(hosts),
            gpus=tuple(finding["gpus"]),
            reason=finding["summary"],
            remedy=finding["action"],
            commands=tuple(advised),
        )
