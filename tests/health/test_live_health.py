"""The service's passes: order does not matter, and a pass reads and writes only what is new."""

import time

import pytest

from flopledger.app.analysis.analyst import Analyst
from flopledger.core.frames import US_PER_S
from flopledger.ingest.otlp.committer import Committer
from flopledger.ingest.otlp.logs import read_logs
from flopledger.ingest.otlp.metrics import read_metrics
from flopledger.sql import fleet_health
from flopledger.sql.store import open_store

from health_samples import xid
from live import events_request, line_records, logs_request, metrics_request, point
from support import T0, event


class Cluster:
    def __init__(self, store, workers=2):
        self.store, self.committer = store, Committer(store)
        self.workers = [Analyst(store, index, workers) for index in range(workers)]

    def send(self, *requests):
        for request in requests:
            is_logs = hasattr(request, "resource_logs")
            batch = read_logs(request, [], "UTC") if is_logs else read_metrics(request)
            self.committer.submit(batch).result()
        redone = []
        for worker in (*self.workers, self.workers[0]):
            outcome = worker.run_pass(round(time.time() * US_PER_S))
            assert outcome.failed == {}
            redone += outcome.redone
        return sorted(redone)

    def rows(self, query):
        return self.store.frame(query).rows()


@pytest.fixture(scope="module")
def cluster(module_store):
    with open_store(str(module_store), create=True) as store:
        cluster = Cluster(store)
        yield cluster
        cluster.committer.close()


def scrapes(host, gpus, times_s, code=0):
    points = [
        point(f"DCGM_FI_DEV_{name}", T0 + at_s, value, gpu=str(gpu))
        for at_s in times_s
        for gpu in gpus
        for name, value in (("GPU_UTIL", 90.0), ("XID_ERRORS", float(code)))
    ]
    return metrics_request(points, host)


def failed(job, host):
    start = event("start", 0, job=job, gpus=8, hosts=host)
    return events_request([start, event("end", 400, job=job, state="FAILED")])


def test_a_late_job_takes_over_the_finding_and_other_nodes_are_not_read(cluster, monkeypatch):
    def lines(host):
        return logs_request(line_records("/var/log/kern.log", [xid(390, 79, host)]), host)

    findings = "SELECT job_id, hosts FROM findings WHERE kind = 'gpu_fault' ORDER BY hosts"
    assert cluster.send(lines("n1"), failed("other", "n2")) == ["other"]
    assert cluster.rows(findings) == [(None, ["n1"])]
    assert cluster.send(failed("d", "n1")) == ["d"]
    assert cluster.rows(findings) == [("d", ["n1"])]

    asked, read_bursts = [], fleet_health.read_bursts
    monkeypatch.setattr(
        fleet_health, "read_bursts", lambda s, nodes: asked.append(nodes) or read_bursts(s, nodes)
    )
    written = "SELECT max(run) FROM result_faults WHERE host = 'n1'"
    before = cluster.rows(written)
    assert cluster.send(lines("n2")) == ["other"]
    assert cluster.rows(findings) == [("d", ["n1"]), ("other", ["n2"])]
    assert (set().union(*asked), cluster.rows(written)) == ({"n2"}, before)


def test_late_samples_retract_a_silence_and_date_a_change(cluster):
    faults = "SELECT host, kind, jobs FROM faults WHERE host LIKE 'm%' ORDER BY host"
    cluster.send(
        scrapes("m1", range(4), range(0, 120, 30)),
        scrapes("m1", range(3), range(120, 600, 30)),
        scrapes("m2", [0], range(390, 600, 30), code=48),
        failed("e", "m2"),
    )
    assert cluster.rows(faults) == [("m1", "silent", [])]
    cluster.send(scrapes("m1", [3], range(120, 600, 30)), scrapes("m2", [0], range(0, 390, 30)))
    assert cluster.rows(faults) == [("m2", "xid", ["e"])]

    cluster.store.command("TRUNCATE TABLE gpu_samples")
    cluster.workers = [Analyst(cluster.store)]
    cluster.send(scrapes("m3", [0], range(0, 600, 30)))
    assert cluster.rows(faults) == [("m2", "xid", ["e"])]
