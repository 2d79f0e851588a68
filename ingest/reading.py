"""What every format provides, and what its reader is given."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import polars as pl

from flopledger.core.errors import InputError
from flopledger.core.frames import Frames, Table
from flopledger.core.hosts import MAX_HOSTS
from flopledger.core.redaction import excerpt
from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.source import Source

Fact = dict[str, Any]
LineParser = Callable[[str, TimeReader], Iterable[Fact]]

_MAX_LISTED_SKIPS = 5
_MAX_WARNING_CHARS = 400
_NAMES_IN_A_RECORD = 100
_REPEATED_HOUR = (
    "local times in the hour that repeats as daylight saving ends were placed by their order"
)
_SPREADSHEET_DAYS = (
    "its times were read as seconds; if they are a spreadsheet's days, save them as dates"
)


@dataclass
class Reading:
    """One pass over one file: the user's hints going in, the tally coming out."""

    source: Source
    times: TimeReader
    columns: list[str] | None = None
    decimal_mark: str | None = None
    records: int = 0
    skipped: int = 0
    overflow: dict[Table, Iterable[pl.DataFrame]] = field(default_factory=dict)
    """A large file's facts beyond those that its reader returns. They can be gone through once."""
    _skips: list[str] = field(default_factory=list)
    _warnings: dict[str, None] = field(default_factory=dict)
    """Each once, in the order met."""

    def __post_init__(self) -> None:
        source = self.source
        self.times.text_around = lambda: (block.decode("latin-1") for block in source.blocks())

    def skip(self, line: int, reason: object, unit: str = "line") -> None:
        self.skipped += 1
        if len(self._skips) < _MAX_LISTED_SKIPS:
            self._skips.append(_fit_to_store(f"{unit} {line}: {reason}"))

    def warn(self, message: str) -> None:
        self._warnings[message] = None

    def warnings(self) -> list[str]:
        unlisted = self.skipped - len(self._skips)
        more = [f"{unlisted:,} more records were skipped"] if unlisted else []
        more += [_REPEATED_HOUR] * self.times.met_repeated_hour
        more += [_SPREADSHEET_DAYS] * self.times.met_only_spreadsheet_days
        return [
            *(f"skipped {skip}" for skip in self._skips),
            *more,
            *map(_fit_to_store, self._warnings),
        ]

    def limit_expansion(self, names: int, line: int | None) -> None:
        """`names` have come out of the file's host lists so far."""
        if names > MAX_HOSTS + _NAMES_IN_A_RECORD * self.records:
            raise InputError(f"its host lists name more than {MAX_HOSTS:,} hosts", line)

    def require_records(self, what: str) -> None:
        """Mostly bad records mean a misread layout, and then the rest are not to be trusted."""
        if self.skipped > self.records:
            total = self.skipped + self.records
            raise InputError(f"{self._skips[0]} ({self.skipped:,} of {total:,} are unreadable)")
        if not self.records:
            raise InputError(f"holds no {what}")


def _fit_to_store(warning: str) -> str:
    """It can quote the file."""
    return excerpt(warning, _MAX_WARNING_CHARS)


def _no_companions(path: Path) -> list[Path]:
    return []


@dataclass(frozen=True)
class Format:
    name: str
    recognises: Callable[[Source], bool]
    read: Callable[[Reading], Frames]
    """Frames need not have every column, nor `stream`. Raises InputError for the whole file."""
    is_side_file: bool = False
    """It says something about a job, but cannot make one."""
    replaces_earlier: bool = False
    """Only the latest import of a path counts, even one that brings an older version back."""
    parse_line: LineParser | None = None
    """For a trainer's log: one line to its facts, which is how a live stream is read."""
    companions: Callable[[Path], list[Path]] = _no_companions
    """Side files that are read with a file of this format even when they were not named."""
