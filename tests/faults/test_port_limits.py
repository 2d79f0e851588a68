"""Past a port's limit comes a refusal that names it, within bounds, and the service goes on."""

import gzip
import resource

import grpc
import pytest

from flopledger.ingest.otlp import limits
from flopledger.ingest.otlp.receiver import MAX_BODY_BYTES
from flopledger.ingest.source import zstd
from flopledger.sql.http_requests import MAX_REQUEST_BYTES
from flopledger.sql.limits import Limits

from live import Service, events_request, metrics_request, point
from memory import peak_kib
from support import T0, worked_example

pytestmark = [pytest.mark.embedded, pytest.mark.system]

MAX_CPU_S, MAX_MEMORY_KIB = 60, 2**20
JSON = {"content_type": "application/json"}


def field(number, data):
    size, head = len(data), bytes([number << 3 | 2])
    while size >= 0x80:
        size, head = size >> 7, head + bytes([size & 0x7F | 0x80])
    return head + bytes([size]) + data


def inside(numbers, data):
    for number in reversed(numbers):
        data = field(number, data)
    return data


def gauge(points):
    return inside((1, 2, 2), field(1, b"DCGM_FI_DEV_GPU_UTIL") + field(5, points))


def past_each_limit():
    """Each request's path, body and headers, and its answer's status and cause."""
    big, empty = "over 64 MiB", MAX_BODY_BYTES // 2 - 99
    yield "logs", bytes(MAX_BODY_BYTES + 1), {}, 413, big
    for encoding, pack in (("gzip", gzip.compress), ("zstd", zstd.compress)):
        packed = {"content_encoding": encoding}
        yield "logs", pack(bytes(2**24)) * 200, packed, 413, big
        yield "logs", pack(b"") * 10**6, packed, 413, f"over 256 {encoding} members"
    deep = inside((5, 1) * 500, b"")
    labelled = field(1, b"gpu") + field(2, deep)
    nested = "nested more than 100 deep"
    yield "logs", inside((1, 2, 2, 5), deep), {}, 400, nested
    yield "metrics", gauge(inside((1, 7), labelled)), {}, 400, nested
    yield "traces", inside((1, 2, 2, 9), labelled), {}, 400, nested
    for depth in (60, 200, 10**5):
        value = '{"arrayValue":{"values":[' * depth + "]}}" * depth
        body = f'{{"resourceLogs":[{{"scopeLogs":[{{"logRecords":[{{"body":{value}}}]}}]}}]}}'
        yield "logs", body.encode(), JSON, 400, nested
    yield "logs", b'{"resourceLogs":[' + b"{}," * 2**24 + b"{}]}", JSON, 413, "JSON objects"
    records = "over 1,000,000 records"
    yield "logs", inside((1, 2), b"\x12\0" * empty), {}, 413, records
    yield "traces", b"\n\0" * empty, {}, 413, records
    yield "metrics", gauge(b"\n\0" * empty), {}, 413, records
    labels = (field(1, b"gpu") + inside((2, 1), b"%d" % n) for n in range(limits.MAX_SERIES + 1))
    series = gauge(b"".join(inside((1, 7), label) for label in labels))
    yield "metrics", series, {}, 413, "over 250,000 series"
    days = [point("DCGM_FI_DEV_GPU_UTIL", T0 - n * 86_400, 9.0, gpu="0") for n in range(3000)]
    yield "metrics", metrics_request(days).SerializeToString(), {}, 413, "400 different days"


def test_every_port_refuses_what_is_past_a_limit(store):
    with Service(store, "--roles", "receiver,analysis,sql") as service:
        pid = service.process.pid
        resource.prlimit(pid, resource.RLIMIT_CPU, (MAX_CPU_S, MAX_CPU_S))
        for path, body, headers, status, cause in past_each_limit():
            reply = service.post(f"/v1/{path}", body, **headers)
            assert (reply.status, cause.encode() in reply.data) == (status, True), reply.data

        with grpc.insecure_channel(
            service.grpc_address, [("grpc.enable_http_proxy", 0)]
        ) as channel:
            export = channel.unary_unary(
                "/opentelemetry.proto.collector.logs.v1.LogsService/Export"
            )
            for body, packing in (
                (bytes(MAX_BODY_BYTES + 1), None),
                (bytes(4 * MAX_BODY_BYTES), grpc.Compression.Gzip),
                (b"\n\0" * (limits.MAX_RECORDS + 1), None),
            ):
                with pytest.raises(grpc.RpcError) as refusal:
                    export(body, timeout=60, compression=packing)
                assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED

        assert peak_kib(pid) < MAX_MEMORY_KIB

        for query, headers, cause in (
            (b" " * (MAX_REQUEST_BYTES + 1), {}, "over 1,048,576 bytes"),
            (gzip.compress(b" " * 2**25), {"Content-Encoding": "gzip"}, "over 1,048,576 bytes"),
            (b"SELECT " + b"(" * 10**5, {}, "Maximum parse depth (1000)"),
            (b"SELECT range(toUInt64(4e8))", {}, "memory limit exceeded"),
            (b"SELECT 1 FROM system.numbers", {}, "Limit for result exceeded"),
        ):
            reply = service.http.request("POST", service.sql_url, body=query, headers=headers)
            assert (reply.status >= 400, cause.encode() in reply.data) == (True, True), reply.data

        service.send(events_request(worked_example()))
        assert service.rows("SELECT job_id FROM jobs") == [{"job_id": "j"}]
        assert peak_kib(pid) < MAX_MEMORY_KIB + Limits().memory_mb * 2**10
    assert "Traceback" not in service.log()
