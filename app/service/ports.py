"""Listen on a port, and stop after the requests under way are answered."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import grpc
import uvicorn
from starlette.types import ASGIApp

from flopledger.app.service.settings import ServiceSettings
from flopledger.core.errors import FlopledgerError

_DRAIN_S = 20
_SETTLE_S = 1


def _taken(settings: ServiceSettings, port: int, flag: str, reason: str) -> FlopledgerError:
    return FlopledgerError(f"cannot listen on {settings.listen} port {port} ({flag}): {reason}")


def listen(settings: ServiceSettings, port: int, flag: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.listen else socket.AF_INET
    try:
        return socket.create_server((settings.listen, port), family=family, backlog=2048)
    except OSError as error:
        raise _taken(settings, port, flag, error.strerror or str(error)) from None


@contextmanager
def http_port(app: ASGIApp, settings: ServiceSettings, port: int, flag: str) -> Iterator[int]:
    """Each port has a thread and an event loop of its own, so that none can hold up another."""
    listener = listen(settings, port, flag)
    config = uvicorn.Config(
        app,
        access_log=False,  # a URL can hold a token
        lifespan="off",
        log_config=None,
        log_level="warning",
        server_header=False,
        timeout_keep_alive=120,
        timeout_graceful_shutdown=_DRAIN_S,
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name=flag)
    bound_port = listener.getsockname()[1]
    thread.start()
    try:
        yield bound_port
    finally:
        server.should_exit = True
        thread.join(_SETTLE_S)
        while thread.is_alive():
            # An idle TLS client need not answer a close, and must not hold up the stop.
            server.force_exit = not server.server_state.tasks
            thread.join(0.1)
        listener.close()


@contextmanager
def grpc_port(server: grpc.Server, settings: ServiceSettings) -> Iterator[int]:
    port = settings.otlp_grpc_port
    address = (
        f"[{settings.listen}]:{port}" if ":" in settings.listen else f"{settings.listen}:{port}"
    )
    try:
        if settings.tls_key and settings.tls_cert:
            pair = settings.tls_key.read_bytes(), settings.tls_cert.read_bytes()
            port = server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        else:
            port = server.add_insecure_port(address)
    except RuntimeError:
        raise _taken(settings, port, "--otlp-grpc-port", "it is in use or not allowed") from None
    server.start()
    try:
        yield port
    finally:
        server.stop(_DRAIN_S).wait()
