"""What public reports say GPU telemetry does, and the estimate of MFU that has to survive it."""

import json

import pytest

from samples import exporter_line, prometheus_reply
from support import T0, event, has_note, only_job, report, run, steps, write, write_events

UUID = "GPU-509665ad-b600-ac93-3616-d754b23d636d"


def series(name, values, every_s=30, **labels):
    """None is a scrape that lacked the series."""
    return "".join(
        exporter_line(name, f"{value} {(T0 + n * every_s) * 1000}", **labels)
        for n, value in enumerate(values)
        if value is not None
    )


def rows(store, query):
    result = run("sql", query, "--format", "JSONCompactEachRow", "--store", store)
    assert result.exit_code == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def xid_events(store):
    columns = f"gpu, toInt32(toUnixTimestamp(time) - {T0}), toInt32(code), source"
    return rows(store, f"SELECT {columns} FROM xid_events ORDER BY ALL")


def test_a_change_of_the_xid_gauge_is_one_event_and_a_standing_code_none(tmp_path, store):
    text = series("DEV_XID_ERRORS", [0, 0, 31, 31, None, 31, 79, 79], gpu=0)
    text += series("DEV_XID_ERRORS", [94] * 8, gpu=1)
    text += series("DEV_GPU_UTIL", [99] * 8, gpu=2)
    text += series("DEV_XID_ERRORS", [None] * 5 + [13] * 3, gpu=2, err_code=13)
    run("import", write(tmp_path / "pages", text), "--store", store)
    assert xid_events(store) == [
        ["GPU-aa0", 60, 31, "gauge"],
        ["GPU-aa0", 180, 79, "gauge"],
        ["GPU-aa2", 150, 13, "gauge"],
    ]
    document = report("--store", store)
    assert [gpu["xids"] for gpu in document["gpus"]] == [[31, 79], [94], [13]]
    assert document["jobs"][0]["findings"] == []


def test_kernel_lines_outrank_the_gauge_and_a_lone_45_points_to_them(tmp_path, store):
    labels = {"Hostname": "n1", "pci_bus_id": "00000000:9B:00.0"}
    pages = write(tmp_path / "pages", series("DEV_XID_ERRORS", [0, 45, 45], **labels))
    run("import", pages, "--store", store)
    (gpu,) = report("--store", store)["gpus"]
    assert "may have been missed" in gpu["notes"][0]
    log = "".join(
        f"{T0 + 20}.000000 N1.example kernel: NVRM: Xid (PCI:0000:9b:00): {code}, pid=1, x\n"
        for code in (62, 45)
    )
    run("import", write(tmp_path / "kern.log", log), "--store", store)
    (gpu,) = report("--store", store)["gpus"]
    assert (gpu["xids"], gpu["notes"]) == ([45, 62], [])
    assert xid_events(store) == [["GPU-aa0", 20, 45, "kernel"], ["GPU-aa0", 20, 62, "kernel"]]


def test_a_replaced_gpu_does_not_inherit_the_xids_of_its_slot(tmp_path):
    log = "".join(
        f"Nov {day} 10:00:00 n1 kernel: NVRM: GPU at PCI:0000:03:00: {uuid}\n"
        f"Nov {day} 10:00:00 n1 kernel: NVRM: Xid (PCI:0000:03:00): {code}, pid=1, x\n"
        for day, uuid, code in ((9, UUID, 79), (10, UUID.replace("5096", "0000"), 13))
    )
    log += "Nov 11 10:00:00 n1 kernel: NVRM: Xid (PCI:0000:04:00): 31, pid=1, x\n"
    document = report(write(tmp_path / "syslog", log))
    assert {gpu["gpu"][:13]: gpu["xids"] for gpu in document["gpus"]} == {
        "GPU-509665ad-": [79],
        "GPU-000065ad-": [13],
        "n1/0000:04:00": [31],
    }
    assert document["jobs"] == []


def test_outliers_are_dropped_and_neither_clamped_nor_averaged(tmp_path):
    document = report(
        write(tmp_path / "p", series("DEV_GPU_UTIL", [40, 1980, 2619, 808334905, 60]))
    )
    assert document["gpus"][0]["util"] == 0.5
    assert "dropped 3 impossible values" in document["inputs"][0]["warnings"][0]


def test_blanks_lower_the_coverage(tmp_path):
    values = [0.5, 0.5, 140737488355328.0, 0.5, 0.5, 9223372036854775792, 0.5, 0.5, 0.5, 0.5, 0.5]
    job = only_job(write(tmp_path / "p", series("PROF_PIPE_TENSOR_ACTIVE", values)))
    assert (job["mfu"], job["coverage"], job["ledger"]["idle"]) == (0.5, 0.8, 0)
    assert has_note(job, "coverage is 82%")


@pytest.mark.parametrize(
    ("util", "engine", "tensor", "is_broken"),
    [
        ([99] * 30, [0.9] * 10 + [0] * 20, [0.5] * 10 + [0] * 20, True),
        ([0] * 30, [0.9] * 30, [0.5] * 30, True),
        ([99] * 30, [0.2] * 30, [0.5] * 30, True),
        # Healthy: the profiling fields lag by a scrape.
        ([0] * 5 + [99] * 25, [0] * 6 + [0.9] * 24, [0] * 6 + [0.5] * 24, False),
    ],
)
def test_counters_that_contradict_each_other_give_no_mfu(tmp_path, util, engine, tensor, is_broken):
    text = series("DEV_GPU_UTIL", util) + series("PROF_GR_ENGINE_ACTIVE", engine)
    job = only_job(write(tmp_path / "p", text + series("PROF_PIPE_TENSOR_ACTIVE", tensor)))
    assert (job["mfu"], has_note(job, "contradict")) == (None if is_broken else 0.5, is_broken)
    assert job["ledger"]["idle"] == (0 if is_broken else 150)


def test_the_end_of_a_series_is_no_zero(tmp_path):
    reply = prometheus_reply([(T0, 600), (T0 + 30, 600), (T0 + 60, "NaN")], gpu="0")
    assert report(write(tmp_path / "reply", json.dumps(reply)))["gpus"][0]["power_w"] == 600


def test_a_pod_is_an_assignment_over_time(tmp_path, store):
    exporter = {"pod": "nvidia-dcgm-exporter-hblfm", "namespace": "gpu-operator"}
    text = series("DEV_GPU_UTIL", [90], **exporter, exported_pod="a", exported_namespace="ml")
    text += series("DEV_GPU_UTIL", [None, 0], **exporter)
    text += series("DEV_GPU_UTIL", [None, None, 60], **exporter, exported_pod="b")
    run("import", write(tmp_path / "p", text), "--store", store)
    assert rows(store, "SELECT gpu, holders, is_shared FROM gpu_metrics ORDER BY time") == [
        ["GPU-aa0", holders, False] for holders in (["ml/a"], [], ["b"])
    ]


@pytest.mark.parametrize("label", ["pod", "hpc_job"])
def test_a_shared_gpu_counts_once_and_is_marked(tmp_path, label):
    text = "".join(
        series(name, [value] * 4, **{label: holder})
        for name, value in (("DEV_POWER_USAGE", 300), ("PROF_PIPE_TENSOR_ACTIVE", 0.4))
        for holder in "123"
    )
    document = report(write(tmp_path / "p", text))
    ((gpu,), (job,)) = document["gpus"], document["jobs"]
    assert (gpu["power_w"], gpu["samples"], job["gpus"], job["mfu"]) == (300, 4, 1, 0.4)
    assert has_note(job, "sharing")
    assert "shared" in gpu["notes"][0]


def test_mig_slices_keep_their_own_activity_and_have_no_utilisation(tmp_path, store):
    text = "".join(
        series(name, [value] * 4, GPU_I_ID=n, GPU_I_PROFILE=profile, pod=f"p{n}")
        for n, profile, active in ((1, "3g.40gb", 0.8), (9, "1g.10gb", 0))
        for name, value in (("PROF_GR_ENGINE_ACTIVE", active), ("DEV_SM_CLOCK", 1410))
    )
    run("import", write(tmp_path / "p", text), "--store", store)
    board = (
        "SELECT DISTINCT util, round(engine_active, 9), sm_clock_mhz, is_shared FROM gpu_metrics"
    )
    assert rows(store, board) == [[None, 0.6, 1410, False]]
    slices = "SELECT DISTINCT slice, engine_active, holders FROM gpu_slices ORDER BY slice"
    assert rows(store, slices) == [["1", 0.8, ["p1"]], ["9", 0, ["p9"]]]
    assert only_job("--store", store)["goodput"] == 1


def test_a_clock_above_that_of_the_peak_raises_the_estimate(tmp_path):
    text = series("PROF_PIPE_TENSOR_ACTIVE", [0.5] * 3) + series("DEV_SM_CLOCK", [1980] * 3)
    assert only_job(write(tmp_path / "p", text))["mfu"] == pytest.approx(0.5 * 1980 / 1830)


@pytest.mark.parametrize(("tensor", "word"), [(0.45, "which agrees"), (0.2, "lower"), (0.8, "pad")])
def test_counters_are_checked_against_the_steps_without_their_pauses(tmp_path, tensor, word):
    events = [event("start", 0, gpus=1, hosts="n1"), *steps(1, 10, 100, tokens=85_000)]
    events += [event("checkpoint", 300, duration_s=100, step=10), *steps(11, 20, 300)]
    write_events(tmp_path / "e.csv", events)
    values = ([0] * 10 + [tensor] * 10) * 2
    write(tmp_path / "p", series("PROF_PIPE_TENSOR_ACTIVE", values, 10, Hostname="n1"))
    job = only_job(tmp_path, "--model", "llama3.1-8b", "--seq-len", 2048)
    assert (job["mfu"], job["mfu_source"]) == (pytest.approx(0.4, abs=0.01), "steps")
    assert job["counter_mfu"] == pytest.approx(tensor)
    assert has_note(job, word)
