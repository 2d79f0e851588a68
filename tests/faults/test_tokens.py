"""Every route of every port, as the running service's own tables list them."""

import base64
import re
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import grpc
import pytest
import urllib3
import uvicorn
from starlette.routing import Mount, WebSocketRoute

from flopledger.app.cli.serve import serve, service_settings
from flopledger.app.service import run

from live import PORT_FLAGS, free_ports

pytestmark = [pytest.mark.embedded, pytest.mark.system]

READ, WRITE = "read-hush", "write-hush"
OPEN_TO_ALL = {"/healthz", "/readyz"}
FOR_READERS = {"/metrics"}
METHODS = ("GET", "POST", "PUT", "DELETE")
HANDSHAKE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": base64.b64encode(bytes(16)).decode(),
}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """`apps` has each HTTP app by its port, and `methods` those of gRPC."""
    found = SimpleNamespace(
        apps={}, methods=[], **dict(zip(PORT_FLAGS, free_ports(4), strict=True))
    )
    run_server, make_handler = uvicorn.Server.run, grpc.method_handlers_generic_handler
    has_begun = threading.Semaphore(0)

    def noting_app(server, sockets):
        found.apps[sockets[0].getsockname()[1]] = server.config.app
        has_begun.release()
        run_server(server, sockets)

    def noting_methods(name, methods):
        found.methods += [f"/{name}/{method}" for method in methods]
        return make_handler(name, methods)

    flags = [f"--{name}-port={getattr(found, name)}" for name in PORT_FLAGS]
    flags += [f"--read-token={READ}", f"--write-token={WRITE}"]
    flags += ["--store", str(tmp_path_factory.mktemp("tokens") / "store")]
    with pytest.MonkeyPatch.context() as patch, ExitStack() as parts:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("no-config")))
        patch.setattr(uvicorn.Server, "run", noting_app)
        patch.setattr(grpc, "method_handlers_generic_handler", noting_methods)
        with serve.make_context("serve", flags) as context:
            run._start(parts, service_settings(context.params), (), threading.Event())
        # OTLP, SQL, and the SQL port of the dashboard's own.
        assert all(has_begun.acquire(timeout=30) for _ in range(3))
        yield found


def walk(routes, prefix=""):
    """Each route's path with its parameters filled in, its methods, and its headers."""
    for route in routes:
        path = prefix + re.sub(r"\{.*?\}", "x", route.path)
        if isinstance(route, Mount):
            yield f"{path}/", METHODS, {}
            yield from walk(route.routes, path)
        elif isinstance(route, WebSocketRoute):
            yield path, ("GET",), HANDSHAKE
        else:
            yield path, route.methods or METHODS, {}


def ways_to_offer(*tokens):
    yield {}
    for token in ("", "wrong", READ[:-1], WRITE[:-1], *tokens):
        basic = base64.b64encode(f"default:{token}".encode()).decode()
        yield from ({"Authorization": f"Bearer {token}"}, {"Authorization": f"Basic {basic}"})
        yield from ({"X-ClickHouse-Key": token}, {"Cookie": f"flopledger_reader={token}"})


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def status(port, method, path, headers):
    with urllib3.HTTPConnectionPool("127.0.0.1", port, timeout=90, retries=False) as pool:
        reply = pool.request(method, path, headers=headers, preload_content=False)
        reply.close()
        return reply.status


def test_otlp_over_http(service):
    port = getattr(service, "otlp-http")
    routes = [route for route in walk(service.apps[port].routes) if route[0] not in OPEN_TO_ALL]
    assert {"/v1/logs", "/v1/facts/x", "/metrics"} < {path for path, _, _ in routes}
    for path, methods, more in routes:
        own, other = (READ, WRITE) if path in FOR_READERS else (WRITE, READ)
        for method in methods:
            refusals = {status(port, method, path, more | way) for way in ways_to_offer(other)}
            assert refusals == {401}, (method, path)
            assert status(port, method, path, more | bearer(own)) != 401, (method, path)


def test_otlp_over_grpc(service):
    address = f"127.0.0.1:{getattr(service, 'otlp-grpc')}"
    assert len(service.methods) >= 3
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        for call in map(channel.unary_unary, service.methods):
            for way in ways_to_offer(READ):
                with pytest.raises(grpc.RpcError) as refusal:
                    call(b"", timeout=30, metadata=[(k.lower(), v) for k, v in way.items()])
                assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
            assert call(b"", timeout=30, metadata=[("authorization", f"Bearer {WRITE}")]) == b""


def test_sql_and_the_dashboards_own_sql(service):
    others = {p: app for p, app in service.apps.items() if p != getattr(service, "otlp-http")}
    for port, app in others.items():
        wrong = (WRITE,) if port == service.sql else (WRITE, READ)
        for path, methods, _ in [*walk(app.routes), ("/", METHODS, {})]:
            asked = f"{path}?query=SELECT+1"
            statuses = {
                status(port, m, asked, way) for m in methods for way in ways_to_offer(*wrong)
            }
            assert statuses == ({403, 405} if path == "/" else {404}), path
    assert status(service.sql, "POST", "/?query=SELECT+1", bearer(READ)) == 200
    for change in ("TRUNCATE+TABLE+streams", "INSERT+INTO+streams+(stream)+SELECT+1"):
        assert status(service.sql, "POST", f"/?query={change}", bearer(READ)) == 403


def test_the_dashboard_and_its_socket(service):
    import streamlit as st

    routes = list(walk(st.App(lambda: None)._build_starlette_app().routes))
    (socket_path,) = (path for path, _, more in routes if more)
    for path, methods, more in routes:
        ways = [more | way for way in ways_to_offer(WRITE)]
        statuses = {status(service.dashboard, m, path, way) for m in methods for way in ways}
        assert statuses == {403 if more else 401}, path
    assert status(service.dashboard, "GET", "/", bearer(READ)) == 200
    assert status(service.dashboard, "GET", socket_path, HANDSHAKE | bearer(READ)) == 101
