"""Start the service's parts, wait for a signal, and stop them in reverse."""

import gc
import logging
import resource
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress

from prometheus_client import CollectorRegistry, ProcessCollector
from starlette.applications import Starlette

from flopledger.app.service.alerting import Alerting, silence_route
from flopledger.app.service.analysis import Analysis
from flopledger.app.service.dashboard_port import dashboard_port
from flopledger.app.service.facts_api import facts_routes
from flopledger.app.service.health import RunningJobs, health_routes
from flopledger.app.service.ports import grpc_port, http_port
from flopledger.app.service.settings import ServiceSettings
from flopledger.app.service.shared_store import SharedStore
from flopledger.app.service.snapshot_api import snapshot_route
from flopledger.core.errors import StoreError
from flopledger.ingest.otlp.committer import Committer
from flopledger.ingest.otlp.grpc import grpc_server
from flopledger.ingest.otlp.http import no_such_route, otlp_routes
from flopledger.ingest.otlp.receiver import Receiver
from flopledger.ingest.reading import Format
from flopledger.sql.connection import (
    Service,
    announce_service,
    another_client,
    connect,
    is_url,
    public_name,
    running_service,
)
from flopledger.sql.expiry import set_retention
from flopledger.sql.http import sql_app
from flopledger.sql.publishing import DEFAULTS_STATE, write_state
from flopledger.sql.store import Store

log = logging.getLogger(__name__)


def serve(
    settings: ServiceSettings,
    trainers: Sequence[Format],
    on_ready: Callable[[str], None] = lambda otlp_url: None,
    stopping: threading.Event | None = None,
) -> None:
    settings.check()
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("flopledger").setLevel(logging.INFO)
    _make_room_for_senders()
    stopping = stopping or threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stopping.set())
    with ExitStack() as parts:
        on_ready(_start(parts, settings, trainers, stopping))
        stopping.wait()
        log.info("stopping: answering the requests under way")
    log.info("stopped")


def _make_room_for_senders() -> None:
    # Every node keeps a few connections open, and the usual limit is 1,024 files.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # A request takes the interpreter several times, and by default waits 5 ms each time that
    # another thread has it.
    sys.setswitchinterval(0.001)
    # A group of requests makes many short-lived objects, and few cycles.
    gc.freeze()
    gc.set_threshold(50_000)


def _start(
    parts: ExitStack,
    settings: ServiceSettings,
    trainers: Sequence[Format],
    stopping: threading.Event,
) -> str:
    """Returns the URL of the OTLP/HTTP port."""
    location, roles = settings.store, settings.roles
    if running_service(location):
        raise StoreError(f"another `flopledger serve` holds the store {location}")
    store = Store(
        parts.enter_context(connect(location, create=True, cluster=settings.store_cluster))
    )
    log.info("store: %s", public_name(location))
    shared = SharedStore(Store(another_client(location)))
    registry = CollectorRegistry(auto_describe=False)
    ProcessCollector(registry=registry)

    alerting = None
    if settings.owns_alerts:
        alerting = Alerting(
            location,
            settings.alerts,
            settings.public_url or settings.local_url(settings.dashboard_port),
            settings.interval_s,
            registry,
            is_woken="analysis" in roles,
        )
        alerting.start()
        parts.callback(alerting.stop)
    elif settings.alerts.receivers:
        log.warning("alerts: not sent from here, but by worker 0 with the role `alerts`")

    analysis = None
    if "analysis" in roles:
        # Kept in the store, so that other workers and `import` analyse with the same.
        write_state(store, DEFAULTS_STATE, settings.defaults.to_json())
        if settings.worker[0] == 0:
            set_retention(store, settings.retention_days)
            registry.register(RunningJobs(shared))
        analysis = Analysis(
            lambda: Store(another_client(location)), settings.worker, settings.interval_s, registry
        )
        if alerting:
            analysis.on_results = alerting.wake
        analysis.start()
        parts.callback(analysis.stop)

    sql_url = None
    if "sql" in roles:
        app = sql_app(location, read_token=settings.read_token)
        port = parts.enter_context(http_port(app, settings, settings.sql_port, "--sql-port"))
        sql_url = settings.local_url(port)
        log.info("SQL: %s", sql_url)
    if "dashboard" in roles:
        port = parts.enter_context(dashboard_port(settings))
        log.info("dashboard: %s", settings.public_url or settings.local_url(port))

    def is_alive() -> bool:
        return all(part.is_alive() for part in (analysis, alerting) if part)

    routes = health_routes(shared, registry, settings.read_token, is_alive, stopping.is_set)
    if "receiver" in roles:
        committer = parts.enter_context(closing(Committer(Store(another_client(location)))))
        receiver = Receiver(
            committer,
            registry,
            token=settings.write_token,
            trainers=trainers,
            zone=settings.defaults.tz,
        )
        parts.callback(receiver.close)
        log.info(
            "OTLP over gRPC: port %d",
            parts.enter_context(grpc_port(grpc_server(receiver), settings)),
        )
        routes += [*otlp_routes(receiver), silence_route(receiver, shared)]
        routes.append(snapshot_route(receiver, location))
        routes += facts_routes(receiver, shared, analysis.catch_up if analysis else lambda: True)
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys((404, 405), no_such_route))
    port = parts.enter_context(
        http_port(app, settings, settings.otlp_http_port, "--otlp-http-port")
    )
    otlp_url = settings.local_url(port)
    if not is_url(location):
        service = Service(
            sql_url=sql_url,
            otlp_url=otlp_url if "receiver" in roles else None,
            read_token=settings.read_token,
            write_token=settings.write_token,
            ca_file=str(settings.tls_cert.resolve()) if settings.tls_cert else None,
        )
        announce_service(location, service)
    log.info("%s: %s", "OTLP over HTTP" if "receiver" in roles else "health", otlp_url)
    return otlp_url
