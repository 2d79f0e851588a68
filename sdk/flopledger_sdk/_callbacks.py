"""What the callbacks share: a Run's blocks, opened in one hook and closed in another."""

from __future__ import annotations

from time import monotonic_ns
from typing import Any

from flopledger_sdk._model import token_ids
from flopledger_sdk._run import Run


class Loop:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.tokens: float | None = None
        self._recorder = run._recorder
        self._begun: tuple[Any, ...] | None = None
        self._marked_ns = monotonic_ns()

    @property
    def is_in_step(self) -> bool:
        return self._begun is not None

    def mark(self, doing: str = "") -> None:
        """What comes next is timed from here."""
        self._recorder.progress_ns = self._marked_ns = monotonic_ns()
        self._recorder.doing = doing or ("step" if self.is_in_step else "")

    def waited_for_data(self) -> None:
        self._recorder.add_wait(monotonic_ns() - self._marked_ns)

    def finished(self, phase: str, step: int | None) -> None:
        self._recorder.add_phase(phase, step, self._marked_ns)
        self.mark()

    def begin_step(self) -> None:
        self.tokens, self._begun = None, self._recorder.begin_step()

    def see_batch(self, batch: object, share: float = 1) -> None:
        """`share` is this rank's, where several work on the same batch."""
        self._recorder.see_batch(batch)
        if (ids := token_ids(batch)) is not None:
            self.tokens = (self.tokens or 0) + ids.shape[0] * ids.shape[1] * share

    def end_step(self, step: int) -> None:
        begun, self._begun = self._begun, None
        if begun:
            self._recorder.end_step(begun, step, self.tokens)
        self.mark()
