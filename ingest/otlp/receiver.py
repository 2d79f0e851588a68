"""The rules of an OTLP server that HTTP and gRPC share."""

import hmac
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import Message
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as logs_service
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics_service
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as trace_service
from prometheus_client import CollectorRegistry, Counter

from flopledger.core.errors import StoreError
from flopledger.ingest.otlp.batch import Batch
from flopledger.ingest.otlp.committer import Committer
from flopledger.ingest.otlp.events import read_spans
from flopledger.ingest.otlp.logs import read_logs
from flopledger.ingest.otlp.metrics import read_metrics
from flopledger.ingest.reading import Format

MAX_BODY_BYTES = 64 * 2**20
MAX_REQUESTS = 32
_MAX_HELD_BYTES = 2 * MAX_BODY_BYTES

log = logging.getLogger(__name__)


class RefusalError(Exception):
    """A whole request is turned away. `status` is HTTP's; gRPC has its own for each."""

    def __init__(self, status: int, cause: str, message: str) -> None:
        super().__init__(message)
        self.status, self.cause = status, cause


@dataclass(frozen=True)
class Signal:
    path: str
    service: str
    request: type[Message]
    response: Callable[..., Message]
    rejected_field: str
    read: Callable[[Any], Batch]


class Receiver:
    def __init__(
        self,
        committer: Committer,
        registry: CollectorRegistry,
        *,
        token: str | None,
        trainers: Sequence[Format],
        zone: str | None,
    ) -> None:
        self.signals = (
            Signal(
                "/v1/metrics",
                "opentelemetry.proto.collector.metrics.v1.MetricsService",
                metrics_service.ExportMetricsServiceRequest,
                metrics_service.ExportMetricsServiceResponse,
                "rejected_data_points",
                read_metrics,
            ),
            Signal(
                "/v1/logs",
                "opentelemetry.proto.collector.logs.v1.LogsService",
                logs_service.ExportLogsServiceRequest,
                logs_service.ExportLogsServiceResponse,
                "rejected_log_records",
                lambda request: read_logs(request, trainers, zone),
            ),
            Signal(
                "/v1/traces",
                "opentelemetry.proto.collector.trace.v1.TraceService",
                trace_service.ExportTraceServiceRequest,
                trace_service.ExportTraceServiceResponse,
                "rejected_spans",
                lambda request: read_spans(request, zone),
            ),
        )
        self.token = token
        self._committer = committer
        self._lock = threading.Lock()
        self._in_use = {"requests": 0, "bytes": 0}
        self._stored = Counter("flopledger_facts", "Facts stored", ["table"], registry=registry)
        self._refused = Counter(
            "flopledger_rejections", "Records or requests left out", ["cause"], registry=registry
        )

    def authorise(self, authorization: str) -> None:
        scheme, _, given = authorization.partition(" ")
        matches = hmac.compare_digest(given.strip().encode(), (self.token or "").encode())
        if self.token and not (matches and scheme.lower() == "bearer"):
            raise RefusalError(401, "bad_token", "send the write token as Authorization: Bearer")

    def admitted(self) -> AbstractContextManager[None]:
        return self._reserved("requests", 1, MAX_REQUESTS)

    def holding(self, size_bytes: int) -> AbstractContextManager[None]:
        """Decoding takes several times a body's size, so the bytes under way are bounded."""
        return self._reserved("bytes", size_bytes, _MAX_HELD_BYTES)

    @contextmanager
    def _reserved(self, what: str, amount: int, most: int) -> Iterator[None]:
        with self._lock:
            if self._in_use[what] + amount > most:
                raise RefusalError(429, "overloaded", "too much is waiting to be stored; retry")
            self._in_use[what] += amount
        try:
            yield
        finally:
            with self._lock:
                self._in_use[what] -= amount

    def export(self, signal: Signal, request: Message) -> Message:
        """Returns only once the request's facts are on disk."""
        try:
            batch = signal.read(request)
        except Exception as error:
            # The same bytes would fail again, and a sender that retries without end would jam.
            log.exception("a request to %s could not be read", signal.path)
            raise RefusalError(
                400, "unreadable", f"the request could not be read: {error!r}"
            ) from None
        self.commit(batch)
        if not batch.rejected:
            return signal.response()
        partial = {signal.rejected_field: batch.rejected.total()}
        return signal.response(
            partial_success=partial | {"error_message": batch.partial_success_message()}
        )

    def commit(self, batch: Batch) -> None:
        try:
            self._committer.submit(batch).result()
        except StoreError as error:
            log.warning("%s", error)
            raise RefusalError(
                503, "store_away", "the store cannot be written to now; retry"
            ) from None
        for table, frames in batch.facts.items():
            self._stored.labels(table.name).inc(sum(map(len, frames)))
        for cause, records in (batch.rejected + batch.noted).items():
            self._refused.labels(cause).inc(records)

    def count(self, refusal: RefusalError) -> None:
        self._refused.labels(refusal.cause).inc()
        batch = Batch()
        batch.reject(refusal.cause, refusal)
        self._committer.submit(batch)
