"""What the real collector sends, on the shipped configurations."""

import gzip
import json
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from flopledger.ingest.collector.trim_traces import trim

from collector_node import CONFIGS, Node, append, http_server, otelcol
from daemons import free_ports, wait_for

pytestmark = pytest.mark.system


@dataclass
class Sink:
    url: str = ""
    status: int = 200
    refused: int = 0
    records: list = field(default_factory=list)

    def answer(self, request):
        body = gzip.decompress(request.rfile.read(int(request.headers["Content-Length"])))
        status = self.status
        if request.path == "/v1/logs" and status != 200:
            self.refused += 1
        elif request.path == "/v1/logs":
            for group in ExportLogsServiceRequest.FromString(body).resource_logs:
                self.records += [
                    {"body": record.body.string_value, "time_ns": record.time_unix_nano}
                    | {
                        pair.key: getattr(pair.value, pair.value.WhichOneof("value"))
                        for pair in (*group.resource.attributes, *record.attributes)
                    }
                    for scope in group.scope_logs
                    for record in scope.log_records
                ]
        return status, "application/x-protobuf", b""

    def of(self, kind):
        return [record for record in self.records if record["flopledger.format"] == kind]

    def wait(self, kind, count):
        wait_for(f"{count} {kind} records", lambda: len(self.of(kind)) >= count, 60)
        return self.of(kind)


@pytest.fixture
def sink():
    sink = Sink()
    with http_server(sink.answer) as address:
        sink.url = f"http://{address}"
        yield sink


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path, "gpu-1")


def compact(record):
    return json.dumps(record, separators=(",", ":"))


def header(time_s, pid=1):
    return {"header": {"rank": 0}, "metadata": {"dump_timestamp_us": time_s * 10**6, "pid": pid}}


def operation(time_s, pid=1):
    return compact(header(time_s, pid) | {"coll_perf": {"coll_sn": time_s}})


def batch(time_s, size):
    """As from format v4.3."""
    lines = [header(time_s) | {"dump_stats": {}}]
    lines += [{"coll_perf": {"coll_sn": n}} for n in range(size)]
    return "\n".join(map(compact, lines))


def bodies(records):
    return sorted(record["body"] for record in records)


@pytest.mark.parametrize("name", sorted(path.name for path in CONFIGS.glob("*.yaml")))
def test_every_configuration_is_valid_and_needs_the_name_of_its_node(name):
    configs = [f"--config={CONFIGS / one}" for one in ("node.yaml", name)]
    checked = otelcol("validate", *configs, env={"FLOPLEDGER_NODE": "gpu-1"})
    assert checked.returncode == 0, checked.stderr
    nameless = otelcol("validate", *configs, env={})
    assert nameless.returncode != 0
    assert "host.name" in nameless.stderr


def test_only_this_hosts_files_are_sent_and_only_whole_records(node, sink):
    for pid, host in enumerate(("gpu-1", "gpu-1.example.org", "gpu-10", "big-gpu-1")):
        append(node.files / "nccl-inspector-77" / f"{host}-pid{pid}.log", operation(1, pid) + "\n")
    batches = [batch(2, 1500), batch(3, 2)]
    append(node.files / "a" / "b" / "gpu-1-pid9.log", "\n".join(batches) + "\n")
    torn = node.files / "gpu-1-pid8.log"
    append(torn, operation(4, 8)[:30])
    banner = "".join(f"  argument_{n} .... 1 \n" for n in range(1000))
    for name in ("slurm-77.gpu-1.out", "slurm-78.gpu-1.out", "slurm-79.gpu-10.out"):
        append(node.files / name, f"{banner}\n {name}")

    with node.collector(sink.url, tz="Asia/Tokyo", node="as-scheduled", hostname="gpu-1"):
        sink.wait("trainer", 2000)
        time.sleep(6)  # One more poll, at which a flush would tear the lines.
        append(torn, operation(4, 8)[30:] + "\n")
        append(node.files / "slurm-77.gpu-1.out", " ends \n")
        sink.wait("trainer", 2001)
        sink.wait("nccl_inspector", 5)

    expected = [operation(1, 0), operation(1, 1), operation(4, 8), *batches]
    assert bodies(sink.of("nccl_inspector")) == sorted(expected)
    lines = {
        (record["log.file.path"], record["log.file.record_number"]): record["body"]
        for record in sink.of("trainer")
    }
    first, second = (str(node.files / f"slurm-{job}.gpu-1.out") for job in (77, 78))
    assert {path for path, _ in lines} == {first, second}
    assert lines[first, 1] == lines[second, 1] == "  argument_0 .... 1 "
    assert lines[first, 1002] == " slurm-77.gpu-1.out ends "
    assert {record["flopledger.tz"] for record in sink.of("trainer")} == {"Asia/Tokyo"}
    assert {record["host.name"] for record in sink.records} == {"as-scheduled"}
    assert not any("flopledger.sample_period_s" in record for record in sink.records)


def test_sampling_keeps_whole_windows_aligned_to_the_epoch(node, sink):
    times_s = range(1_780_000_017, 1_780_000_317)
    append(node.files / "gpu-1-pid1.log", "".join(operation(t) + "\n" for t in times_s))
    append(node.files / "gpu-1-pid2.log", "".join(batch(t, 2) + "\n" for t in times_s))
    kept_s = [t for t in times_s if t % 100 < 20]
    with node.collector(sink.url, sample_window_s=20, sample_period_s=100):
        records = sink.wait("nccl_inspector", 2 * len(kept_s))
    assert bodies(records) == sorted([*map(operation, kept_s), *(batch(t, 2) for t in kept_s)])
    marks = {(r["flopledger.sample_window_s"], r["flopledger.sample_period_s"]) for r in records}
    assert marks == {(20, 100)}


def test_kernel_lines_carry_their_own_time(node, sink):
    then = (datetime.now(UTC) - timedelta(days=40)).replace(microsecond=0)
    local = then.astimezone(ZoneInfo("Asia/Tokyo"))
    stamps = (
        local.isoformat(timespec="microseconds"),
        f"{then:%Y-%m-%dT%H:%M:%SZ}",
        f"{local:%Y-%m-%dT%H:%M:%S.%f%z}",
        f"{local:%b} {local.day:2} {local:%H:%M:%S}",
    )
    xid = "gpu-1 kernel: [ 7613.977841] NVRM: Xid (PCI:0000:03:00): 79, pid=1"
    append(node.kernel_log, f"{stamps[0]} gpu-1 sshd[7]: a user typed kernel: NVRM: Xid\n")
    append(node.kernel_log, "".join(f"{stamp} {xid}\n" for stamp in stamps))
    append(node.kernel_log, f"11月 16 04:38:20 {xid}\n")
    with node.collector(sink.url, tz="Asia/Tokyo"):
        records = sink.wait("kernel_log", 5)
    assert all(record["body"].endswith(xid) for record in records)
    # A time that cannot be read is left out, never replaced by the time of reading.
    assert sorted(r["time_ns"] for r in records) == [0] + [int(then.timestamp()) * 10**9] * 4


def test_a_killed_collector_sends_what_it_had_queued_and_reads_nothing_twice(node, sink):
    trace = node.files / "gpu-1-pid1.log"
    append(trace, "".join(operation(t) + "\n" for t in range(50)))
    sink.status = 503
    with node.collector(sink.url) as process:
        wait_for("retries", lambda: sink.refused >= 3)
        process.kill()
    append(trace, operation(50) + "\n")
    sink.status = 200
    with node.collector(sink.url):
        sink.wait("nccl_inspector", 51)
    assert bodies(sink.records) == sorted(map(operation, range(51)))


def test_trimming_disturbs_neither_the_writer_nor_the_collector(node, sink):
    followed, missed = node.files / "gpu-1-pid1.log", node.files / "gpu-1-pid2.log"
    node.files.mkdir()
    # The Inspector does not open its file for appending.
    with followed.open("w", buffering=1) as writer:
        writer.writelines(operation(t) + "\n" for t in range(5000))
        with node.collector(sink.url):
            sink.wait("nccl_inspector", 5000)
        append(missed, "".join(operation(t, 2) + "\n" for t in range(30_000)))
        assert trim(node.files, "gpu-1", 64 * 1024, keep_s=3600) == []
        assert sum(path.stat().st_blocks * 512 for path in (followed, missed)) < 128 * 1024
        left = {line for line in missed.read_text().splitlines() if "\0" not in line}
        writer.write(operation(5000) + "\n")
        with node.collector(sink.url):
            sink.wait("nccl_inspector", 5001 + len(left))
    assert bodies(sink.records) == sorted([*map(operation, range(5001)), *left])


def test_on_a_local_disk_every_file_is_sent_and_the_health_check_can_fail(node, sink):
    append(node.files / "train-7" / "worker-0-pid1.log", operation(1) + "\n")
    append(node.files / "train-7" / "worker-0.log", "a line\n")
    address = f"127.0.0.1:{free_ports(1)[0]}"
    check = ["validate", f"--config=http://{address}/", f"--config={CONFIGS / 'node.yaml'}"]
    env = {"FLOPLEDGER_NODE": "gpu-1"}
    with node.collector(sink.url, "local-disk.yaml", "health.yaml", health_address=address):
        sink.wait("nccl_inspector", 1)
        sink.wait("trainer", 1)
        assert otelcol(*check, env=env).returncode == 0
    assert otelcol(*check, env=env).returncode != 0
    assert bodies(sink.of("trainer")) == ["a line"]
