"""The body of an HTTP request: read within the limits, unpacked, and turned from JSON."""

import asyncio
import re
from collections.abc import Callable
from typing import Any, cast

import orjson
from google.protobuf import json_format
from isal import igzip_lib
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request

from flopledger.ingest.otlp.limits import MAX_NESTING, MAX_PACKED_MEMBERS, TooLargeError, check_json
from flopledger.ingest.otlp.receiver import MAX_BODY_BYTES, RefusalError, Signal
from flopledger.ingest.source import zstd

_SILENT_SENDER_S = 30
# Up to this much is unpacked on the event loop, where it costs less than the way to a thread.
_SMALL_BYTES = 2**20
# OTLP's JSON writes these in hex where protobuf's has base64, and nothing here needs them.
_ID_KEYS = ("traceId", "spanId", "parentSpanId", "trace_id", "span_id", "parent_span_id")
# Its stub gives the class as an instance.
_IsalError = cast(type[Exception], igzip_lib.IsalError)
_TOO_DEEP = re.compile("Message too deep|depth limit exceeded|recursion depth exceeded")


def _too_large() -> RefusalError:
    return RefusalError(
        413, "too_large", f"the body is over {MAX_BODY_BYTES // 2**20} MiB; send smaller batches"
    )


async def read_body(request: Request, hold: Callable[[int], None]) -> bytes:
    chunks: list[bytes] = []
    size_bytes, refusal = 0, None
    try:
        async with asyncio.timeout(_SILENT_SENDER_S) as patience:
            async for chunk in request.stream():
                if chunks and chunk:
                    patience.reschedule(asyncio.get_running_loop().time() + _SILENT_SENDER_S)
                size_bytes += len(chunk)
                try:
                    if size_bytes > MAX_BODY_BYTES:
                        raise _too_large()
                    if not refusal:
                        hold(size_bytes)
                        chunks.append(chunk)
                except RefusalError as error:
                    # A sender that is cut off mid-body sees a dropped connection, and no reason.
                    refusal, chunks = error, [b""]
                    hold(0)
                if size_bytes > 16 * MAX_BODY_BYTES:
                    break
    except (ClientDisconnect, TimeoutError):
        raise RefusalError(503, "cut_short", "the body stopped coming; retry") from None
    if refusal:
        raise refusal
    return b"".join(chunks)


async def unpacked(body: bytes, encoding: str, hold: Callable[[int], None]) -> bytes:
    if encoding not in ("gzip", "deflate", "zlib", "zstd"):
        raise RefusalError(415, "bad_encoding", f"{encoding[:40]!r} is not gzip, deflate or zstd")
    plain = None
    # gzip ends with its plain size. That is only a hint, but it lets one call do all the work.
    if (size_bytes := int.from_bytes(body[-4:], "little")) <= _SMALL_BYTES and encoding == "gzip":
        plain = _decompress(body, encoding, size_bytes)
    if plain is None:
        plain = await run_in_threadpool(_decompress, body, encoding, MAX_BODY_BYTES)
    if plain is None:
        raise _too_large()
    hold(len(plain))
    return plain


def _decompress(body: bytes, encoding: str, most_bytes: int) -> bytes | None:
    """None if it comes to more than `most_bytes`."""
    members: list[bytes] = []
    try:
        while body:
            # Each member costs a copy of the rest.
            if len(members) == MAX_PACKED_MEMBERS:
                raise TooLargeError(f"over {MAX_PACKED_MEMBERS} {encoding} members")
            wrapping = igzip_lib.DECOMP_GZIP if body[:2] == b"\x1f\x8b" else igzip_lib.DECOMP_ZLIB
            stream = (
                zstd.ZstdDecompressor()
                if encoding == "zstd"
                else igzip_lib.IgzipDecompressor(wrapping)
            )
            members.append(stream.decompress(body, most_bytes + 1))
            if (most_bytes := most_bytes - len(members[-1])) < 0:
                return None
            if not stream.eof:
                raise EOFError("it is cut short")
            body = stream.unused_data
    except (EOFError, _IsalError, zstd.ZstdError) as error:
        raise RefusalError(
            400, "undecodable", f"the body is not valid {encoding}: {error}"
        ) from None
    return b"".join(members)


def from_json(signal: Signal, body: bytes) -> bytes:
    check_json(body)
    try:
        document = orjson.loads(body or b"{}")
        if not isinstance(document, dict):
            raise ValueError("it is not a JSON object")
        message = json_format.ParseDict(
            _without_ids(document), signal.request(), ignore_unknown_fields=True
        )
    except (json_format.Error, ValueError, TypeError, OverflowError, RecursionError) as error:
        is_deep = isinstance(error, RecursionError) or _TOO_DEEP.search(str(error))
        cause = f"it is nested more than {MAX_NESTING} deep" if is_deep else str(error)[:200]
        reason = f"the body is not an {signal.request.__name__}: {cause}"
        raise RefusalError(400, "undecodable", reason) from None
    return message.SerializeToString()


def _without_ids(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_ids(item) for key, item in value.items() if key not in _ID_KEYS}
    return [_without_ids(item) for item in value] if isinstance(value, list) else value
