"""Events, log lines and GPU readings as OTLP requests, made with the OpenTelemetry SDK."""

import gzip
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from opentelemetry.exporter.otlp.proto.common.log_encoder import encode_logs
from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.logs import LogRecord
from opentelemetry.sdk.logs import ReadableLogRecord
from opentelemetry.sdk.metrics import export
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from flopledger.ingest.agent.state import Request
from flopledger.ingest.schedulers.outages import Event

Point = tuple[str, Mapping[str, str], int, float]
"""A metric's name, its labels, epoch milliseconds and the value."""

HEARTBEAT_PATH = "/v1/logs?heartbeat"
_SERVICE = {"service.name": "flopledger-agent"}
_SCOPE = InstrumentationScope("flopledger.agent")
_REQUEST_CHARS = 2**19
_REQUEST_POINTS = 4000


def event_requests(events: Iterable[Event]) -> Iterator[Request]:
    records = (
        LogRecord(
            timestamp=event["time"] * 10**9,
            attributes={f"flopledger.{k}": v for k, v in event.items() if v not in (None, "")},
        )
        for event in events
    )
    return _log_requests(records, Resource(_SERVICE))


def line_requests(
    host: str, attributes: Mapping[str, str], lines: Iterable[tuple[int, str]]
) -> Iterator[Request]:
    records = (
        LogRecord(body=text, attributes={**attributes, "log.file.record_number": number})
        for number, text in lines
    )
    return _log_requests(records, Resource({**_SERVICE, "host.name": host}))


def heartbeat_request(host: str, time_ns: int) -> Request:
    record = LogRecord(observed_timestamp=time_ns, attributes={"flopledger.heartbeat": True})
    (request,) = _log_requests([record], Resource({**_SERVICE, "host.name": host}))
    return request._replace(path=HEARTBEAT_PATH)


def _log_requests(records: Iterable[LogRecord], resource: Resource) -> Iterator[Request]:
    batch: list[ReadableLogRecord] = []
    chars = 0
    for record in records:
        batch.append(ReadableLogRecord(record, resource, _SCOPE))
        chars += len(str(record.body)) + len(str(record.attributes))
        if chars >= _REQUEST_CHARS:
            yield _request("/v1/logs", encode_logs(batch))
            batch, chars = [], 0
    if batch:
        yield _request("/v1/logs", encode_logs(batch))


def point_requests(points: list[Point]) -> Iterator[Request]:
    for at in range(0, len(points), _REQUEST_POINTS):
        by_name: dict[str, list[export.NumberDataPoint]] = {}
        for name, labels, time_ms, value in points[at : at + _REQUEST_POINTS]:
            point = export.NumberDataPoint(labels, 0, time_ms * 10**6, value)
            by_name.setdefault(name, []).append(point)
        metrics = [export.Metric(name, "", "", export.Gauge(own)) for name, own in by_name.items()]
        scoped = [export.ScopeMetrics(_SCOPE, metrics, "")]
        data = export.MetricsData([export.ResourceMetrics(Resource(_SERVICE), scoped, "")])
        yield _request("/v1/metrics", encode_metrics(data))


def _request(path: str, message: Any) -> Request:
    return Request(path, gzip.compress(message.SerializeToString(), compresslevel=3))
