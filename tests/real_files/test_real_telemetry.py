import shutil

import pytest

from support import DATA, blamed, expected, has_note, needs_data, only_job, report, run

pytestmark = [needs_data, pytest.mark.system]
GPU = DATA / "gpu"
HANGS = DATA / "stragglers" / "hangs"
PAGE_FIELDS = {
    "DCGM_FI_DEV_GPU_UTIL": ("util", 0.01),
    "DCGM_FI_DEV_POWER_USAGE": ("power_w", 1),
    "DCGM_FI_DEV_SM_CLOCK": ("sm_clock_mhz", 1),
    "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE": ("tensor_active", 1),
}
MIG_SIZES = {
    "exporter_a100_mig_4_slices.prom": [1, 1, 1, 2],
    "exporter_a100_mig_title_line.prom": [1],
}
SMI_FIELDS = {
    "utilization.gpu": "util * 100",
    "memory.used": "memory_used_mib",
    "temperature.gpu": "gpu_temp_c",
    "power.draw": "power_w",
    "clocks.current.sm": "sm_clock_mhz",
}
NO_HEADER = "timestamp,utilization.gpu,utilization.memory,memory.used,memory.free,"
NO_HEADER += "temperature.gpu,power.draw"


def scalar(store, expression):
    query = f"SELECT {expression} FROM gpu_metrics"
    text = run("sql", query, "--format", "TSV", "--store", store).stdout.strip()
    return None if text == "\\N" else float(text)


@pytest.mark.parametrize("name", sorted(path.name for path in GPU.glob("exporter_*.prom")))
def test_exporter_pages(name):
    document, facts = report(GPU / name), expected("gpu")[name]
    gpus = document["gpus"]
    assert (len(gpus), document["inputs"][0]["records"]) == (
        facts["physical_gpus"],
        facts["samples"],
    )
    assert sorted({gpu["model"] for gpu in gpus} - {None}) == facts["models"]
    assert len({gpu["host"] for gpu in gpus} - {None}) == facts["hosts"]
    assert document["jobs"] == []
    for metric, (key, factor) in PAGE_FIELDS.items():
        values = [float(value) * factor for value in facts["values"].get(metric, [])]
        if values and facts["mig_instances"]:
            sizes = MIG_SIZES[name]
            weighted = sum(v * size for v, size in zip(values, sizes, strict=True)) / sum(sizes)
            values = [weighted if key == "tensor_active" else max(values)]
        assert [gpu[key] for gpu in gpus] == pytest.approx(values or [None] * len(gpus)), metric


def test_a_dcgm_blank_is_missing(store):
    run("import", GPU / "exporter_sentinel_excerpt.prom", "--store", store)
    assert (scalar(store, "memory_temp_c"), scalar(store, "sm_clock_mhz")) == (None, 139)


@pytest.mark.parametrize("name", sorted(path.name for path in GPU.glob("smi_*")))
def test_nvidia_smi_logs(store, name):
    facts = expected("gpu")[name]
    run("import", GPU / name, "--store", store, "--columns", NO_HEADER)
    (gpu,) = report("--store", store)["gpus"]
    assert (gpu["samples"], gpu["model"]) == (facts["rows"], facts.get("name"))
    for field, mean in facts["means"].items():
        if column := SMI_FIELDS.get(field.partition(" ")[0]):
            assert scalar(store, f"avg({column})") == pytest.approx(mean), field


def test_a_fleets_single_scrape_is_gpus_and_no_job():
    document = report(GPU / "fleet_h100_247gpus.csv.gz")
    assert (len(document["gpus"]), document["jobs"]) == (247, [])
    assert sum(gpu["power_w"] for gpu in document["gpus"]) == pytest.approx(64997.681)


def test_two_nodes_tables_are_one_job():
    job = only_job(*GPU.glob("train_h100x16_tp_pp_node*"))
    assert (job["gpus"], job["attempts"], job["goodput_source"]) == (16, 1, "counters")


@pytest.mark.parametrize(
    ("name", "ranks"), [("gpu_error_1st", [12, 14]), ("lock_gil_2nd", [10, 15])]
)
def test_hangs(name, ranks):
    job = only_job(HANGS / name)
    assert (blamed(job, "hang"), job["ranks"], job["goodput"]) == (ranks, 16, None)


@pytest.mark.parametrize("lost", [0, 9, 12, 13])
def test_a_lost_dump_incriminates_no_healthy_rank(tmp_path, lost):
    shutil.copytree(HANGS / "gpu_error_1st", tmp_path / "d", ignore=lambda *_: [f"_dump_{lost}"])
    assert blamed(only_job(tmp_path), "hang") == sorted({12, 14} - {lost})


@pytest.mark.parametrize(
    "name",
    ["allreduce_4rank", "allgather_4rank", "solo_2rank", "shared_host_job_a", "shared_host_job_b"],
)
def test_healthy_inspector_captures(name):
    job = only_job(DATA / "nccl" / "inspector" / name)
    known = expected("nccl")
    facts = known.get("files", known)[f"inspector/{name}"]
    (comm,) = facts["communicators"].values()
    assert (job["collectives"], job["ranks"], job["findings"]) == (
        comm["distinct_collectives"],
        comm["n_ranks"],
        [],
    )
    implied = (comm["sn_max"] + 1) * comm["n_ranks"]
    assert job["collective_coverage"] == pytest.approx(facts["records"] / implied)
    assert (
        has_note(job, "record coverage")
        == (facts["records"] < implied)
        == (job["ledger"]["unknown"] > 0.01)
    )


@pytest.mark.parametrize(("run_name", "mfu"), [("gradaccum", 0.58), ("cpu_offload", 0.06)])
def test_counter_estimates(run_name, mfu):
    job = only_job(GPU / f"train_h100x8_3b_{run_name}.csv.gz")
    assert (job["mfu"], job["mfu_source"]) == (pytest.approx(mfu, abs=0.01), "counters")


@pytest.mark.parametrize("name", sorted(path.name for path in GPU.glob("xid*")))
def test_kernel_logs(name):
    document, facts = report(GPU / name), expected("gpu")[name]
    (gpu,) = document["gpus"]
    assert (document["inputs"][0]["records"], document["jobs"]) == (facts["xid_lines"], [])
    assert gpu["xids"] == sorted(map(int, facts["by_code"]))
    assert [gpu["uuid"]] == list(facts["pci_to_uuid"].values())


@pytest.mark.parametrize(
    ("name", "power_w"),
    [("amd_exporter_mini.prom", 41), ("promapi_h100_power_exported_pod.json", 588.23)],
)
def test_amds_page_and_a_prometheus_reply(name, power_w):
    document, facts = report(GPU / name), expected("gpu")[name]
    assert document["inputs"][0]["records"] == facts["samples"]
    assert (len(document["gpus"]), document["jobs"]) == (facts["physical_gpus"], [])
    assert sum(gpu["power_w"] for gpu in document["gpus"]) == pytest.approx(power_w)
