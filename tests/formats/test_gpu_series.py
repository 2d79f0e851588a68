"""Readers of exporters' and Prometheus's series, without a store."""

import json
from pathlib import Path

import pytest

from flopledger.core.errors import InputError
from flopledger.core.facts import GPU_DEVICES, GPU_SAMPLES
from flopledger.ingest.formats import detect
from flopledger.ingest.formats.kernel_log import xid_rows
from flopledger.ingest.parsing.gpu_samples import GpuSamples
from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.reading import Reading
from flopledger.ingest.source import Source

from samples import exporter_line, prometheus_reply
from support import T0, write

UTIL = 'DCGM_FI_DEV_GPU_UTIL{gpu="0",Hostname="n1"}'
NAMED_INSIDE = '{Hostname="n1", __name__="DCGM_FI_DEV_GPU_UTIL", gpu="0"}'
POINTS = [(T0, 40), (T0 + 30, 60)]
REPLY = prometheus_reply(POINTS, "DCGM_FI_DEV_GPU_UTIL", gpu="0", Hostname="n1")
SERIES = REPLY["data"]["result"][0]


@pytest.fixture
def read(tmp_path):
    def read(text, columns=None):
        source = Source(write(tmp_path / "file", text))
        reading = Reading(source, TimeReader(), columns)
        frames = detect(source).read(reading)
        samples = frames[GPU_SAMPLES].join(frames[GPU_DEVICES], on="gpu")
        read.warnings = reading.warnings()
        return samples.sort("gpu", "time", "slice").to_dicts()

    return read


def quoted(text):
    return '"' + text.replace('"', '""') + '"'


def vector(at, value):
    series = {"metric": SERIES["metric"], "value": [at, str(value)]}
    return {"status": "success", "data": {"resultType": "vector", "result": [series]}}


def lines(pattern, head=""):
    return head + "".join(pattern.replace("<t>", str(t)).replace("<v>", str(v)) for t, v in POINTS)


EXPORTS = {
    "federate": lines(UTIL + " <v> <t>000\n"),
    "openmetrics": lines(UTIL + " <v> <t>.000\n") + "# EOF\n",
    "tsdb dump": lines(NAMED_INSIDE + " <v> <t>000\n"),
    "promtool instant": lines(UTIL + " => <v> @[<t>]\n"),
    "promtool range": lines("<v> @[<t>]\n", UTIL + " =>\n"),
    "date and curl": lines("# <t>\n# TYPE DCGM_FI_DEV_GPU_UTIL gauge\n" + UTIL + " <v>\n"),
    "range query": json.dumps(REPLY, indent=1),
    "instant queries": "".join(json.dumps(vector(*point)) for point in POINTS),
    "pasted": f"$ curl prometheus/api/v1/query_range\n```json\n{json.dumps(REPLY)}\n```\n",
    "grafana, edited": lines("x,<v>,<t>\n", f"Note,{quoted(UTIL)},Time\n"),
    "jq .data.result": json.dumps([SERIES]),
    "victoriametrics": json.dumps(
        {
            "metric": SERIES["metric"],
            "values": [40, 60],
            "timestamps": [t * 1000 for t, _ in POINTS],
        }
    ),
    "grafana": lines("<t>000,<v>\n", f'"Time",{quoted(UTIL)}\n'),
    "grafana for excel": lines("<t>000;<v>%\n", f'sep=;\n"Time";{quoted(NAMED_INSIDE)}\n'),
    "grafana rows": lines(quoted(UTIL) + ";<t>;<v>\n", "Series;Time;Value\n"),
    "grafana table": lines(
        "<t>,DCGM_FI_DEV_GPU_UTIL,n1,0,<v>\n", "Time,__name__,Hostname,gpu,Value #A\n"
    ),
    "labels in a column": lines(
        f"<t>,DCGM_FI_DEV_GPU_UTIL,{quoted(json.dumps(SERIES['metric']))},<v>\n",
        "timestamp,metric,labels,value\n",
    ),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_every_export_of_one_series_reads_alike(read, name):
    found = [(row["gpu"], row["time"], row["util"]) for row in read(EXPORTS[name])]
    assert found == [("n1/0", T0 * 10**6, 0.4), ("n1/0", (T0 + 30) * 10**6, 0.6)]
    assert read.warnings == []


@pytest.mark.parametrize(
    ("column", "value", "spellings"),
    [
        (
            "util",
            0.85,
            {"dcgm_gpu_utilization": 85, "DEV_GPU_UTIL": 85, "DEV_GPU_UTIL_RATIO": 0.85},
        ),
        ("memory_util", 0.4, {"DEV_MEM_COPY_UTIL": 40, "DEV_MEMORY_UTIL_RATIO": 0.4}),
        ("sm_clock_mhz", 1980, {"dcgm_sm_clock": 1980, "DEV_SM_CLOCK_HERTZ": 1.98e9}),
        ("memory_clock_mhz", 2619, {"DEV_MEM_CLOCK": 2619, "DEV_MEMORY_CLOCK_HERTZ": 2.619e9}),
        ("energy_j", 7, {"DEV_TOTAL_ENERGY_CONSUMPTION": 7000, "DEV_GPU_ENERGY_JOULES_TOTAL": 7}),
        ("memory_used_mib", 4096, {"dcgm_fb_used": 4096, "DEV_FB_USED_BYTES": 2**32}),
        ("memory_free_mib", 1024, {"DEV_FB_FREE": 1024, "DEV_FB_FREE_BYTES": 2**30}),
        ("power_w", 300, {"dcgm_power_usage": 300, "DEV_BOARD_POWER_WATTS": 300}),
        ("thermal_violation_s", 2, {"DEV_THERMAL_VIOLATION": 2e9}),
        (
            "nvlink_bytes_per_s",
            5e6,
            {"DEV_NVLINK_BANDWIDTH_TOTAL": 5, "DEV_NVLINK_THROUGHPUT_BYTES_PER_SECOND": 5e6},
        ),
        (
            "tensor_active",
            0.5,
            {"dcgm_fi_prof_pipe_tensor_active": 0.5, "PROF_TENSOR_UTIL_RATIO": 0.5},
        ),
    ],
)
def test_each_generation_of_a_name_gives_the_same_value(read, column, value, spellings):
    page = "".join(
        f'{name if name.islower() else "DCGM_FI_" + name}{{gpu="{n}"}} {written}\n'
        for n, (name, written) in enumerate(spellings.items())
    )
    assert [row[column] for row in read(page)] == pytest.approx([value] * len(spellings))


@pytest.mark.parametrize(
    ("values", "beside", "expected"),
    [
        ([1], "DEV_SM_CLOCK_HERTZ", [1]),
        ([1], "DEV_SM_CLOCK", [0.01]),
        ([1, 0.5], "DEV_SM_CLOCK", [1, 0.5]),
        ([1, 50], "DEV_GPU_TEMP_CELSIUS", [0.01, 0.5]),
        ([0.9] * 30 + [57], "DEV_GPU_TEMP_CELSIUS", [0.9] * 30 + [None]),
    ],
)
def test_the_unit_of_util_ratio_is_decided_for_each_host(values, beside, expected):
    samples = GpuSamples(reading := Reading(Source(Path("feed")), TimeReader()))
    own, other = (samples.device({"hostname": host, "gpu": "0"}) for host in "ab")
    samples.add(other, 0, 0, "DCGM_FI_DEV_GPU_UTIL_RATIO", 70, 0)
    samples.add(own, 0, 0, f"DCGM_FI_{beside}", 50, 0)
    for at, value in enumerate(values):
        samples.add(own, at, 0, "DCGM_FI_DEV_GPU_UTIL_RATIO", value, 0)
    assert samples.frames()[GPU_SAMPLES].sort("gpu", "time")["util"].to_list() == [*expected, 0.7]
    assert sum(int(one.split()[1]) for one in reading.warnings()) == expected.count(None)


@pytest.mark.parametrize(
    ("column", "cells"),
    [("gpu_util", "0.5 0.95"), ("gpu_util", "50 95"), ("util", "50% 95%"), ("util", "50.0 95.0")],
)
def test_a_teams_own_column_can_be_a_ratio_or_a_percentage(read, column, cells):
    table = f"time,{column}\n" + "".join(f"{T0 + n},{c}\n" for n, c in enumerate(cells.split()))
    assert [row["util"] for row in read(table)] == [0.5, 0.95]


@pytest.mark.parametrize(
    ("labels", "host"),
    [
        ({"Hostname": "n1"}, "n1"),
        ({"hostname": "n1"}, "n1"),
        ({}, None),
        ({"Hostname": "localhost", "instance": "10.0.0.7:9400"}, "10.0.0.7"),
        ({"Hostname": "nvidia-dcgm-exporter-tl46n", "kubernetes_node": "n1"}, "n1"),
        ({"hostname": "prometheus-0", "exported_hostname": "n1"}, "n1"),
    ],
)
def test_the_host_under_any_spelling_or_none(read, labels, host):
    (row,) = read(exporter_line("DEV_GPU_UTIL", 50, **labels))
    assert (row["gpu"], row["host"]) == ("GPU-aa0", host)


def test_a_label_may_hold_quotes_and_braces(read):
    (row,) = read(exporter_line("DEV_GPU_UTIL", 50, pod=r"a\"} 7"))
    assert (row["holders"], row["util"]) == ('a"} 7', 0.5)


def test_a_new_pod_on_a_later_page_is_a_new_sample(read):
    pages = "".join(
        "# TYPE DCGM_FI_DEV_GPU_UTIL gauge\n" + exporter_line("DEV_GPU_UTIL", value, pod=pod)
        for pod, value in (("a", 20), ("b", 40))
    )
    assert sorted((row["holders"], row["util"]) for row in read(pages)) == [("a", 0.2), ("b", 0.4)]


def amd_page(values, **labels):
    pairs = ",".join(f'{key}="{text}"' for key, text in labels.items())
    return "".join(
        f"{name.partition('{')[0]}{{{name.partition('{')[2]}{pairs}}} {value}\n"
        for name, value in values.items()
    )


@pytest.mark.parametrize("prefix", ["", "amd_"])
def test_amds_exporter(read, prefix):
    values = {
        "gpu_gfx_activity": 1,
        "gpu_package_power": 640,
        "gpu_average_package_power": 0,
        "gpu_prof_tensor_active_percent": 45,
        'gpu_clock{clock_type="system",': 2100,
        'gpu_clock{clock_type="memory",': 1300,
        'gpu_clock{clock_type="data",': 4000,
    }
    labels = {"card_model": "102-G30211-0C", "card_series": "AMD Instinct MI300X OAM"}
    page = amd_page({prefix + k: v for k, v in values.items()}, gpu_id=2, hostname="n1", **labels)
    (row,) = read(page)
    assert (row["gpu"], row["model"], row["util"]) == ("n1/2", labels["card_series"], 0.01)
    assert (row["power_w"], row["tensor_active"]) == (640, 0.45)
    assert (row["sm_clock_mhz"], row["memory_clock_mhz"]) == (2100, 1300)


def test_amd_partitions_are_one_board_whose_first_partition_speaks_for_it(read):
    board = {"serial_number": "S1", "hostname": "n1", "gpu_compute_partition_type": "cpx"}
    page = "".join(
        amd_page(
            {"gpu_gfx_activity": util, "gpu_power_usage": watts, "gpu_used_vram": 5},
            gpu_id=n,
            gpu_partition_id=n,
            **board,
        )
        for n, util, watts in ((0, 90, 500), (1, 0, 0))
    )
    found = [(row["gpu"], row["util"], row["power_w"]) for row in read(page)]
    assert found == [("n1/S1", 0.9, 500), ("n1/S1", None, None)]


def test_the_older_amd_exporter_names_its_index_label_after_the_metric(read):
    values = {"gpu_use_percent": 80, "gpu_power": 3.1e8, "gpu_SCLK": 1.7e9}
    page = "".join(
        f'amd_{name}{{{name}="{n}",productname="MI250X"}} {value}\n'
        for name, value in values.items()
        for n in range(2)
    )
    found = [(row["index"], row["util"], row["power_w"], row["sm_clock_mhz"]) for row in read(page)]
    assert found == [(0, 0.8, 310, 1700), (1, 0.8, 310, 1700)]


def test_grafanas_legends_and_formatted_values(read):
    table = f'"Time","n1 GPU 0","n1 GPU 1"\n{T0},1.98 GHz,\n{T0 + 1},990 MHz,345 MHz\n'
    with pytest.raises(InputError, match="--columns"):
        read(table)
    found = [(row["gpu"], row["sm_clock_mhz"]) for row in read(table, ["DCGM_FI_DEV_SM_CLOCK"])]
    assert found == [("n1/0", 1980), ("n1/0", 990), ("n1/1", 345)]
    with pytest.raises(InputError, match="wrong unit"):
        read(table, ["DCGM_FI_DEV_POWER_USAGE"])
    with pytest.raises(InputError, match="spreadsheet"):
        read(f"Time,{quoted(UTIL)}\n46143.4167,50\n")


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ({"status": "error", "errorType": "bad_data", "error": "too many points"}, "too many"),
        ({"data": {"resultType": "vector", "result": []}}, "matched nothing"),
        ({"data": {"resultType": "scalar", "result": [T0, "1"]}}, "one number"),
        (prometheus_reply(POINTS, None, gpu="0"), "--columns"),
        (prometheus_reply(POINTS, Hostname="n1"), "names no GPU"),
        (prometheus_reply(POINTS, "node_load1"), "none of the GPU fields"),
    ],
)
def test_a_reply_that_cannot_be_used_says_why(read, reply, cause):
    with pytest.raises(InputError, match=cause):
        read(json.dumps(reply))


def test_dcgmi_dmon_without_times(read):
    header = "#Entity   GPUTL   DVNAM                   SMOCC   TENSO\nID\n"
    rows = "GPU 0     90      NVIDIA H100 80GB HBM3   0.1     N/A\nGPU-I 3   N/A  x  0.1  0.2\n"
    found = read((header + rows) * 2 + "GPU 0     9")
    assert [(row["model"], row["util"], row["tensor_active"]) for row in found] == [
        ("NVIDIA H100 80GB HBM3", 0.9, None)
    ] * 2
    assert [w.split()[0] for w in read.warnings] == ["skipped", "no", "rows"]


XID = "NVRM: Xid (PCI:0000:9B:00): 79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus."


@pytest.mark.parametrize(
    ("line", "host", "time_us"),
    [
        (f"[ 7613.977841] {XID}", "sender", 5),
        (f"3,1534,7613977841,-;{XID.replace('PCI:', '')}", "sender", 5),
        (f"[Thu May 28 20:26:40 2026] {XID}", "sender", T0 * 10**6),
        (f"2026-05-28T22:26:40,000001+02:00 {XID}", "sender", T0 * 10**6 + 1),
        (f"2026-05-28T20:26:40+0000 n1.example kernel: {XID}", "n1.example", T0 * 10**6),
        (f"May 28 20:26:40 n1 kernel: [ 7613.977841] {XID}", "n1", 5),
        (f"May 28 20:26:40 kernel: {XID}", "sender", 5),
        (f"5月 28 20:26:40 n1 kernel: {XID}", "n1", 5),
        (XID.replace("00):", "00 GPU-I:05):"), "sender", 5),
        (f"n1: [ 7613.977841] {XID}", "n1", 5),
        (
            json.dumps({"MESSAGE": XID, "_HOSTNAME": "n1", "__REALTIME_TIMESTAMP": f"{T0}000000"}),
            "n1",
            T0 * 10**6,
        ),
    ],
)
def test_an_xid_line_behind_any_prefix(line, host, time_us):
    (row,) = xid_rows(line, host="sender", time_us=5, times=TimeReader())
    assert (row["host"], row["time"]) == (host, time_us)
    assert (row["pci"], row["code"], row["pid"]) == ("0000:9b:00", 79, None)


def test_a_cut_short_xid_line_gives_no_wrong_code():
    with pytest.raises(InputError, match="no PCI address or code"):
        xid_rows("NVRM: Xid (PCI:0000:9b:00): 11", host=None, time_us=None, times=TimeReader())
