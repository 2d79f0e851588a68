"""Load a pickle that holds plain data, without running any of it."""

import io
import pickle
import pickletools
from dataclasses import dataclass
from typing import Any, NoReturn, cast

from flopledger.core.errors import InputError

_NOT_PLAIN = "the pickle asks for a class or a function; only plain data is loaded"
MAX_DEPTH = 100
# A dump names each frame of a stack once, and then refers to it from thousands of entries.
MAX_EXPANSION, FREE_EXPANSION_BYTES = 500, 2**24
_LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_ROLES = {
    **dict.fromkeys(("BINGET", "LONG_BINGET"), "get"),
    **dict.fromkeys(("BINPUT", "LONG_BINPUT", "MEMOIZE"), "put"),
    **dict.fromkeys(("EMPTY_LIST", "EMPTY_DICT", "EMPTY_SET", "EMPTY_TUPLE"), "open"),
    **dict.fromkeys(("APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS"), "fill"),
    **dict.fromkeys(("TUPLE", "TUPLE1", "TUPLE2", "TUPLE3"), "tuple"),
    **dict.fromkeys(("PROTO", "FRAME"), "skip"),
    "MARK": "mark",
    "STOP": "stop",
}


def _described(opcode: pickletools.OpcodeInfo) -> tuple[str, int, int]:
    """Its role, its argument's size, and how many values it takes: 0 for all since a mark."""
    size_bytes, taken = opcode.arg.n if opcode.arg else 0, opcode.stack_before
    is_scalar = not taken and size_bytes != pickletools.UP_TO_NEWLINE and "EXT" not in opcode.name
    role = _ROLES.get(opcode.name, "scalar" if is_scalar else opcode.name)
    if pickletools.markobject in taken:
        return role, size_bytes, 0
    # A container that is filled stays on the stack.
    return role, size_bytes, len(taken) - (role == "fill")


_OPCODES = {ord(opcode.code): _described(opcode) for opcode in pickletools.opcodes}


class _NoClasses(pickle.Unpickler):
    def find_class(self, module_name: str, global_name: str, /) -> NoReturn:
        raise InputError(_NOT_PLAIN)


@dataclass(slots=True)
class _Container:
    size_bytes: int = 1
    """With each reference written out."""
    depth: int = 1
    is_shared: bool = False

    def fill(self, parts: list["_Value"], most_bytes: int) -> None:
        size_bytes = self.size_bytes
        for part in parts:
            if isinstance(part, int):
                size_bytes += part
            else:
                size_bytes += part.size_bytes
                self.depth = max(self.depth, part.depth + 1)
        self.size_bytes = size_bytes
        if self.is_shared or size_bytes > most_bytes or self.depth > MAX_DEPTH:
            raise InputError("a pickle that is nested too deeply, or repeats itself without end")


_Value = _Container | int
"""Of anything but a container, only the size matters."""


def load_plain(data: bytes) -> Any:
    try:
        _check_shape(data)
        return _NoClasses(io.BytesIO(data)).load()
    except InputError:
        raise
    except LookupError:
        raise InputError("a damaged or cut-short pickle") from None
    except Exception as error:  # pickle documents no closed set of errors
        raise InputError(f"a damaged or cut-short pickle: {str(error)[:200]}") from None


def _check_shape(data: bytes) -> None:
    """A dry run. The loader trusts any stated length, and hashes keys to any depth.

    It reads the opcodes itself, since `pickletools.genops` would make this a quarter slower.
    """
    stack: list[_Value] = []
    marks: list[int] = []
    memo: dict[int, _Value] = {}
    at, most_bytes = 0, max(FREE_EXPANSION_BYTES, MAX_EXPANSION * len(data))
    while True:
        role, size_bytes, taken = _OPCODES[data[at]]
        start, at = at + 1, at + 1 + size_bytes
        if size_bytes in _LENGTH_BYTES:
            at = start + _LENGTH_BYTES[size_bytes]
            at += int.from_bytes(data[start:at], "little")
        if role == "get":
            stack.append(value := memo[int.from_bytes(data[start:at], "little")])
            if not isinstance(value, int):
                value.is_shared = True
        elif role == "scalar":
            stack.append(1 + at - start)
        elif role == "put":
            index = int.from_bytes(data[start:at], "little") if size_bytes else len(memo)
            if index > len(data):
                raise ValueError("a memo index is out of range")
            memo[index] = stack[-1]
        elif role == "open":
            stack.append(_Container())
        elif role == "mark":
            marks.append(len(stack))
        elif role in ("fill", "tuple"):
            first = -taken or marks.pop()
            parts, stack[first:] = stack[first:], [_Container()] if role == "tuple" else []
            cast(_Container, stack[-1]).fill(parts, most_bytes)
        elif role == "stop":
            return
        elif role != "skip":
            raise InputError(_NOT_PLAIN)
