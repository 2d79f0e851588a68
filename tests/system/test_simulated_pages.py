"""The small twin of benchmarks/paging.py: simulated OTLP, the real analysis, and the rules."""

import runpy
from dataclasses import replace

import pytest

from flopledger.alerts.settings import read_settings
from flopledger.simulator.cluster import H100, Cluster
from flopledger.simulator.faults import Fault
from flopledger.simulator.history import History
from flopledger.simulator.job import Job
from flopledger.simulator.layout import Layout
from flopledger.simulator.lifecycle import simulate
from flopledger.simulator.recording import Recording
from flopledger.simulator.scheduler import Scheduler

from support import ROOT, T0

pytestmark = pytest.mark.system

HEALTHY = Job(
    Layout(data=8),
    steps=400,
    traced=(),
    checkpoint_every=25,
    submit_s=T0,
    queue_s=20,
    startup_s=30,
    restore_s=10,
    checkpoint_s=10,
    timeout_s=300,
)
PLANTED = {
    "hang": (Fault("hang", step=60), "JobStalled"),
    "gpu_fault": (Fault("gpu_fault", step=60), "JobStalled"),
    "crash_loop": (Fault("crash_loop", 3, step=60), "RunDown"),
    "diverged": (Fault("diverged", step=60), "Diverged"),
    "slow_rank": (Fault("slow_rank", 0.4, step=1), "Straggler"),
    "slowdown": (Fault("slowdown", 0.3, step=60), "MfuDrop"),
    "idle_gpus": (Fault("idle_gpus", 2000), "IdleAllocation"),
    "telemetry_gap": (Fault("telemetry_gap", 400, step=60), "TelemetrySilent"),
}


def test_each_planted_incident_pages_once_and_healthy_jobs_never(tmp_path):
    paging = runpy.run_path(str(ROOT / "benchmarks" / "paging.py"))
    jobs = [replace(HEALTHY, faults=(fault,)) for fault, _ in PLANTED.values()]
    jobs[4], jobs[6] = replace(jobs[4], traced=(range(1, 81),)), replace(jobs[6], steps=0)
    jobs += [HEALTHY, replace(HEALTHY, steps=100)]
    scheduler = Scheduler(Cluster(len(jobs) + 1, H100), 1)
    runs = [simulate(replace(job, job_id=100 + n, seed=n), scheduler) for n, job in enumerate(jobs)]
    history = History(runs, T0, T0 + 840)
    recording = Recording(("events", "inspector", "dcgm", "kernel_log"))
    sooner = read_settings([{"name": name, "for_s": 300} for name in ("MfuDrop", "IdleAllocation")])

    notices = list(paging["lived"](history, recording, tmp_path, 60, sooner))
    planted, stray = paging["match"](history, notices)
    assert {one.incident.kind: [page.alertname for page in one.pages] for one in planted} == {
        kind: [rule] for kind, (_, rule) in PLANTED.items()
    }
    assert stray == []
    by_kind = {one.incident.kind: one for one in planted}
    assert [ticket.alertname for ticket in by_kind["gpu_fault"].tickets] == ["GpuFault"]
    last = {notice.subject.job_id: notice for notice in notices}
    for kind in ("gpu_fault", "slow_rank"):
        incident = by_kind[kind].incident
        assert list(last[incident.job_id].suspects.hosts) == incident.hosts
    ended = {kind: last[one.incident.job_id] for kind, one in by_kind.items()}
    assert {kind: one.symptom for kind, one in ended.items() if one.kind == "resolved"} == {
        "hang": "RunDown",
        "gpu_fault": "RunDown",
        "telemetry_gap": "TelemetrySilent",
    }
    assert ended["crash_loop"].symptom == "CrashLoop"
