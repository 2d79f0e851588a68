"""Log records and spans whose `flopledger.` attributes are a row of an event table."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from flopledger.core.errors import InputError
from flopledger.core.place_facts import PLACE_FACTS
from flopledger.ingest.formats import event_table
from flopledger.ingest.otlp.batch import Batch, Group, Tally
from flopledger.ingest.otlp.limits import check_records
from flopledger.ingest.otlp.wire import plain_attributes
from flopledger.ingest.parsing.place_records import parse_place
from flopledger.ingest.parsing.times import TimeReader

PREFIX = "flopledger."


def is_event(attributes: Mapping[str, Any]) -> bool:
    return f"{PREFIX}event" in attributes or f"{PREFIX}step" in attributes


def epoch_text(time_ns: int) -> str | None:
    return f"{time_ns // 10**9}.{time_ns // 1000 % 10**6:06}" if time_ns else None


def add_events(batch: Batch, records: list[tuple[Tally, dict[str, Any]]], zone: str | None) -> None:
    if not records:
        return
    rows, places, readers = [], [], cache(TimeReader)
    for tally, attributes in records:
        fields = {k.removeprefix(PREFIX): v for k, v in attributes.items() if k.startswith(PREFIX)}
        try:
            times = readers(str(fields.get("tz") or zone or "") or None)
            if fields.get("event") == "place":
                places.append(parse_place(fields, times))
            else:
                rows.append(event_table.parse_event(fields, times))
        except InputError as error:
            tally.reject("bad_event", error)
    for table, frame in (
        *event_table.frames(rows).items(),
        (PLACE_FACTS, PLACE_FACTS.from_rows(places)),
    ):
        if not frame.is_empty():
            batch.add(table, frame, batch.stream(event_table.FORMAT.name, ""))


def add_spans(group: Group, bodies: Sequence[bytes], zone: str | None) -> None:
    """A span is an event that ends when it does and lasts as long."""
    for body in bodies:
        check_records(body, is_metrics=False)
    records = []
    sent = (
        (tally, resource_spans)
        for tally, body in zip(group.tallies, bodies, strict=True)
        for resource_spans in ExportTraceServiceRequest.FromString(body).resource_spans
    )
    for tally, resource_spans in sent:
        resource = plain_attributes(resource_spans.resource.attributes)
        for span in (span for scope in resource_spans.scope_spans for span in scope.spans):
            attributes = resource | plain_attributes(span.attributes)
            if f"{PREFIX}job" not in attributes:
                tally.reject("unknown_span", f"a span has no {PREFIX}job attribute")
                continue
            implied = {
                f"{PREFIX}event": span.name.removeprefix(PREFIX),
                f"{PREFIX}time": epoch_text(span.end_time_unix_nano),
                f"{PREFIX}duration_s": (span.end_time_unix_nano - span.start_time_unix_nano) / 1e9,
            }
            records.append((tally, implied | attributes))
    add_events(group.batch, records, zone)
