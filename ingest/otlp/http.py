"""OTLP over HTTP."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial

from google.protobuf import json_format
from google.protobuf.message import Message
from google.rpc.status_pb2 import Status
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from flopledger.ingest.otlp.batch import Tally
from flopledger.ingest.otlp.http_bodies import from_json, read_body, unpacked
from flopledger.ingest.otlp.limits import TooLargeError
from flopledger.ingest.otlp.receiver import Receiver, RefusalError, Signal, out_of_memory, too_large

PROTOBUF, JSON = "application/x-protobuf", "application/json"
RETRY_AFTER_S = 5
# By HTTP status, the google.rpc.Code of the Status that goes with it.
_RPC_CODES = {400: 3, 401: 16, 404: 12, 405: 12, 413: 8, 415: 3, 429: 8, 503: 14}

Handler = Callable[[bytes, Request], Response]
Endpoint = Callable[[Request], Awaitable[Response]]


def otlp_routes(receiver: Receiver) -> list[Route]:
    async def export(signal: Signal, body: bytes, request: Request) -> Response:
        if (content_type := media_type(request)) == JSON:
            body = await run_in_threadpool(from_json, signal, body)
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
                body = await read_body(request, hold)
                encoding = request.headers.get("content-encoding", "").lower()
                if encoding not in ("", "identity"):
                    body = await unpacked(body, encoding, hold)
                return await handle(body, request)
        except RefusalError as error:
            return refuse(error, request)
        except TooLargeError as error:
            return refuse(too_large(error), request)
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


def _reply(message: Message, request: Request, status: int = 200) -> Response:
    if media_type(request) == PROTOBUF:
        return Response(message.SerializeToString(), status, media_type=PROTOBUF)
    return Response(json_format.MessageToJson(message, indent=None), status, media_type=JSON)
