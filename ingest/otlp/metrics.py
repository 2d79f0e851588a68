"""OTLP metrics to GPU samples, through the code that reads exporters' pages."""

from collections import defaultdict
from collections.abc import Iterator

import polars as pl
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.metrics.v1.metrics_pb2 import (
    DataPointFlags,
    NumberDataPoint,
    ResourceMetrics,
)

from flopledger.core.facts import GPU_DEVICES, GPU_SAMPLES
from flopledger.core.gpu_fields import is_gpu_field
from flopledger.ingest.otlp.batch import Batch, plain_attributes
from flopledger.ingest.otlp.fabric import add_fabric
from flopledger.ingest.parsing.gpu_samples import GpuSamples
from flopledger.ingest.parsing.times import LATEST_US

FORMAT_NAME = "gpu_metrics"
_NO_VALUE = DataPointFlags.DATA_POINT_FLAGS_NO_RECORDED_VALUE_MASK


def read_metrics(request: ExportMetricsServiceRequest) -> Batch:
    batch = Batch()
    samples = GpuSamples("unknown host", lambda message: None)
    has_readings = False
    for resource_metrics in request.resource_metrics:
        resource = plain_attributes(resource_metrics.resource.attributes)
        fallback = {"instance": str(resource.get("service.instance.id") or "")}
        # The exporter's own label can be its pod's name, so the collector's word outranks it.
        override = {"hostname": str(resource["host.name"])} if resource.get("host.name") else {}
        add_fabric(batch, resource_metrics, fallback, override)
        devices: dict[tuple[bytes, ...], int] = {}
        for name, point, value in _readings(resource_metrics, batch, override | fallback):
            key = tuple(pair.SerializeToString() for pair in point.attributes)
            if key not in devices:
                labels = {k.lower(): str(v) for k, v in plain_attributes(point.attributes).items()}
                devices[key] = samples.device(fallback | labels | override)
            samples.add(devices[key], point.time_unix_nano // 1000, 0, name, value, 0)
            has_readings = True
    if has_readings:
        _add_by_host(batch, samples)
    return batch


def _readings(
    resource_metrics: ResourceMetrics, batch: Batch, target: dict[str, str]
) -> Iterator[tuple[str, NumberDataPoint, float]]:
    for metric in (m for scope in resource_metrics.scope_metrics for m in scope.metrics):
        name = metric.name
        points = metric.sum.data_points if metric.HasField("sum") else metric.gauge.data_points
        if name == "up":
            for point in points:
                batch.hear(target.get("hostname", ""), point.time_unix_nano // 1000)
        if name == "up" and any(
            p.WhichOneof("value") and not (p.as_double or p.as_int) for p in points
        ):
            batch.note("scrape_failed", " ".join(target.values()))
        # Bare column names such as `power` mean a GPU's only in a GPU's table.
        if not is_gpu_field(name) or not ("dcgm" in name.lower() or "gpu" in name.lower()):
            continue
        for point in points:
            kind = point.WhichOneof("value")
            if kind is None or point.flags & _NO_VALUE:
                batch.note("no_value", name)
            elif not 0 < point.time_unix_nano // 1000 < LATEST_US:
                batch.reject("bad_time", f"{name} at {point.time_unix_nano} ns")
            else:
                yield name, point, float(getattr(point, kind))


def _add_by_host(batch: Batch, samples: GpuSamples) -> None:
    frames = samples.frames()
    for name, dropped in samples.dropped.items():
        batch.reject("impossible_value", name, dropped)
    gpus_of: dict[str, list[str]] = defaultdict(list)
    for gpu, host in frames[GPU_DEVICES].select("gpu", "host").iter_rows():
        gpus_of[host or ""].append(gpu)
    newest = frames[GPU_SAMPLES].group_by("gpu").agg(pl.col("time").max().dt.epoch("us"))
    newest_us = dict(newest.iter_rows())
    for host, gpus in gpus_of.items():
        batch.hear(host, max(newest_us.get(gpu) or 0 for gpu in gpus))
    stream_of = {gpu: batch.stream(FORMAT_NAME, h) for h, gpus in gpus_of.items() for gpu in gpus}
    stream = pl.col("gpu").replace_strict(stream_of, return_dtype=pl.UInt64)
    for table, frame in frames.items():
        batch.facts[table].append(table.conform(frame.with_columns(stream=stream)))
