"""What the SDK does to its process: a dead endpoint, signals, fork and other providers."""

import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from live import free_ports

pytestmark = pytest.mark.system

HEAD = """
import ctypes, os, signal, sys, time
import flopledger_sdk

def train(run):
    for step in range(3):
        with run.step(step):
            pass
    print("trained", flush=True)
"""


@contextmanager
def script(folder, text, **settings):
    """Running, and past its three steps."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("OTEL_", "FLOPLEDGER_"))}
    command = [sys.executable, "-c", HEAD + textwrap.dedent(text)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, env=kept | settings, **pipes) as process:
        try:
            assert process.stdout.readline() == "trained\n", process.communicate()
            yield process
        finally:
            process.kill()


def records(folder):
    files = folder.glob("flopledger-runs/*/*.jsonl")
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def steps(found):
    return [step for record in found for step in record.get("rows", {}).get("step", ())]


@pytest.mark.parametrize("how", ["refuses", "never answers"])
def test_with_the_endpoint_dead_it_warns_once_and_exits_within_5_s(tmp_path, how, record_property):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        port = mute.getsockname()[1] if how == "never answers" else free_ports(1)[0]
        text = "with flopledger_sdk.Run('r') as run: time.sleep(1.2); train(run)"
        with script(tmp_path, text, FLOPLEDGER_ENDPOINT=f"http://127.0.0.1:{port}") as process:
            began_s = time.monotonic()
            _, errors = process.communicate(timeout=60)
            exit_s = time.monotonic() - began_s
    record_property("exit_s", exit_s)
    assert (process.returncode, exit_s < 5) == (0, True)
    (warning,) = errors.splitlines()
    assert warning.startswith(f"flopledger: cannot write to 127.0.0.1:{port}, and training goes on")


# A mutex locked twice: a wait in C that no signal interrupts, like a hung collective.
STUCK_IN_C = "list(map(ctypes.CDLL(None).pthread_mutex_lock, [ctypes.c_buffer(64)] * 2))"


@pytest.mark.parametrize("waiting", ["time.sleep(60)", STUCK_IN_C], ids=["in Python", "in C"])
def test_sigterm_flushes_and_still_kills(tmp_path, waiting):
    with script(tmp_path, f"with flopledger_sdk.Run('r') as run: train(run); {waiting}") as process:
        time.sleep(0.1)
        process.terminate()
        assert process.wait(30) == -signal.SIGTERM
    found = records(tmp_path)
    assert (steps(found), found[-1]["state"], found[-1]["reason"]) == (
        [0, 1, 2],
        "CANCELLED",
        "SIGTERM",
    )


@pytest.mark.parametrize(
    "order",
    [
        "signal.signal(signal.SIGTERM, lambda *_: os._exit(7)); run = flopledger_sdk.Run('r')",
        # As Lightning does: its handler calls the one that it found, and then carries on.
        "run = flopledger_sdk.Run('r'); found = signal.getsignal(signal.SIGTERM); "
        "signal.signal(signal.SIGTERM, lambda *given: (found(*given), os._exit(7)))",
        "run = flopledger_sdk.Run('r'); signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))",
    ],
    ids=["set before", "chained after", "set after"],
)
def test_the_trainers_sigterm_handler_decides(tmp_path, order):
    with script(tmp_path, f"{order}; train(run); time.sleep(60)") as process:
        process.terminate()
        assert process.wait(30) == 7
    assert steps(records(tmp_path)) == [0, 1, 2]


def test_a_forked_child_neither_reports_nor_takes_its_parent_with_it(tmp_path):
    text = """
    with flopledger_sdk.Run('r') as run:
        train(run)
        for ending in (sys.exit, lambda: os.kill(os.getpid(), signal.SIGTERM)):
            if not os.fork():
                with run.step(99):
                    pass
                ending()
            print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
        with run.step(3):
            pass
    """
    with script(tmp_path, text, PYTHONWARNINGS="ignore") as process:
        assert (process.stdout.read(), process.stderr.read(), process.wait()) == ("0\n-15\n", "", 0)
    found = records(tmp_path)
    assert (steps(found), [r["state"] for r in found if "state" in r]) == (
        [0, 1, 2, 3],
        ["COMPLETED"],
    )


def test_a_child_that_is_ended_as_it_starts_does_not_take_its_parent_with_it(tmp_path):
    # As a pool ends a worker that has not been scheduled yet.
    text = """
    with flopledger_sdk.Run('r') as run:
        train(run)
        for _ in range(20):
            if not (child := os.fork()):
                time.sleep(1)
                os._exit(0)
            os.kill(child, signal.SIGTERM)
            os.wait()
    """
    with script(tmp_path, text, PYTHONWARNINGS="ignore") as process:
        assert process.wait(60) == 0
    assert (records(tmp_path)[-1]["state"], records(tmp_path)[-1]["reason"]) == ("COMPLETED", "")


def test_a_handler_that_exits_with_143_is_no_failure(tmp_path):
    text = """
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    with flopledger_sdk.Run('r') as run: train(run); time.sleep(60)
    """
    with script(tmp_path, text) as process:
        process.terminate()
        assert process.wait(30) == 143
    assert records(tmp_path)[-1]["state"] == "CANCELLED"


def test_a_run_that_is_never_closed_ends_with_the_process(tmp_path):
    with script(tmp_path, "train(flopledger_sdk.Run('r')); 1 / 0") as process:
        assert process.wait(30) == 1
    assert records(tmp_path)[-1]["reason"] == "ZeroDivisionError: division by zero"


def test_it_obeys_otel_variables_and_leaves_the_applications_providers_alone(tmp_path):
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            requests.append((self.path, self.headers, ExportLogsServiceRequest.FromString(body)))
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

    text = """
    from opentelemetry import logs, metrics, trace
    getters = logs.get_logger_provider, metrics.get_meter_provider, trace.get_tracer_provider
    before = [get() for get in getters]
    with flopledger_sdk.Run('r') as run:
        train(run)
    assert [get() for get in getters] == before
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.server_port}/base",
            "OTEL_EXPORTER_OTLP_HEADERS": "x-tenant=ml",
            "OTEL_SERVICE_NAME": "pretraining",
            "FLOPLEDGER_WRITE_TOKEN": "for-our-own-service",
        }
        try:
            with script(tmp_path, text, **settings) as process:
                assert (process.stderr.read(), process.wait()) == ("", 0)
        finally:
            server.shutdown()
    path, headers, request = requests[-1]
    assert (path, headers["x-tenant"], headers["authorization"]) == ("/base/v1/logs", "ml", None)
    assert '"pretraining"' in str(request.resource_logs[0].resource)
    assert not (tmp_path / "flopledger-runs").exists()
