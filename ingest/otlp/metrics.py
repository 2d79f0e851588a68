"""OTLP metrics to GPU samples, through the code that reads exporters' pages."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
import polars as pl
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

from flopledger.core.facts import GPU_DEVICES, GPU_SAMPLES
from flopledger.core.frames import ID
from flopledger.core.gpu_fields import is_gpu_field
from flopledger.core.place_facts import PLACE_FACTS
from flopledger.ingest.otlp.batch import Batch, Group, Tally
from flopledger.ingest.otlp.dates import EARLIEST_TELEMETRY_US, latest_us
from flopledger.ingest.otlp.fabric import add_fabric
from flopledger.ingest.otlp.limits import check_records
from flopledger.ingest.otlp.points import Points, split_points
from flopledger.ingest.parsing.fabric_series import is_kept
from flopledger.ingest.parsing.gpu_rows import Readings, wide_rows
from flopledger.ingest.parsing.gpu_units import Flags, Ints

FORMAT_NAME = "gpu_metrics"
_UP = "up"


def read_metrics(request: ExportMetricsServiceRequest) -> Batch:
    group = Group.of(1)
    add_metrics(group, [request.SerializeToString()])
    return group.finished()


def add_metrics(group: Group, bodies: Sequence[bytes]) -> None:
    def reject_delta(request: int, name: str, points: int) -> None:
        group.tallies[request].reject("delta_sum", f"{name} must be sent as cumulative", points)

    for body in bodies:
        check_records(body, is_metrics=True)
    if not (points := split_points(bodies, _is_wanted, reject_delta)):
        return
    time_us = (points.time_ns // 1000).astype(np.int64)
    is_gpus = np.array([_is_gpu_metric(name) for name in points.names])[points.name]
    is_up = np.array([name == _UP for name in points.names])[points.name]
    _hear_scrapes(group, points, np.flatnonzero(is_up))
    add_fabric(group, points, np.flatnonzero(~is_gpus & ~is_up))
    is_dated = (time_us >= EARLIEST_TELEMETRY_US) & (time_us < latest_us())
    for tally, first, count in _by_request(group, points, is_gpus & ~points.has_value):
        tally.note("no_value", points.names[points.name[first]], count)
    for tally, first, count in _by_request(group, points, is_gpus & points.has_value & ~is_dated):
        example = f"{points.names[points.name[first]]} at {points.time_ns[first]} ns"
        tally.reject("bad_time", example, count)
    if len(sound := np.flatnonzero(is_gpus & points.has_value & is_dated)):
        _add_samples(group, points, time_us, sound)


def _is_gpu_metric(name: str) -> bool:
    # Bare column names such as `power` mean a GPU's only in a GPU's table.
    return is_gpu_field(name) and ("dcgm" in name.lower() or "gpu" in name.lower())


@lru_cache(4096)
def _is_wanted(name: str) -> bool:
    return name == _UP or _is_gpu_metric(name) or is_kept(name)


def _by_request(
    group: Group, points: Points, which: Flags | Ints
) -> Iterator[tuple[Tally, int, int]]:
    """For each request that has such points: the first of them, and how many they are."""
    chosen = np.flatnonzero(which) if which.dtype == bool else which
    requests = points.requests[points.of_series[chosen]]
    found = np.unique(requests, return_index=True, return_counts=True)
    for request, first, count in zip(*found, strict=True):
        yield group.tallies[request], int(chosen[first]), int(count)


def _hear_scrapes(group: Group, points: Points, ups: Ints) -> None:
    has_failed = points.has_value[ups] & (points.value[ups] == 0)
    columns = points.of_series[ups].tolist(), points.time_ns[ups].tolist(), has_failed.tolist()
    for series, time_ns, failed in zip(*columns, strict=True):
        target = points.series[series].target
        group.batch.hear(target.get("hostname", ""), time_ns // 1000)
        if failed:
            group.tallies[points.requests[series]].note("scrape_failed", " ".join(target.values()))


def _add_samples(group: Group, points: Points, time_us: Ints, sound: Ints) -> None:
    batch, of_series = group.batch, points.of_series[sound]
    is_used = np.bincount(of_series) > 0
    used = np.flatnonzero(is_used)
    readings = Readings(
        (is_used.cumsum() - 1)[of_series],
        time_us[sound],
        np.zeros(len(sound), np.int64),
        points.name[sound],
        points.value[sound],
    )
    devices = [points.series[at].device for at in used.tolist()]
    rows = wide_rows(readings, points.names, devices, points.requests[used].tolist())
    for tally, first, count in _by_request(group, points, sound[rows.impossible]):
        tally.reject("impossible_value", points.names[points.name[first]], count)
    hosts = rows.devices["host"].fill_null("").to_list()
    streams = {host: batch.stream(FORMAT_NAME, host) for host in dict.fromkeys(hosts)}
    described = rows.devices.with_columns(pl.Series("stream", [streams[h] for h in hosts], ID))
    samples = rows.samples.with_columns(described["stream"][rows.described_in])
    newest_us = np.zeros(len(hosts), np.int64)
    np.maximum.at(newest_us, rows.described_in, samples["time"].to_numpy())
    for host, at_us in zip(hosts, newest_us.tolist(), strict=True):
        batch.hear(host, at_us)
    batch.add_frame(GPU_DEVICES, described)
    batch.add_frame(GPU_SAMPLES, samples)
    if len(rows.places):
        stream_of = described.group_by("gpu").agg(pl.col("stream").max())
        batch.add_frame(PLACE_FACTS, rows.places.drop("stream").join(stream_of, on="gpu"))
