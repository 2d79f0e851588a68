"""Read a log one line at a time. No line depends on another, so pieces can arrive in any order."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import polars as pl

from flopledger.core.errors import InputError
from flopledger.core.facts import LOG_FACTS, Kind
from flopledger.core.frames import Frames
from flopledger.core.redaction import without_secrets
from flopledger.ingest.reading import Fact, Format, LineParser, Reading
from flopledger.ingest.source import Source

COUNT = r"(\d{1,12})"
"""A group for a step or a size, short enough for any column."""
_BLOCK_LINES = 1000


@dataclass(frozen=True, kw_only=True)
class LogFormat(Format):
    step_line: re.Pattern[str]
    """Found in the line of a step, and in no other trainer's."""
    opening_line: re.Pattern[str] | None
    """Tells whose log it is when training never reached a step."""


def log_format(
    name: str,
    parse_line: LineParser,
    *,
    step_line: str,
    example: str,
    opening_line: str | None = None,
    **rest: Any,
) -> LogFormat:
    def recognises(source: Source) -> bool:
        return whose_log(source, [found]) is not None

    def read(reading: Reading) -> Frames:
        facts = read_log(reading, parse_line)
        require_steps(reading, facts, example)
        return {LOG_FACTS: facts}

    found = LogFormat(
        name,
        recognises,
        read,
        parse_line=parse_line,
        step_line=re.compile(step_line, re.MULTILINE),
        opening_line=re.compile(opening_line) if opening_line else None,
        **rest,
    )
    return found


def whose_log(source: Source, formats: Sequence[LogFormat]) -> LogFormat | None:
    """One pass for all formats, as far as the first step. Of two with a step, the earlier wins."""
    lines = (text for _, text in source.lines())
    opened = None
    while block := list(islice(lines, _BLOCK_LINES)):
        text = "\n".join(block)
        for one in formats:
            if one.step_line.search(text):
                return one
            if opened is None and one.opening_line and one.opening_line.search(text):
                opened = one
    return opened


def fact(kind: Kind, name: str = "", **columns: Any) -> Fact:
    return {"kind": kind.value, "name": name, **columns}


def setting(name: str, value: object) -> Fact:
    return fact(Kind.SETTING, name, value=without_secrets(str(value)[:2000])[:500])


def figure(printed: object, scale: float = 1) -> float | None:
    """A rate that the trainer worked out. `N/A`, a negative or a torn one loses no step."""
    try:
        number = float(str(printed).replace(",", "")) * scale
    except ValueError:
        return None
    return number if math.isfinite(number) and number > 0 else None


def read_log(reading: Reading, parse_line: LineParser) -> pl.DataFrame:
    def facts() -> Iterator[Fact]:
        for line, text in reading.source.lines():
            try:
                found = list(parse_line(text, reading.times))
            except InputError as error:
                reading.skip(line, error)
                continue
            reading.records += bool(found)
            yield from ({**one, "line": line} for one in found)

    return LOG_FACTS.from_rows(list(facts()))


def require_steps(reading: Reading, facts: pl.DataFrame, example: str) -> None:
    if not (facts["kind"] == Kind.STEP).any():
        faults = "".join(f"; {warning}" for warning in reading.warnings()[:1])
        raise InputError(f"no training step was found, such as {example}{faults}")
