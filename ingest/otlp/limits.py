"""What one request may hold. Its size in bytes does not bound the objects that reading it makes."""

import numpy as np

from flopledger.core.errors import InputError

MAX_RECORDS = 1_000_000
MAX_SERIES = 250_000
MAX_DAYS = 400
MAX_JSON_CONTAINERS = 4_000_000
MAX_NESTING = 100
"""Protobuf's own limit, in both its encodings."""
MAX_PACKED_MEMBERS = 256

_Nest = dict[int, "_Nest"]
# By signal, the numbers of the fields that lead from a request to its records.
_LOGS_OR_SPANS: _Nest = {1: {2: {2: {}}}}
_METRICS: _Nest = {1: {2: {2: {5: {1: {}}, 7: {1: {}}}}}}
_VARINT, _BYTES = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_LEAST_FIELD_BYTES = 2
_TAG_MASK = 0b0110_0111


class TooLargeError(InputError):
    def __init__(self, what: str) -> None:
        super().__init__(f"the request has {what}; send smaller batches")


def check_json(body: bytes) -> None:
    if body.count(b"{") + body.count(b"[") > MAX_JSON_CONTAINERS:
        raise TooLargeError(f"over {MAX_JSON_CONTAINERS:,} JSON objects and arrays")


def check_series(count: int) -> None:
    if count > MAX_SERIES:
        raise TooLargeError(f"over {MAX_SERIES:,} series")


def check_records(body: bytes, *, is_metrics: bool) -> None:
    """Before protobuf makes an object of each. What is malformed is left for it to refuse."""
    if len(body) <= _LEAST_FIELD_BYTES * MAX_RECORDS or _most_messages(body) <= MAX_RECORDS:
        return
    left = MAX_RECORDS
    pending = [(0, len(body), _METRICS if is_metrics else _LOGS_OR_SPANS)]
    try:
        while pending:
            at, end, nest = pending.pop()
            while at < end:
                tag, at = _varint(body, at)
                if tag & 7 == _BYTES:
                    size_bytes, at = _varint(body, at)
                    if inner := nest.get(tag >> 3):
                        pending.append((at, min(at + size_bytes, end), inner))
                    at += size_bytes
                else:
                    at = _varint(body, at)[1] if tag & 7 == _VARINT else at + _FIXED_BYTES[tag & 7]
                if (left := left - 1) < 0:
                    raise TooLargeError(f"over {MAX_RECORDS:,} records")
    except LookupError:
        return


def _most_messages(body: bytes) -> int:
    """The bytes that could begin the tag of a message numbered 1 or 2, as all that are read are.

    Counting them spares an ordinary large request the walk, which costs more than its decoding.
    """
    return int(np.count_nonzero(np.frombuffer(body, np.uint8) & _TAG_MASK == _BYTES))


def _varint(body: bytes, at: int) -> tuple[int, int]:
    if (value := body[at]) < 0x80:
        return value, at + 1
    value = 0
    for place in range(10):
        value |= (body[at + place] & 0x7F) << 7 * place
        if body[at + place] < 0x80:
            return value, at + place + 1
    raise IndexError
