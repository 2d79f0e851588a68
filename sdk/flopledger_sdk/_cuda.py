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
    """None until the trainer itself uses one.

    A trainer that never calls `set_device` leaves GPU 0 current on every rank. An event there would
    time and name the wrong GPU, and take its memory for a context.
    """
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if not (cuda and cuda.is_initialized()):
        return None
    try:
        device = max(range(cuda.device_count()), key=cuda.memory_reserved)
        if not cuda.memory_reserved(device):
            return None
    except RuntimeError:  # an allocator that keeps no count
        device = cuda.current_device()
    return Gpu(cuda, device)


def elapsed_ns(first: Any, second: Any) -> int | None:
    if first is None or second is None or not first.query():
        return None
    return max(round(float(first.elapsed_time(second)) * _NS_PER_MS), 0)


class Gpu:
    # The host cannot run further ahead of a working GPU than this.
    MAX_PENDING = 256

    def __init__(self, cuda: Any, device: int) -> None:
        self._cuda, self.device = cuda, device
        self._pending: deque[tuple[Any, Callable[[bool], None]]] = deque()
        properties = cuda.get_device_properties(self.device)
        self.model = str(properties.name)
        self.uuid = f"GPU-{properties.uuid}" if hasattr(properties, "uuid") else ""

    def mark(self) -> Any:
        """An event on the current stream, or None while a graph is being captured."""
        return None if self._cuda.is_current_stream_capturing() else self._event(self.device)

    def read(self, tensor: Any, then: Callable[[float], None]) -> None:
        # A captured copy would write, at every replay, to memory that has long been freed.
        if self._cuda.is_current_stream_capturing():
            return
        # It lands in pinned memory when the stream of the tensor's own GPU gets to it.
        copy = tensor.to("cpu", non_blocking=True)

        def finish(is_reached: bool) -> None:
            if is_reached:
                then(float(copy))

        self.when_reached(self._event(tensor.device), finish)

    def _event(self, device: Any) -> Any:
        event = self._cuda.Event(enable_timing=True)
        event.record(self._cuda.current_stream(device))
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
