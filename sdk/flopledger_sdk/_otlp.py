"""Send records as OTLP logs, through a provider of our own: the application's is not touched."""

from __future__ import annotations

import importlib
import inspect
import logging
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

from flopledger_sdk._place import first_set

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_LOGS_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
_PROTOCOLS = ("OTEL_EXPORTER_OTLP_LOGS_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
_ATTRIBUTES = {"flopledger.format": "sdk"}

_writing = threading.local()


def wants_otlp(environment: Mapping[str, str]) -> bool:
    is_off = environment.get("OTEL_LOGS_EXPORTER", "").strip().lower() == "none"
    return bool(
        environment.get("FLOPLEDGER_ENDPOINT")
        or (not is_off and first_set(environment, *_ENDPOINTS))
    )


class Otlp:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self.complaint = ""
        self._exporter, endpoint = _exporter(environment)
        # An address can hold a password.
        self.name = (urlsplit(endpoint).netloc or endpoint).rpartition("@")[2]
        self._logs = _module("opentelemetry.sdk.logs", "opentelemetry.sdk._logs")
        resources = importlib.import_module("opentelemetry.sdk.resources")
        self._context = importlib.import_module("opentelemetry.context")
        self._resource = resources.Resource.create()
        self._made = _Keeper()
        provider = self._logs.LoggerProvider(resource=self._resource, shutdown_on_exit=False)
        provider.add_log_record_processor(self._made)
        self._logger = provider.get_logger("flopledger_sdk")
        self._takes_fields = "body" in inspect.signature(self._logger.emit).parameters
        for name in list(logging.root.manager.loggerDict):
            if name.startswith("opentelemetry.exporter"):
                logging.getLogger(name).addFilter(_is_not_ours)

    def write(self, records: Sequence[str]) -> None:
        _writing.sink = self
        self._made.records = []
        for record in records:
            self._emit(record)
        # Otherwise an instrumented application would trace our requests.
        key = getattr(self._context, "_SUPPRESS_INSTRUMENTATION_KEY", "suppress_instrumentation")
        token = self._context.attach(self._context.set_value(key, True))
        try:
            result = self._exporter.export(self._made.records)
        finally:
            self._context.detach(token)
        if result.name != "SUCCESS":
            raise OSError(self.complaint or "the export failed")
        self.complaint = ""

    def _emit(self, body: str) -> None:
        now_ns = time.time_ns()
        fields = {"timestamp": now_ns, "observed_timestamp": now_ns}
        if self._takes_fields:
            self._logger.emit(body=body, attributes=_ATTRIBUTES, **fields)
            return
        # Before 1.38 the caller makes the record, and its encoder needs all of these.
        severity = importlib.import_module("opentelemetry._logs").SeverityNumber.INFO
        record = self._logs.LogRecord(
            body=body,
            attributes=_ATTRIBUTES,
            resource=self._resource,
            severity_number=severity,
            **dict.fromkeys(("trace_id", "span_id", "trace_flags"), 0),
            **fields,
        )
        self._logger.emit(record)


class _Keeper:
    """A log record processor that only keeps what it is given, in that version's own type."""

    def __init__(self) -> None:
        self.records: list[Any] = []

    def on_emit(self, record: Any, *context: Any, **named: Any) -> None:
        self.records.append(record)

    emit = on_emit

    def enabled(self, *context: Any, **named: Any) -> bool:
        return True


def _exporter(environment: Mapping[str, str]) -> tuple[Any, str]:
    """The exporter reads the standard variables itself: headers, TLS, compression and timeout."""
    arguments: dict[str, Any] = {}
    transport, endpoint = "http", environment.get("FLOPLEDGER_ENDPOINT", "")
    if endpoint:
        endpoint = endpoint if "://" in endpoint else f"http://{endpoint}"
        arguments["endpoint"] = f"{endpoint.rstrip('/')}/v1/logs"
    elif first_set(environment, *_PROTOCOLS).strip() == "grpc":
        transport = "grpc"
    # The standard endpoint may be another vendor's, so our token goes only to our own.
    if endpoint and (token := environment.get("FLOPLEDGER_WRITE_TOKEN")):
        arguments["headers"] = {"authorization": f"Bearer {token}"}
    package = f"opentelemetry.exporter.otlp.proto.{transport}"
    module = _module(f"{package}.log_exporter", f"{package}._log_exporter")
    return module.OTLPLogExporter(**arguments), endpoint or first_set(environment, *_ENDPOINTS)


def _module(name: str, before_1_46: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        return importlib.import_module(before_1_46)


def _is_not_ours(record: logging.LogRecord) -> bool:
    """The exporter logs every retry. Its first words are kept for our one warning."""
    if sink := getattr(_writing, "sink", None):
        sink.complaint = sink.complaint or record.getMessage()
    return not sink
