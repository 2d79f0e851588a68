"""The events of a Chrome trace, a block at a time, so that its size does not bound memory."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from flopledger.core.errors import InputError
from flopledger.ingest.parsing.json_values import json_object
from flopledger.ingest.parsing.values import NOT_A_NUMBER
from flopledger.ingest.source import MAX_DOCUMENT_BYTES, Source

_OPENING = re.compile(rb'\A\s*\[|"traceEvents"\s*:\s*\[')
_BETWEEN_EVENTS = re.compile(rb'\}\s*(,)\s*\{\s*"(?:ph|name|cat|args|pid|tid|ts|dur|id|bp)"')
_SEARCHED_BYTES = 2**16
# The events of a block this small stay in the processor's cache, which halves their cost.
_BLOCK_BYTES = 2**19
_AT_BYTE = re.compile(r"(?:JSON is malformed: )?(.*) \(byte (\d+)\)")


class Args(msgspec.Struct, gc=False):
    correlation: Any = None
    device: Any = None
    dtype: Any = None
    op: Any = msgspec.field(name="Collective name", default=None)
    inputs: Any = msgspec.field(name="In msg nelems", default=None)
    outputs: Any = msgspec.field(name="Out msg nelems", default=None)
    group: Any = msgspec.field(name="Process Group Name", default=None)
    description: Any = msgspec.field(name="Process Group Description", default=None)
    members: Any = msgspec.field(name="Process Group Ranks", default=None)
    group_size: Any = msgspec.field(name="Group size", default=None)
    source: Any = msgspec.field(name="Src Rank", default=None)
    target: Any = msgspec.field(name="Dst Rank", default=None)
    seq: Any = msgspec.field(name="Seq", default=None)
    dims: msgspec.Raw = msgspec.field(name="Input Dims", default=msgspec.Raw())
    types: msgspec.Raw = msgspec.field(name="Input type", default=msgspec.Raw())


class Event(msgspec.Struct, gc=False):
    name: str | None = None
    cat: str | None = None
    pid: int | str | None = None
    tid: int | str | None = None
    ts: float | None = None
    dur: float | None = None
    args: msgspec.Raw = msgspec.Raw()
    """Few events need theirs. It keeps its whole block alive, unless it is copied."""


_DECODER = msgspec.json.Decoder(list[Event], strict=False)
_ARGS = msgspec.json.Decoder(Args, strict=False)


def args_of(raw: msgspec.Raw) -> Args:
    """Every argument is optional, so a set of them that makes no sense is only unknown."""
    try:
        return _ARGS.decode(raw)
    except UnicodeDecodeError:
        return args_of(msgspec.Raw(_repaired(bytes(raw))))
    except (msgspec.DecodeError, RecursionError):
        return Args()


class ChromeTrace:
    def __init__(self, source: Source) -> None:
        self.fields: dict[str, Any] = {}
        """Those beside `traceEvents`. They are whole once all events have been read."""
        self._source = source
        self._bytes_done = 0

    def events(self) -> Iterator[list[Event]]:
        blocks = self._source.blocks(_BLOCK_BYTES)
        held, searched = bytearray(), 0
        while not (opening := _OPENING.search(held, max(searched - _SEARCHED_BYTES, 0))):
            searched = len(held)
            if not (block := next(blocks, b"")) or len(held) > MAX_DOCUMENT_BYTES:
                raise InputError("not a whole trace: it has no traceEvents")
            held += block
        before, held = bytes(held[: opening.end()]), held[opening.end() :]
        self._bytes_done = len(before)
        for block in blocks:
            if (cut := _last_cut(held)) is not None:
                try:
                    yield self._decode(b"".join((held[:cut], b"]")))
                    self._bytes_done += cut + 1
                    held = held[cut + 1 :]
                except _CutShortError:
                    pass  # the cut fell inside an event
            if len(held) > MAX_DOCUMENT_BYTES:
                raise self._fault("an event that does not end", 0)
            held += block
        yield self._finish(before, bytes(held))

    def _finish(self, before: bytes, held: bytes) -> list[Event]:
        try:
            try:
                events, after = self._decode(held), b""
            except _TrailingError as rest:
                events, after = self._decode(held[: rest.at]), held[rest.at :]
        except _CutShortError:
            raise self._fault("the trace is cut short", len(held)) from None
        if before.lstrip() != b"[":
            try:
                self.fields = json_object((before + b"]" + after).decode(errors="replace"))
            except InputError:
                raise InputError("the fields before or after traceEvents are not JSON") from None
        return events

    def _decode(self, listed: bytes, *, repair: bool = True) -> list[Event]:
        """`listed` is a list without its opening bracket."""
        try:
            return _DECODER.decode(b"[" + listed)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            located = _AT_BYTE.fullmatch(str(error))
            reason, at = (located[1], int(located[2]) - 1) if located else (str(error), 0)
        if reason == "trailing characters":
            raise _TrailingError(listed.rindex(b"]", 0, at) + 1)
        if "truncated" in reason or at >= len(listed) - 1:
            raise _CutShortError
        if repair and (repaired := _repaired(listed)) != listed:
            return self._decode(repaired, repair=False)
        raise self._fault(f"not a JSON trace: {reason}", at)

    def _fault(self, reason: str, at: int) -> InputError:
        """Lines are counted only now, which spares every sound file the pass."""
        left, line = self._bytes_done + at, 1
        for block in self._source.blocks():
            line += block.count(b"\n", 0, max(left, 0))
            left -= len(block)
        return InputError(f"{reason}, at byte {self._bytes_done + at:,}", line)


class _CutShortError(Exception):
    pass


class _TrailingError(Exception):
    def __init__(self, at: int) -> None:
        self.at = at


def _last_cut(held: bytearray) -> int | None:
    for searched_bytes in (_SEARCHED_BYTES // 32, _SEARCHED_BYTES):
        if cuts := list(_BETWEEN_EVENTS.finditer(held, max(len(held) - searched_bytes, 0))):
            return cuts[-1].start(1)
    return None


def _repaired(listed: bytes) -> bytes:
    """At the same length, so that positions hold."""
    text = re.sub("[\udc80-\udcff]", "?", listed.decode(errors="surrogateescape"))
    return NOT_A_NUMBER.sub(lambda found: found[1] + b"0".ljust(len(found[2])), text.encode())
