"""The real collector, on the shipped configuration, feeding a real `serve`."""

import gzip
import json
import os
import signal
import sys
import time
from contextlib import ExitStack

import pytest

from flopledger.simulator import live_node

from collector_node import Exporter, Node, append
from daemons import daemon, free_ports, wait_for
from live import Service
from support import DATA, needs_data, report, run

pytestmark = pytest.mark.system
OUTAGE_S = 60
TOKEN = "the-write-token-of-this-test"
MEANS = ("util", "tensor_active", "power_w", "sm_clock_mhz")
VIEWS = (
    "SELECT * EXCEPT is_live FROM jobs ORDER BY job_id",
    "SELECT * FROM attempts ORDER BY job_id, attempt",
    "SELECT * FROM ledger ORDER BY job_id, attempt, entry",
    "SELECT * FROM steps ORDER BY job_id, attempt, step",
    "SELECT * FROM findings ORDER BY job_id, kind, summary",
)


@pytest.fixture
def service(tmp_path):
    flags = "--roles=receiver,analysis,sql", "--analysis-interval-s=5"
    with Service(tmp_path / "store", *flags, write_token=TOKEN, read_token="to-read") as service:
        yield service


def settle(read, expected):
    """Waits for `read()` to equal `expected`, and shows the difference if it never does."""
    deadline_s = time.monotonic() + 90
    while (found := read()) != expected and time.monotonic() < deadline_s:
        time.sleep(1)
    assert found == expected


def rows_in(store, query):
    result = run("sql", "--store", store, "--format", "JSONEachRow", query)
    assert result.exit_code == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def readings(gpus):
    return {
        gpu["uuid"]: [gpu["model"], *(gpu[name] and round(gpu[name], 3) for name in MEANS)]
        for gpu in gpus
    }


@needs_data
def test_the_views_equal_the_report_though_the_service_is_away_for_a_minute(tmp_path, service):
    page = DATA / "gpu" / "exporter_h100x8_excerpt.prom"
    node = Node(tmp_path / "node", "stone", Exporter(page.read_bytes()))
    log = DATA / "training" / "megatron" / "llama1b_56gpu_resumed_2340717.out.gz"
    sources = {node.files / "training" / "slurm-2340717.stone.out": log} | {
        node.files / "traces" / "nccl-inspector-3297" / path.stem: path
        for path in (DATA / "nccl" / "inspector" / "allreduce_4rank").iterdir()
    }
    contents = {path: gzip.decompress(source.read_bytes()) for path, source in sources.items()}

    def write(first_percent, last_percent, seconds):
        """In pieces that end in the middle of lines."""
        for n in range(first_percent, last_percent):
            for path, data in contents.items():
                append(path, data[len(data) * n // 100 : len(data) * (n + 1) // 100])
            time.sleep(seconds / (last_percent - first_percent))

    def steps():
        return len(service.rows("SELECT step FROM steps"))

    with node.collector(service.otlp_url, write_token=TOKEN, scrape_interval="5s"):
        write(0, 30, 3)
        steps_before = wait_for("the first steps", steps)
        write(30, 40, 1.5)
        service.stop(signal.SIGKILL)
        scrapes_before = node.exporter.scrapes
        write(40, 80, OUTAGE_S)
        assert node.exporter.scrapes > scrapes_before
        service.start()
        write(80, 100, 2)
        node.exporter.page = None

        imported = tmp_path / "imported"
        assert run("import", "--store", imported, node.files).exit_code == 0
        from_files = {query: rows_in(imported, query) for query in VIEWS}
        assert 0 < steps_before < len(from_files[VIEWS[3]])
        settle(lambda: {query: service.rows(query) for query in VIEWS}, from_files)
        per_gpu = "SELECT DISTINCT count() AS samples FROM gpu_metrics GROUP BY gpu"
        settle(lambda: service.rows(per_gpu), [{"samples": node.exporter.scrapes}])

    jobs = report(node.files)["jobs"]
    assert any(job["collectives"] for job in jobs)
    assert report("--store", service.store)["jobs"] == [j | {"is_live": True} for j in jobs]
    assert readings(service.rows("SELECT * FROM gpus")) == readings(report(page)["gpus"])


@needs_data
def test_real_exporter_pages_and_kernel_lines_read_as_their_files_do(tmp_path, service):
    names = ("a100_mig_4_slices", "a100_vgpu", "l4_driver580", "sentinel_excerpt", "t4_pod_labels")
    pages = {name.replace("_", "-"): DATA / "gpu" / f"exporter_{name}.prom" for name in names}
    kernel_log = DATA / "gpu" / "xid_storm_syslog.log.gz"
    with ExitStack() as running:
        for name, page in pages.items():
            # One capture has a title that its author added.
            served = page.read_bytes().removeprefix(b"4 Active Workloads")
            node = Node(tmp_path / name, name, Exporter(served))
            running.enter_context(node.collector(service.otlp_url, write_token=TOKEN))
        append(node.kernel_log, gzip.decompress(kernel_log.read_bytes()))
        for name, page in pages.items():
            query = f"SELECT * FROM gpus WHERE host = '{name}' AND samples > 0"
            settle(lambda q=query: readings(service.rows(q)), readings(report(page)["gpus"]))
        xids = [{"xids": gpu["xids"]} for gpu in report(kernel_log)["gpus"]]
        assert xids
        settle(lambda: service.rows("SELECT xids FROM gpus WHERE samples = 0"), xids)


def test_the_demo_node_shows_its_slow_rank(tmp_path, service):
    node = Node(tmp_path / "node", live_node.HOST)
    (port,) = free_ports(1)
    command = [sys.executable, "-m", live_node.__name__, node.files, f"--port={port}"]
    command.append(f"--endpoint={service.otlp_url}")
    with (
        daemon(command, tmp_path / "demo.log", os.environ | {"FLOPLEDGER_WRITE_TOKEN": TOKEN}),
        node.collector(service.otlp_url, write_token=TOKEN, dcgm_exporter=f"127.0.0.1:{port}"),
    ):
        blame = "SELECT kind, ranks, hosts FROM findings"
        slow = {"kind": "slow_rank", "ranks": [live_node.SLOW_RANK], "hosts": [live_node.HOST]}
        settle(lambda: service.rows(blame), [slow])
        figures = "SELECT gpus, mfu > 0 AS has_mfu, collectives > 0 AS has_traces FROM jobs"
        settle(lambda: service.rows(figures), [{"gpus": 8, "has_mfu": 1, "has_traces": 1}])
        settle(lambda: service.rows("SELECT count() AS gpus FROM gpus"), [{"gpus": 8}])
    assert service.rows("SELECT state FROM jobs") == [{"state": "CANCELLED"}]
