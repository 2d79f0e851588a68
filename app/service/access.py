"""The read token, as Prometheus and browsers send it."""

import base64
import hmac
from collections.abc import Iterable
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_COOKIE = "flopledger_reader"
_POLICY_VIOLATION = 1008


def refuse_reader(request: HTTPConnection, token: str | None) -> Response | None:
    scheme, _, given = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
    if scheme.lower() == b"basic":
        try:
            given = base64.b64decode(given).partition(b":")[2]
        except ValueError:
            given = b""
    if not token or hmac.compare_digest(given.strip(), token.encode()):
        return None
    message = "Send the read token as a bearer token, or as the password.\n"
    return PlainTextResponse(message, 401, {"WWW-Authenticate": 'Basic realm="flopledger"'})


class BrowserGate:
    """In front of the dashboard: its pages, its downloads and its WebSocket."""

    def __init__(
        self, app: ASGIApp, token: str | None, own_names: Iterable[str], public_url: str | None
    ) -> None:
        self._app, self._token = app, token
        self._own_names = {"localhost", "127.0.0.1", "::1", *own_names}
        self._public_host = urlsplit(public_url or "").netloc
        # Not every browser sends a password with a WebSocket, so it is traded for a cookie.
        self._pass = token and hmac.new(token.encode(), _COOKIE.encode(), "sha256").hexdigest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                # Streamlit lets any site read its replies once its own checks are off.
                del headers["Access-Control-Allow-Origin"]
                if self._pass:
                    secure = "; Secure" * (scope["scheme"] == "https")
                    cookie = f"{_COOKIE}={self._pass}; Path=/; HttpOnly; SameSite=Lax{secure}"
                    headers.append("Set-Cookie", cookie)
            await send(message)

        if scope["type"] == "lifespan" or not (refusal := self._refusal(HTTPConnection(scope))):
            await self._app(scope, receive, send_with_headers)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": _POLICY_VIOLATION})
        else:
            await refusal(scope, receive, send)

    def _refusal(self, request: HTTPConnection) -> Response | None:
        origin = request.headers.get("origin")
        own_origins = {request.headers.get("host"), self._public_host} - {""}
        if origin and origin.partition("://")[2] not in own_origins:
            return PlainTextResponse("Another site may not read this; see --public-url.\n", 403)
        if not self._pass:
            # With no token, another site could read this by pointing its own name at loopback.
            if request.url.hostname in self._own_names:
                return None
            return PlainTextResponse("Use localhost, or set --public-url to this address.\n", 403)
        if hmac.compare_digest(request.cookies.get(_COOKIE, "").encode(), self._pass.encode()):
            return None
        return refuse_reader(request, self._token)
