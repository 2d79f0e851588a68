"""The results that belong to the fleet. Each part is redone only when what it reads has changed."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

import polars as pl

from flopledger.analytics.assembly.model import Stream
from flopledger.analytics.findings import Finding, short_id
from flopledger.analytics.health import checks
from flopledger.analytics.health.book import FaultBook
from flopledger.analytics.health.check_findings import check_findings
from flopledger.analytics.health.fault import Fault
from flopledger.analytics.health.history import whole_history
from flopledger.analytics.health.holdings import holdings
from flopledger.analytics.health.lemons import find_lemons
from flopledger.analytics.health.reliability import reliability, without_snapshots
from flopledger.core.facts import CHECK_RUNS
from flopledger.core.frames import Frames, Table, with_epoch_us
from flopledger.core.health import (
    CHECKS,
    FAULTS,
    FLEET_FINDINGS,
    JOB_PARTS,
    NODE_EVENTS,
    NODE_OUTAGES,
    RELIABILITY,
)
from flopledger.core.host_columns import short_hosts
from flopledger.core.hosts import short_host
from flopledger.core.places import Places
from flopledger.core.results import FINDINGS
from flopledger.core.xids import Blame, Severity

Row = dict[str, Any]


class _Toll(NamedTuple):
    jobs: tuple[str, ...] = ()
    attempts_ended: int = 0
    lost_gpu_hours: float | None = None


class Review(NamedTuple):
    """All that is worked out from the whole history of the jobs."""

    reliability: pl.DataFrame
    lemons: list[Row]
    hosts: pl.Series


class Fleet:
    def __init__(self) -> None:
        self._history = whole_history([])
        self._ties = JOB_PARTS[FINDINGS].empty()
        self._facts = {table: table.empty() for table in (CHECK_RUNS, NODE_EVENTS, NODE_OUTAGES)}
        self._stale: set[Table] = {FAULTS, CHECKS, RELIABILITY}
        self._hosts: set[str] = set()
        self._book_version = -1
        self._critical: list[tuple[str, int]] = []
        self._review: Review | None = None
        self._findings: dict[Table, list[Row]] = {}
        self._map: dict[str, int] = {}
        """What the map said of each host that a result names."""
        self._worded: dict[tuple[Any, ...], tuple[Row, Row | None]] = {}

    def set_history(self, parts: Iterable[Frames]) -> None:
        """`parts` have the results of all the jobs between them."""
        history = whole_history(parts)
        if not history.equals(self._history):
            self._history = history
            self._stale.add(RELIABILITY)
            self._learn_hosts(_hosts_of(history))

    def reviewer(
        self, streams: Mapping[int, Stream], places: Places
    ) -> Callable[[pl.DataFrame], Review]:
        """It takes a whole history, and may run in another thread while the fleet changes."""
        return partial(_review, dict(self._facts), self._critical, dict(streams), places)

    def set_review(self, review: Review) -> None:
        """In place of `set_history`, for one who then asks for results in a hurry."""
        self._review = review
        self._learn_hosts(review.hosts)

    def set_ties(self, findings: pl.DataFrame) -> None:
        ties = JOB_PARTS[FINDINGS].conform(findings).drop_nulls(["job_id", "fault_id"])
        if len(ties) or len(self._ties):
            self._ties = ties
            self._stale.add(FAULTS)

    def set_facts(self, facts: Frames) -> None:
        """All the rows of CHECK_RUNS, or of NODE_EVENTS and NODE_OUTAGES."""
        for table, rows in facts.items():
            if rows.hash_rows().sort().equals(self._facts[table].hash_rows().sort()):
                continue
            self._facts[table] = rows
            self._stale |= {CHECKS} if table is CHECK_RUNS else {FAULTS, RELIABILITY}
        if NODE_OUTAGES in facts:
            self._learn_hosts(facts[NODE_OUTAGES]["host"])

    def _learn_hosts(self, names: pl.Series) -> None:
        hosts = set(names.unique().to_frame("host").select(short_hosts(pl.col("host")))["host"])
        if not hosts <= self._hosts:
            self._hosts |= hosts
            self._stale.add(CHECKS)

    def changed_results(
        self,
        book: FaultBook,
        streams: Mapping[int, Stream],
        places: Places,
        *,
        is_hurried: bool = False,
    ) -> dict[Table, pl.DataFrame]:
        """Each table that may have changed, whole. In a hurry, no history is reviewed."""
        self._learn_hosts(pl.Series(list(book.gpu_hosts - self._hosts), dtype=pl.String))
        if book.version != self._book_version:
            self._stale.add(FAULTS)
        if any(places.signature(host) != signature for host, signature in self._map.items()):
            self._stale |= {FAULTS, CHECKS, RELIABILITY}
        results = {}
        if FAULTS in self._stale:
            results[FAULTS] = self._faults(book, streams, places)
        if CHECKS in self._stale:
            trials = checks.judge(self._facts[CHECK_RUNS], streams, self._hosts)
            self._findings[CHECKS] = _rows(check_findings(trials, places))
            results[CHECKS] = CHECKS.from_rows(checks.check_rows(trials))
        if RELIABILITY in self._stale and not is_hurried:
            self._review = self.reviewer(streams, places)(self._history)
        if self._review:
            results[RELIABILITY], self._findings[RELIABILITY], _ = self._review
            self._review = None
        if results:
            rows = [row for own in self._findings.values() for row in own]
            results[FLEET_FINDINGS] = FLEET_FINDINGS.from_rows(rows)
            named = {*book.by_node, *(host for row in rows for host in row["hosts"])}
            self._map = {host: places.signature(host) for host in named}
        self._stale &= {RELIABILITY} if is_hurried else set()
        self._book_version = book.version
        return results

    def _faults(
        self, book: FaultBook, streams: Mapping[int, Stream], places: Places
    ) -> pl.DataFrame:
        tolls, returns_us = self._tolls(), self._returns_us()
        worded, critical = {}, []
        for fault in book:
            host = short_host(fault.host(places) or "")
            later_us = returns_us.get(host, []) if fault.end_us else []
            repaired_us = next(iter(later_us[bisect_left(later_us, fault.end_us or 0) :]), None)
            is_live = any(streams[key].is_live for key in fault.streams if key in streams)
            inputs = fault, tolls.get(fault.fault_id, _Toll()), repaired_us, is_live
            key = (*inputs, places.signature(fault.node))
            worded[key] = self._worded.get(key) or _fault_rows(*inputs, places)
            is_failure = fault.meaning.severity is Severity.CRITICAL and not fault.is_standing
            if is_failure and host and fault.start_us:
                critical.append((host, fault.start_us))
        self._worded = worded
        if sorted(critical) != self._critical:
            self._critical = sorted(critical)
            self._stale.add(RELIABILITY)
        self._findings[FAULTS] = [finding for _, finding in worded.values() if finding]
        return FAULTS.from_rows([row for row, _ in worded.values()])

    def _tolls(self) -> dict[str, _Toll]:
        cost = pl.col("cost_gpu_hours")
        tolls = self._ties.group_by("fault_id").agg(
            pl.col("job_id").unique().sort(),
            pl.col("attempt").count(),
            pl.when(cost.count() > 0).then(cost.sort().sum()),
        )
        return {key: _Toll(tuple(jobs), *rest) for key, jobs, *rest in tolls.iter_rows()}

    def _returns_us(self) -> dict[str, list[int]]:
        returns_us = defaultdict(list)
        ended = with_epoch_us(self._facts[NODE_OUTAGES]).drop_nulls("end_us").sort("end_us")
        for host, end_us in ended.select("host", "end_us").iter_rows():
            returns_us[host].append(end_us)
        return returns_us


def _review(
    facts: Frames,
    critical: list[tuple[str, int]],
    streams: Mapping[int, Stream],
    places: Places,
    history: pl.DataFrame,
) -> Review:
    events, outages = without_snapshots(facts[NODE_EVENTS], facts[NODE_OUTAGES], streams)
    if history.is_empty() and events.is_empty():
        return Review(RELIABILITY.empty(), [], _hosts_of(history))
    held = holdings(history, outages)
    rates = reliability(history, held, events, outages, critical)
    return Review(rates, _rows(find_lemons(held, places)), _hosts_of(history))


def _hosts_of(history: pl.DataFrame) -> pl.Series:
    return history["hosts"].explode().drop_nulls().unique()


def _fault_rows(
    fault: Fault, toll: _Toll, repaired_us: int | None, is_live: bool, places: Places
) -> tuple[Row, Row | None]:
    """Its row, and its finding if no job has one for it and it is worth one."""
    finding, meaning, host = fault.finding(places), fault.meaning, fault.host(places)
    row = _row(fault.fault_id, finding) | toll._asdict()
    row |= {name: getattr(fault, name) for name in ("kind", "code", "records", "is_standing")}
    row |= {
        "host": host and short_host(host),
        "gpus": list(fault.gpus),
        "codes": list(fault.codes),
        "jobs": list(toll.jobs),
        "blame": meaning.blame.value,
        "severity": meaning.severity.value,
        "is_live": is_live,
        "repaired": min(filter(None, (repaired_us, fault.recovered_us)), default=None),
    }
    is_routine = meaning.severity is Severity.INFO and meaning.blame is not Blame.APPLICATION
    return row, None if toll.jobs or is_routine else _row(fault.fault_id, finding)


def _rows(findings: Mapping[str, Finding]) -> list[Row]:
    return [_row(key, finding) for key, finding in sorted(findings.items())]


def _row(key: str, finding: Finding) -> Row:
    return asdict(finding) | {
        "finding_id": short_id(key),
        "start": finding.start_us,
        "end": finding.end_us,
    }
