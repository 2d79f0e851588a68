"""Lines of trainers' and kernels' logs to facts, through the parsers that read them from files."""

import re
import time
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from flopledger.core.errors import InputError
from flopledger.core.facts import GPU_XIDS, LIVE_TRAINER, LOG_FACTS, LOG_FORMAT_SETTING, Kind
from flopledger.core.live_lines import digest_of
from flopledger.ingest.formats import kernel_log
from flopledger.ingest.otlp.batch import Batch, Tally
from flopledger.ingest.otlp.events import PREFIX
from flopledger.ingest.otlp.fabric import NcclLine, add_nccl_lines
from flopledger.ingest.otlp.feeds import KERNEL, Feed
from flopledger.ingest.parsing.logs import setting
from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.reading import Fact, Format
from flopledger.ingest.source import plain_line

_LINE_END = re.compile(r"\r\n?|\n")


class Line(NamedTuple):
    text: str
    position: int | None
    time_us: int | None
    observed_us: int | None


def add_lines(
    batch: Batch, tally: Tally, feed: Feed, records: list[Line], trainers: Sequence[Format]
) -> None:
    times = TimeReader(feed.zone)
    if feed.format == KERNEL:
        _add_xids(batch, tally, feed, records, times)
    elif feed.format == LIVE_TRAINER and feed.path:
        _add_trainer_lines(batch, tally, feed, records, times, trainers)
    else:
        reason = f"{PREFIX}format is {feed.format!r} and log.file.path is {feed.path!r}"
        tally.reject("unknown_log", f"a record is no event, and its {reason}", len(records))


def _add_xids(
    batch: Batch, tally: Tally, feed: Feed, records: list[Line], times: TimeReader
) -> None:
    rows: list[Fact] = []
    for text, _, time_us, observed_us in records:
        times.read_us = observed_us
        try:
            rows += kernel_log.xid_rows(
                text, host=feed.host or None, time_us=time_us, times=times, read_us=observed_us
            )
        except InputError as error:
            tally.reject("bad_kernel_line", error)
    batch.add_rows(GPU_XIDS, rows, batch.stream(KERNEL, feed.host), tally)


def _add_trainer_lines(
    batch: Batch,
    tally: Tally,
    feed: Feed,
    records: list[Line],
    times: TimeReader,
    trainers: Sequence[Format],
) -> None:
    rows: dict[tuple[Any, ...], Fact] = {}
    faults: dict[int, str] = {}
    of_nccl: list[NcclLine] = []
    received_us = time.time_ns() // 1000
    for record in records:
        # Without a line number, the time that the collector read a line still orders it.
        line = record.position if record.position is not None else record.observed_us
        if line is None:
            tally.reject("no_position", f"{feed.path}: set include_file_record_number")
            continue
        crc = zlib.crc32(record.text.rstrip("\r\n").encode())
        times.read_us = record.observed_us or record.time_us or received_us
        where = {"line": line, "observed": times.read_us}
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
        tally.reject("bad_log_line", fault)
    # Whether a zone was assumed must not depend on which lines a request happens to hold.
    stream = batch.stream(
        LIVE_TRAINER, feed.host, feed.path, feed.job, writer=feed.writer, zone_assumed=not feed.zone
    )
    batch.add_rows(LOG_FACTS, list(rows.values()), stream, tally)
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
