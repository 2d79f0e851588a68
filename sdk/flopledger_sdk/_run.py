"""The public face of the SDK."""

from __future__ import annotations

import atexit
import gc
import os
import sys
from collections.abc import Iterable, Iterator, Sized
from contextlib import AbstractContextManager, contextmanager, suppress
from time import monotonic_ns
from types import TracebackType
from typing import Any, SupportsFloat, TypeVar

from flopledger_sdk import _sigterm
from flopledger_sdk._model import describe_model
from flopledger_sdk._outbox import open_outboxes
from flopledger_sdk._place import find_place, labels, process_age_ns
from flopledger_sdk._recorder import Recorder
from flopledger_sdk._reporter import Reporter
from flopledger_sdk._warnings import harmless

Batch = TypeVar("Batch")

_MAX_NAME_CHARS = 200
_MAX_REASON_CHARS = 300
_open_runs: list[Run] = []
_is_first_run = True


class Run:
    """One process's part in a training run. Make one on every rank.

    Launches with the same `name` are attempts of one job. The rest serves MFU:

    - `model`: a preset's name, a Hugging Face config or the path of one, or Megatron's arguments
    - `seq_len`: by default, that of the batches that pass through `watch`
    - `precision`: such as "bf16" or "fp8"
    - `flops_per_token`: forward and backward, for a model of no known architecture

    Only a missing name raises. Whatever goes wrong later is one warning.
    """

    def __init__(
        self,
        name: str,
        *,
        model: object = None,
        seq_len: int | None = None,
        precision: str | None = None,
        flops_per_token: float | None = None,
    ) -> None:
        global _is_first_run
        if not isinstance(name, str) or not 0 < len(name.strip()) <= _MAX_NAME_CHARS:
            raise ValueError(f"a run needs a name of 1 to {_MAX_NAME_CHARS} characters: {name!r}")
        self._recorder = Recorder(find_place(os.environ))
        self._reporter: Reporter | None = None
        if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
            self._recorder.turn_off()
            return
        settings: dict[str, Any] = labels(os.environ)
        with harmless("describe the model"):
            settings.update(describe_model(model))
        given = {"seq_len": seq_len, "precision": precision, "flops_per_token": flops_per_token}
        settings.update({key: str(value) for key, value in given.items() if value is not None})
        with harmless("start reporting"):
            # Only a process's first run is charged with its imports and set-up.
            age_ns = process_age_ns() if _is_first_run else 0
            started_ns = monotonic_ns() - age_ns
            _is_first_run = False
            outboxes = open_outboxes(name.strip(), self._recorder.place, os.environ)
            self._reporter = Reporter(name.strip(), settings, started_ns, self._recorder, outboxes)
            _open_runs.append(self)
            gc.callbacks.append(self._recorder.on_gc)
            _sigterm.watch(_on_sigterm)

    def step(
        self, step: int, *, tokens: SupportsFloat | None = None
    ) -> AbstractContextManager[None]:
        """Time one optimizer step. `tokens` are this rank's, and the job's are the ranks' sum."""
        return _Step(self._recorder, step, tokens)

    def loss(self, value: SupportsFloat) -> None:
        """The loss of the step under way, or else of the last. A CUDA tensor is not waited for."""
        self._recorder.add_loss(value)

    def checkpoint(self, step: int | None = None) -> AbstractContextManager[None]:
        """Time a save. `step` is the last step in it; by default, the last one run."""
        return self._phase("checkpoint", step)

    def restore(self, step: int | None = None) -> AbstractContextManager[None]:
        """Time the loading of a checkpoint. `step` is the last step in it, if that is known."""
        return self._phase("restore", step)

    def eval(self, step: int | None = None) -> AbstractContextManager[None]:
        """Time an evaluation."""
        return self._phase("eval", step)

    def watch(self, batches: Iterable[Batch]) -> Iterable[Batch]:
        """The same batches, with the wait for each one timed. Length and attributes carry over."""
        if hasattr(type(batches), "__next__"):
            kind = _WatchedSizedIterator if isinstance(batches, Sized) else _WatchedIterator
            return kind(batches, self._recorder)
        return (_WatchedSized if isinstance(batches, Sized) else _Watched)(batches, self._recorder)

    def close(self) -> None:
        """Send what is left, for 3 s at most. `with` does it, and so does the process's exit."""
        self._end(None)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy records nothing, as in a loader's spawned worker or an EMA model."""
        return _blank_run, (), {"_recorder": self._recorder, "_reporter": None}

    def __enter__(self) -> Run:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._end(error)

    @contextmanager
    def _phase(self, kind: str, step: int | None) -> Iterator[None]:
        recorder = self._recorder
        outer, recorder.doing = recorder.doing, kind
        recorder.progress_ns = start_ns = monotonic_ns()
        try:
            yield
        finally:
            recorder.doing = outer
        # A save that raised saved nothing.
        recorder.add_phase(kind, step, start_ns)

    def _end(self, error: BaseException | None) -> None:
        if reporter := self._reporter:
            with harmless("finish reporting"):
                self._recorder.collect()
                reporter.close(*_ending(error))
            self._detach()

    def _detach(self) -> None:
        self._reporter = None
        self._recorder.turn_off()
        with suppress(ValueError):
            _open_runs.remove(self)
            gc.callbacks.remove(self._recorder.on_gc)
        if not _open_runs:
            with harmless("restore the handling of SIGTERM"):
                _sigterm.unwatch()


class _Step:
    __slots__ = ("_begun", "_recorder", "_step", "_tokens")

    def __init__(self, recorder: Recorder, step: object, tokens: object) -> None:
        self._recorder, self._step, self._tokens = recorder, step, tokens

    def __enter__(self) -> None:
        self._begun = self._recorder.begin_step()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._recorder.doing = ""
        if kind is None:
            self._recorder.end_step(self._begun, self._step, self._tokens)


class _Watched:
    def __init__(self, batches: Any, recorder: Recorder) -> None:
        self._batches, self._recorder = batches, recorder

    def __iter__(self) -> Iterator[Any]:
        begun = self._recorder.begin_wait()  # a loader starts its workers here
        try:
            return _WatchedIterator(iter(self._batches), self._recorder)
        finally:
            self._recorder.end_wait(begun)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_batches"), name)


class _WatchedSized(_Watched):
    def __len__(self) -> int:
        return len(self._batches)


class _WatchedIterator(_Watched):
    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        begun = self._recorder.begin_wait()
        try:
            batch = next(self._batches)
        finally:
            self._recorder.end_wait(begun)
        if begun:
            self._recorder.see_batch(batch)
        return batch


class _WatchedSizedIterator(_WatchedIterator, _WatchedSized):
    pass


def _ending(error: BaseException | None) -> tuple[str, str]:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return "COMPLETED", ""
    state = "CANCELLED" if isinstance(error, KeyboardInterrupt) else "FAILED"
    return state, f"{type(error).__name__}: {error}"[:_MAX_REASON_CHARS]


def _blank_run() -> Run:
    return Run.__new__(Run)


def _on_sigterm(is_fatal: bool) -> None:
    for run in list(_open_runs):
        if reporter := run._reporter:
            reporter.on_sigterm(is_fatal)


@atexit.register
def _close_all() -> None:
    for run in list(_open_runs):
        run._end(getattr(sys, "last_value", None))


def _forget_in_child() -> None:
    """A child has none of our threads, and must not speak for its parent."""
    global _is_first_run
    _is_first_run = True
    for run in list(_open_runs):
        run._detach()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
