"""OTLP over HTTP."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, cast

import orjson
from google.protobuf import json_format
from google.protobuf.message import Message
from google.rpc.status_pb2 import Status
from isal import igzip_lib
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from flopledger.ingest.otlp.batch import Tally
from flopledger.ingest.otlp.limits import MAX_NESTING, MAX_PACKED_MEMBERS, TooLargeError, check_json
from flopledger.ingest.otlp.receiver import (
    MAX_BODY_BYTES,
    Receiver,
    RefusalError,
    Signal,
    out_of_memory,
)
from flopledger.ingest.source import zstd

PROTOBUF, JSON = "application/x-protobuf", "application/json"
RETRY_AFTER_S = 5
_SILENT_SENDER_S = 30
# Up to this much is unpacked on the event loop, where it costs less than the way to a thread.
_SMALL_BYTES = 2**20
# OTLP's JSON writes these in hex where protobuf's has base64, and nothing here needs them.
_ID_KEYS = ("traceId", "spanId", "parentSpanId", "trace_id", "span_id", "parent_span_id")
# Its stub gives the class as an instance.
_IsalError = cast(type[Exception], igzip_lib.IsalError)
_TOO_DEEP = re.compile("Message too deep|depth limit exceeded|recursion depth exceeded")
_RPC_CODES = {400: 3, 401: 16, 404: 12, 405: 12, 413: 8, 415: 3, 429: 8, 503: 14}

Handler = Callable[[bytes, Request], Response]
Endpoint = Callable[[Request], Awaitable[Response]]


def otlp_routes(receiver: Receiver) -> list[Route]:
    async def export(signal: Signal, body: bytes, request: Request) -> Response:
        if (content_type := media_type(request)) == JSON:
            body = await run_in_threadpool(_from_json, signal, body)
        elif content_type != PROTOBUF:
            raise RefusalError(415, "bad_content_type", f"send {PROTOBUF} or {JSON}")
        exported = receiver.export(signal, body)
        await _until_done(exported)
        if exported.exception() and (
            mended := await run_in_threadpool(receiver.mended, signal, body, exported)
        ):
            await _until_done(exported := receiver.export(signal, mended))
        return _reply(receiver.answer(signal, exported), request)

    return [
        Route(signal.path, _guarded(receiver, partial(export, signal)), methods=["POST"])
        for signal in receiver.signals
    ]


def writer_endpoint(receiver: Receiver, handle: Handler) -> Endpoint:
    """`handle` is called with the plain body, off the event loop."""
    return _guarded(receiver, lambda body, request: run_in_threadpool(handle, body, request))


async def _until_done(future: Future[Tally]) -> None:
    loop, done = asyncio.get_running_loop(), asyncio.Event()
    future.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(done.set))
    await done.wait()


def _guarded(
    receiver: Receiver, handle: Callable[[bytes, Request], Awaitable[Response]]
) -> Endpoint:
    """Check the token and the limits, and unpack the body."""

    async def endpoint(request: Request) -> Response:
        try:
            receiver.authorise(request.headers.get("authorization", ""))
            if "origin" in request.headers:
                raise RefusalError(403, "from_a_browser", "a web page may not write here")
            with receiver.admitted() as hold:
                body = await _body(request, hold)
                encoding = request.headers.get("content-encoding", "").lower()
                if encoding not in ("", "identity"):
                    body = await _unpacked(body, encoding, hold)
                return await handle(body, request)
        except RefusalError as error:
            return refuse(error, request)
        except TooLargeError as error:
            return refuse(RefusalError(413, "too_large", str(error)), request)
        # Left to the server these two would be a 500, which no sender retries.
        except MemoryError:
            return refuse(out_of_memory(), request)
        except asyncio.CancelledError:
            return refuse(RefusalError(503, "stopping", "the service is stopping; retry"), request)

    def refuse(refusal: RefusalError, request: Request) -> Response:
        receiver.count(refusal)
        return _refused(refusal.status, str(refusal), request)

    return endpoint


async def no_such_route(request: Request, error: Exception) -> Response:
    """A sender logs the cause only if it comes as a Status."""
    assert isinstance(error, HTTPException)
    cause = f"{error.detail}; a receiver takes POST on /v1/metrics, /v1/logs and /v1/traces"
    reply = _refused(error.status_code, cause, request)
    reply.headers.update(error.headers or {})
    return reply


def _refused(status: int, cause: str, request: Request) -> Response:
    reply = _reply(Status(code=_RPC_CODES.get(status, 7), message=cause), request, status)
    if status in (429, 503):
        reply.headers["Retry-After"] = str(RETRY_AFTER_S)
    return reply


def media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def _too_large() -> RefusalError:
    return RefusalError(
        413, "too_large", f"the body is over {MAX_BODY_BYTES // 2**20} MiB; send smaller batches"
    )


async def _body(request: Request, hold: Callable[[int], None]) -> bytes:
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


async def _unpacked(body: bytes, encoding: str, hold: Callable[[int], None]) -> bytes:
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


def _from_json(signal: Signal, body: bytes) -> bytes:
    check_json(body)
    try:
        document = orjson.loads(body or b"{}")
        if not isinstance(document, dict):
            raise ValueError("it is not a JSON object")
        message = json_format.ParseDict(_without_ids(document), signal.request(), True)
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


def _reply(message: Message, request: Request, status: int = 200) -> Response:
    if media_type(request) == PROTOBUF:
        return Response(message.SerializeToString(), status, media_type=PROTOBUF)
    return Response(json_format.MessageToJson(message, indent=None), status, media_type=JSON)
