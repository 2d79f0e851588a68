"""OTLP log records to facts, through the parsers that read the same lines from files."""

import logging
import re
import time
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import orjson
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord

from flopledger.core.errors import InputError
from flopledger.core.facts import (
    COLLECTIVES,
    GPU_XIDS,
    LIVE_TRAINER,
    LOG_FACTS,
    LOG_FORMAT_SETTING,
    Kind,
    job_voice,
    pause_voice,
)
from flopledger.core.live_lines import digest_of
from flopledger.core.sdk import SDK_FORMAT
from flopledger.ingest.formats import inspector, kernel_log
from flopledger.ingest.otlp.batch import Batch, plain_attributes, plain_value
from flopledger.ingest.otlp.events import PREFIX, add_events, epoch_text, is_event
from flopledger.ingest.otlp.fabric import NcclLine, add_nccl_lines
from flopledger.ingest.otlp.kubernetes import add_objects, is_object
from flopledger.ingest.otlp.sdk import add_sdk_records
from flopledger.ingest.parsing.logs import setting
from flopledger.ingest.parsing.times import LATEST_US, TimeReader
from flopledger.ingest.parsing.values import amount
from flopledger.ingest.reading import Fact, Format, Reading
from flopledger.ingest.source import Source, plain_line

_INSPECTOR, _KERNEL = inspector.FORMAT.name, kernel_log.FORMAT.name
_log = logging.getLogger(__name__)
_LINE_END = re.compile(r"\r\n?|\n")
_POSITIONS = ("log.file.record_number", "log.file.record_offset")


class _Feed(NamedTuple):
    """One tailed file."""

    format: str
    host: str
    path: str
    job: str | None
    writer: str
    zone: str | None
    sampling_s: tuple[str, str] | None


class _Record(NamedTuple):
    text: str
    position: int | None
    time_us: int | None
    observed_us: int | None


def read_logs(
    request: ExportLogsServiceRequest, trainers: Sequence[Format], zone: str | None
) -> Batch:
    """`zone` is that of local times in logs whose records name none."""
    batch, events, watched, from_sdk = Batch(), [], [], []
    feeds: dict[_Feed, list[_Record]] = defaultdict(list)
    for resource_logs in request.resource_logs:
        resource = plain_attributes(resource_logs.resource.attributes)
        for record in (r for scope in resource_logs.scope_logs for r in scope.log_records):
            attributes = resource | plain_attributes(record.attributes)
            if attributes.get(f"{PREFIX}format") == SDK_FORMAT:
                from_sdk.append(_record(record, attributes).text)
                continue
            if is_event(attributes):
                # The SDK leaves the time out unless it is given one.
                time_ns = record.time_unix_nano or record.observed_time_unix_nano
                events.append({f"{PREFIX}time": epoch_text(time_ns)} | attributes)
                continue
            if is_object(record, attributes):
                watched.append((record, attributes))
                continue
            line = _record(record, attributes)
            batch.hear(str(attributes.get("host.name") or ""), line.observed_us)
            if f"{PREFIX}heartbeat" not in attributes:
                feeds[_feed(attributes, line.text, trainers, zone)].append(line)
            elif job := str(attributes.get(f"{PREFIX}job") or ""):
                batch.hear(job_voice(job), line.observed_us or line.time_us)
                if attributes.get(f"{PREFIX}phase"):
                    batch.hear(pause_voice(job), line.observed_us or line.time_us)
    add_events(batch, events, zone)
    add_sdk_records(batch, from_sdk)
    add_objects(batch, watched)
    for feed, records in feeds.items():
        try:
            _add_feed(batch, feed, records, trainers)
        except InputError as error:
            batch.reject("bad_attribute", f"{feed.path}: {error}", len(records))
        except Exception as error:
            # A fault in one file's parser must not cost the request's other files their lines.
            _log.exception("the lines of %r could not be read", feed.path)
            batch.reject("unreadable", f"{feed.path}: {error!r}", len(records))
    return batch


def _record(record: LogRecord, attributes: Mapping[str, Any]) -> _Record:
    body = plain_value(record.body)
    text = orjson.dumps(body).decode() if isinstance(body, dict) else str(body or "")
    time_us, observed_us = (
        ns // 1000 if 0 < ns // 1000 < LATEST_US else None
        for ns in (record.time_unix_nano, record.observed_time_unix_nano)
    )
    stated = (str(attributes.get(name)) for name in _POSITIONS)
    position = next((int(text) for text in stated if text.isdecimal() and len(text) < 13), None)
    return _Record(text, position, time_us, observed_us)


def _feed(
    attributes: Mapping[str, Any], text: str, trainers: Sequence[Format], zone: str | None
) -> _Feed:
    def stated(name: str) -> str:
        return str(attributes.get(name) or "")

    path = stated("log.file.path") or stated("log.file.name")
    name = stated(f"{PREFIX}format")
    if any(name == trainer.name for trainer in trainers):
        name = LIVE_TRAINER
    elif not name and inspector.SIGNATURE.search(text):
        name = _INSPECTOR
    elif not name:
        name = _KERNEL if kernel_log.SIGNATURE.search(text) else LIVE_TRAINER if path else ""
    sampling_s = stated(f"{PREFIX}sample_window_s"), stated(f"{PREFIX}sample_period_s")
    return _Feed(
        format=name,
        host=stated("host.name"),
        path=path,
        job=stated(f"{PREFIX}job") or None,
        writer=stated(f"{PREFIX}writer") or stated(f"{PREFIX}job"),
        zone=stated(f"{PREFIX}tz") or zone,
        sampling_s=sampling_s if all(sampling_s) else None,
    )


def _add_feed(
    batch: Batch, feed: _Feed, records: list[_Record], trainers: Sequence[Format]
) -> None:
    times = TimeReader(feed.zone)
    if feed.format == _INSPECTOR:
        _add_collectives(batch, feed, records, times)
    elif feed.format == _KERNEL:
        _add_xids(batch, feed, records, times)
    elif feed.format == LIVE_TRAINER and feed.path:
        _add_trainer_lines(batch, feed, records, times, trainers)
    else:
        reason = f"{PREFIX}format is {feed.format!r} and log.file.path is {feed.path!r}"
        batch.reject("unknown_log", f"a record is no event, and its {reason}", len(records))


def _add_collectives(batch: Batch, feed: _Feed, records: list[_Record], times: TimeReader) -> None:
    window_s, period_s = (
        amount(s, "a sampling length", 1e6) for s in feed.sampling_s or ("0", "0")
    )
    reading = Reading(Source(Path(feed.path)), times)
    block = "\n".join(record.text.rstrip("\n") for record in records).encode(errors="replace")
    collectives = inspector.read_blocks(reading, [block])
    if reading.skipped:
        skipped = min(reading.skipped, len(records))
        batch.reject("bad_inspector_record", f"{feed.path}: {reading.warnings()[0]}", skipped)
    else:
        for warning in reading.warnings():
            batch.note("inspector_loss", f"{feed.path}: {warning}")
    # With no path to tell them apart, each process is still a stream of its own.
    for (host, pid), own in collectives.partition_by("host", "pid", as_dict=True).items():
        path = feed.path or f"{host}-pid{pid}.log"
        sampling = {"sample_window_s": window_s, "sample_period_s": period_s}
        batch.add(
            COLLECTIVES,
            own,
            batch.stream(_INSPECTOR, feed.host or host, path, feed.job, writer="", **sampling),
        )


def _add_xids(batch: Batch, feed: _Feed, records: list[_Record], times: TimeReader) -> None:
    rows: list[Fact] = []
    for text, _, time_us, observed_us in records:
        try:
            rows += kernel_log.xid_rows(
                text, host=feed.host or None, time_us=time_us, times=times, read_us=observed_us
            )
        except InputError as error:
            batch.reject("bad_kernel_line", error)
    batch.add(GPU_XIDS, GPU_XIDS.from_rows(rows), batch.stream(_KERNEL, feed.host))


def _add_trainer_lines(
    batch: Batch, feed: _Feed, records: list[_Record], times: TimeReader, trainers: Sequence[Format]
) -> None:
    rows: dict[tuple[Any, ...], Fact] = {}
    faults: dict[int, str] = {}
    of_nccl: list[NcclLine] = []
    received_us = time.time_ns() // 1000
    for record in records:
        # Without a line number, the time that the collector read a line still orders it.
        line = record.position if record.position is not None else record.observed_us
        if line is None:
            batch.reject("no_position", f"{feed.path}: set include_file_record_number")
            continue
        crc = zlib.crc32(record.text.rstrip("\r\n").encode())
        where = {"line": line, "observed": record.observed_us or record.time_us or received_us}
        if "NCCL" in record.text:
            of_nccl.append(NcclLine(line, crc, plain_line(record.text), where["observed"]))
        # A progress bar's updates are one record to a collector, and many lines in a file.
        for part, text in enumerate(_LINE_END.split(record.text.rstrip("\r\n"))):
            try:
                name, facts = _parse(plain_line(text), times, trainers)
            except InputError as error:
                faults[line] = f"{feed.path}: line {line}: {error}"
                continue
            digest = digest_of(crc, part, name)
            for fact in facts:
                rows[line, digest, fact["kind"], fact["name"]] = fact | where | {"digest": digest}
            if name:
                digest = zlib.crc32(name.encode())
                rows[name,] = setting(LOG_FORMAT_SETTING, name) | {"line": -1, "digest": digest}
    for fault in faults.values():
        batch.reject("bad_log_line", fault)
    # Whether a zone was assumed must not depend on which lines a request happens to hold.
    stream = batch.stream(
        LIVE_TRAINER, feed.host, feed.path, feed.job, writer=feed.writer, zone_assumed=not feed.zone
    )
    batch.add(LOG_FACTS, LOG_FACTS.from_rows(list(rows.values())), stream)
    add_nccl_lines(batch, of_nccl, times, stream)


def _parse(
    text: str, times: TimeReader, trainers: Sequence[Format]
) -> tuple[str | None, list[Fact]]:
    """A step line belongs to one trainer, and names it. Any other line is offered to all."""
    facts: list[Fact] = []
    fault = None
    for trainer in trainers:
        assert trainer.parse_line
        try:
            found = list(trainer.parse_line(text, times))
        except InputError as error:
            fault = fault or error
            continue
        if any(fact["kind"] == Kind.STEP for fact in found):
            return trainer.name, found
        facts += found
    if fault:
        raise fault
    return None, facts
