"""A sender drops a request on any answer but a few, so each answer is checked against OTLP."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from types import SimpleNamespace

import grpc
import pytest
import urllib3
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceResponse,
)
from prometheus_client import CollectorRegistry
from starlette.applications import Starlette

from flopledger.app import reporting
from flopledger.app.service import ports
from flopledger.ingest.otlp import http
from flopledger.ingest.otlp.committer import Committer
from flopledger.ingest.otlp.grpc import grpc_server
from flopledger.ingest.otlp.receiver import Receiver

from live import events_request, metrics_request, point
from support import T0, event

LOOPBACK = SimpleNamespace(listen="127.0.0.1", otlp_grpc_port=0, tls_cert=None, tls_key=None)
START = events_request([event("start", 0, job="caf?"), event("start", 0)]).SerializeToString()


@pytest.fixture
def port():
    with ExitStack() as parts:
        store = parts.enter_context(reporting.temporary_store())
        committer = parts.enter_context(closing(Committer(store)))
        receiver = Receiver(committer, CollectorRegistry(), token=None, trainers=(), zone=None)
        parts.callback(receiver.close)
        handlers = dict.fromkeys((404, 405), http.no_such_route)
        app = Starlette(routes=http.otlp_routes(receiver), exception_handlers=handlers)
        listening = parts.enter_context(ExitStack())

        def start():
            return listening.enter_context(ports.http_port(app, LOOPBACK, 0, "otlp"))

        yield SimpleNamespace(store=store, receiver=receiver, start=start, stop=listening.close)


def post(number, path, body, method="POST"):
    headers = {"Content-Type": http.PROTOBUF}
    url = f"http://127.0.0.1:{number}{path}"
    return urllib3.request(method, url, body=body, headers=headers, retries=False, timeout=60)


def test_a_byte_that_is_not_utf_8_costs_no_record(port):
    assert post(port.start(), "/v1/logs", START.replace(b"caf?", b"caf\xe9")).status == 200
    with (
        ports.grpc_port(grpc_server(port.receiver), LOOPBACK) as number,
        grpc.insecure_channel(f"127.0.0.1:{number}", [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        export = channel.unary_unary(f"/{port.receiver.signals[1].service}/Export")
        assert export(START.replace(b"caf?", b"\xe9tag"), timeout=60) == b""
    jobs = port.store.frame("SELECT DISTINCT job FROM job_events")["job"]
    assert set(jobs) == {"j", "caf\ufffd", "\ufffdtag"}
    assert post(port.start(), "/v1/logs", START[:-1]).status == 400


def test_a_delta_is_not_taken_for_a_reading(port):
    sums = []
    for temporality, joules in ((1, 5), (2, 9000)):
        gauge = point(
            "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", T0 + temporality, joules, UUID="GPU-a"
        )
        summed = gauge.pop("gauge") | {"aggregationTemporality": temporality, "isMonotonic": True}
        sums.append(gauge | {"sum": summed})
    reply = post(port.start(), "/v1/metrics", metrics_request(sums).SerializeToString())
    partial = ExportMetricsServiceResponse.FromString(reply.data).partial_success
    assert (partial.rejected_data_points, "cumulative" in partial.error_message) == (1, True)
    stored = port.store.frame("SELECT toUnixTimestamp64Second(time) FROM gpu_samples")
    assert stored.item() == T0 + 2


def test_a_wrong_path_or_method_is_explained_in_a_status(port):
    number = port.start()
    for method, path, status in (("POST", "/", 404), ("PUT", "/v1/logs", 405)):
        reply = post(number, path, b"", method)
        assert (reply.status, reply.headers["Content-Type"]) == (status, http.PROTOBUF)
        assert "/v1/metrics" in Status.FromString(reply.data).message


@pytest.mark.parametrize("where", ["http._until_done", "logs.add_events"])
def test_a_request_that_found_no_memory_is_to_be_retried(port, monkeypatch, where):
    def no_memory(*_):
        raise MemoryError

    monkeypatch.setattr(f"flopledger.ingest.otlp.{where}", no_memory)
    assert post(port.start(), "/v1/logs", START).status == 503


def test_a_request_that_outlasts_the_stop_is_to_be_retried(port, monkeypatch):
    is_writing, may_finish = threading.Event(), threading.Event()
    monkeypatch.setattr(ports, "_DRAIN_S", 0.1)
    monkeypatch.setattr(
        port.store, "write_facts", lambda *_: (is_writing.set(), may_finish.wait(60))
    )
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(post, port.start(), "/v1/logs", START)
        assert is_writing.wait(60)
        port.stop()
        may_finish.set()
        assert reply.result().status == 503
