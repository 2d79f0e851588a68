"""Notice that this rank makes no progress, and say where it stands."""

from __future__ import annotations

import sys
import traceback
from collections import deque
from typing import Any

from flopledger_sdk._flight import FlightRecorder
from flopledger_sdk._recorder import Recorder
from flopledger_sdk._warnings import harmless

_FLOOR_S = 30
_STEPS = 3
_MAX_FRAMES = 40


class StallWatch:
    def __init__(
        self, recorder: Recorder, flight: FlightRecorder | None, after_s: float | None
    ) -> None:
        self.report: dict[str, Any] | None = None
        self.since_ns = 0
        self.recent_steps_ns: deque[int] = deque(maxlen=32)
        self._recorder, self._flight, self._after_s = recorder, flight, after_s
        self._enqueued: list[Any] = []
        self._called_ns = 0
        self._looked_at_ns = 0

    def check(self, now_ns: int) -> bool:
        """Whether a stall has just begun or ended."""
        progress_ns = self._recorder.progress_ns
        patience_ns = self._patience_s() * 1e9
        if self._flight and now_ns - progress_ns > patience_ns / 4:
            # A long evaluation has no steps, but its collectives go on.
            enqueued = self._flight.enqueued()
            if enqueued != self._enqueued and self._looked_at_ns == progress_ns:
                self._called_ns = now_ns
            self._enqueued, self._looked_at_ns = enqueued, progress_ns
        since_ns = max(progress_ns, self._called_ns)
        if self.report:
            has_ended = since_ns != self.since_ns
            if has_ended:
                self.report = None
            return has_ended
        if now_ns - since_ns < patience_ns:
            return False
        self.since_ns, self.report = since_ns, self._describe()
        return True

    def _patience_s(self) -> float:
        patience_s = max(_FLOOR_S, _STEPS * max(self.recent_steps_ns, default=0) / 1e9)
        # The report must be out before PyTorch's own timeout ends the process.
        timeout_s = self._flight and self._flight.timeout_s
        return self._after_s or (min(patience_s, timeout_s / 3) if timeout_s else patience_s)

    def _describe(self) -> dict[str, Any]:
        recorder = self._recorder
        frame = sys._current_frames().get(recorder.thread)
        frames = traceback.extract_stack(frame, _MAX_FRAMES) if frame else []
        report: dict[str, Any] = {
            "doing": recorder.doing,
            "stack": [f"{f.filename}:{f.lineno} in {f.name}: {f.line or ''}"[:300] for f in frames],
        }
        if self._flight:
            with harmless("read the Flight Recorder"):
                report["collectives"] = self._flight.pending(recorder.place.rank)
                report["timeout_s"] = self._flight.timeout_s
        return report
