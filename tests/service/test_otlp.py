"""The rules of an OTLP server, against one real service."""

import gzip
import json

import grpc
import pytest
from google.protobuf import json_format
from google.rpc.status_pb2 import Status
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2, logs_service_pb2_grpc
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceResponse,
)
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from flopledger.ingest.otlp.receiver import MAX_BODY_BYTES

from live import Service, events_request, line_records, logs_request, metrics_request, point
from samples import TEXT_SAMPLES, inspector_line, megatron
from support import T0, event, only_job, per_gpu, run, steps, worked_example, write, write_events

pytestmark = pytest.mark.system

WRITE, READ = "write-secret", "read-secret"
UTIL = "DCGM_FI_DEV_GPU_UTIL"


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    store = tmp_path_factory.mktemp("otlp") / "store"
    with Service(store, "--price", "2", write_token=WRITE, read_token=READ) as started:
        yield started


def named(name, events):
    return [one | {"job": name} for one in events]


def job(service, name):
    service.catch_up()
    return only_job("--store", service.store, "--job", name)


def over_grpc(service, request, token=WRITE):
    with grpc.insecure_channel(service.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        stub = logs_service_pb2_grpc.LogsServiceStub(channel)
        metadata = [("authorization", f"Bearer {token}")]
        return stub.Export(
            request, metadata=metadata, compression=grpc.Compression.Gzip, timeout=60
        )


def test_every_encoding_and_any_order_give_the_files_ledger(service, tmp_path):
    events = named("mixed", worked_example())[::-1]
    parts = [events_request(events[n::4]) for n in range(4)]
    service.send(parts[0])
    assert (
        service.post(
            "/v1/logs", gzip.compress(parts[1].SerializeToString()), Content_Encoding="gzip"
        ).status
        == 200
    )
    document = json_format.MessageToDict(parts[2])
    document["resourceLogs"][0]["scopeLogs"][0]["logRecords"][0] |= {
        "traceId": "5B" * 16,
        "later": 1,
    }
    reply = service.post("/v1/logs", json.dumps(document), "application/json; charset=utf-8")
    assert (reply.status, reply.headers["content-type"], reply.json()) == (
        200,
        "application/json",
        {},
    )
    assert not over_grpc(service, parts[3]).HasField("partial_success")
    service.send(parts[0])
    from_file = only_job(write_events(tmp_path / "e.csv", events), "--price", "2")
    live = job(service, "mixed")
    assert live | {"inputs": None} == from_file | {"inputs": None, "is_live": True}


def test_late_data_corrects_a_result(service):
    service.send(
        events_request(
            named(
                "late",
                [event("start", 0, gpus=1), *steps(1, 5, 0), event("end", 50, state="FAILED")],
            )
        )
    )
    assert per_gpu(job(service, "late")) == {"lost_work": 50}
    service.send(events_request(named("late", [event("checkpoint", 30, step=3)])))
    assert per_gpu(job(service, "late")) == {"productive": 30, "lost_work": 20}


def test_spans_from_the_real_sdk_are_events(service):
    provider = TracerProvider(shutdown_on_exit=False)
    exporter = OTLPSpanExporter(
        f"{service.otlp_url}/v1/traces", headers={"Authorization": f"Bearer {WRITE}"}
    )
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    for n in range(3):
        facts = {"flopledger.job": "spans", "flopledger.step": n + 1, "flopledger.gpus": 2}
        span = provider.get_tracer("test").start_span(
            "step", attributes=facts, start_time=(T0 + 4 * n) * 10**9
        )
        span.end((T0 + 4 * n + 4) * 10**9)
    provider.shutdown()
    assert per_gpu(job(service, "spans")) == {"productive": 12}


def test_tailed_files_in_shuffled_pieces_equal_the_files(service, tmp_path):
    files = {
        write(tmp_path / "tailed.log", TEXT_SAMPLES["megatron"]),
        write(tmp_path / "n1-pid70.log", "".join(inspector_line(0, 60 + n) for n in range(9))),
    }
    records = [r for path in files for r in line_records(path, path.read_text().splitlines())]
    for start in (2, 0, 1, 0):
        service.send(logs_request(records[start::3], host="n1"))
    assert job(service, "tailed") == only_job(tmp_path, "--price", "2") | {"is_live": True}


def test_a_log_that_a_requeue_overwrote_keeps_both_attempts(service):
    first, second = megatron(1, 10, num_layers=3), megatron(8, 12, from_s=900, num_layers=3)
    for when, log in ((2, second), (1, first)):
        service.send(logs_request(line_records("/logs/requeued.out", log.lines, observed_s=when)))
    found = job(service, "requeued")
    assert (found["attempts"], found["steps"], found["repeated_steps"]) == (2, 15, 3)


def test_good_points_are_stored_and_the_rest_reported(service):
    gpu = {"UUID": "GPU-partial", "Hostname": "exporter-pod"}
    points = [
        point(UTIL, T0, 50.0, **gpu),
        point(UTIL, T0 + 1, 1980.0, **gpu),
        point(UTIL, 0, 9.0, **gpu),
    ]
    points += [point(UTIL, T0 + 2, None, **gpu), point("go_goroutines", T0, 7.0)]
    reply = service.send(metrics_request(points, host="n7"))
    partial = ExportMetricsServiceResponse.FromString(reply.data).partial_success
    assert partial.rejected_data_points == 2
    assert "impossible_value" in partial.error_message
    assert service.rows("SELECT host, util FROM gpus WHERE gpu = 'GPU-partial'") == [
        {"host": "n7", "util": 0.5}
    ]
    checkup = json.loads(run("doctor", "--json", "--store", service.store).stdout)
    assert {"impossible_value", "bad_time", "no_value"} <= {
        r["cause"] for r in checkup["rejections"]
    }


def test_a_bad_event_spares_its_batch(service):
    reply = service.send(
        events_request(named("spared", [*steps(1, 2, 0, gpus=1), event("nap", 5)]))
    )
    partial = logs_service_pb2.ExportLogsServiceResponse.FromString(reply.data).partial_success
    assert (partial.rejected_log_records, "'nap'" in partial.error_message) == (1, True)
    assert job(service, "spared")["steps"] == 2


def test_metrics_join_only_the_attempt_that_held_their_host(service):
    attempts = [
        *(event("start", 0, gpus=1, hosts="a1"), event("end", 200, state="NODE_FAIL")),
        *(event("start", 200, gpus=1, hosts="a2"), event("end", 400, state="COMPLETED")),
    ]
    for host, util in (("a1", 90.0), ("a2", 0.0), ("free", 90.0)):
        service.send(
            metrics_request([point(UTIL, T0 + s, util, gpu="0") for s in range(0, 401, 10)], host)
        )
    service.catch_up()
    service.send(events_request(named("moved", attempts)))
    assert per_gpu(job(service, "moved")) == {"productive": 200, "idle": 200}
    assert service.rows("SELECT job_id FROM jobs WHERE has(inputs, 'gpu_metrics from free')") == []


@pytest.mark.parametrize(
    ("body", "content_type", "encoding", "status"),
    [
        (b"", "application/x-protobuf", "", 200),
        (b"\xff\xff\xff", "application/x-protobuf", "", 400),
        (b'{"resourceLogs": 5}', "application/json", "", 400),
        (b"[" * 5000, "application/json", "", 400),
        (gzip.compress(b"{}")[:-3], "application/json", "gzip", 400),
        (b"{}", "text/plain", "", 415),
        (b"{}", "application/json", "br", 415),
    ],
    ids=["empty", "noise", "wrong-shape", "deep", "cut-gzip", "content-type", "encoding"],
)
def test_status_of_odd_bodies(service, body, content_type, encoding, status):
    assert service.post("/v1/logs", body, content_type, Content_Encoding=encoding).status == status


@pytest.mark.parametrize("encoding", ["", "gzip"])
def test_an_oversized_body_is_413_with_a_status_message(service, encoding):
    body = bytes(MAX_BODY_BYTES + 1)
    reply = service.post(
        "/v1/metrics", gzip.compress(body, 1) if encoding else body, Content_Encoding=encoding
    )
    assert reply.status == 413
    assert "64 MiB" in Status.FromString(reply.data).message


@pytest.mark.parametrize("token", ["", "wrong", READ])
def test_only_the_write_token_writes(service, token):
    request = events_request(named("intruder", steps(1, 2, 0)))
    for path in ("/v1/logs", "/v1/facts/job_events", "/v1/streams/forget"):
        assert (
            service.post(path, request.SerializeToString(), Authorization=f"Bearer {token}").status
            == 401
        )
    with pytest.raises(grpc.RpcError) as refusal:
        over_grpc(service, request, token)
    assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
    assert service.rows("SELECT 1 FROM jobs WHERE job_id = 'intruder'") == []


def test_reading_needs_the_read_token_and_no_token_is_logged(service):
    for url in (
        service.dashboard_url,
        f"{service.otlp_url}/metrics",
        f"{service.sql_url}/?query=SELECT+1",
    ):
        assert service.http.request(
            "GET", url, headers={"Authorization": f"Bearer {WRITE}"}
        ).status in (401, 403)
        assert service.get(url).status == 200
    assert service.http.request("GET", f"{service.otlp_url}/healthz").status == 200
    service.http.request("GET", f"{service.sql_url}/?query=SELECT+nope&password={READ}")
    assert "secret" not in service.log()


def test_import_report_and_sql_go_through_the_service(service, tmp_path):
    path = write_events(tmp_path / "e.csv", named("imported", worked_example()))
    assert "Imported 1 file" in run("import", path, "--store", service.store).stdout
    assert only_job("--store", service.store, "--job", "imported")["attempts"] == 2
    assert "1 already there" in run("import", path, "--store", service.store).stdout
    assert only_job("--store", service.store, "--job", "imported", "--price", "0")["cost"] == 0
    query = "SELECT steps FROM jobs WHERE job_id = 'imported'"
    assert run("sql", query, "--store", service.store).stdout == "steps\n60\n"


def test_doctor_finds_a_jobs_sources_whatever_their_format_or_host_name(service, tmp_path):
    held = [event("start", 0, gpus=1, hosts="sick1"), event("end", 9)]
    service.send(events_request(named("checked", held)))
    kernel = line_records("/var/log/kern.log", TEXT_SAMPLES["kernel_log"].splitlines())
    service.send(logs_request(kernel, "sick1.example.com"))
    series = write(tmp_path / "dmon.txt", TEXT_SAMPLES["dcgmi_dmon"])
    assert run("import", series, "--job", "checked", "--store", service.store).exit_code == 0
    checkup = json.loads(
        run("doctor", "--json", "--job", "checked", "--store", service.store).stdout
    )
    found = {source["name"]: source["status"] for source in checkup["sources"]}
    assert (found["GPU metrics"], found["kernel log"]) == ("imported", "arriving")
