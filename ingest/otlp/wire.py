"""OTLP's messages cut down to what is read, with the bulky parts left as bytes.

Protobuf then splits a request without making an object of each attribute, and bytes that repeat,
such as a GPU's labels, are decoded once.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, Protocol, TypeVar

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.resource.v1.resource_pb2 import Resource

T = TypeVar("T")
_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {
    "bytes": _Field.TYPE_BYTES,
    "string": _Field.TYPE_STRING,
    "time": _Field.TYPE_FIXED64,
    "enum": _Field.TYPE_INT32,
}
# By message, each field's number in OTLP and its type. `*` marks one that is repeated.
_MESSAGES: dict[str, dict[str, tuple[int, str]]] = {
    "Metrics": {"resources": (1, "*ResourceMetrics")},
    "ResourceMetrics": {"resource": (1, "*bytes"), "scopes": (2, "*ScopeMetrics")},
    "ScopeMetrics": {"metrics": (2, "*Metric")},
    "Metric": {"name": (1, "string"), "gauge": (5, "Points"), "sum": (7, "Points")},
    "Points": {"points": (1, "*bytes"), "temporality": (2, "enum")},
    "Logs": {"resources": (1, "*ResourceLogs")},
    "ResourceLogs": {"resource": (1, "*bytes"), "scopes": (2, "*ScopeLogs")},
    "ScopeLogs": {"records": (2, "*LogRecord")},
    "LogRecord": {
        "time_ns": (1, "time"),
        "body": (5, f".{AnyValue.DESCRIPTOR.full_name}"),
        "attributes": (6, "*bytes"),
        "observed_ns": (11, "time"),
    },
}
# Room for the GPUs of the largest cluster: scrapes come in turn, so one too many would miss always.
REMEMBERED = 2**18
LONGEST_REMEMBERED_BYTES = 2048


class LogRecord(Protocol):
    time_ns: int
    observed_ns: int
    body: AnyValue
    attributes: list[bytes]


def _classes(*names: str) -> list[Any]:
    file = descriptor_pb2.FileDescriptorProto(
        name="flopledger/wire.proto",
        package="flopledger",
        syntax="proto3",
        dependency=[AnyValue.DESCRIPTOR.file.name],
    )
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, (number, stated) in fields.items():
            kind = stated.removeprefix("*")
            message.field.add(
                name=name,
                number=number,
                label=_Field.LABEL_OPTIONAL if kind == stated else _Field.LABEL_REPEATED,
                type=_SCALARS.get(kind, _Field.TYPE_MESSAGE),
                type_name=None if kind in _SCALARS else kind,
            )
    added = descriptor_pool.Default().AddSerializedFile(file.SerializeToString())
    return [message_factory.GetMessageClass(added.message_types_by_name[name]) for name in names]


Metrics, Logs = _classes("Metrics", "Logs")


def chunks(sizes_bytes: Sequence[int], least_bytes: int) -> Iterator[range]:
    """Runs of places that come to that size, and then the rest."""
    start = total_bytes = 0
    for end, size_bytes in enumerate(sizes_bytes, 1):
        total_bytes += size_bytes
        if total_bytes >= least_bytes or end == len(sizes_bytes):
            yield range(start, end)
            start, total_bytes = end, 0


def remembered(decode: Callable[[bytes], T]) -> Callable[[bytes], T]:
    """In bounded memory. What it returns is shared, and must not be changed."""
    cached = lru_cache(REMEMBERED)(decode)
    return lambda data: cached(data) if len(data) <= LONGEST_REMEMBERED_BYTES else decode(data)


@remembered
def resource_attributes(resource: bytes) -> dict[str, Any]:
    return plain_attributes(Resource.FromString(resource).attributes)


def plain_value(value: AnyValue) -> Any:
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return [plain_value(item) for item in value.array_value.values]
    if kind == "kvlist_value":
        return plain_attributes(value.kvlist_value.values)
    if kind == "bytes_value":
        return value.bytes_value.decode(errors="replace")
    # Whatever has passed through a JSON parser has doubles for its ids and counts.
    if (
        kind == "double_value"
        and value.double_value.is_integer()
        and abs(value.double_value) < 2**53
    ):
        return int(value.double_value)
    return getattr(value, kind) if kind else None


def plain_attributes(attributes: Iterable[KeyValue]) -> dict[str, Any]:
    return {pair.key: plain_value(pair.value) for pair in attributes}
