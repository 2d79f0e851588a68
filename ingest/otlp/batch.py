"""What requests come to: their facts and live streams, and for each its rejects."""

import hashlib
import logging
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, Self

import polars as pl

from flopledger.core.frames import ID, Table
from flopledger.core.options import Options
from flopledger.core.redaction import excerpt
from flopledger.ingest.parsing.times import LATEST_US
from flopledger.ingest.reading import Fact

_MAX_EXAMPLE_CHARS = 300
_log = logging.getLogger(__name__)


@dataclass
class Tally:
    rejected: dict[str, int] = field(default_factory=dict)
    """By cause, records that the sender is told were refused."""
    noted: dict[str, int] = field(default_factory=dict)
    """By cause, what was left out through no fault of the sender."""
    examples: dict[str, str] = field(default_factory=dict)

    def reject(self, cause: str, example: object, records: int = 1) -> None:
        self._count(self.rejected, cause, example, records)

    def note(self, cause: str, example: object, records: int = 1) -> None:
        self._count(self.noted, cause, example, records)

    def _count(self, counts: dict[str, int], cause: str, example: object, records: int) -> None:
        counts[cause] = counts.get(cause, 0) + records
        if cause not in self.examples:
            self.examples[cause] = excerpt(str(example), _MAX_EXAMPLE_CHARS)

    def left_out(self) -> Counter[str]:
        return Counter(self.rejected) + Counter(self.noted)

    def partial_success_message(self) -> str:
        return "; ".join(
            f"{cause} ({n}): {self.examples[cause]}" for cause, n in self.rejected.items()
        )


class _Rows(NamedTuple):
    rows: list[Fact]
    stream: int
    tally: Tally


@dataclass
class Batch(Tally):
    facts: dict[Table, list[pl.DataFrame]] = field(default_factory=lambda: defaultdict(list))
    streams: dict[int, dict[str, Any]] = field(default_factory=dict)
    heard_us: dict[str, int] = field(default_factory=dict)
    """By host, how far its collector has got. One that is sending a backlog is not current."""
    _unframed: dict[Table, list[_Rows]] = field(default_factory=lambda: defaultdict(list))

    def hear(self, host: str | None, time_us: int | None) -> None:
        if host and time_us and time_us < LATEST_US:
            self.heard_us[host] = max(self.heard_us.get(host, 0), time_us)

    def add(self, table: Table, frame: pl.DataFrame, stream: int) -> None:
        self.add_frame(
            table, frame.with_columns(stream=pl.lit(stream, ID)) if len(frame) else frame
        )

    def add_frame(self, table: Table, frame: pl.DataFrame) -> None:
        """It has its `stream`."""
        if not frame.is_empty():
            self.facts[table].append(table.conform(frame))

    def add_rows(self, table: Table, rows: list[Fact], stream: int, tally: Tally) -> None:
        """A frame costs as much as a thousand rows, so `frame_rows` makes one for all."""
        if rows:
            self._unframed[table].append(_Rows(rows, stream, tally))

    def frame_rows(self) -> None:
        while self._unframed:
            self._frame(*self._unframed.popitem())

    def _frame(self, table: Table, pieces: list[_Rows]) -> None:
        try:
            frame = table.from_rows([row for piece in pieces for row in piece.rows])
        except Exception as error:
            # A fault in one file's parser must not cost the other files their lines.
            if len(pieces) > 1:
                self._frame(table, pieces[: len(pieces) // 2])
                self._frame(table, pieces[len(pieces) // 2 :])
                return
            ((rows, stream, tally),) = pieces
            path = self.streams[stream]["path"]
            _log.exception("the records of %r could not be read", path)
            tally.reject("unreadable", f"{path}: {error!r}", len(rows))
        else:
            streams = [piece.stream for piece in pieces for _ in piece.rows]
            self.facts[table].append(frame.with_columns(pl.Series("stream", streams, ID)))

    def stream(
        self,
        format_name: str,
        host: str,
        path: str = "",
        job: str | None = None,
        *,
        writer: str = "",
        **columns: Any,
    ) -> int:
        """A tailed file, or with no path all that a host sends of one kind.

        `writer` tells apart the jobs that write to one path in turn.
        """
        identity = f"live\0{format_name}\0{host}\0{path}" + (f"\0{writer}" if writer else "")
        key = int.from_bytes(hashlib.sha256(identity.encode()).digest()[:8])
        self.streams[key] = {
            "stream": key,
            "path": path or f"{format_name} from {host or 'OTLP'}",
            "folder": path.rpartition("/")[0] or "live",
            "format": format_name,
            "warnings": [],
            "options": _options(job),
            "is_live": True,
            "host": host,
            **columns,
        }
        return key


class Group(NamedTuple):
    """Requests that are read together. They share a batch, and each has its own tally."""

    batch: Batch
    tallies: list[Tally]

    @classmethod
    def of(cls, requests: int) -> Self:
        return cls(Batch(), [Tally() for _ in range(requests)])

    def finished(self) -> Batch:
        self.batch.frame_rows()
        for tally in self.tallies:
            for cause, records in tally.rejected.items():
                self.batch.reject(cause, tally.examples[cause], records)
            for cause, records in tally.noted.items():
                self.batch.note(cause, tally.examples[cause], records)
        return self.batch


@lru_cache(1024)
def _options(job: str | None) -> str:
    return Options(job=job).to_json()
