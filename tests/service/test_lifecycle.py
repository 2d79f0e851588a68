"""Starting, stopping, overload and TLS."""

import json
import os
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import grpc
import pytest
import urllib3
from opentelemetry.proto.collector.logs.v1.logs_service_pb2_grpc import LogsServiceStub
from prometheus_client.parser import text_string_to_metric_families

from flopledger.ingest.otlp.receiver import MAX_BODY_BYTES, MAX_HELD_BYTES

from live import FLOPLEDGER, Service, events_request, line_records, logs_request, wait_for
from samples import megatron
from support import T0, event, only_job, run, steps, write

pytestmark = [pytest.mark.embedded, pytest.mark.system]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--listen", "0.0.0.0"], "needs both"),
        (["--listen", "0.0.0.0", "--write-token", "hush"], "needs both"),
        (["--write-token", "hush", "--read-token", "hush"], "must differ"),
        (["--tls-cert", __file__], "--tls-key"),
        (["--worker", "2/2"], "--worker"),
    ],
)
def test_unsafe_or_wrong_settings_stop_it_before_it_starts(store, flags, cause):
    result = run("serve", "--store", store, *flags)
    assert (result.exit_code > 0, cause in result.stderr, "hush" in result.stderr) == (
        True,
        True,
        False,
    )
    assert not store.exists()


def test_a_port_in_use_is_named(store, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setenv("FLOPLEDGER_DASHBOARD_PORT", str(taken.getsockname()[1]))
        ports = (
            "[serve]\nsql_port = 0\notlp_http_port = 0\notlp_grpc_port = 0\ndashboard_port = 0\n"
        )
        command = [
            *FLOPLEDGER,
            "serve",
            "--store",
            store,
            "--config",
            write(tmp_path / "c.toml", ports),
        ]
        done = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert (done.returncode, "(--dashboard-port)" in done.stderr, "Traceback" in done.stderr) == (
        1,
        True,
        False,
    )


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_what_was_acknowledged_survives_a_stop_under_load(store, how):
    acknowledged = []

    def keep_sending(sender):
        for n in range(200):
            request = events_request(
                [
                    event("start", 0, job=f"{sender}-{n}", gpus=1),
                    event("end", 5, job=f"{sender}-{n}"),
                ]
            )
            try:
                status = service.post("/v1/logs", request.SerializeToString()).status
            except urllib3.exceptions.HTTPError:
                return
            assert status in (200, 503)
            acknowledged.extend([f"{sender}-{n}"] * (status == 200))

    with Service(store) as service, ThreadPoolExecutor(4) as pool:
        senders = [pool.submit(keep_sending, sender) for sender in range(4)]
        wait_for(lambda: len(acknowledged) > 20, "some load")
        assert service.stop(how) == (0 if how == signal.SIGTERM else -how)
        for sender in senders:
            sender.result()
        if how == signal.SIGTERM:
            stored = run("sql", "SELECT job_id FROM jobs", "--store", store).stdout.split()
        else:
            stored = [row["job_id"] for row in service.start().rows("SELECT job_id FROM jobs")]
    assert set(acknowledged) <= set(stored)


def test_the_analysis_comes_back_when_its_process_is_killed(store):
    def analysis_pid():
        tasks = Path(f"/proc/{service.process.pid}/task").iterdir()
        (pid,) = (int(pid) for task in tasks for pid in (task / "children").read_text().split())
        return pid

    with Service(store) as service:
        service.catch_up()
        os.kill(first := analysis_pid(), signal.SIGKILL)
        wait_for(lambda: "ended with status -9" in service.log(), "the notice")
        service.send(events_request(steps(1, 2, 0)))
        service.catch_up()
        assert service.rows("SELECT steps FROM jobs") == [{"steps": 2}]
        assert b"failures_total 1.0" in service.get(f"{service.otlp_url}/metrics").data
        second = analysis_pid()
        assert second != first
        service.stop(signal.SIGKILL)
    status = Path(f"/proc/{second}/status")
    wait_for(lambda: not status.exists() or "zombie" in status.read_text(), "it to end too")


def test_a_running_job_on_its_own_clock_then_overload(store):
    with Service(store, "--analysis-interval-s", "0.2", "--gpu", "H100") as service:
        log = megatron(from_s=round(time.time()) - T0 - 900)
        service.send(logs_request(line_records('/logs/a"b.out', log.lines), "n1"))

        def gauges():
            page = service.get(f"{service.otlp_url}/metrics").data.decode()
            samples = (s for family in text_string_to_metric_families(page) for s in family.samples)
            return {s.name: s.value for s in samples if s.labels.get("job_id") == 'a"b'}

        found = wait_for(gauges, "the loop to analyse it unasked")
        assert found["flopledger_job_mfu_ratio"] == pytest.approx(0.341, abs=0.001)
        # Old lines that have only just come are a backlog, and the time since is no stall yet.
        assert found["flopledger_job_goodput_ratio"] == pytest.approx(0.625)
        assert service.get(f"{service.otlp_url}/v1/stalled").json()["jobs"] == []
        sources = json.loads(run("doctor", "--json", "--job", 'a"b', "--store", store).stdout)[
            "sources"
        ]
        assert {s["name"]: s["status"] for s in sources if s["status"] != "missing"} == {
            "trainer logs": "arriving"
        }
        assert "flopledger env" in run("doctor", "--store", store).stdout

        request = events_request(steps(1, 2, 0))
        with ExitStack() as slow_senders:
            for _ in range(MAX_HELD_BYTES // MAX_BODY_BYTES):
                address = "127.0.0.1", service.ports["otlp-http"]
                held = slow_senders.enter_context(socket.create_connection(address))
                head = b"POST /v1/logs HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n"
                held.sendall(head % MAX_BODY_BYTES + bytes(MAX_BODY_BYTES - 1))

            # A probe that was taken would hold its bytes, and crowd out a sender's last ones.
            probe = "/v1/logs", b"\n\0" * 8
            wait_for(lambda: service.post(*probe, "text/plain").status != 415, "overload", 20)
            refused = service.post(*probe)
            assert (refused.status, "retry-after" in refused.headers) == (429, True)
            with (
                grpc.insecure_channel(service.grpc_address) as channel,
                pytest.raises(grpc.RpcError) as error,
            ):
                LogsServiceStub(channel).Export(request, timeout=30)
            assert error.value.code() == grpc.StatusCode.UNAVAILABLE
        wait_for(lambda: service.post("/v1/logs", b"\n\0" * 8).status == 200, "recovery")


def test_tls_on_every_port(store, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    subject = "-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"
    command = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-keyout",
        key,
        "-out",
        cert,
    ]
    subprocess.run([*command, *subject], check=True, capture_output=True)
    with Service(store, "--tls-cert", cert, "--tls-key", key, ca_file=cert) as service:
        with grpc.secure_channel(
            service.grpc_address, grpc.ssl_channel_credentials(cert.read_bytes())
        ) as channel:
            LogsServiceStub(channel).Export(events_request(steps(1, 2, 0)), timeout=30)
        service.catch_up()
        assert only_job("--store", store)["steps"] == 2
        assert service.get(service.dashboard_url).status == 200
        with pytest.raises(urllib3.exceptions.HTTPError):
            service.http.request("GET", f"{service.otlp_url.replace('https', 'http')}/healthz")
