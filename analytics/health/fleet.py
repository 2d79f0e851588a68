"""The results that belong to the fleet. Each part is redone only when what it reads has changed."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import NamedTuple

import polars as pl

from flopledger.analytics.assembly.model import Stream
from flopledger.analytics.findings import Finding
from flopledger.analytics.health import checks
from flopledger.analytics.health.book import FaultBook
from flopledger.analytics.health.check_findings import check_findings
from flopledger.analytics.health.fault_rows import FaultCase, FaultRows, Toll, finding_row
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
from flopledger.core.xids import Severity


class Review(NamedTuple):
    """All that is worked out from the whole history of the jobs."""

    reliability: pl.DataFrame
    lemons: pl.DataFrame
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
        self._findings: dict[Table, pl.DataFrame] = {}
        self._map: dict[str, int] = {}
        """What the map said of each host that a result names."""
        self._rows = FaultRows()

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
        if not _are_same(ties, self._ties):
            self._ties = ties
            self._stale.add(FAULTS)

    def set_facts(self, facts: Frames) -> None:
        """All the rows of CHECK_RUNS, or of NODE_EVENTS and NODE_OUTAGES."""
        for table, rows in facts.items():
            if _are_same(rows, self._facts[table]):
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
            self._findings[CHECKS] = _frame(check_findings(trials, places))
            results[CHECKS] = CHECKS.from_rows(checks.check_rows(trials))
        if RELIABILITY in self._stale and not is_hurried:
            self._review = self.reviewer(streams, places)(self._history)
        if self._review:
            results[RELIABILITY], self._findings[RELIABILITY], _ = self._review
            self._review = None
        if results:
            results[FLEET_FINDINGS] = pl.concat(self._findings.values())
            named = {*book.by_node, *_hosts_of(results[FLEET_FINDINGS])}
            self._map = {host: places.signature(host) for host in named}
        self._stale &= {RELIABILITY} if is_hurried else set()
        self._book_version = book.version
        return results

    def _faults(
        self, book: FaultBook, streams: Mapping[int, Stream], places: Places
    ) -> pl.DataFrame:
        tolls, returns_us, no_toll = self._tolls(), self._returns_us(), Toll()
        cases, critical = [], []
        for fault in book:
            host = short_host(fault.host(places) or "")
            later_us = returns_us.get(host, []) if fault.end_us else []
            repaired_us = next(iter(later_us[bisect_left(later_us, fault.end_us or 0) :]), None)
            is_live = any(streams[key].is_live for key in fault.streams if key in streams)
            toll, signature = tolls.get(fault.fault_id, no_toll), places.signature(fault.node)
            cases.append(FaultCase(fault, toll, repaired_us, is_live, signature))
            is_failure = fault.meaning.severity is Severity.CRITICAL and not fault.is_standing
            if is_failure and host and fault.start_us:
                critical.append((host, fault.start_us))
        self._rows.update(cases, places)
        if sorted(critical) != self._critical:
            self._critical = sorted(critical)
            self._stale.add(RELIABILITY)
        self._findings[FAULTS] = self._rows.findings
        return self._rows.faults

    def _tolls(self) -> dict[str, Toll]:
        cost = pl.col("cost_gpu_hours")
        tolls = self._ties.group_by("fault_id").agg(
            pl.col("job_id").unique().sort(),
            pl.col("attempt").count(),
            pl.when(cost.count() > 0).then(cost.sort().sum()),
        )
        return {key: Toll(tuple(jobs), *rest) for key, jobs, *rest in tolls.iter_rows()}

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
        return Review(RELIABILITY.empty(), FLEET_FINDINGS.empty(), _hosts_of(history))
    held = holdings(history, outages)
    rates = reliability(history, held, events, outages, critical)
    return Review(rates, _frame(find_lemons(held, places)), _hosts_of(history))


def _are_same(rows: pl.DataFrame, others: pl.DataFrame) -> bool:
    return rows.hash_rows().sort().equals(others.hash_rows().sort())


def _hosts_of(rows: pl.DataFrame) -> pl.Series:
    return rows["hosts"].explode().drop_nulls().unique()


def _frame(findings: Mapping[str, Finding]) -> pl.DataFrame:
    return FLEET_FINDINGS.from_rows([finding_row(*pair) for pair in sorted(findings.items())])
