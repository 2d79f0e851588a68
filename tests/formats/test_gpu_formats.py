import pytest

from samples import exporter_line
from support import T0, report, run, write


def gpus(tmp_path, text, *flags):
    return report(write(tmp_path / "gpu.txt", text), *flags)["gpus"]


@pytest.mark.parametrize("blank", [2147483632, 140737488355328.0, 9223372036854775794, "NaN"])
def test_a_blank_is_missing_and_no_warning(tmp_path, blank):
    page = exporter_line("DEV_POWER_USAGE", blank) + exporter_line("DEV_GPU_UTIL", 50)
    document = report(write(tmp_path / "page", page))
    assert (document["gpus"][0]["power_w"], document["gpus"][0]["util"]) == (None, 0.5)
    assert document["inputs"][0]["warnings"] == []


def test_an_impossible_value_is_dropped_and_counted(tmp_path):
    pages = "".join(exporter_line("DEV_GPU_UTIL", value) for value in (40, 1980, 60))
    document = report(write(tmp_path / "pages", pages))
    assert (document["gpus"][0]["util"], document["gpus"][0]["samples"]) == (0.5, 3)
    assert "1 impossible values of DCGM_FI_DEV_GPU_UTIL, the first on line 2" in str(
        document["inputs"]
    )


def test_pods_that_share_a_gpu_do_not_multiply_it(tmp_path):
    page = "".join(exporter_line("DEV_POWER_USAGE", 300, pod=pod) for pod in "abc")
    assert [(gpu["samples"], gpu["power_w"]) for gpu in gpus(tmp_path, page)] == [(1, 300)]


def test_mig_slices_belong_to_their_gpu(tmp_path):
    page = "".join(
        exporter_line("DEV_POWER_USAGE", watts, GPU_I_ID=n)
        + exporter_line("PROF_PIPE_TENSOR_ACTIVE", active, GPU_I_ID=n)
        for n, watts, active in ((1, 110, 0.2), (2, 105, 0.4))
    )
    (gpu,) = gpus(tmp_path, page)
    assert (gpu["power_w"], gpu["tensor_active"], gpu["util"]) == (110, pytest.approx(0.3), None)


@pytest.mark.parametrize(("util", "label"), [(0.85, "hostname"), (85, "Hostname")])
def test_renamed_fields_keep_their_units(tmp_path, util, label):
    page = exporter_line("DEV_GPU_UTIL_RATIO", util, **{label: "n1"})
    page += exporter_line("DEV_SM_CLOCK_HERTZ", 1.98e9) + exporter_line("DEV_XID_ERROR", 79)
    (gpu,) = gpus(tmp_path, page)
    assert (gpu["util"], gpu["sm_clock_mhz"], gpu["xids"], gpu["host"]) == (0.85, 1980, [79], "n1")


def test_saved_pages_are_distinct_samples_and_form_no_job(tmp_path):
    for n in (20, 40):
        write(tmp_path / f"scrape{n}", exporter_line("DEV_GPU_UTIL", n))
    document = report(tmp_path)
    assert [(gpu["samples"], gpu["util"]) for gpu in document["gpus"]] == [(2, pytest.approx(0.3))]
    assert document["jobs"] == []


def test_parts_of_one_sample_in_two_files_merge(tmp_path):
    write(tmp_path / "a", f"time,uuid,power_w\n{T0},GPU-aa0,500\n")
    write(tmp_path / "b", f"time,uuid,metric,value\n{T0},GPU-aa0,DCGM_FI_DEV_GPU_UTIL,70\n")
    (gpu,) = report(tmp_path)["gpus"]
    assert (gpu["samples"], gpu["power_w"], gpu["util"]) == (1, 500, 0.7)


def test_files_with_no_host_are_different_nodes(tmp_path):
    for node in range(2):
        write(tmp_path / f"node{node}.csv", f"time,gpu,gpu_util_pct\n{T0},0,99\n{T0 + 5},0,99\n")
    assert report(tmp_path)["jobs"][0]["gpus"] == 2


def test_a_spreadsheets_semicolons_title_and_repeated_header(tmp_path):
    header = "Timestamp;GPU;Power_W\n"
    table = (
        f"Export\n\n{header}01.05.2026 10:00:00;0;100,5\n;;\n{header}01.05.2026 10:00:05;0;200,5\n"
    )
    assert [(gpu["samples"], gpu["power_w"]) for gpu in gpus(tmp_path, table)] == [(2, 150.5)]


def test_nvidia_smi_with_no_index_is_split_by_its_bursts(tmp_path):
    rows = "".join(
        f"2026/05/01 10:00:{second:02}.{gpu * 3:03}, {gpu * 10} %\n"
        for second in range(20)
        for gpu in range(4)
    )
    found = gpus(tmp_path, "timestamp, utilization.gpu [%]\n" + rows)
    assert [gpu["util"] for gpu in found] == pytest.approx([0, 0.1, 0.2, 0.3])


def test_nvidia_smi_with_no_header_needs_its_columns(tmp_path):
    path = write(tmp_path / "log", "2026/05/01 10:00:00.000, 80 %, 30 %\n")
    result = run("report", path)
    assert result.exit_code == 1
    assert "--columns" in result.stderr
    assert (
        report(path, "--columns", "timestamp,utilization.memory,utilization.gpu")["gpus"][0]["util"]
        == 0.3
    )
