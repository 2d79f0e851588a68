"""Each rule's timeline beside its healthy twin's, on a real store, with the clock passed in.

The results are written as the analysis would leave them. `test_simulated_day.py` has it make them.
"""

from collections import defaultdict

import polars as pl
import pytest

from flopledger.alerts import records
from flopledger.alerts.evaluation import Evaluator
from flopledger.alerts.rules import RULES
from flopledger.alerts.settings import read_settings
from flopledger.core.errors import StoreError
from flopledger.core.facts import JOB_EVENTS, SPANS, STREAMS
from flopledger.core.health import FAULTS, FLEET_FINDINGS
from flopledger.core.results import RESULT_TABLES
from flopledger.sql import publishing
from flopledger.sql.store import open_store

from alert_support import us

HEALTHY, FIRES, UPDATES, MENDED, WELL = 10_000, 16_000, 16_600, 17_000, 24_000
TICKS = (HEALTHY, FIRES, UPDATES, MENDED, WELL)


class World:
    """The views' rows as of `now`."""

    def __init__(self, now):
        self.now, self.rows = now, defaultdict(list)

    def add(self, table, **row):
        times = (
            "start",
            "end",
            "overdue",
            "resumed",
            "heard",
            "repaired",
            "last_collective",
            "time",
        )
        dated = {key: us(row[key]) for key in times if row.get(key) is not None}
        self.rows[table].append(row | dated)

    def job(self, name, *attempts, is_live=True, hosts=()):
        """An attempt is its start, and its end, state and cause. It works after a minute."""
        self.add("jobs", job_id=name, end=self.now, gpus=64, user="ada", is_live=is_live)
        for n, (start, end, state, cause) in enumerate(attempts or [running(0)], 1):
            if start >= self.now:
                break
            ending = {"end": end, "state": state, "cause": cause}
            ending["is_interruption"] = state in ("FAILED", "NODE_FAIL")
            if end > self.now:
                ending = {"end": self.now, "state": "RUNNING"}
            own = {"job_id": name, "attempt": n}
            self.add("attempts", **own, **ending, start=start, gpus=64, hosts=list(hosts))
            last = dict.fromkeys(("end", "last_collective"), ending["end"])
            self.add("progress", **own, **last, start=start + 60, overdue=ending["end"] + 30)

    def stop(self, name, at, silence, resumed=MENDED - 10):
        """The job's progress ceases for a time."""
        if self.now > at:
            stretch = self.rows["progress"].pop()
            quiet = {"end": at, "overdue": at + 30, "silence": silence, "heard": at}
            quiet |= {"resumed": resumed} if self.now > resumed else {}
            self.add("progress", job_id=name, attempt=1, start=60, **quiet)
            self.rows["progress"] += [stretch | {"start": us(resumed)}] * (self.now > resumed)

    def finding(self, name, kind, start, seen=None, end=MENDED - 10, **more):
        if self.now >= (seen or start):
            lasted = {"start": start, "end": min(end, self.now), "action": f"Mend {kind}."}
            self.add(
                "findings", job_id=name, kind=kind, summary=f"{kind} by {self.now}", **lasted | more
            )


def running(start):
    return start, 10**6, None, None


def failed(start, end):
    return start, end, "FAILED", "crash"


def job_stalled(world):
    for name in ("JobStalled", "imported"):
        world.job(name, is_live=name != "imported")
        world.stop(name, FIRES - 40, "stalled")
    world.finding("JobStalled", "hang", FIRES - 39, UPDATES, ranks=[5], hosts=["h5"])
    world.job("saving")
    world.stop("saving", FIRES - 40, None)


def run_down(world):
    world.job("RunDown", (0, FIRES - 5, "NODE_FAIL", "node_failure"), running(MENDED - 70))
    world.finding("RunDown", "gpu_fault", FIRES - 9, UPDATES, hosts=["h6"], attempt=1)
    world.job("completed", (0, FIRES - 5, "COMPLETED", "completed"))
    world.job("cancelled", (0, FIRES - 5, "CANCELLED", "cancelled"))
    world.job("chained", (0, FIRES - 5, "TIMEOUT", "time_limit"))
    world.job("requeued", (0, FIRES - 5, "PREEMPTED", "preempted"), running(UPDATES))


def crash_loop(world):
    tries = [
        failed(0, FIRES - 400),
        failed(FIRES - 390, FIRES - 200),
        failed(FIRES - 190, FIRES - 5),
    ]
    world.job("CrashLoop", *tries, failed(FIRES + 5, FIRES + 200), running(MENDED - 70))
    world.finding("CrashLoop", "gpu_fault", FIRES + 190, hosts=["h7"], attempt=4)
    world.job(
        "unlucky",
        failed(0, 11_000),
        failed(11_010, 12_000),
        failed(12_010, 13_000),
        running(13_010),
    )


def diverged(world):
    world.job("Diverged", failed(0, UPDATES - 5), running(MENDED - 70))
    world.finding("Diverged", "diverged", FIRES - 60, end=UPDATES - 5)
    world.job("skipped a step")
    world.finding("skipped a step", "diverged", FIRES - 6, end=FIRES)


def straggler(world):
    for name, rate in (("Straggler", 12), ("barely slow", 0.5)):
        world.job(name)
        ranks = [3, 4] if world.now >= UPDATES else [3]
        world.finding(name, "slow_rank", FIRES - 400, ranks=ranks, lost_gpu_hours_per_hour=rate)
    world.finding("barely slow", "stage_imbalance", 60, lost_gpu_hours_per_hour=20)


def mfu_drop(world):
    for name, slowdown in (("MfuDrop", 1.3), ("a little slower", 1.1)):
        world.job(name)
        world.finding(name, "slowdown", FIRES - 700, slowdown=slowdown)
    world.finding(
        "MfuDrop", "slow_link", FIRES - 700, UPDATES, hosts=["h8"], lost_gpu_hours_per_hour=9
    )


def idle_allocation(world):
    for name, cost in (("IdleAllocation", 64), ("pauses now and then", 6)):
        world.job(name)
        world.add(
            "ledger_periods", job_id=name, entry="idle", start=0, end=world.now, gpu_seconds=1
        )
        world.finding(
            name, "idle_gpus", FIRES - 1900, cost_gpu_hours=cost, lost_gpu_hours_per_hour=64
        )


def low_goodput(world):
    for name, entry in (("LowGoodput", "data_wait"), ("hung once", "stall")):
        world.job(name)
        parts = (
            ("productive", 0, HEALTHY),
            (entry, HEALTHY, MENDED),
            ("productive", MENDED, 10**6),
        )
        for kind, start, end in parts:
            if (end := min(end, world.now)) > start:
                period = {"start": start, "end": end, "gpu_seconds": 64 * (end - start)}
                world.add("ledger_periods", job_id=name, entry=kind, **period)


def gpu_fault(world):
    twins = {
        "GpuFault": {},
        "application": {"blame": "application"},
        "warm": {"severity": "warning"},
    }
    for host, changes in (
        (twins | {"from a file": {"is_live": False}}).items() if world.now >= FIRES else ()
    ):
        fault = {
            "severity": "critical",
            "blame": "hardware",
            "is_live": True,
            "action": "Drain it.",
        }
        fault |= {
            "start": FIRES - 5,
            "end": min(world.now, UPDATES),
            "summary": f"Xid by {world.now}",
        }
        repaired = MENDED if world.now >= MENDED else None
        world.add("faults", fault_id=host, host=host, repaired=repaired, **fault | changes)


def lemon_node(world):
    for host, is_live in (("LemonNode", True), ("old-lemon", False)):
        world.job(
            f"on {host}", (0, FIRES - 5, "CANCELLED", "cancelled"), hosts=[host], is_live=is_live
        )
        if world.now >= FIRES:
            lemon = {"kind": "lemon_node", "hosts": [host], "start": 0, "end": FIRES - 5}
            world.add(
                "fleet_findings",
                finding_id=host,
                summary=f"by {world.now}",
                action="Drain it.",
                **lemon,
            )
    for event, at in (("node_down", UPDATES), ("node_up", MENDED)):
        if at <= world.now:
            world.add(
                "job_events", stream=1, job="", event=event, time=at, hosts="lemonnode", reason=""
            )


def telemetry_silent(world):
    world.job("TelemetrySilent", hosts=["t1", "t2"])
    world.job("unheard")
    world.stop("unheard", FIRES - 130, "unheard")
    world.add(
        "job_events",
        stream=1,
        job="",
        event="node_down",
        time=FIRES - 100,
        hosts="drained",
        reason="",
    )
    silent_from = {
        "t1": FIRES - 130,
        "t2": UPDATES - 130,
        "free": FIRES - 130,
        "drained": FIRES - 130,
    }
    silent_from |= {f"r{n}": FIRES - 1000 - n for n in range(6)} | {"steady": 10**6}
    for stream, (host, at) in enumerate(silent_from.items(), 1):
        end = world.now if world.now >= MENDED and host != "drained" else min(at, world.now)
        world.add(
            "streams", stream=stream, format="gpu_metrics", host=host, is_live=True, imported=0
        )
        sampled = {"source": "gpu_samples", "gpu": host, "samples": 10**4}
        world.add("spans", stream=stream, start=0, end=end, **sampled)


STORIES = (
    *(job_stalled, run_down, crash_loop, diverged, straggler, mfu_drop, idle_allocation),
    *(low_goodput, gpu_fault, lemon_node, telemetry_silent),
)


def show(store, world):
    results = {table: table.from_rows(world.rows[table.name]) for table in RESULT_TABLES}
    publishing.publish(store, results, {job["job_id"]: 1 for job in world.rows["jobs"]}, 0)
    for table in (FAULTS, FLEET_FINDINGS):
        rows = table.from_rows(world.rows[table.name])
        store.insert(f"result_{table.name}", rows.with_columns(run=pl.lit(world.now, pl.UInt64)))
    for table in (STREAMS, JOB_EVENTS, SPANS):
        store.insert(table.name, table.from_rows(world.rows[table.name]))


def refuse(*arguments):
    raise StoreError("away")


@pytest.fixture(scope="module")
def timeline(module_store):
    """By subject, each revision and when it was made; and the view at the end.

    The store refuses the updates at first, and none may be lost or made twice.
    """
    settings = read_settings(webhook="http://127.0.0.1")
    revisions = defaultdict(list)
    with open_store(str(module_store), create=True) as store:
        evaluator = Evaluator(store, settings, "", us(0))
        for now in TICKS:
            world = World(now)
            for story in STORIES:
                story(world)
            show(store, world)
            if now == UPDATES:
                with pytest.MonkeyPatch.context() as away:
                    away.setattr(records, "write_revisions", refuse)
                    with pytest.raises(StoreError):
                        evaluator.evaluate(us(now))
            for one in evaluator.evaluate(us(now)):
                subject = one.subject
                revisions[(subject.job_id or subject.host or "fleet").lower()].append((now, one))
            assert evaluator.failures == {}
        return revisions, store.frame("SELECT * FROM alerts")


NEWS = {
    "JobStalled": ("JobStalled", "rank 5; host h5"),
    "RunDown": ("RunDown", "host h6"),
    "CrashLoop": ("CrashLoop", "host h7"),
    "Diverged": ("RunDown", ""),
    "Straggler": ("Straggler", "ranks 3, 4"),
    "MfuDrop": ("Straggler", "host h8"),
    "TelemetrySilent": ("TelemetrySilent", "hosts t1, t2"),
}


@pytest.mark.parametrize("rule", RULES)
def test_it_fires_updates_and_resolves(timeline, rule):
    revisions = timeline[0][rule.lower()]
    (opened_at, opened), (closed_at, closed) = revisions[0], revisions[-1]
    assert (opened_at, opened.notice.kind, opened.notice.alertname) == (FIRES, "opened", rule)
    assert opened.notice.action
    (updated,) = (one for now, one in revisions if now == UPDATES)
    if rule in NEWS:
        assert (updated.notice.symptom, updated.notice.suspects.text) == NEWS[rule]
    else:
        assert (updated.notify, updated.shown.summary != opened.shown.summary) == ([], True)
    assert (closed.notice.kind, closed.notice.labels) == ("resolved", opened.notice.labels)
    assert closed_at >= MENDED
    assert [one.notice.kind for _, one in revisions if one.notice].count("opened") == 1
    (row,) = timeline[1].filter(alert_id=opened.alert_id).to_dicts()
    assert (row["status"], row["alertname"]) == ("resolved", rule)


def test_the_healthy_twins_and_what_was_only_imported_stay_silent(timeline):
    assert set(timeline[0]) == {*map(str.lower, RULES), "unheard", "free", "fleet"}


def test_silence_is_told_once_for_a_job_for_a_free_node_and_for_many_nodes(timeline):
    notices = {name: timeline[0][name][0][1].notice for name in ("unheard", "free", "fleet")}
    assert {notice.alertname for notice in notices.values()} == {"TelemetrySilent"}
    assert "working or hung" in notices["unheard"].summary
    assert "6 nodes" in notices["fleet"].summary
