"""What a request of ClickHouse's HTTP protocol asks for, and who may ask."""

import base64
import email.parser
import email.policy
import hmac
import ipaddress
import zlib
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import Request

from flopledger.sql.limits import BAD_ARGUMENTS, QueryError

AUTHENTICATION_FAILED = 516
QUERY_IS_TOO_LARGE = 229
MAX_REQUEST_BYTES = 2**20
# These steer a connection or session of a real server, and change no answer.
_IGNORED = {
    *("user", "password", "query_id", "quota_key", "session_id", "session_timeout"),
    *("session_check", "close_session", "buffer_size", "wait_end_of_query", "stacktrace"),
    *("enable_http_compression", "send_progress_in_http_headers"),
    *("http_headers_progress_interval_ms", "cancel_http_readonly_queries_on_client_close"),
    *("http_write_exception_in_output_format", "add_http_cors_header"),
}


@dataclass(frozen=True)
class Asked:
    sql: str
    database: str | None
    default_format: str
    parameters: dict[str, str]
    settings: dict[str, str]
    protocol_revision: int


def admit(request: Request, read_token: str | None) -> None:
    if read_token:
        offers = (hmac.compare_digest(one, read_token.encode()) for one in _offered(request))
        if not any(offers):
            raise QueryError(
                "Authentication failed: give the read token as the password", AUTHENTICATION_FAILED
            )
    elif not _is_local(request.headers):
        raise QueryError(
            "with no read token, this port answers only at a loopback address, and no web page",
            AUTHENTICATION_FAILED,
        )


def _offered(request: Request) -> list[bytes]:
    offers = [
        request.query_params.get("password", "").encode(),
        request.headers.get("x-clickhouse-key", "").encode("latin-1"),
    ]
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        offers.append(credentials.strip().encode("latin-1"))
    elif scheme.lower() == "basic":
        try:
            offers.append(base64.b64decode(credentials).partition(b":")[2])
        except ValueError:
            return offers
    return offers


def _is_local(headers: Headers) -> bool:
    """A page can point a name of its own at 127.0.0.1, but Host then gives that name away."""
    if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
        return False
    try:
        host = urlsplit(f"//{headers.get('host', '')}").hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


async def read_request(request: Request) -> Asked:
    fields = dict(request.query_params)
    body = await _body(request)
    content_type = request.headers.get("content-type", "")
    if content_type.startswith("multipart/form-data"):
        fields |= _form_fields(content_type, body)
        body = b""
    if fields.pop("compress", "0") != "0" or fields.pop("decompress", "0") != "0":
        raise _bad("ClickHouse's own block compression is not offered; choose gzip or none")
    revision = fields.pop("client_protocol_version", "0")
    if not (revision.isdecimal() and len(revision) < 10):
        raise _bad("client_protocol_version is not a number")
    sql = "\n".join(filter(None, [fields.pop("query", ""), _text(body)]))
    database = fields.pop("database", request.headers.get("x-clickhouse-database"))
    default_format = fields.pop("default_format", request.headers.get("x-clickhouse-format"))
    parameters = {
        name.removeprefix("param_"): fields.pop(name)
        for name in list(fields)
        if name.startswith("param_")
    }
    settings = {name: value for name, value in fields.items() if name not in _IGNORED}
    return Asked(
        sql, database, default_format or "TabSeparated", parameters, settings, int(revision)
    )


async def _body(request: Request) -> bytes:
    too_large = QueryError(f"the request is over {MAX_REQUEST_BYTES:,} bytes", QUERY_IS_TOO_LARGE)
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_REQUEST_BYTES:
            raise too_large
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding == "identity":
        return body
    if encoding not in ("gzip", "deflate"):
        raise _bad(f"a request may be compressed with gzip or deflate, not {encoding[:20]!r}")
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
    try:
        body = inflater.decompress(body, MAX_REQUEST_BYTES + 1)
    except zlib.error as error:
        raise _bad(f"the request is not valid {encoding}: {error}") from None
    if len(body) > MAX_REQUEST_BYTES:
        raise too_large
    if not inflater.eof:
        raise _bad(f"the request's {encoding} is cut short")
    return body


def _form_fields(content_type: str, body: bytes) -> dict[str, str]:
    """clickhouse-connect sends a form when the parameters are too long for a URL."""
    head = f"Content-Type: {content_type}\r\n\r\n".encode("latin-1")
    form = email.parser.BytesParser(policy=email.policy.HTTP).parsebytes(head + body)
    fields = {}
    for part in form.iter_parts():
        name, value = (
            part.get_param("name", header="content-disposition"),
            part.get_payload(None, True),
        )
        if part.get_filename() or not isinstance(name, str) or not isinstance(value, bytes):
            raise _bad("a form may hold the query and its parameters, but no external table")
        fields[name] = _text(value)
    return fields


def _text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise _bad("the query is not UTF-8 text; this port takes no data to insert") from None


def _bad(reason: str) -> QueryError:
    return QueryError(reason, BAD_ARGUMENTS)
