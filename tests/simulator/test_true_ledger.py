"""The simulator's ledger against the report's. They share a definition and no code."""

from dataclasses import replace

import pytest

from flopledger.simulator.cluster import Cluster
from flopledger.simulator.faults import Fault
from flopledger.simulator.files import write_files
from flopledger.simulator.history import History
from flopledger.simulator.job import Job
from flopledger.simulator.layout import Layout
from flopledger.simulator.lifecycle import simulate
from flopledger.simulator.recording import Recording
from flopledger.simulator.scheduler import Scheduler
from flopledger.simulator.truth import truth_of

from support import per_gpu, report

JOB = Job(Layout(tensor=2, data=4, microbatches=1), 90, step_s=10, checkpoint_every=25, traced=())
CASES = {
    "healthy": JOB,
    "warm_up": replace(JOB, warm_up_s=45),
    **{
        kind: replace(JOB, faults=(Fault(kind, step=40),))
        for kind in ("hang", "gpu_fault", "lemon_node", "crash_loop", "preemption", "diverged")
    },
    "no_checkpoint": replace(JOB, faults=(Fault("hang", step=20),)),
    "no_restart": replace(JOB, faults=(Fault("gpu_fault", step=60),), restarts=0),
    "slowdown": replace(JOB, faults=(Fault("slowdown", step=40),)),
    "lingering": replace(JOB, faults=(Fault("idle_gpus", 300),)),
    "never_trained": replace(JOB, steps=0, faults=(Fault("idle_gpus", 900),)),
    "slow_rank": replace(JOB, faults=(Fault("slow_rank", 0.3),), traced=None),
    "data_stall": replace(JOB, faults=(Fault("data_stall", step=10),)),
}
SCRAPE_S = 30
SOURCES = {"log": ("trainer_log", "sacct"), "events": ()}


@pytest.fixture(scope="module", params=["events", pytest.param("log", marks=pytest.mark.system)])
def compared(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    scheduler = Scheduler(Cluster(len(CASES) + 2), spares=2)
    runs = [
        simulate(replace(job, seed=n, job_id=5000 + n), scheduler)
        for n, job in enumerate(CASES.values())
    ]
    formats = ("events", "inspector", "dcgm", "kernel_log", *SOURCES[request.param])
    write_files(History.of(*runs), folder, Recording(formats, scrape_s=SCRAPE_S))
    jobs = {job["job_id"]: job for job in report(folder, "--tz", "UTC")["jobs"]}
    assert len(jobs) == len(runs)
    truths = dict(zip(CASES, map(truth_of, runs), strict=True))
    return request.param, {name: (jobs[t.job_id], t) for name, t in truths.items()}


@pytest.mark.parametrize("case", CASES)
def test_every_entry_is_right_to_a_second_or_two(compared, case):
    source, (job, truth) = compared[0], compared[1][case]
    counts = "state", "attempts", "steps", "repeated_steps"
    assert [job[name] or 0 for name in counts] == [getattr(truth, name) for name in counts]
    ledger, true = per_gpu(job), per_gpu(vars(truth))
    true.setdefault("productive", 0)
    if source == "log":
        # Megatron's step line does not say how long it waited for data.
        true["productive"] += true.pop("data_wait", 0)
    # Waiting for a straggler is an estimate, which is held to 3% of the steps' time.
    assert ledger.get("straggler", 0) == pytest.approx(
        true.get("straggler", 0), abs=0.03 * true["productive"]
    )
    for entries in ledger, true:
        entries["productive"] = entries.get("productive", 0) + entries.pop("straggler", 0)
    names = ledger.keys() | true.keys()
    found, expected = ({name: one.get(name, 0) for name in names} for one in (ledger, true))
    assert found == pytest.approx(expected, abs=2 if truth.steps else 2 * SCRAPE_S)
