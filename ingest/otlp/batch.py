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

    def add(self, table: Table, frame: pl.DataFrame, stream: int) -> None:
        if not frame.is_empty():
            self.facts[table].append(table.conform(frame.with_columns(stream=pl.lit(stream, ID))))

    def stream(
        self, format_name: str, host: str, path: str = "", job: str | None = None, **columns: Any
    ) -> int:
        """A tailed file, or with no path all that a host sends of one kind."""
        identity = hashlib.sha256(f"live\0{format_name}\0{host}\0{path}".encode())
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
    return getattr(value, kind) if kind else None


def plain_attributes(attributes: Iterable[KeyValue]) -> dict[str, Any]:
    return {pair.key: plain_value(pair.value) for pair in attributes}
