"""The number points of many metrics requests, as columns. Python touches no single point."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from opentelemetry.proto.metrics.v1.metrics_pb2 import (
    AGGREGATION_TEMPORALITY_DELTA,
    DataPointFlags,
    NumberDataPoint,
)

from flopledger.ingest.otlp import wire
from flopledger.ingest.otlp.limits import check_series
from flopledger.ingest.parsing.gpu_labels import Device, identify
from flopledger.ingest.parsing.gpu_units import Flags, Floats, Ints

_NO_VALUE = DataPointFlags.DATA_POINT_FLAGS_NO_RECORDED_VALUE_MASK
# The tags of a point's fields of eight bytes.
_START, _TIME, _DOUBLE, _INTEGER = 0x11, 0x19, 0x21, 0x31
_IS_FIXED = np.isin(np.arange(256), (_START, _TIME, _DOUBLE, _INTEGER))
_FIXED_BYTES = 9
# Small enough to stay in the processor's cache, and for the next chunk to reuse its memory.
_CHUNK_BYTES = 2**21

OnDelta = Callable[[int, str, int], None]
"""Told the request, name and count of points that are differences, and so no readings."""


class Series(NamedTuple):
    """What a point's resource says, and its own bytes after its leading times and value."""

    target: dict[str, str]
    """The resource's `instance`, and its `hostname` if it has one."""
    device: Device
    encoded: bytes
    time_ns: int
    value: float | None
    is_void: bool

    def labels(self) -> dict[str, str]:
        return _labels(self.target, NumberDataPoint.FromString(self.encoded))


class Points(NamedTuple):
    names: list[str]
    series: list[Series]
    requests: Ints
    """Which request each series is from."""
    resources: Ints
    """Tells apart the resources of a request."""
    name: Ints
    of_series: Ints
    time_ns: NDArray[np.uint64]
    value: Floats
    has_value: Flags


def split_points(
    bodies: Sequence[bytes], is_wanted: Callable[[str], bool], on_delta: OnDelta
) -> Points | None:
    """Those of gauges and cumulative sums, if there are any. Raises protobuf's DecodeError."""
    numbers: dict[str, int] = {}
    series: list[Series] = []
    columns = []
    for own in wire.chunks(list(map(len, bodies)), _CHUNK_BYTES):
        if points := _split({at: bodies[at] for at in own}, is_wanted, on_delta, numbers):
            columns.append(points._replace(of_series=points.of_series + len(series))[2:])
            series += points.series
    if not series:
        return None
    return Points(list(numbers), series, *map(np.concatenate, zip(*columns, strict=True)))


def _split(
    bodies: dict[int, bytes],
    is_wanted: Callable[[str], bool],
    on_delta: OnDelta,
    numbers: dict[str, int],
) -> Points | None:
    encoded: list[bytes] = []
    resources: list[bytes] = []
    requests: list[int] = []
    resource_ends: list[int] = []
    metric_names: list[int] = []
    metric_ends: list[int] = []
    for request, body in bodies.items():
        for sent in wire.Metrics.FromString(body).resources[:]:
            for scope in sent.scopes[:]:
                for metric in scope.metrics[:]:
                    if is_wanted(name := metric.name):
                        if not (own := metric.gauge.points[:]):
                            own = metric.sum.points[:]
                            if own and metric.sum.temporality == AGGREGATION_TEMPORALITY_DELTA:
                                on_delta(request, name, len(own))
                                continue
                        encoded += own
                        metric_names.append(numbers.setdefault(name, len(numbers)))
                        metric_ends.append(len(encoded))
            resources.append(b"".join(sent.resource[:]))
            requests.append(request)
            resource_ends.append(len(encoded))
    if not encoded:
        return None
    time_ns, value, has_value, rests = _peeled(encoded)
    resource = np.repeat(np.arange(len(resources)), np.diff(resource_ends, prepend=0))
    distinct = rests.dictionary.to_pylist()
    pairs = pa.array(resource * len(distinct) + rests.indices.to_numpy()).dictionary_encode()
    check_series(len(pairs.dictionary))
    of_resource, of_rest = np.divmod(pairs.dictionary.to_numpy(), len(distinct))
    series = [
        _series(resources[r], distinct[own])
        for r, own in zip(of_resource.tolist(), of_rest.tolist(), strict=True)
    ]
    of_series = pairs.indices.to_numpy().astype(np.int64)
    if any(one.time_ns or one.value is not None or one.is_void for one in series):
        # Fields may come in any order, and a later one replaces an earlier.
        later_ns = np.array([one.time_ns for one in series], np.uint64)[of_series]
        is_later = np.array([one.value is not None for one in series])[of_series]
        time_ns = np.where(later_ns > 0, later_ns, time_ns)
        value = np.where(is_later, np.array([one.value for one in series], float)[of_series], value)
        has_value = (has_value | is_later) & ~np.array([one.is_void for one in series])[of_series]
    return Points(
        list(numbers),
        series,
        np.array(requests)[of_resource],
        of_resource,
        np.repeat(metric_names, np.diff(metric_ends, prepend=0)),
        of_series,
        time_ns,
        value,
        has_value,
    )


def _peeled(
    encoded: list[bytes],
) -> tuple[NDArray[np.uint64], Floats, Flags, pa.DictionaryArray]:
    """The time and value at the front of each point, and the rest of it.

    Senders write those first, so the rest is the same in every point of a series.
    """
    count = len(encoded)
    # The padding lets a field be read at the very end, before it is known not to be there.
    _, bounds, data = pa.array([*encoded, bytes(_FIXED_BYTES)], pa.large_binary()).buffers()
    offsets = np.frombuffer(bounds, np.int64, count + 1)
    tags = np.frombuffer(data, np.uint8)
    words = np.ndarray(len(tags) - 8, "<u8", data, offset=1, strides=1)
    at, end = offsets[:-1].copy(), offsets[1:]
    time_ns, bits = np.zeros(count, np.uint64), np.zeros(count, np.uint64)
    kind = np.zeros(count, np.uint8)
    for _ in (_START, _TIME, _DOUBLE):
        tag, word = tags[at], words[at]
        tag[~_IS_FIXED[tag] | (at + _FIXED_BYTES > end)] = 0
        is_value = (tag == _DOUBLE) | (tag == _INTEGER)
        np.copyto(time_ns, word, where=tag == _TIME)
        np.copyto(bits, word, where=is_value)
        np.copyto(kind, tag, where=is_value)
        at += _FIXED_BYTES * (tag > 0)
    value = np.where(kind == _INTEGER, bits.view(np.int64), bits.view(np.float64))
    # Fronts and rests alternate, over the same bytes. The fronts are marked null, and so skipped.
    halves = np.append(np.column_stack((offsets[:-1], at)), offsets[-1])
    buffers = [pa.py_buffer(b"\xaa" * (count // 4 + 1)), pa.py_buffer(halves), data]
    rests = pa.Array.from_buffers(pa.large_binary(), 2 * count, buffers).dictionary_encode()
    return time_ns, value, kind > 0, rests.drop_null()


@wire.remembered
def _target(resource: bytes) -> dict[str, str]:
    stated = wire.resource_attributes(resource)
    host = {"hostname": str(stated["host.name"])} if stated.get("host.name") else {}
    return host | {"instance": str(stated.get("service.instance.id") or "")}


def _labels(target: dict[str, str], point: NumberDataPoint) -> dict[str, str]:
    own = {
        key.lower(): str(value) for key, value in wire.plain_attributes(point.attributes).items()
    }
    # The exporter's own label can be its pod's name, so the collector's word outranks it.
    override = {"hostname": target["hostname"]} if "hostname" in target else {}
    return target | own | override


def _decoded(resource: bytes, rest: bytes) -> Series:
    target, point = _target(resource), NumberDataPoint.FromString(rest)
    kind = point.WhichOneof("value")
    return Series(
        target,
        identify(_labels(target, point), "unknown host"),
        rest,
        point.time_unix_nano,
        float(getattr(point, kind)) if kind else None,
        bool(point.flags & _NO_VALUE),
    )


_remembered = lru_cache(wire.REMEMBERED)(_decoded)


def _series(resource: bytes, rest: bytes) -> Series:
    is_short = len(resource) + len(rest) <= wire.LONGEST_REMEMBERED_BYTES
    return _remembered(resource, rest) if is_short else _decoded(resource, rest)
