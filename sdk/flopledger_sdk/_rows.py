"""How much each rank says of its steps, so that a job's volume does not grow with its size."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from flopledger_sdk._recorder import LOSS, STEP, Row

_JOB_ROWS_PER_STEP = 256
_JOB_RECORDS_PER_S = 100
_MIN_PERIOD_S = 2


def is_timeline(rank: int, world_size: int) -> bool:
    """A few ranks report every step and loss. The last holds a pipeline's loss."""
    return rank in (0, 1, world_size // 2, world_size - 1)


def block_steps(world_size: int) -> int:
    """The other ranks add up this many steps in a row."""
    return 1 << max(math.ceil(math.log2(world_size / _JOB_ROWS_PER_STEP)), 0)


def send_period_s(rank: int, world_size: int) -> int:
    spread_s = 0 if is_timeline(rank, world_size) else math.ceil(world_size / _JOB_RECORDS_PER_S)
    return max(_MIN_PERIOD_S, spread_s)


class Blocks:
    """Sums of steps whose bounds are the same on every rank."""

    def __init__(self) -> None:
        self._open: Row | None = None

    def add(self, rows: Iterable[Row], size: int) -> list[Row]:
        """The rows that are now complete."""
        done = []
        for row in rows:
            if row.kind != STEP:
                if row.kind != LOSS:
                    done.append(row)
                continue
            if self._open and self._open.index + 1 != row.index:
                done += self.rest()
            self._open = _sum(self._open, row) if self._open else row
            if (row.index + 1) % size == 0:
                done += self.rest()
        return done

    def rest(self) -> list[Row]:
        row, self._open = self._open, None
        return [row] if row else []


def _sum(earlier: Row, row: Row) -> Row:
    row.start_ns = earlier.start_ns
    for name in ("count", "own_ns", "wait_ns", "gc_ns", "gpu_ns", "value"):
        parts = getattr(earlier, name), getattr(row, name)
        setattr(row, name, None if None in parts else parts[0] + parts[1])
    return row


def columns(rows: list[Row], epoch_ns: int) -> dict[str, list[Any]]:
    """`epoch_ns` is the time of day at the monotonic clock's zero."""
    return {
        "kind": [row.kind for row in rows],
        "index": [row.index for row in rows],
        "step": [row.step for row in rows],
        "count": [row.count for row in rows],
        "end_us": [(row.end_ns + epoch_ns) // 1000 for row in rows],
        "length_us": [(row.end_ns - row.start_ns) // 1000 for row in rows],
        "own_us": [row.own_ns // 1000 for row in rows],
        "gpu_us": [row.gpu_ns and row.gpu_ns // 1000 for row in rows],
        "wait_us": [row.wait_ns // 1000 for row in rows],
        "gc_us": [row.gc_ns // 1000 for row in rows],
        "value": [_json_number(row.value) for row in rows],
    }


def _json_number(value: float | None) -> float | str | None:
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
