"""Read a log one line at a time. No line depends on another, so pieces can arrive in any order."""

from collections.abc import Iterator
from typing import Any

import polars as pl

from flopledger.core.errors import InputError
from flopledger.core.facts import LOG_FACTS, Kind
from flopledger.ingest.reading import Fact, LineParser, Reading


def fact(kind: Kind, name: str = "", **columns: Any) -> Fact:
    return {"kind": kind.value, "name": name, **columns}


def setting(name: str, value: object) -> Fact:
    return fact(Kind.SETTING, name, value=str(value)[:500])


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
