"""Every scheduler's file against the figures that were worked out for it apart from this code."""

from collections import Counter

import pytest
from scheduler_support import Files, read_facts

from flopledger.core.facts import ALLOCATIONS, JOB_EVENTS
from flopledger.core.hosts import expand_gpu_indices, expand_hosts
from flopledger.core.place_facts import PLACE_FACTS

from support import DATA, expected, has_note, needs_data, report

pytestmark = needs_data
JOBS = DATA / "jobs"
EXPECTED = expected("jobs") if DATA.is_dir() else {}
RUNAWAYS = ("sacct-json/mila-23.02.json", "sacct-json/mila-23.11.json")


def under(*folders):
    return [name for name in EXPECTED if name.split("/")[0] in folders]


def facts_of(name):
    frames, reading = read_facts(JOBS / name, EXPECTED[name].get("columns_no_header"))
    assert reading.skipped == 0
    return frames, reading


@pytest.mark.parametrize("name", under("sacct", "sacct-json"))
def test_accounting_records(name):
    frames, reading = facts_of(name)
    rows, known = frames.get(ALLOCATIONS, ALLOCATIONS.empty()).to_dicts(), EXPECTED[name]
    if "unparseable_records" in known:  # its figures leave out the rows that need repair
        assert (reading.records, len(rows)) == (known["lines_after_header"], 5)
        assert {(row["job"], row["elapsed_s"]) for row in rows} == {("7957382", 56)}
        return
    states = Counter()
    for state, count in known["states"].items():
        states[state.rstrip("+")] += count
    found = {
        "records": reading.records,
        "allocation_records": len(rows),
        "jobs": len({row["job"] for row in rows}),
        "array_jobs": sum("_" in row["job"] for row in rows),
        "gpu_jobs": sum(bool(row["gpus"]) for row in rows),
        "max_gpus": max((row["gpus"] or 0 for row in rows), default=0),
        "sum_hosts_over_attempts": sum(len(expand_hosts(row["hosts"])) for row in rows),
    }
    assert found == {key: known.get(key, value) or 0 for key, value in found.items()}
    assert Counter(row["state"] for row in rows) == states


@pytest.mark.parametrize(
    "name",
    [name for name in under("sacct", "sacct-json", "k8s") if EXPECTED[name].get("gpu_hours")],
)
def test_gpu_hours(name):
    known = EXPECTED[name]
    files = Files(None, JOBS / name, columns=known.get("columns_no_header"))
    held = files.held
    gpu_s = sum(gpus * seconds for attempts in held.values() for _, gpus, seconds in attempts)
    gpu_hours = 240 if name in RUNAWAYS else known["gpu_hours"]
    assert (len(held), gpu_s / 3600) == (known["jobs"], pytest.approx(gpu_hours, abs=1e-4))
    notes = [note for job in files.jobs for attempt in job.attempts for note in attempt.notes]
    assert any("runaway" in note for note in notes) == (name in RUNAWAYS)


def test_two_snapshots_of_the_runaway_are_one_job_in_the_report():
    (job,) = report(*(JOBS / name for name in RUNAWAYS))["jobs"]
    assert (job["gpu_hours"], has_note(job, "runaway")) == (240, True)


@pytest.mark.parametrize("name", under("scontrol"))
def test_the_controllers_jobs(name):
    rows, known = facts_of(name)[0][ALLOCATIONS].to_dicts(), EXPECTED[name]
    assert len(rows) == known["jobs"]
    if "per_job" not in known:
        assert [(row["state"], row["hosts"], row["gpus"]) for row in rows] == [
            (*known["states"], *known["nodelists"], known["gpus_by_gres_detail"])
        ]
        return
    for row, job in zip(rows, known["per_job"], strict=True):
        gpus = row["gpus"] if row["start"] else 0
        found = (row["job"], row["name"], row["state"], row["elapsed_s"], gpus)
        assert found == tuple(
            job[k] for k in ("job_id", "name", "state", "run_seconds", "gpus_by_tres")
        )
        assert len(expand_hosts(row["hosts"])) == job["hosts"]
        assert expand_gpu_indices(row["gpu_indices"] or "") == {
            host: set(held)
            for hosts, held in job["gpu_indices"].items()
            for host in expand_hosts(hosts)
        }


@pytest.mark.parametrize(
    ("name", "reasons", "gpus"),
    [
        ("nodes/meta-sinfo.txt", ["replace"], 18),
        ("nodes/slurmweb-25.11-nodes.json", ["CPU dead", "ECC memory error"], 16),
        ("nodes/soperator-node.json", [], 1),
    ],
)
def test_nodes(name, reasons, gpus):
    frames, _ = facts_of(name)
    assert (len(frames[PLACE_FACTS]), frames[PLACE_FACTS]["gpus"].sum()) == (
        EXPECTED[name]["nodes"],
        gpus,
    )
    downs = frames[JOB_EVENTS].filter(event="node_down")
    assert sorted(downs["reason"]) == EXPECTED[name].get("reasons", reasons)


def test_kubernetes_objects():
    document = report(JOBS / "k8s")
    read = {one["path"].rpartition("/")[2]: one for one in document["inputs"]}
    assert [read[name.removeprefix("k8s/")]["records"] for name in sorted(under("k8s"))] == [
        1,
        1,
        3,
        1,
        4,
    ]
    assert "Evicted (Preempted)" in read["kueue-workload-status-preempted.yaml"]["warnings"][0]
    pending, done, mpi, resumed = document["jobs"]
    assert [(job["state"], job["gpus"]) for job in (pending, done, mpi, resumed)] == [
        ("RUNNING", 1),
        ("COMPLETED", 0),
        ("COMPLETED", 2),
        ("RUNNING", 0),
    ]
    assert (done["start"], done["end"]) == ("2018-12-16T21:40:45Z", "2018-12-16T21:43:27Z")
