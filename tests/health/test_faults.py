"""Planted faults and their healthy twins, each on a host of its own, in one store."""

import json
from datetime import UTC, datetime

import pytest

from flopledger.sql.store import open_store

from health_samples import xid
from support import T0, event, report, run, steps, write, write_events

EVERY_S, SAMPLES = 30, 40


def attempt(name, state, end_s=700, start_s=0, last_step=30, host=None, **more):
    """Steps of 10 s from its start, with a checkpoint at step 20."""
    job = {"job": name}
    saved = [event("checkpoint", start_s + 200, step=20, **job)] if last_step >= 20 else []
    return [
        event("start", start_s, gpus=8, hosts=host or name, **job, **more),
        *steps(1, last_step, start_s, **job),
        *saved,
        event("end", end_s, state=state, **job),
    ]


def events():
    return [
        *attempt("lost", "NODE_FAIL", host="lost,bystander"),
        event("start", 800, job="lost", gpus=8, hosts="spare"),
        *steps(21, 40, 850, job="lost"),
        event("end", 1050, job="lost", state="COMPLETED"),
        *attempt("bug", "FAILED", 310),
        *attempt("survivor", "COMPLETED", 600, last_step=60),
        *attempt("failed-long-after", "FAILED", 910, last_step=90),
        *attempt("cancelled", "CANCELLED", 305),
        *attempt("evicted", "EVICTED", 305),
        *attempt("drained", "EVICTED", 305),
        *attempt("hung-until-timeout", "TIMEOUT", 7200),
        *attempt("no-steps", "FAILED", 400, last_step=0),
        *attempt("yearless", "FAILED"),
        *attempt("named-by-file", "FAILED"),
        *attempt("switch", "FAILED"),
        *attempt("gauge", "FAILED", 330),
        *attempt("after-gauge", "FAILED", 1000, 400, host="gauge"),
        *attempt("standing", "FAILED", 400),
        *attempt("gap", "FAILED", 4100, 3600, last_step=0),
        *attempt("gone", "FAILED"),
        *attempt("hot", "COMPLETED", 1200, last_step=120),
        *attempt("shared-a", "FAILED", 320, host="shared", gpu_indices="shared:0-1"),
        *attempt("shared-b", "FAILED", 320, host="shared", gpu_indices="shared:2-3"),
        event("node_down", 720, job="", hosts="lost", reason="xid"),
        event("node_up", 4320, job="", hosts="lost", reason="xid"),
    ]


def kernel_log():
    stamp = datetime.fromtimestamp(T0 + 303, UTC)
    switch = f"{stamp.isoformat()} switch kernel: nvidia-nvswitch1: SXid (PCI:0000:aa:00.0)"
    return [
        xid(303, 79, "lost"),
        *(xid(304, 154, "lost", bus) for bus in ("1b", "43")),
        *(xid(305 + n / 100, 13, "bug", text=f"line {n}") for n in range(300)),
        xid(100, 63, "survivor"),
        xid(100, 31, "failed-long-after"),
        xid(304, 43, "cancelled"),
        xid(304, 43, "evicted"),
        xid(302, 79, "drained"),
        xid(302, 119, "hung-until-timeout"),
        xid(100, 48, "no-steps"),
        f"{stamp:%b %e %T} yearless kernel: NVRM: GPU 0000:9b:00.0: GPU has fallen off the bus.\n",
        f"{switch}: 20034, Severity 1 Engine instance 12\n{switch}: 20034, Fatal, Link 3 down\n",
        xid(304, 74, "switch"),
        xid(305, 31, "shared", "03"),
        xid(100, 62, "spare"),
        xid(9000, 48, "spare"),
        xid(100, 45, "killed"),
        xid(100, 145, "blackwell", text="RLW_RXPIPE Nonfatal XC0 i0 Link 04"),
        xid(9000, 145, "blackwell", text="RLW_RXPIPE Fatal XC1 i0 Link 04"),
    ]


def telemetry():
    """By host, what differs on its GPU 3 at a sample: None for no sample at all."""
    healthy = {"gpu_util": 99, "sm_clock": 1750, "gpu_temp": 70, "power_usage": 695}
    healthy |= {"clocks_event_reasons": 4, "xid_errors": 0, "ecc_dbe_vol_total": 0}
    healthy |= {"pcie_replay_counter": 7, "nvlink_recovery_error_count_total": 0}
    healthy |= {"row_remap_failure": 0, "thermal_violation": 0}
    hosts = {
        "capped": lambda n: {"pcie_replay_counter": 7 + n // 10},
        "shared": lambda n: {},
        "gauge": lambda n: {"xid_errors": 48 * (n > 10)},
        "standing": lambda n: {"xid_errors": 79},
        "lone-45": lambda n: {"xid_errors": 45 * (n > 10)},
        "gone": lambda n: {} if n <= 10 else None,
        "blink": lambda n: None if n == 11 else {},
        "back": lambda n: None if 10 < n < 30 else {},
        "hot": lambda n: {"clocks_event_reasons": 0x24, "sm_clock": 1400} if 8 <= n < 24 else {},
        "blip": lambda n: {"clocks_event_reasons": 0x24} if n == 9 else {},
        "hot-by-counter": lambda n: {"thermal_violation": n * 10 * 10**9},
        "hot-by-peers": lambda n: {"gpu_temp": 88, "sm_clock": 1200},
        "braked": lambda n: {"clocks_event_reasons": 0x88},
        "low-cap": lambda n: {"power_usage": 400, "sm_clock": 1200},
        "ecc": lambda n: {"ecc_dbe_vol_total": 2 * (n > 10)},
        "unmapped": lambda n: {"row_remap_failure": 1},
        "pcie": lambda n: {"pcie_replay_counter": 50 * n},
        "nvlink": lambda n: {"nvlink_recovery_error_count_total": int(n > 10)},
    }
    rows = [
        (host, gpu, n * EVERY_S, healthy | (change(n) if gpu == 3 else {}))
        for host, change in hosts.items()
        for n in range(SAMPLES)
        for gpu in range(4)
        if gpu < 3 or change(n) is not None
    ]
    # The gauge changed while nobody was looking, and is first seen well into a later job.
    rows += [("gap", 0, at_s, healthy | {"xid_errors": 79 * (at_s > 60)}) for at_s in (0, 60, 4000)]
    header = "timestamp,host,gpu,pci_bus_id," + ",".join(
        f"DCGM_FI_DEV_{n.upper()}" for n in healthy
    )
    return "".join(
        [f"{header}\n"]
        + [
            f"{T0 + at_s},{host},{gpu},0000:0{gpu}:00.0,{','.join(map(str, values.values()))}\n"
            for host, gpu, at_s, values in rows
        ]
    )


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, module_store):
    folder = tmp_path_factory.mktemp("faults")
    write_events(folder / "events.csv", events())
    write(folder / "kernel" / "kern.log", "".join(kernel_log()))
    stamp = datetime.fromtimestamp(T0 + 303, UTC).ctime()
    line = f"[{stamp}] NVRM: Xid (PCI:0000:9b:00): 95, pid=1, Uncontained\n"
    write(folder / "kernel" / "dmesg-named-by-file.txt", line)
    write(folder / "dcgm.csv", telemetry())
    result = run("import", folder, "--store", module_store)
    assert (result.exit_code, "warning" in result.stderr) == (0, False), result.stderr
    with open_store(str(module_store)) as store:
        views = ("faults", "attempts", "findings", "nodes", "node_history")
        rows = {view: store.frame(f"SELECT * FROM {view}").to_dicts() for view in views}
    return {**rows, "folder": folder, "report": report("--store", module_store)}


def where(rows, **columns):
    return [row for row in rows if all(row[name] == value for name, value in columns.items())]


def faults_of(fleet, job):
    return where(fleet["findings"], job_id=job, kind="gpu_fault")


def test_a_fault_is_tied_to_the_attempt_that_it_ended_and_priced(fleet):
    (finding,) = faults_of(fleet, "lost")
    assert (finding["hosts"], finding["gpus"]) == (["lost"], ["lost/0000:9b:00"])
    # 400 s of hanging, ten steps redone, and 50 s to start again.
    assert finding["cost_gpu_hours"] == pytest.approx(8 * (400 + 100 + 50) / 3600)
    (fault,) = where(fleet["faults"], host="lost")
    assert (fault["code"], fault["codes"], fault["records"]) == (79, [79, 154], 3)
    assert (fault["jobs"], fault["attempts_ended"]) == (["lost"], 1)
    assert fault["lost_gpu_hours"] == finding["cost_gpu_hours"]
    assert fault["repaired"].timestamp() == T0 + 4320


@pytest.mark.parametrize(
    ("job", "cause", "charged_to"),
    [
        ("lost", "xid", "provider"),
        ("bug", "xid", "user"),
        ("hung-until-timeout", "xid", "provider"),
        ("drained", "xid", "provider"),
        ("no-steps", "xid", "provider"),
        ("yearless", "hardware_error", "provider"),
        ("named-by-file", "xid", "provider"),
        ("switch", "xid", "provider"),
        ("gauge", "xid", "provider"),
        ("gone", "hardware_error", "provider"),
        ("shared-b", "xid", "user"),
    ],
)
def test_a_fault_is_the_cause_of_death(fleet, job, cause, charged_to):
    (ended,) = where(fleet["attempts"], job_id=job, attempt=1)
    assert (ended["cause"], ended["charged_to"]) == (cause, charged_to)
    assert [finding["attempt"] for finding in faults_of(fleet, job)] == [1]


@pytest.mark.parametrize(
    "job",
    ["failed-long-after", "cancelled", "evicted", "after-gauge", "standing", "gap", "shared-a"],
)
def test_a_fault_that_was_not_its_own_does_not_blame_a_job(fleet, job):
    (ended,) = where(fleet["attempts"], job_id=job)
    assert ended["cause"] not in ("xid", "hardware_error")
    assert faults_of(fleet, job) == []


def test_a_storm_from_a_program_is_one_incident_that_blames_no_hardware(fleet):
    (fault,) = where(fleet["faults"], host="bug")
    assert (fault["records"], fault["blame"], fault["severity"]) == (300, "application", "info")
    (finding,) = faults_of(fleet, "bug")
    assert (finding["hosts"], finding["gpus"]) == ([], [])
    assert "exclude" not in finding["action"]


@pytest.mark.parametrize("job", ["survivor", "hot"])
def test_a_job_that_lived_through_a_fault_is_told_and_not_charged(fleet, job):
    (finding,) = faults_of(fleet, job)
    assert (finding["hosts"], finding["attempt"], finding["cost_gpu_hours"]) == ([job], None, None)


@pytest.mark.parametrize(
    ("host", "expected"),
    [
        ("capped", []),
        ("standing", []),
        ("blink", []),
        ("blip", []),
        ("hot", [("thermal", "warning")]),
        ("hot-by-counter", [("thermal", "warning")]),
        ("hot-by-peers", [("thermal", "warning")]),
        ("braked", [("power", "warning")]),
        ("low-cap", [("power", "warning")]),
        ("ecc", [("ecc", "critical")]),
        ("unmapped", [("row_remap", "critical")]),
        ("pcie", [("pcie", "warning")]),
        ("nvlink", [("nvlink", "warning")]),
        ("gone", [("silent", "critical")]),
        ("back", [("silent", "warning")]),
        ("lone-45", [("xid", "warning")]),
    ],
)
def test_what_telemetry_shows(fleet, host, expected):
    faults = where(fleet["faults"], host=host)
    assert [(fault["kind"], fault["severity"]) for fault in faults] == expected
    assert all(fault["gpus"] == [f"{host}/0000:03:00.0"] for fault in faults)


def test_a_lone_45_in_the_gauge_sends_its_reader_to_the_kernel_log(fleet):
    (finding,) = where(fleet["findings"], hosts=["lone-45"])
    assert "kernel log" in finding["action"]
    (logged,) = where(fleet["faults"], host="killed")
    assert where(fleet["findings"], fault_id=logged["fault_id"]) == []


def test_a_line_can_state_its_own_severity(fleet):
    faults = sorted(where(fleet["faults"], host="blackwell"), key=lambda fault: fault["start"])
    assert [fault["severity"] for fault in faults] == ["warning", "critical"]
    (switch,) = where(fleet["faults"], host="switch")
    assert (switch["kind"], switch["code"], switch["gpus"]) == ("sxid", 20034, [])


def test_a_fault_with_no_job_is_a_finding_with_no_job(fleet, module_store):
    found = [f for f in fleet["report"]["findings"] if f["hosts"] == ["spare"]]
    assert [finding["summary"][:6] for finding in found] == ["Xid 62", "Xid 48"]
    assert [finding["job_id"] for finding in where(fleet["findings"], hosts=["spare"])] == [
        None
    ] * 2
    assert (
        "Xid 62 on GPU 0000:9b:00 of spare"
        in run("report", "--all", "--store", module_store).stdout
    )


def test_a_node_has_a_history(fleet):
    history = where(fleet["node_history"], host="lost")
    assert sorted((row["source"], row["kind"]) for row in history) == [
        ("attempt", "xid"),
        ("fault", "xid"),
        ("outage", "unplanned"),
    ]
    counts = {node["host"]: node["critical_faults"] for node in fleet["nodes"]}
    assert (counts["spare"], counts["lost"], counts["bystander"], counts["bug"]) == (2, 1, 0, 0)


def test_files_and_the_store_give_the_same_report(fleet):
    fresh = report(fleet["folder"])
    for part in ("findings", "reliability"):
        assert fresh[part] == fleet["report"][part] != []
    findings = [
        json.dumps([j["findings"] for j in one["jobs"]]) for one in (fresh, fleet["report"])
    ]
    assert findings[0] == findings[1]
