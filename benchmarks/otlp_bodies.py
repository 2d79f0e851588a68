"""Requests as a node's collector encodes them, made quickly enough for thousands of nodes."""

import csv
import uuid
from collections.abc import Mapping, Sequence
from importlib import resources

import numpy as np
from isal import igzip
from numpy.typing import NDArray
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord

GPUS_A_NODE = 8
_COUNTERS = resources.files("flopledger.ingest.collector").joinpath("dcgm-counters.csv")
# By name, whether it is a counter. The count of Xids has no series until there is one.
FIELDS = {
    name: kind.strip() == "counter"
    for name, kind, *_ in filter(None, csv.reader(_COUNTERS.read_text().splitlines()))
    if name.startswith(("DCGM_FI_DEV", "DCGM_FI_PROF"))
}
_MARK = 0x0123_4567_89AB_CDEF


def attributes(values: Mapping[str, object]) -> list[KeyValue]:
    return [KeyValue(key=k, value=AnyValue(string_value=str(v))) for k, v in values.items()]


def packed(body: bytes) -> bytes:
    return igzip.compress(body, 1)


class Node:
    """One node's scrape with dcgm-exporter's labels, in which only times and values change."""

    def __init__(self, number: int, names: Sequence[str]) -> None:
        host, request = f"gpu-node-{number:05}", ExportMetricsServiceRequest()
        sent = request.resource_metrics.add()
        target = {"service.name": "dcgm-exporter", "service.instance.id": "localhost:9400"}
        sent.resource.attributes.extend(attributes(target | {"host.name": host}))
        metrics = sent.scope_metrics.add().metrics
        labels = [
            attributes(
                {
                    "DCGM_FI_DRIVER_VERSION": "570.133.20",
                    "Hostname": host,
                    "UUID": f"GPU-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{gpu}.{host}')}",
                    "device": f"nvidia{gpu}",
                    "gpu": gpu,
                    "modelName": "NVIDIA H100 80GB HBM3",
                    "pci_bus_id": f"00000000:{0x18 + 0x1B * gpu:02X}:00.0",
                }
            )
            for gpu in range(GPUS_A_NODE)
        ]
        for name in names:
            metric = metrics.add(name=name)
            if FIELDS[name]:
                metric.sum.is_monotonic, metric.sum.aggregation_temporality = True, 2
            points = (metric.sum if FIELDS[name] else metric.gauge).data_points
            for own in labels:
                points.add(time_unix_nano=_MARK, as_double=0, attributes=own)
        self._body = request.SerializeToString()
        pieces = self._body.split(_MARK.to_bytes(8, "little"))
        self._times_at = np.cumsum([len(piece) + 8 for piece in pieces[:-1]]) - 8

    def scrape(self, times_ns: int | NDArray[np.int64], values: NDArray[np.float64]) -> bytes:
        """`values` has a row for each name and a column for each GPU, and times can be by GPU."""
        body = bytearray(self._body)
        words = np.ndarray(len(body) - 7, "<i8", body, strides=1)
        words[self._times_at] = np.broadcast_to(times_ns, values.shape).ravel()
        words[self._times_at + 9] = values.ravel().view(np.int64)
        return bytes(body)


def tailed(host: str, files: Mapping[str, Sequence[str]], observed_ns: int) -> bytes:
    """Lines of the Inspector's files, by path, with the attributes that node.yaml gives them."""
    request = ExportLogsServiceRequest()
    sent = request.resource_logs.add()
    sent.resource.attributes.extend(attributes({"host.name": host}))
    records = sent.scope_logs.add().log_records
    for path, lines in files.items():
        record = LogRecord(observed_time_unix_nano=observed_ns)
        stated = {"flopledger.format": "nccl_inspector", "log.file.path": path}
        record.attributes.extend(attributes(stated))
        for line in lines:
            record.body.string_value = line
            records.append(record)
    return request.SerializeToString()
