"""Send one request. What comes back never holds the URL, which may be a secret."""

import ipaddress
import logging
import os
import ssl
import time
from email.utils import parsedate_to_datetime
from functools import cache
from http.client import responses
from typing import NamedTuple

import httpx2

from flopledger.alerts.receivers.base import Request

_MOST_REPLY_BYTES = 4096
_LONGEST_RETRY_AFTER_S = 3600

# It logs each request's URL.
logging.getLogger("httpx2").setLevel(logging.WARNING)


class Reply(NamedTuple):
    status: int | None
    """None when there was no answer."""
    text: str
    body: bytes = b""
    retry_after_s: float = 0


def send(request: Request, timeout_s: float) -> Reply:
    headers = {"User-Agent": "flopledger", "Accept-Encoding": "identity", **request.headers}
    if request.body is not None:
        headers["Content-Type"] = "application/json"
    method = "GET" if request.body is None else "POST"
    try:
        with (
            _client(httpx2.URL(request.url), timeout_s) as client,
            client.stream(method, request.url, content=request.body, headers=headers) as answer,
        ):
            status = answer.status_code
            text = f"HTTP {status} {responses.get(status, '')}".strip()
            text += ", and redirects are not followed" if 300 <= status < 400 else ""
            body = b"" if answer.is_success else next(answer.iter_raw(), b"")[:_MOST_REPLY_BYTES]
            return Reply(status, text, body, _retry_after_s(answer.headers.get("retry-after", "")))
    except httpx2.TimeoutException:
        return Reply(None, f"no answer in {timeout_s:g} s")
    except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError) as error:
        return Reply(None, _cause(error))


def _client(url: httpx2.URL, timeout_s: float) -> httpx2.Client:
    try:
        is_local = ipaddress.ip_address(url.host).is_loopback
    except ValueError:
        is_local = url.host == "localhost"
    # A client with a transport of its own uses no proxy from the environment.
    transport = httpx2.HTTPTransport(verify=_trust()) if is_local else None
    return httpx2.Client(
        verify=_trust(), timeout=timeout_s, follow_redirects=False, transport=transport
    )


@cache
def _trust() -> ssl.SSLContext:
    return httpx2.create_ssl_context()


def _cause(error: BaseException) -> str:
    """From the error's kind and number, because its message can name the host."""
    inner: BaseException | None = error
    while inner:
        if isinstance(inner, ssl.SSLCertVerificationError):
            return "its TLS certificate is not trusted, or is for another name"
        if isinstance(inner, ssl.SSLError):
            return "the TLS handshake failed"
        if isinstance(inner, OSError) and inner.errno:
            return os.strerror(inner.errno) if inner.errno > 0 else "its host name is not found"
        inner = inner.__cause__ or inner.__context__
    return f"the request failed ({type(error).__name__})"


def _retry_after_s(text: str) -> float:
    try:
        is_number = text.strip().replace(".", "", 1).isdecimal()
        wait_s = float(text) if is_number else parsedate_to_datetime(text).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0
    return min(max(wait_s, 0), _LONGEST_RETRY_AFTER_S)
