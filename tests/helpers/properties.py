"""What must hold whatever a file or a request holds. Tests check a few cases, fuzz.py very many."""

import logging
import math
import signal
import time
from contextlib import contextmanager

import polars as pl
import polars.selectors as cs
from google.protobuf.message import DecodeError

from flopledger.core.errors import InputError
from flopledger.core.facts import FACT_TABLES
from flopledger.core.frames import INT, TIME
from flopledger.core.options import Options
from flopledger.ingest.formats import detect, line_formats
from flopledger.ingest.otlp.batch import Group
from flopledger.ingest.otlp.events import add_spans
from flopledger.ingest.otlp.logs import add_logs
from flopledger.ingest.otlp.metrics import add_metrics
from flopledger.ingest.parsed import parse
from flopledger.ingest.parsing.times import LATEST_US
from flopledger.ingest.source import Source

from memory import forget_peak, peak_kib
from support import run

ZONE = "Europe/Zurich"
# A case takes milliseconds. These catch work that grows faster than its input.
MAX_CPU_S, MAX_GROWTH_KIB = 5, 2**19
_NOTICEABLE_S = 0.025
_YEAR_US = 366 * 86_400 * 10**6
_OTLP_READERS = {
    "logs": lambda group, bodies: add_logs(group, bodies, line_formats(), ZONE),
    "metrics": add_metrics,
    "spans": lambda group, bodies: add_spans(group, bodies, ZONE),
}


class BrokenPropertyError(BaseException):
    """No `except Exception` of the product's may take it for a bad record."""


@contextmanager
def bounded(cpu_s=MAX_CPU_S):
    def expire(*_):
        raise BrokenPropertyError(f"over {cpu_s} s of CPU")

    forget_peak()
    before_kib, handler = peak_kib(), signal.signal(signal.SIGVTALRM, expire)
    signal.setitimer(signal.ITIMER_VIRTUAL, cpu_s)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)
    if peak_kib() - before_kib > MAX_GROWTH_KIB:
        raise BrokenPropertyError(f"over {MAX_GROWTH_KIB // 1024} MiB of memory")


@contextmanager
def _no_logged_fault():
    """The product outlives its own bugs by logging them. Here they are raised."""
    errors = []

    def take(record):
        told = (*(record.exc_info or ()), *(record.args or ()))
        errors.extend(one for one in told if isinstance(one, Exception))

    handler, logger = logging.Handler(), logging.getLogger("flopledger")
    handler.emit = take
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
    if errors:
        raise errors[0]


def _conformed(frames):
    assert set(frames) <= set(FACT_TABLES)
    frames = {table: table.conform(frame) for table, frame in frames.items()}
    for table, frame in frames.items():
        for column in frame.get_columns():
            if column.dtype == TIME and column.count():
                times_us = column.cast(INT)
                is_possible = times_us.min() > -_YEAR_US and times_us.max() < LATEST_US + _YEAR_US
                assert is_possible, f"{table.name}.{column.name} is far off"
    return frames


def _check_message(text):
    assert 0 < len(text.encode()) < 2000, f"no short message: {text[:60]}"


def facts_in(path, cpu_s=MAX_CPU_S):
    """The format's name and its frames, or None and none for a file that is refused."""
    source = Source(path)
    with bounded(cpu_s):
        try:
            found = detect(source)
            parsed = parse(source, found, Options(tz=ZONE))
        except InputError as error:
            _check_message(str(error))
            return None, {}
    for warning in parsed.tally["warnings"]:
        _check_message(warning)
    return found.name, _conformed(parsed.frames)


def check_linear(path, small, large):
    """`large` has five times as much of what `small` repeats."""
    path.write_bytes(small)
    began_s = time.process_time()
    facts_in(path, 1)
    if (cpu_s := time.process_time() - began_s) > _NOTICEABLE_S:
        path.write_bytes(large)
        facts_in(path, round(12 * cpu_s, 2))


def facts_sent(signal_name, body):
    """The batch, or None for a body that is no protobuf."""
    group = Group.of(1)
    with bounded(), _no_logged_fault():
        try:
            _OTLP_READERS[signal_name](group, [body])
        except DecodeError:
            return None
        batch = group.finished()
    _conformed({table: pl.concat(frames) for table, frames in batch.facts.items()})
    return batch


def check_report(*arguments):
    """What was read goes through the store, the analysis and the report."""
    with bounded(6 * MAX_CPU_S), _no_logged_fault():
        result = run("report", "--all", "--tz", ZONE, "--price", 2, *arguments)
    assert "analysis of" not in result.stderr, result.stderr
    assert result.exit_code == 0 or "was found" in result.stderr, result.stderr


def traits(name, frames):
    """Each column's blanks and orders of size. Files alike in these try the analysis alike."""

    def size(value):
        is_finite = math.isfinite(value)
        return math.copysign(int(math.log10(abs(value) + 1) // 3), value) if is_finite else "odd"

    found = set()
    for table, frame in frames.items():
        figures = frame.with_columns(cs.temporal().dt.year() - 2026).select(cs.numeric())
        for column in figures.drop("page", "process", "part", "line", strict=False):
            ends = (column.min(), column.max()) if column.count() else ()
            own = [*map(size, ends), column.has_nulls() and "blank", 0 in ends and "zero"]
            found |= {(name, table.name, column.name, str(trait)) for trait in own}
    return found
