"""Who reaches the dashboard."""

import anyio
import pytest
from starlette.responses import PlainTextResponse

from flopledger.app.service.access import BrowserGate


def ask(token, kind="http", **headers):
    """The first message of the reply."""
    sent = []

    async def inner(scope, receive, send):
        if kind == "websocket":
            await send({"type": "websocket.accept"})
        else:
            await PlainTextResponse("", headers={"Access-Control-Allow-Origin": "*"})(
                scope, receive, send
            )

    async def send(message):
        sent.append(message)

    pairs = [(k.encode(), v.encode()) for k, v in ({"host": "localhost:8501"} | headers).items()]
    scope = {"type": kind, "scheme": "http", "path": "/", "headers": pairs}
    anyio.run(BrowserGate(inner, token, [], "https://gpus.example.org/ledger"), scope, None, send)
    return sent[0]


@pytest.mark.parametrize(
    ("token", "headers", "status"),
    [
        (None, {}, 200),
        (None, {"origin": "http://localhost:8501"}, 200),
        (None, {"origin": "https://gpus.example.org"}, 200),
        (None, {"origin": "http://localhost:9999"}, 403),
        (None, {"host": "rebound.invalid"}, 403),
        ("t", {}, 401),
        ("t", {"cookie": "flopledger_reader=t"}, 401),
        ("t", {"authorization": "Bearer t", "host": "any.invalid"}, 200),
        ("t", {"authorization": "Bearer t", "origin": "null"}, 403),
    ],
)
def test_pages_and_the_socket_have_one_gate(token, headers, status):
    reply = ask(token, **headers)
    assert reply["status"] == status
    assert b"access-control-allow-origin" not in dict(reply["headers"])
    opened = ask(token, "websocket", **headers)["type"] == "websocket.accept"
    assert opened == (status == 200)


def test_the_token_is_traded_for_a_cookie_that_opens_the_socket():
    cookie = dict(ask("secret", authorization="Bearer secret")["headers"])[b"set-cookie"].decode()
    assert "secret" not in cookie
    pair = cookie.partition(";")[0]
    assert ask("secret", "websocket", cookie=pair)["type"] == "websocket.accept"
    assert ask("changed", "websocket", cookie=pair)["type"] == "websocket.close"
