"""What one request comes to: its facts, the live streams that they belong to, and its rejects."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import polars as pl
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue

from flopledger.core.frames import ID, Table
from flopledger.core.options import Options
from flopledger.ingest.parsing.times import LATEST_US

_MAX_EXAMPLE_CHARS = 300


@dataclass
class Batch:
    facts: dict[Table, list[pl.DataFrame]] = field(default_factory=lambda: defaultdict(list))
    streams: dict[int, dict[str, Any]] = field(default_factory=dict)
    rejected: Counter[str] = field(default_factory=Counter)
    """By cause, records that the sender is told were refused."""
    noted: Counter[str] = field(default_factory=Counter)
    """By cause, what was left out through no fault of the sender."""
    examples: dict[str, str] = field(default_factory=dict)
    heard_us: dict[str, int] = field(default_factory=dict)
    """By host, how far its collector has got. One that is sending a backlog is not current."""

    def hear(self, host: str, time_us: int | None) -> None:
        if host and time_us and time_us < LATEST_US:
            self.heard_us[host] = max(self.heard_us.get(host, 0), time_us)

    def add(self, table: Table, frame: pl.DataFrame, stream: int) -> None:
        if not frame.is_empty():
            self.facts[table].append(table.conform(frame.with_columns(stream=pl.lit(stream, ID))))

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
        identity = hashlib.sha256(f"live\0{format_name}\0{host}\0{path}".encode())
        identity.update(f"\0{writer}".encode() if writer else b"")
        key = int.from_bytes(identity.digest()[:8])
        self.streams[key] = {
            "stream": key,
            "path": path or f"{format_name} from {host or 'OTLP'}",
            "folder": path.rpartition("/")[0] or "live",
            "format": format_name,
            "warnings": [],
            "options": Options(job=job).to_json(),
            "is_live": True,
            "host": host,
            **columns,
        }
        return key

    def reject(self, cause: str, example: object, records: int = 1) -> None:
        self.rejected[cause] += records
        self.examples.setdefault(cause, str(example)[:_MAX_EXAMPLE_CHARS])

    def note(self, cause: str, example: object) -> None:
        self.noted[cause] += 1
        self.examples.setdefault(cause, str(example)[:_MAX_EXAMPLE_CHARS])

    def partial_success_message(self) -> str:
        return "; ".join(
            f"{cause} ({n}): {self.examples[cause]}" for cause, n in self.rejected.items()
        )


def plain_value(value: AnyValue) -> Any:
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return [plain_value(item) for item in value.array_value.values]
    if kind == "kvlist_value":
        return plain_attributes(value.kvlist_value.values)
    if kind == "bytes_value":
        return value.bytes_value.decode(errors="replace")
    # Whatever has passed through a JSON parser has doubles for its ids and counts.
    if (
        kind == "double_value"
        and value.double_value.is_integer()
        and abs(value.double_value) < 2**53
    ):
        return int(value.double_value)
    return getattr(value, kind) if kind else None


def plain_attributes(attributes: Iterable[KeyValue]) -> dict[str, Any]:
    return {pair.key: plain_value(pair.value) for pair in attributes}
