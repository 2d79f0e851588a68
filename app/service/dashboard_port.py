"""The dashboard port. Streamlit runs in a child process, from the first request on."""

import json
import logging
import secrets
import select
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from urllib.parse import urlsplit

from flopledger.app.service.ports import http_port, listen
from flopledger.app.service.settings import ServiceSettings
from flopledger.sql.http import sql_app

_POLL_S = 0.2
_RESTART_AFTER_S = 2
_STOP_WITHIN_S = 5

log = logging.getLogger(__name__)


@contextmanager
def dashboard_port(settings: ServiceSettings) -> Iterator[int]:
    """The child gets a read-only SQL port of its own, and never the store's password."""
    token = secrets.token_urlsafe()
    private = replace(settings, listen="127.0.0.1", tls_cert=None, tls_key=None)
    queries = sql_app(settings.store, read_token=token)
    with (
        listen(settings, settings.dashboard_port, "--dashboard-port") as listener,
        http_port(queries, private, 0, "the dashboard's queries") as sql_port,
    ):
        orders = {
            "descriptor": listener.fileno(),
            "sql_url": private.local_url(sql_port),
            "sql_token": token,
            "read_token": settings.read_token,
            "own_names": [settings.listen, urlsplit(settings.public_url or "").hostname],
            "public_url": settings.public_url,
            "tls_files": settings.tls_cert and [str(settings.tls_cert), str(settings.tls_key)],
            "label": settings.label,
        }
        stopping = threading.Event()
        keeper = threading.Thread(target=_keep, args=(listener, json.dumps(orders), stopping))
        keeper.start()
        try:
            yield listener.getsockname()[1]
        finally:
            stopping.set()
            keeper.join()


def _keep(listener: socket.socket, orders: str, stopping: threading.Event) -> None:
    """Requests wait in the socket's queue while the child starts, or starts again."""
    while not stopping.is_set():
        if not select.select([listener], [], [], _POLL_S)[0]:
            continue
        # -P keeps the working folder out of its import path.
        command = [sys.executable, "-P", "-m", "flopledger.app.service.dashboard_process"]
        child = subprocess.Popen(
            command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], start_new_session=True
        )
        assert child.stdin
        # It ends when this pipe closes, and so cannot outlive a service that is killed.
        with suppress(BrokenPipeError), child.stdin as pipe:
            pipe.write(orders.encode() + b"\n")
            pipe.flush()
            while child.poll() is None and not stopping.wait(_POLL_S):
                pass
        try:
            status = child.wait(_STOP_WITHIN_S)
        except subprocess.TimeoutExpired:
            child.kill()
            status = child.wait()
        if not stopping.wait(_RESTART_AFTER_S):
            log.warning("the dashboard ended with status %d; the next request restarts it", status)
