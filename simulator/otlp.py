"""A history as the OTLP requests that its collectors and its scheduler's agent would send."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import polars as pl
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue

from flopledger.simulator.formats import dcgm
from flopledger.simulator.history import History, Records
from flopledger.simulator.recording import Recording

_ROOT = "/var/log/flopledger"
_RECORDS_IN_A_REQUEST = 10_000
_FILES_ONLY = ("sacct", "inventory", "flight_recorder")


class Request(NamedTuple):
    path: str
    body: bytes
    """Protobuf."""


class Collectors:
    def __init__(self, history: History, recording: Recording) -> None:
        formats = {*recording.formats, *(("events",) if "sacct" in recording.formats else ())}
        recording = replace(recording, formats=tuple(formats - set(_FILES_ONLY)))
        self._history, self._records = history, Records(history, recording)
        self._silences = [
            ([run.cluster.host_names[host] for host in attempt.hosts], from_s, to_s)
            for run in history.runs
            for attempt, from_s, to_s in run.silences
        ]

    def requests(self, from_s: float, to_s: float) -> Iterator[Request]:
        """All that is sent in a span, and then a heartbeat at its end from each host that is up.

        A silent host's scrapes are lost. Its lines are sent when the silence ends.
        """
        for hosts, began_s, ended_s in self._silences:
            if began_s < from_s <= ended_s < to_s:
                yield from self._logs(began_s, from_s, pl.col("host").is_in(hosts))
        is_sent = pl.lit(True)
        for hosts, began_s, ended_s in self._silences:
            if began_s < to_s <= ended_s:
                is_sent &= ~pl.col("host").is_in(hosts) | (pl.col("time_s") < began_s)
        yield from self._logs(from_s, to_s, is_sent.fill_null(True))
        for samples in self._records.samples(from_s, to_s):
            yield from map(_metrics, samples.iter_slices(_RECORDS_IN_A_REQUEST // len(dcgm.FIELDS)))
        yield self._heartbeats(to_s)

    def _logs(self, from_s: float, to_s: float, is_sent: pl.Expr) -> Iterator[Request]:
        records = self._records
        events = records.events(from_s, to_s).with_columns(host="sender", time_s="time")
        events = events.filter(is_sent).drop("host", "time_s")
        yield from map(events_request, events.iter_slices(_RECORDS_IN_A_REQUEST))
        logs = records.logs(from_s, to_s).filter(is_sent)
        yield from map(_lines, logs.iter_slices(_RECORDS_IN_A_REQUEST))
        for lines in records.collectives(from_s, to_s):
            own = lines.filter(is_sent).with_columns(format=pl.lit("nccl_inspector"), number=None)
            yield from map(_lines, own.iter_slices(_RECORDS_IN_A_REQUEST))

    def _heartbeats(self, now_s: float) -> Request:
        request = ExportLogsServiceRequest()
        records = request.resource_logs.add().scope_logs.add().log_records
        silent = {h for hosts, a, b in self._silences if a < now_s <= b for h in hosts}
        for scheduler in self._history.schedulers:
            down = {o.host for o in scheduler.outages if o.start_s <= now_s < o.end_s}
            for host, name in enumerate(scheduler.cluster.host_names):
                if host not in down and name not in silent:
                    attributes = _attributes({"host.name": name, "flopledger.heartbeat": "true"})
                    records.add(observed_time_unix_nano=_ns(now_s), attributes=attributes)
        return Request("/v1/logs", request.SerializeToString())


def events_request(events: pl.DataFrame) -> Request:
    request = ExportLogsServiceRequest()
    records = request.resource_logs.add().scope_logs.add().log_records
    for row in events.iter_rows(named=True):
        time_ns, host = _ns(row.pop("time")), row.pop("sender", None)
        columns = {f"flopledger.{name}": value for name, value in row.items() if value is not None}
        records.add(time_unix_nano=time_ns, attributes=_attributes(columns | {"host.name": host}))
    return Request("/v1/logs", request.SerializeToString())


def _lines(lines: pl.DataFrame) -> Request:
    request = ExportLogsServiceRequest()
    files = lines.group_by("path", "host", "format", maintain_order=True)
    for path, host, name, *columns in files.agg("time_s", "text", "number").iter_rows():
        file = request.resource_logs.add()
        about = {"host.name": host, "log.file.path": f"{_ROOT}/{path}", "flopledger.format": name}
        file.resource.attributes.extend(_attributes(about | {"flopledger.tz": "UTC"}))
        records = file.scope_logs.add().log_records
        for time_s, text, number in zip(*columns, strict=True):
            record = records.add(observed_time_unix_nano=_ns(time_s))
            record.body.string_value = text
            if number:
                record.attributes.add(key="log.file.record_number").value.int_value = number
    return Request("/v1/logs", request.SerializeToString())


def _metrics(samples: pl.DataFrame) -> Request:
    request = ExportMetricsServiceRequest()
    gpus = samples.group_by(dcgm.LABELS, maintain_order=True).agg("timestamp", *dcgm.FIELDS)
    for (host,), own in gpus.group_by("Hostname", maintain_order=True):
        node = request.resource_metrics.add()
        node.resource.attributes.extend(_attributes({"host.name": host}))
        metrics = node.scope_metrics.add().metrics
        series = {name: metrics.add(name=name).gauge.data_points for name in dcgm.FIELDS}
        for gpu in own.iter_rows(named=True):
            labels = _attributes({label: gpu[label] for label in dcgm.LABELS})
            for name, points in series.items():
                for time_s, value in zip(gpu["timestamp"], gpu[name], strict=True):
                    points.add(time_unix_nano=_ns(time_s), as_double=value, attributes=labels)
    return Request("/v1/metrics", request.SerializeToString())


def _attributes(values: Mapping[str, Any]) -> list[KeyValue]:
    return [
        KeyValue(key=key, value=AnyValue(string_value=str(value)))
        for key, value in values.items()
        if value is not None
    ]


def _ns(time_s: float) -> int:
    return round(time_s * 1e6) * 1000
