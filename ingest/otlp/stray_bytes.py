"""Mend a request whose text is not UTF-8, which protobuf refuses whole.

Go senders do not check theirs. One odd file name would cost a collector's whole batch.
"""

from functools import cache

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.descriptor import Descriptor, FieldDescriptor, FileDescriptor
from google.protobuf.message import DecodeError, Message


def with_valid_text(request: type[Message], body: bytes) -> bytes | None:
    """Each stray byte becomes U+FFFD. None if the body has none, or another fault."""
    name = request.DESCRIPTOR.full_name
    try:
        message = _with_bytes_for_text(name).FromString(body)
    except DecodeError:
        return None
    return message.SerializeToString() if _mend(message, _descriptor(name)) else None


def _descriptor(name: str) -> Descriptor:
    return descriptor_pool.Default().FindMessageTypeByName(name)


@cache
def _with_bytes_for_text(name: str) -> type[Message]:
    pool, added = descriptor_pool.DescriptorPool(), set()

    def add(file: FileDescriptor) -> None:
        for needed in file.dependencies:
            if needed.name not in added:
                add(needed)
        copy = descriptor_pb2.FileDescriptorProto.FromString(file.serialized_pb)
        messages = list(copy.message_type)
        for message in messages:
            messages += message.nested_type
            for field in message.field:
                if field.type == field.TYPE_STRING:
                    field.type = field.TYPE_BYTES
        pool.AddSerializedFile(copy.SerializeToString())
        added.add(file.name)

    add(_descriptor(name).file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


def _mend(message: Message, true_type: Descriptor) -> bool:
    is_changed = False
    for field, value in message.ListFields():
        stated = true_type.fields_by_number[field.number]
        if inner_type := stated.message_type:
            for inner in [value] if isinstance(value, Message) else value:
                is_changed |= _mend(inner, inner_type)
        elif stated.type == FieldDescriptor.TYPE_STRING and isinstance(value, bytes):
            valid = value.decode(errors="replace").encode()
            setattr(message, field.name, valid)
            is_changed |= valid != value
    return is_changed
