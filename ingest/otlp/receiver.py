"""The rules of an OTLP server that HTTP and gRPC share."""

import hmac
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from google.protobuf.message import DecodeError, Message
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as logs_service
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics_service
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as trace_service
from prometheus_client import CollectorRegistry, Counter

from flopledger.core.errors import DiskFullError, StoreError
from flopledger.ingest.otlp.batch import Batch, Tally
from flopledger.ingest.otlp.committer import Committer
from flopledger.ingest.otlp.events import add_spans
from flopledger.ingest.otlp.intake import Intake, Read
from flopledger.ingest.otlp.limits import MAX_NESTING, TooLargeError
from flopledger.ingest.otlp.logs import add_logs
from flopledger.ingest.otlp.metrics import add_metrics
from flopledger.ingest.otlp.stray_bytes import with_valid_text
from flopledger.ingest.reading import Format

MAX_BODY_BYTES = 64 * 2**20
MAX_REQUESTS = 4096
# Decoding takes several times a body's size, so the bytes under way are bounded.
MAX_HELD_BYTES = 4 * MAX_BODY_BYTES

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
    read: Read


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
                add_metrics,
            ),
            Signal(
                "/v1/logs",
                "opentelemetry.proto.collector.logs.v1.LogsService",
                logs_service.ExportLogsServiceRequest,
                logs_service.ExportLogsServiceResponse,
                "rejected_log_records",
                partial(add_logs, trainers=trainers, zone=zone),
            ),
            Signal(
                "/v1/traces",
                "opentelemetry.proto.collector.trace.v1.TraceService",
                trace_service.ExportTraceServiceRequest,
                trace_service.ExportTraceServiceResponse,
                "rejected_spans",
                partial(add_spans, zone=zone),
            ),
        )
        self.token = token
        self._committer = committer
        self._lock = threading.Lock()
        self._requests = self._held_bytes = 0
        self._stored = Counter("flopledger_facts", "Facts stored", ["table"], registry=registry)
        self._refused = Counter(
            "flopledger_rejections", "Records or requests left out", ["cause"], registry=registry
        )
        self._intake = Intake(self._submit)

    def close(self) -> None:
        self._intake.close()

    def authorise(self, authorization: str) -> None:
        scheme, _, given = authorization.partition(" ")
        matches = hmac.compare_digest(given.strip().encode(), (self.token or "").encode())
        if self.token and not (matches and scheme.lower() == "bearer"):
            raise RefusalError(401, "bad_token", "send the write token as Authorization: Bearer")

    @contextmanager
    def admitted(self) -> Iterator[Callable[[int], None]]:
        """Gives a function that is told how many bytes the request now takes, and may refuse."""
        own_bytes = 0

        def hold(size_bytes: int) -> None:
            nonlocal own_bytes
            self._reserve(0, size_bytes - own_bytes)
            own_bytes = size_bytes

        self._reserve(1, 0)
        try:
            yield hold
        finally:
            self._reserve(-1, -own_bytes)

    def _reserve(self, requests: int, size_bytes: int) -> None:
        with self._lock:
            requests, size_bytes = requests + self._requests, size_bytes + self._held_bytes
            if requests > MAX_REQUESTS or size_bytes > MAX_HELD_BYTES:
                raise RefusalError(429, "overloaded", "too much is waiting to be stored; retry")
            self._requests, self._held_bytes = requests, size_bytes

    def export(self, signal: Signal, body: bytes) -> Future[Tally]:
        """Done once the facts of this protobuf are on disk, or cannot be. `answer` says which."""
        return self._intake.submit(signal.read, body)

    def mended(self, signal: Signal, body: bytes, exported: Future[Tally]) -> bytes | None:
        """A body to export in place of one that failed only for its text."""
        is_undecodable = isinstance(exported.exception(), DecodeError)
        return with_valid_text(signal.request, body) if is_undecodable else None

    def answer(self, signal: Signal, exported: Future[Tally]) -> Message:
        # Raised again, the error would hold this request's frames, and so its body, in a cycle.
        if error := exported.exception():
            raise _refusal(signal, error)
        tally = exported.result()
        if not tally.rejected:
            return signal.response()
        counted = {signal.rejected_field: sum(tally.rejected.values())}
        return signal.response(
            partial_success=counted | {"error_message": tally.partial_success_message()}
        )

    def commit(self, batch: Batch) -> None:
        try:
            self._submit(batch).result()
        except StoreError as error:
            raise store_away(error) from None

    def _submit(self, batch: Batch) -> Future[None]:
        def count(committed: Future[None]) -> None:
            if error := committed.exception():
                log.warning("%s", error)
                return
            for table, frames in batch.facts.items():
                self._stored.labels(table.name).inc(sum(map(len, frames)))
            for cause, records in batch.left_out().items():
                self._refused.labels(cause).inc(records)

        committed = self._committer.submit(batch)
        committed.add_done_callback(count)
        return committed

    def count(self, refusal: RefusalError) -> None:
        self._refused.labels(refusal.cause).inc()
        batch = Batch()
        batch.reject(refusal.cause, refusal)
        self._committer.submit(batch)


def _refusal(signal: Signal, error: BaseException) -> RefusalError:
    match error:
        case StoreError():
            return store_away(error)
        case MemoryError():
            return out_of_memory()
        case TooLargeError():
            return too_large(error)
        case DecodeError():
            name = signal.request.__name__
            reason = f"the body is not an {name}, or is nested more than {MAX_NESTING} deep"
            return RefusalError(400, "undecodable", reason)
    # The same bytes would fail again, and a sender that retries without end would jam.
    log.error("a request to %s could not be read", signal.path, exc_info=error)
    return RefusalError(400, "unreadable", f"the request could not be read: {error!r}")


def too_large(error: TooLargeError) -> RefusalError:
    return RefusalError(413, "too_large", str(error))


def out_of_memory() -> RefusalError:
    return RefusalError(503, "overloaded", "the service is short of memory; retry")


def store_away(error: StoreError) -> RefusalError:
    """The error's own text, which can name the store's address, is only for the log."""
    if isinstance(error, DiskFullError):
        return RefusalError(503, "disk_full", "the store's disk is full; retry")
    return RefusalError(503, "store_away", "the store cannot be written to now; retry")
