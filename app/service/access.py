"""The read token, as Prometheus and browsers send it."""

import base64
import hmac

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response


def refuse_reader(request: Request, token: str | None) -> Response | None:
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
