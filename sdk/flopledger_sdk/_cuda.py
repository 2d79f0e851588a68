"""Times and numbers from the GPU, asked for now and read once they are there.

All of it runs on the training thread: a query from another would spoil a CUDA graph's capture.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable
from typing import Any

_NS_PER_MS = 1e6


def current_gpu() -> Gpu | None:
    """None until the trainer itself has started CUDA."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return Gpu(cuda) if cuda and cuda.is_initialized() else None


def elapsed_ns(first: Any, second: Any) -> int | None:
    if first is None or second is None or not first.query():
        return None
    return max(round(float(first.elapsed_time(second)) * _NS_PER_MS), 0)


class Gpu:
    # The host cannot run further ahead of a working GPU than this.
    MAX_PENDING = 256

    def __init__(self, cuda: Any) -> None:
        self._cuda = cuda
        self._pending: deque[tuple[Any, Callable[[bool], None]]] = deque()
        self.device: int = cuda.current_device()
        properties = cuda.get_device_properties(self.device)
        self.model = str(properties.name)
        self.uuid = f"GPU-{properties.uuid}" if hasattr(properties, "uuid") else ""

    def mark(self) -> Any:
        """An event on the current stream, or None while a graph is being captured."""
        if self._cuda.is_current_stream_capturing():
            return None
        event = self._cuda.Event(enable_timing=True)
        event.record()
        return event

    def when_reached(self, event: Any, then: Callable[[bool], None]) -> None:
        """`then` is told whether the event was reached, or was given up on."""
        self._pending.append((event, then))
        if len(self._pending) > self.MAX_PENDING:
            self._pending.popleft()[1](False)

    def collect(self) -> None:
        pending = self._pending
        while pending and pending[0][0].query():
            pending.popleft()[1](True)

    def give_up(self) -> None:
        """Touches no CUDA state, so any thread may call it."""
        while self._pending:
            self._pending.popleft()[1](False)
