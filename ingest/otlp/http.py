"""OTLP over HTTP."""

import asyncio
import zlib
from collections.abc import Awaitable, Callable
from typing import Any

import orjson
from google.protobuf import json_format
from google.protobuf.message import DecodeError, Message
from google.rpc.status_pb2 import Status
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from flopledger.ingest.otlp.receiver import MAX_BODY_BYTES, Receiver, RefusalError, Signal
from flopledger.ingest.source import zstd

PROTOBUF, JSON = "application/x-protobuf", "application/json"
RETRY_AFTER_S = 5
_SILENT_SENDER_S = 30
# OTLP's JSON writes these in hex where protobuf's has base64, and nothing here needs them.
_ID_KEYS = ("traceId", "spanId", "parentSpanId", "trace_id", "span_id", "parent_span_id")
_RPC_CODES = {400: 3, 401: 16, 413: 8, 415: 3, 429: 8, 503: 14}

Handler = Callable[[bytes, Request], Response]


def otlp_routes(receiver: Receiver) -> list[Route]:
    def exporter(signal: Signal) -> Handler:
        def export(body: bytes, request: Request) -> Response:
            message = _decode(signal, body, media_type(request))
            return _reply(receiver.export(signal, message), request)

        return export

    return [
        Route(signal.path, writer_endpoint(receiver, exporter(signal)), methods=["POST"])
        for signal in receiver.signals
    ]


def writer_endpoint(
    receiver: Receiver, handle: Handler
) -> Callable[[Request], Awaitable[Response]]:
    """Check the token and limits, then call `handle` with the plain body, off the event loop."""

    def work(body: bytes, request: Request) -> Response:
        plain = _decompress(body, request.headers.get("content-encoding", "").lower())
        with receiver.holding(len(plain)):
            return handle(plain, request)

    async def endpoint(request: Request) -> Response:
        try:
            receiver.authorise(request.headers.get("authorization", ""))
            if "origin" in request.headers:
                raise RefusalError(403, "from_a_browser", "a web page may not write here")
            with receiver.admitted():
                return await run_in_threadpool(work, await _body(request), request)
        except RefusalError as refusal:
            receiver.count(refusal)
            status = Status(code=_RPC_CODES.get(refusal.status, 7), message=str(refusal))
            reply = _reply(status, request, refusal.status)
            if refusal.status in (429, 503):
                reply.headers["Retry-After"] = str(RETRY_AFTER_S)
            return reply

    return endpoint


def media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def _too_large() -> RefusalError:
    return RefusalError(
        413, "too_large", f"the body is over {MAX_BODY_BYTES // 2**20} MiB; send smaller batches"
    )


async def _body(request: Request) -> bytes:
    body, size_bytes = bytearray(), 0
    try:
        chunks = request.stream()
        while (chunk := await asyncio.wait_for(anext(chunks, None), _SILENT_SENDER_S)) is not None:
            size_bytes += len(chunk)
            if size_bytes <= MAX_BODY_BYTES:
                body += chunk
            # A sender that is cut off mid-body sees a dropped connection, and retries for ever.
            elif size_bytes > 16 * MAX_BODY_BYTES:
                break
    except (ClientDisconnect, TimeoutError):
        raise RefusalError(503, "cut_short", "the body stopped coming; retry") from None
    if size_bytes > MAX_BODY_BYTES:
        raise _too_large()
    return bytes(body)


def _decompress(body: bytes, encoding: str) -> bytes:
    if encoding in ("", "identity"):
        return body
    if encoding not in ("gzip", "deflate", "zlib", "zstd"):
        raise RefusalError(415, "bad_encoding", f"{encoding[:40]!r} is not gzip, deflate or zstd")
    plain = bytearray()
    try:
        while body:
            # 47 lets zlib tell a gzip header from its own.
            stream = zstd.ZstdDecompressor() if encoding == "zstd" else zlib.decompressobj(47)
            plain += stream.decompress(body, MAX_BODY_BYTES + 1 - len(plain))
            if len(plain) > MAX_BODY_BYTES:
                raise _too_large()
            if not stream.eof:
                raise zlib.error("it is cut short")
            body = stream.unused_data
    except (zlib.error, zstd.ZstdError) as error:
        raise RefusalError(
            400, "undecodable", f"the body is not valid {encoding}: {error}"
        ) from None
    return bytes(plain)


def _decode(signal: Signal, body: bytes, content_type: str) -> Message:
    if content_type not in (PROTOBUF, JSON):
        raise RefusalError(415, "bad_content_type", f"send {PROTOBUF} or {JSON}")
    try:
        if content_type == PROTOBUF:
            return signal.request.FromString(body)
        document = orjson.loads(body or b"{}")
        if not isinstance(document, dict):
            raise ValueError("it is not a JSON object")
        return json_format.ParseDict(_without_ids(document), signal.request(), True)
    except (
        DecodeError,
        json_format.Error,
        ValueError,
        TypeError,
        OverflowError,
        RecursionError,
    ) as error:
        reason = f"the body is not an {signal.request.__name__}: {str(error)[:200]}"
        raise RefusalError(400, "undecodable", reason) from None


def _without_ids(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_ids(item) for key, item in value.items() if key not in _ID_KEYS}
    return [_without_ids(item) for item in value] if isinstance(value, list) else value


def _reply(message: Message, request: Request, status: int = 200) -> Response:
    if media_type(request) == PROTOBUF:
        return Response(message.SerializeToString(), status, media_type=PROTOBUF)
    return Response(json_format.MessageToJson(message, indent=None), status, media_type=JSON)
