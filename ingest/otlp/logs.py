"""OTLP log records, sorted by what they carry and handed to its reader."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import orjson
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue

from flopledger.core.errors import InputError
from flopledger.core.facts import job_voice, pause_voice
from flopledger.core.sdk import SDK_FORMAT
from flopledger.ingest.otlp import wire
from flopledger.ingest.otlp.batch import Batch, Group, Tally
from flopledger.ingest.otlp.collectives import Piece, add_collectives
from flopledger.ingest.otlp.events import PREFIX, add_events, epoch_text, is_event
from flopledger.ingest.otlp.feeds import INSPECTOR, Feed, feed_of
from flopledger.ingest.otlp.kubernetes import add_objects, is_object
from flopledger.ingest.otlp.limits import check_records
from flopledger.ingest.otlp.lines import Line, add_lines
from flopledger.ingest.otlp.sdk import add_sdk_records
from flopledger.ingest.parsing.times import LATEST_US
from flopledger.ingest.reading import Format

_log = logging.getLogger(__name__)
_POSITIONS = ("log.file.record_number", "log.file.record_offset")
_FORMAT = f"{PREFIX}format"
_IS_A_TRACE = KeyValue(key=_FORMAT, value=AnyValue(string_value=INSPECTOR)).SerializeToString()
_OF_OTHER_RECORDS = {f"{PREFIX}event", f"{PREFIX}step", f"{PREFIX}heartbeat", "k8s.resource.name"}


def read_logs(
    request: ExportLogsServiceRequest, trainers: Sequence[Format], zone: str | None
) -> Batch:
    group = Group.of(1)
    add_logs(group, [request.SerializeToString()], trainers, zone)
    return group.finished()


def add_logs(
    group: Group, bodies: Sequence[bytes], trainers: Sequence[Format], zone: str | None
) -> None:
    """`zone` is that of local times in logs whose records name none."""
    batch = group.batch
    requests = [_Request(batch, tally, trainers, zone) for tally in group.tallies]
    for request, body in zip(requests, bodies, strict=True):
        check_records(body, is_metrics=False)
        request.sort(body)
        request.add_lines_and_objects()
    add_events(batch, [(one.tally, event) for one in requests for event in one.events], zone)
    add_sdk_records(batch, [(one.tally, text) for one in requests for text in one.from_sdk])
    add_collectives(batch, [piece for one in requests for piece in one.pieces])


class _Request:
    def __init__(
        self, batch: Batch, tally: Tally, trainers: Sequence[Format], zone: str | None
    ) -> None:
        self.tally = tally
        self.events: list[dict[str, Any]] = []
        self.from_sdk: list[str] = []
        self.pieces: list[Piece] = []
        self._traces: dict[Feed, list[str]] = defaultdict(list)
        self._batch, self._trainers, self._zone = batch, trainers, zone
        self._lines: dict[Feed, list[Line]] = defaultdict(list)
        self._watched: list[tuple[wire.LogRecord, dict[str, Any]]] = []

    def sort(self, body: bytes) -> None:
        for sent in wire.Logs.FromString(body).resources[:]:
            resource = b"".join(sent.resource[:])
            for scope in sent.scopes[:]:
                self._sort_records(resource, scope.records[:])
        while self._traces:
            feed, texts = self._traces.popitem()
            self.pieces.append(Piece(self.tally, feed, "\n".join(texts).encode(), len(texts)))

    def _sort_records(self, resource: bytes, records: list[wire.LogRecord]) -> None:
        """Nearly all are the Inspector's, and those of one file have the same attributes."""
        known: dict[tuple[bytes, ...], tuple[list[str], list[int]] | None] = {}
        read_ns: dict[str, list[int]] = defaultdict(list)
        stated, texts, times_ns = None, None, list[int]()
        for record in records:
            if (own := record.attributes[:]) != stated:
                stated, key = own, tuple(own)
                if key not in known:
                    feed = _trace_feed(resource, key, self._zone)
                    known[key] = feed and (self._traces[feed], read_ns[feed.host])
                texts, times_ns = known[key] or (None, [])
            if texts is None:
                self._sort_one(record, _attributes(resource, own))
            else:
                texts.append(record.body.string_value or _text(record.body))
                times_ns.append(record.observed_ns)
        for host, own_ns in read_ns.items():
            self._batch.hear(host, _time_us(max(own_ns)) or _latest_us(own_ns))

    def _sort_one(self, record: wire.LogRecord, attributes: dict[str, Any]) -> None:
        if attributes.get(_FORMAT) == SDK_FORMAT:
            self.from_sdk.append(_text(record.body))
        elif is_event(attributes):
            # The SDK leaves the time out unless it is given one.
            time_ns = record.time_ns or record.observed_ns
            self.events.append({f"{PREFIX}time": epoch_text(time_ns)} | attributes)
        elif is_object(record, attributes):
            self._watched.append((record, attributes))
        else:
            line = _line(record, attributes)
            self._batch.hear(str(attributes.get("host.name") or ""), line.observed_us)
            if f"{PREFIX}heartbeat" not in attributes:
                feed = feed_of(attributes, line.text, self._trainers, self._zone)
                if feed.format == INSPECTOR:
                    self._traces[feed].append(line.text)
                else:
                    self._lines[feed].append(line)
            elif job := str(attributes.get(f"{PREFIX}job") or ""):
                self._batch.hear(job_voice(job), line.observed_us or line.time_us)
                if attributes.get(f"{PREFIX}phase"):
                    self._batch.hear(pause_voice(job), line.observed_us or line.time_us)

    def add_lines_and_objects(self) -> None:
        add_objects(self._batch, self.tally, self._watched)
        for feed, lines in self._lines.items():
            try:
                add_lines(self._batch, self.tally, feed, lines, self._trainers)
            except InputError as error:
                self.tally.reject("bad_attribute", f"{feed.path}: {error}", len(lines))
            except Exception as error:
                # A fault in one file's parser must not cost the request's other files their lines.
                _log.exception("the lines of %r could not be read", feed.path)
                self.tally.reject("unreadable", f"{feed.path}: {error!r}", len(lines))


def _attributes(resource: bytes, own: Sequence[bytes]) -> dict[str, Any]:
    return wire.resource_attributes(resource) | dict(map(_attribute, own))


def _described(resource: bytes, own: tuple[bytes, ...], zone: str | None) -> Feed | None:
    attributes = _attributes(resource, own)
    if attributes.get(_FORMAT) == INSPECTOR and _OF_OTHER_RECORDS.isdisjoint(attributes):
        return feed_of(attributes, "", (), zone)
    return None


_remembered = lru_cache(wire.REMEMBERED)(_described)


def _trace_feed(resource: bytes, own: tuple[bytes, ...], zone: str | None) -> Feed | None:
    """None for a record that does not say that it is the Inspector's."""
    size_bytes = len(resource) + sum(map(len, own))
    is_kept = size_bytes <= wire.LONGEST_REMEMBERED_BYTES and _IS_A_TRACE in own
    return (_remembered if is_kept else _described)(resource, own, zone)


@wire.remembered
def _attribute(encoded: bytes) -> tuple[str, Any]:
    pair = KeyValue.FromString(encoded)
    return pair.key, wire.plain_value(pair.value)


def _text(body: AnyValue) -> str:
    plain = wire.plain_value(body)
    return orjson.dumps(plain).decode() if isinstance(plain, dict) else str(plain or "")


def _time_us(time_ns: int) -> int | None:
    return time_ns // 1000 if 0 < time_ns // 1000 < LATEST_US else None


def _latest_us(times_ns: list[int]) -> int | None:
    return max(filter(None, map(_time_us, times_ns)), default=None)


def _line(record: wire.LogRecord, attributes: Mapping[str, Any]) -> Line:
    stated = (str(attributes.get(name)) for name in _POSITIONS)
    position = next((int(text) for text in stated if text.isdecimal() and len(text) < 13), None)
    return Line(
        _text(record.body), position, _time_us(record.time_ns), _time_us(record.observed_ns)
    )
