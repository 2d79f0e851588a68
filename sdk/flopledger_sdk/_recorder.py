"""The training thread's side: read the clock, and leave a row in a bounded queue."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable
from threading import get_ident
from time import monotonic_ns
from typing import Any

from flopledger_sdk import _cuda
from flopledger_sdk._model import token_ids
from flopledger_sdk._place import Place, find_place, physical_gpu
from flopledger_sdk._warnings import harmless, warn_once

MAX_ROWS = 16_384
STEP, LOSS, DATA_WAIT = "step", "loss", "data_wait"
PENDING = -1
"""A row's `gpu_ns` until the GPU has got to its end."""
# A launcher's rank and the GPU can be set up after the Run is.
_STEPS_TO_SETTLE = 3


class Row:
    """A step, a phase or a loss. Times are on the monotonic clock."""

    def __init__(self, kind: str, index: int, step: int | None, start_ns: int, end_ns: int) -> None:
        self.kind, self.index, self.step = kind, index, step
        self.start_ns, self.end_ns = start_ns, end_ns
        self.own_ns = end_ns - start_ns
        self.count = 1
        self.wait_ns = self.gc_ns = 0
        self.gpu_ns: int | None = None
        self.value: float | None = None
        """A step's tokens, or the loss."""


class Recorder:
    """Only the training thread writes here, and other threads only read or take rows."""

    def __init__(self, place: Place, is_on: bool = True) -> None:
        self.place, self._is_on = place, is_on
        self.rows: deque[Row] = deque()
        self.dropped = 0
        self.thread = get_ident()
        self.doing = ""
        self.progress_ns = monotonic_ns()
        self.steps = 0
        self.last_step: int | None = None
        self.gc_ns = self.longest_gc_ns = 0
        self.gpu: _cuda.Gpu | None = None
        self._gc_began_ns = self._booked_gc_ns = 0
        self._wait_ns = self._paused_ns = 0
        self._lengths = self._squared_lengths = 0
        self._last_mark: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Recorder, (self.place, False)

    def turn_off(self) -> None:
        """From here on no row is kept, and no tensor or device is touched."""
        self._is_on, self.gpu = False, None

    @property
    def seq_len(self) -> int | None:
        """That of the sequence in which the average token sits, which is what attention costs."""
        return round(self._squared_lengths / self._lengths) if self._lengths else None

    def see_batch(self, batch: object) -> None:
        try:
            if (ids := token_ids(batch)) is not None:
                sequences, length = map(int, ids.shape)
                self._lengths += sequences * length
                self._squared_lengths += sequences * length * length
        except Exception as error:
            warn_once("batch", f"cannot read the shape of a batch; pass seq_len: {error!r}")

    def on_gc(self, phase: str, info: object) -> None:
        if phase == "start":
            self._gc_began_ns = monotonic_ns()
        elif self._gc_began_ns:
            pause_ns = monotonic_ns() - self._gc_began_ns
            self.gc_ns += pause_ns
            self.longest_gc_ns = max(self.longest_gc_ns, pause_ns)

    def begin_wait(self) -> tuple[str, int] | None:
        """A prefetching thread's wait blocks nothing, and one within a phase is that phase's."""
        if get_ident() != self.thread:
            return None
        if self.doing not in ("", STEP):
            self.progress_ns = monotonic_ns()
            return None
        outer, self.doing = self.doing, DATA_WAIT
        return outer, monotonic_ns()

    def end_wait(self, begun: tuple[str, int] | None) -> None:
        if begun:
            self.doing, self.progress_ns = begun[0], monotonic_ns()
            self._wait_ns += self.progress_ns - begun[1]

    def add_wait(self, wait_ns: int) -> None:
        self._wait_ns += wait_ns

    def add_phase(self, kind: str, step: object, start_ns: int) -> None:
        self.progress_ns = monotonic_ns()
        self._paused_ns += self.progress_ns - start_ns
        number = self.last_step if step is None and kind != "restore" else _number(step)
        self._put(Row(kind, self.steps, number, start_ns, self.progress_ns))

    def add_loss(self, value: object) -> None:
        index = self.steps if self.doing == STEP else max(self.steps - 1, 0)
        now_ns = monotonic_ns()
        row = Row(LOSS, index, None, now_ns, now_ns)

        def keep(loss: float) -> None:
            row.value = loss
            self._put(row)

        with harmless("record the loss"):
            self._read(value, keep)

    def begin_step(self) -> tuple[Any, ...]:
        if self.steps < _STEPS_TO_SETTLE and self._is_on:
            self._settle()
        self.thread, self.doing = get_ident(), STEP
        mark = self._mark() if self.gpu else None
        return monotonic_ns(), mark, self._wait_ns, self._paused_ns

    def end_step(self, begun: tuple[Any, ...], step: object, tokens: object) -> None:
        start_ns, first_mark, waited_before_ns, paused_ns = begun
        self.progress_ns = monotonic_ns()
        number = step if type(step) is int else _number(step)
        row = Row(STEP, self.steps, number, start_ns, self.progress_ns)
        row.own_ns -= self._paused_ns - paused_ns
        row.wait_ns, self._wait_ns = self._wait_ns, 0
        gc_ns = self.gc_ns
        row.gc_ns, self._booked_gc_ns = gc_ns - self._booked_gc_ns, gc_ns
        self.steps += 1
        self.last_step = number
        if type(tokens) is int:
            row.value = tokens
        elif tokens is not None:
            with harmless("record a step's tokens"):
                self._read(tokens, lambda number: setattr(row, "value", number))
        if self.gpu and (last_mark := self._mark()) is not None:
            marks = self._last_mark, first_mark, last_mark
            self._last_mark = last_mark
            self._time_on_gpu(row, marks, waited_before_ns)
        # It is queued at once, so that a step is on record even if the next one never ends.
        self._put(row)

    def _time_on_gpu(self, row: Row, marks: tuple[Any, Any, Any], waited_before_ns: int) -> None:
        assert self.gpu
        row.gpu_ns = PENDING
        nested_ns = row.end_ns - row.start_ns - row.own_ns

        def finish(is_reached: bool) -> None:
            gpu_ns = None
            try:
                if is_reached:
                    # A wait that the GPU worked through blocked nothing.
                    if (idle_ns := _cuda.elapsed_ns(*marks[:2])) is not None:
                        row.wait_ns -= max(waited_before_ns - idle_ns, 0)
                    gpu_ns = None if nested_ns else _cuda.elapsed_ns(*marks[1:])
            finally:
                row.gpu_ns = gpu_ns

        self.gpu.when_reached(marks[2], finish)

    def _mark(self) -> Any:
        assert self.gpu
        try:
            if (mark := self.gpu.mark()) is not None:
                self.gpu.collect()
            return mark
        except Exception as error:
            self.gpu.give_up()
            self.gpu = None
            warn_once("cuda", f"steps are timed on the host only from here on: {error!r}")
            return None

    def collect(self) -> None:
        """Read what the GPU has finished, if this is the thread that may."""
        if self.gpu and get_ident() == self.thread:
            self._mark()

    def _read(self, value: Any, then: Callable[[float], None]) -> None:
        """`then` gets the number now, or once the GPU has it, or never."""
        if not self._is_on:
            return
        if type(value) is not float:
            value = _plain_scalar(value)
        if not getattr(value, "is_cuda", False):
            then(float(value))
        elif self.gpu:
            self.gpu.read(value, then)

    def _settle(self) -> None:
        if not self.steps:  # what was collected before is start-up
            self.gc_ns = self.longest_gc_ns = 0
        with harmless("find this process's rank and GPU"):
            place = find_place(os.environ)
            self.gpu = gpu = self.gpu or _cuda.current_gpu()
            if gpu:
                place.gpu_index = physical_gpu(gpu.device, os.environ)
                place.gpu_uuid, place.gpu_model = gpu.uuid, gpu.model
            self.place = place

    def _put(self, row: Row) -> None:
        if not self._is_on:
            return
        if len(self.rows) < MAX_ROWS:
            self.rows.append(row)
        else:
            self.dropped += 1


def _plain_scalar(value: Any) -> Any:
    """One number on the host or on CUDA. Anything else would block, or fail when it is read."""
    if hasattr(value, "detach"):
        value = value.detach()
    if hasattr(value, "placements"):  # a DTensor
        if not all(placement.is_replicate() for placement in value.placements):
            raise TypeError("reading a DTensor that is not replicated would take a collective")
        value = value.to_local()
    if hasattr(value, "numel") and value.numel() != 1:
        raise TypeError(f"a tensor of {value.numel()} elements is not one number")
    if not (getattr(value, "is_cuda", False) or _is_on_host(value)):
        raise TypeError(f"reading a tensor on {value.device} would wait for that device")
    return value


def _is_on_host(value: Any) -> bool:
    """PyTorch, JAX, TensorFlow and NumPy each name a device in their own way."""
    return "cpu" in str(getattr(value, "device", "cpu")).lower()


def _number(step: Any) -> int | None:
    try:
        if step is None or not _is_on_host(step):
            return None
        return int(step)
    except Exception:
        warn_once("step", f"a step's number is a {type(step).__name__}, so steps are counted")
        return None
