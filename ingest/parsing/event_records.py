"""The records of a TensorBoard event file, read without TensorFlow."""

import struct
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import google_crc32c

from flopledger.ingest.reading import Reading

_HEADER = struct.Struct("<QI")
_CRC = struct.Struct("<I")
_FLOAT, _DOUBLE = 1, 2  # TensorFlow's DataType
# The part of event.proto, summary.proto and tensor.proto that holds scalars and text.
_MESSAGES = {
    "Event": {"wall_time": (1, "double"), "step": (2, "int64"), "summary": (5, "Summary")},
    "Summary": {"value": (1, "[Value")},
    "Value": {"tag": (1, "bytes"), "simple_value": (2, "float"), "tensor": (8, "Tensor")},
    "Tensor": {
        "dtype": (1, "int32"),
        "tensor_content": (4, "bytes"),
        "float_val": (5, "[float"),
        "double_val": (6, "[double"),
        "string_val": (8, "[bytes"),
    },
}


class Point(NamedTuple):
    record: int
    time_s: float
    step: int
    tag: str
    value: float | str | None


def is_header(data: bytes) -> bool:
    """A record opens with its length and that length's checksum."""
    return len(data) >= _HEADER.size and _HEADER.unpack_from(data)[1] == masked_crc(data[:8])


def points(reading: Reading) -> Iterator[Point]:
    """An event with no summary is one point with no tag."""
    from google.protobuf.message import DecodeError

    for number, data in _records(reading):
        try:
            event = _event_class().FromString(data)
        except DecodeError:
            reading.skip(number, "it is not an event", "record")
            continue
        if not event.summary.value:
            yield Point(number, event.wall_time, event.step, "", None)
        for one in event.summary.value:
            tag = one.tag.decode(errors="replace")
            yield Point(number, event.wall_time, event.step, tag, _content(one))


def _content(value: Any) -> float | str | None:
    if value.HasField("simple_value"):
        return float(value.simple_value)
    tensor = value.tensor
    if tensor.string_val:
        return str(tensor.string_val[0].decode(errors="replace"))
    numbers = [*tensor.float_val, *tensor.double_val]
    layout = {(_FLOAT, 4): "<f", (_DOUBLE, 8): "<d"}.get((tensor.dtype, len(tensor.tensor_content)))
    if layout:
        numbers = list(struct.unpack(layout, tensor.tensor_content))
    return float(numbers[0]) if len(numbers) == 1 else None


def _records(reading: Reading) -> Iterator[tuple[int, bytes]]:
    data = reading.source.read_bytes()
    at = number = 0
    while at < len(data):
        number += 1
        header, start = data[at : at + _HEADER.size], at + _HEADER.size
        if len(header) == _HEADER.size and not is_header(header):
            reading.skip(number, "its length is damaged, so no later one can be found", "record")
            return
        end = start + int.from_bytes(header[:8], "little")
        if end + _CRC.size > len(data):
            reading.skip(number, "it is cut short, as in a file still being written", "record")
            return
        if _CRC.unpack_from(data, end)[0] == masked_crc(data[start:end]):
            yield number, data[start:end]
        else:
            reading.skip(number, "its checksum is wrong", "record")
        at = end + _CRC.size


def masked_crc(data: bytes) -> int:
    crc = int(google_crc32c.value(data))
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@cache
def _event_class() -> Any:
    """Built on first use, so that other reports do not wait for protobuf to load."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="events.proto")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, (number, written) in fields.items():
            field, kind = message.field.add(name=name, number=number), written.lstrip("[")
            field.label = field.LABEL_OPTIONAL if kind == written else field.LABEL_REPEATED
            if kind in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Event"))
