"""Native blocks as a newer protocol revision frames them, which is all that clickhouse-go reads.

The embedded engine writes revision 0. Later revisions put a header before each block and a flag
before each column's data, so each column's end has to be found from its type.
"""

import re
import struct

from flopledger.sql.limits import QueryError

FIRST_REVISION_WITH_COLUMN_FLAGS = 54454
_NOT_IMPLEMENTED = 48
# Field 1: not an overflow block. Field 2: bucket -1. Then the end of the fields.
_BLOCK_INFO = b"\x01\x00\x02\xff\xff\xff\xff\x00"
_PLAIN_SERIALIZATION = b"\x00"
_WIDTHS = {
    "Bool": 1,
    "Nothing": 1,
    "Date": 2,
    "Date32": 4,
    "DateTime": 4,
    "DateTime64": 8,
    "Time": 4,
    "Time64": 8,
    "IPv4": 4,
    "IPv6": 16,
    "UUID": 16,
}
_TYPE_PIECE = re.compile(r"'(?:[^'\\]|\\.)*'|`(?:[^`\\]|\\.)*`|[(),]|[^(),'`]+")
_ELEMENT_NAME = re.compile(r"^(\w+|`(?:[^`\\]|\\.)*`) ")


def reframe(data: bytes) -> bytes:
    cursor, pieces = _Cursor(data), []
    while cursor.at < len(data):
        start = cursor.at
        columns, rows = cursor.varint(), cursor.varint()
        pieces.append(_BLOCK_INFO)
        for _ in range(columns):
            cursor.string()
            column_type = cursor.string().decode()
            pieces += [data[start : cursor.at], _PLAIN_SERIALIZATION]
            start = cursor.at
            if rows:
                # Each dictionary in the type states its version before any of the data.
                cursor.at += 8 * _dictionaries(column_type)
                cursor.skip(column_type, rows)
        pieces.append(data[start : cursor.at])
    return b"".join(pieces)


def _split(column_type: str) -> tuple[str, list[str]]:
    """`Tuple(a UInt8, b Array(Date))` gives Tuple, and UInt8 and Array(Date)."""
    name, _, inside = column_type.partition("(")
    arguments, depth = [""], 0
    for piece in _TYPE_PIECE.findall(inside[:-1]):
        depth += (piece == "(") - (piece == ")")
        if piece == "," and not depth:
            arguments.append("")
        else:
            arguments[-1] += piece
    return name, [_ELEMENT_NAME.sub("", one.strip()) for one in arguments if one]


def _dictionaries(column_type: str) -> int:
    name, arguments = _split(column_type)
    return 1 if name == "LowCardinality" else sum(map(_dictionaries, arguments))


def _width_bytes(name: str, arguments: list[str]) -> int:
    if bits := re.fullmatch(r"(?:U?Int|B?Float|Enum)(\d+)", name):
        return int(bits[1]) // 8
    if name == "FixedString":
        return int(arguments[0])
    if name == "Decimal":
        digits = int(arguments[0])
        return 4 if digits <= 9 else 8 if digits <= 18 else 16 if digits <= 38 else 32
    if name.startswith("Interval"):
        return 8
    if name not in _WIDTHS:
        raise QueryError(
            f"the type {name} cannot be sent to this client; wrap the column in toString()",
            _NOT_IMPLEMENTED,
        )
    return _WIDTHS[name]


class _Cursor:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self.at = 0

    def varint(self) -> int:
        value, shift, byte = 0, 0, 0x80
        while byte & 0x80:
            byte = self._data[self.at]
            value |= (byte & 0x7F) << shift
            self.at, shift = self.at + 1, shift + 7
        return value

    def uint64(self) -> int:
        self.at += 8
        return int(struct.unpack_from("<Q", self._data, self.at - 8)[0])

    def string(self) -> bytes:
        length = self.varint()
        self.at += length
        return self._data[self.at - length : self.at]

    def skip(self, column_type: str, rows: int) -> None:
        if not rows:
            return
        name, arguments = _split(column_type)
        if name == "String":
            for _ in range(rows):
                length = self.varint()
                self.at += length
        elif name == "SimpleAggregateFunction":
            self.skip(arguments[1], rows)
        elif name == "LowCardinality":
            index_bytes = 1 << (self.uint64() & 0xFF)
            self.skip(re.sub(r"^Nullable\((.*)\)$", r"\1", arguments[0]), self.uint64())
            indexes = self.uint64()
            self.at += indexes * index_bytes
        elif name in ("Nullable", "Tuple", "Array", "Map"):
            if name == "Nullable" or not arguments:
                self.at += rows
            elif name != "Tuple":
                # The last offset is the number of elements.
                self.at += 8 * (rows - 1)
                rows = self.uint64()
            for argument in arguments:
                self.skip(argument, rows)
        else:
            self.at += rows * _width_bytes(name, arguments)
