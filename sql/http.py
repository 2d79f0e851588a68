"""The SQL port: ClickHouse's HTTP protocol, read-only, in front of a store."""

import gzip
import sys
import threading
import uuid
import zlib
from collections.abc import AsyncIterator, Callable
from functools import partial

import anyio
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from flopledger.core.errors import StoreError
from flopledger.sql import native
from flopledger.sql.connection import another_client
from flopledger.sql.http_requests import (
    AUTHENTICATION_FAILED,
    QUERY_IS_TOO_LARGE,
    Asked,
    admit,
    read_request,
)
from flopledger.sql.limits import BAD_ARGUMENTS, READONLY, Limits, QueryError
from flopledger.sql.read_only import NETWORK_ERROR, Reader

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_UNKNOWN_DATABASE = 81
_TIMEOUT_EXCEEDED = 159
_TOO_MANY_SIMULTANEOUS_QUERIES = 202
# Any other failure is the query's own, and gets 400. Drivers try again after a 503.
_STATUSES = {
    AUTHENTICATION_FAILED: 403,
    READONLY: 403,
    _UNKNOWN_DATABASE: 404,
    _TIMEOUT_EXCEEDED: 408,
    QUERY_IS_TOO_LARGE: 413,
    _TOO_MANY_SIMULTANEOUS_QUERIES: 503,
    NETWORK_ERROR: 503,
}
_COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    "zstd": partial(zstd.compress, level=1),
    "gzip": partial(gzip.compress, compresslevel=1),
    "deflate": partial(zlib.compress, level=1),
}
# A result holds users' text, so no browser may run it, embed it or keep it.
_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": "sandbox",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_CHUNK_BYTES = 2**18


def sql_app(location: str, *, read_token: str | None, limits: Limits | None = None) -> Starlette:
    """This process must have the store open (`connection.connect`) while the app serves."""
    port = _SqlPort(location, read_token, limits or Limits.from_environment())
    # Every path goes the same way, so that no request's password is left for an access log.
    return Starlette(routes=[Route("/{path:path}", port)])


class _SqlPort:
    def __init__(self, location: str, read_token: str | None, limits: Limits) -> None:
        self._location = location
        self._read_token = read_token
        self._limits = limits
        self._reader: Reader | None = None
        self._reader_lock = threading.Lock()
        self._turns = anyio.Semaphore(limits.concurrent)
        self._threads = anyio.CapacityLimiter(limits.concurrent)
        self._requests = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(dict(scope), receive)
        # The server's access log prints this, and it may hold `password=`.
        scope["query_string"] = b""
        path, is_query = request.path_params["path"], request.method == "POST"
        response: Response
        try:
            if path == "ping" or not (path or is_query or "query" in request.query_params):
                response = PlainTextResponse("Ok.\n")
            elif path or request.method not in ("GET", "POST"):
                status = 404 if path else 405
                response = PlainTextResponse("Send a query to / with GET or POST.\n", status)
            else:
                admit(request, self._read_token)
                await self._serve(request, send)
                return
        except ClientDisconnect:
            return
        except QueryError as error:
            response = _error_response(error)
        await response(scope, receive, send)

    async def _serve(self, request: Request, send: Send) -> None:
        limits = self._limits
        busy = QueryError("too many queries at once; try again", _TOO_MANY_SIMULTANEOUS_QUERIES)
        if self._requests >= limits.concurrent + limits.waiting:
            raise busy
        self._requests += 1
        try:
            with anyio.move_on_after(limits.seconds) as patience:
                asked = await read_request(request)
                await self._turns.acquire()
            if patience.cancelled_caught:
                raise busy
            # The turn lasts until the result has left, which bounds the results held in memory.
            try:
                if not await request.is_disconnected():
                    response = await anyio.to_thread.run_sync(
                        self._answer, asked, _encoding(request), limiter=self._threads
                    )
                    with anyio.move_on_after(limits.seconds):
                        await response(request.scope, request.receive, send)
            finally:
                self._turns.release()
        finally:
            self._requests -= 1

    def _answer(self, asked: Asked, encoding: str | None) -> Response:
        reader = self._open_reader()
        # Clients that are given no database name this one.
        if asked.database not in (None, "", "default", reader.database):
            raise QueryError(f"the only database here is {reader.database}", _UNKNOWN_DATABASE)
        if not asked.sql.strip():
            raise QueryError("the request holds no query", BAD_ARGUMENTS)
        answer = reader.run(asked.sql, asked.default_format, asked.parameters, asked.settings)
        body = answer.body
        # clickhouse-connect names an older revision, sees that it was not used, and does without.
        is_new = asked.protocol_revision >= native.FIRST_REVISION_WITH_COLUMN_FLAGS
        if is_new and answer.output_format.lower() == "native":
            body = native.reframe(body)
        headers = {
            **_HEADERS,
            "X-ClickHouse-Format": answer.output_format,
            "X-ClickHouse-Query-Id": str(uuid.uuid4()),
        }
        if encoding and body:
            body = _COMPRESSORS[encoding](body)
            headers["Content-Encoding"] = encoding
        headers["Content-Length"] = str(len(body))
        return StreamingResponse(_chunks(body), 200, headers, _media_type(answer.output_format))

    def _open_reader(self) -> Reader:
        with self._reader_lock:
            try:
                self._reader = self._reader or Reader(another_client(self._location), self._limits)
            except StoreError:
                raise QueryError("the store does not answer", NETWORK_ERROR) from None
            return self._reader


async def _chunks(body: bytes) -> AsyncIterator[bytes]:
    for start in range(0, len(body), _CHUNK_BYTES):
        yield body[start : start + _CHUNK_BYTES]


def _encoding(request: Request) -> str | None:
    offers = request.headers.get("accept-encoding", "").replace(" ", "").lower().split(",")
    accepted = {
        name for name, _, q in (one.partition(";q=") for one in offers) if q.strip("0.") or not q
    }
    return next((name for name in _COMPRESSORS if name in accepted), None)


def _media_type(output_format: str) -> str:
    name = output_format.lower()
    if name.startswith(("native", "arrow", "parquet", "orc", "avro", "msgpack", "rowbinary")):
        return "application/octet-stream"
    if "json" in name:
        is_lines = name.endswith(("eachrow", "lines", "jsonl", "ndjson"))
        return "application/x-ndjson" if is_lines else "application/json"
    if name.startswith(("tsv", "tabseparated")):
        return "text/tab-separated-values"
    return "text/csv" if name.startswith("csv") else "text/plain"


def _error_response(error: QueryError) -> Response:
    return PlainTextResponse(
        f"Code: {error.code}. DB::Exception: {error}\n",
        _STATUSES.get(error.code, 400),
        {**_HEADERS, "X-ClickHouse-Exception-Code": str(error.code)},
    )
