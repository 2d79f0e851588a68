"""The background thread: turn what the recorder holds into records, on a schedule.

A record is one line of JSON, the same in a file and in an OTLP log record. Each carries the
process's whole status, so that any can be lost or repeated.
"""

from __future__ import annotations

import copy
import json
import os
import queue
import secrets
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from flopledger_sdk import _rows
from flopledger_sdk._flight import FlightRecorder, read_period_s
from flopledger_sdk._outbox import Outbox
from flopledger_sdk._recorder import MAX_ROWS, PENDING, STEP, Recorder, Row
from flopledger_sdk._stall import StallWatch
from flopledger_sdk._warnings import harmless

FORMAT_VERSION = 1
CLOSE_WITHIN_S = 3
_FLUSH_WITHIN_S = 1
_IDLE_PERIOD_S = 4
_SETTINGS_EVERY = 256
# A step that the GPU has not reported on by then goes without its GPU time.
_GPU_PATIENCE_NS = 2 * 10**9


class Reporter:
    def __init__(
        self,
        run: str,
        settings: dict[str, Any],
        started_ns: int,
        recorder: Recorder,
        outboxes: Sequence[Outbox],
    ) -> None:
        self._run, self._settings = run, settings
        self._recorder, self._outboxes = recorder, outboxes
        # The time of day is read once, so that a clock that is set later bends no duration.
        self._epoch_ns = time.time_ns() - time.monotonic_ns()
        self._started_ns, self._opened_ns = started_ns, time.monotonic_ns()
        self._process = secrets.token_hex(8)
        self._flight = None if os.environ.get("FLOPLEDGER_COLLECTIVES") == "0" else FlightRecorder()
        self._stall = StallWatch(recorder, self._flight, _stall_after_s())
        self._blocks = _rows.Blocks()
        self._ready: list[Row] = []
        self._collectives: list[dict[str, Any]] = []
        self._serial = self._sent_s = self._read_s = 0
        self._is_urgent = self._has_introduced = False
        self._ending = ("", "")
        self._was_signalled = False
        self._flushes: deque[threading.Event] = deque()
        # A signal's handler comes here too, and this queue is safe to enter twice.
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._loop, name="flopledger", daemon=True)
        self._thread.start()

    def close(self, state: str, reason: str) -> None:
        if self._was_signalled and state == "COMPLETED":
            reason = "SIGTERM"
        elif self._was_signalled and reason.startswith("SystemExit:"):
            # A handler's `sys.exit(143)` is no fault of the program.
            state, reason = "CANCELLED", "SIGTERM"
        if not self._ending[0]:
            self._ending = state, reason
        self._flush(CLOSE_WITHIN_S, is_last=True)
        for outbox in self._outboxes:
            outbox.close()

    def on_sigterm(self, is_fatal: bool) -> None:
        self._was_signalled = True
        if is_fatal:
            self.close("CANCELLED", "SIGTERM")
        else:
            self._flush(_FLUSH_WITHIN_S, is_last=False)

    def _flush(self, within_s: float, *, is_last: bool) -> None:
        deadline_s = time.monotonic() + within_s
        done = threading.Event()
        self._flushes.append(done)
        self._wake.put(None)
        while self._thread.is_alive() and time.monotonic() < deadline_s and not done.wait(0.05):
            pass
        for outbox in self._outboxes:
            outbox.drain(deadline_s, is_last=is_last)

    def _loop(self) -> None:
        is_over = False
        while not is_over:
            # On the second, so that ranks take the interpreter from their trainers together.
            with suppress(queue.Empty):
                self._wake.get(timeout=1 - time.time() % 1)
            flushes = [self._flushes.popleft() for _ in range(len(self._flushes))]
            ending = self._ending
            is_over = bool(ending[0])
            with harmless("report"):
                self._tick(ending, is_forced=is_over or bool(flushes))
            for done in flushes:
                done.set()

    def _tick(self, ending: tuple[str, str], *, is_forced: bool) -> None:
        place, now_s = self._recorder.place, round(time.time())
        world_size = max(place.world_size or 1, place.rank + 1)
        is_timeline = _rows.is_timeline(place.rank, world_size)
        with harmless("watch for a stall"):
            self._is_urgent |= self._stall.check(time.monotonic_ns())
        rows = self._take_rows(is_forced)
        self._ready += (
            rows if is_timeline else self._blocks.add(rows, _rows.block_steps(world_size))
        )
        if is_forced or self._stall.report:
            self._ready += self._blocks.rest()
        self._read_collectives(world_size, now_s, is_forced)

        period_s = _rows.send_period_s(place.rank, world_size)
        has_news = bool(self._ready or self._collectives) or not self._serial
        wait_s = period_s if has_news else max(period_s, _IDLE_PERIOD_S)
        if self._is_urgent:
            wait_s = max(period_s // 4, 1)
        # Ranks take turns, so that the receiver sees an even load.
        is_due = (now_s + place.rank) // wait_s != (self._sent_s + place.rank) // wait_s
        if not self._serial and not is_timeline:
            is_due = (now_s + place.rank) % wait_s == 0
        if is_forced or is_due or len(self._ready) >= MAX_ROWS // 4:
            self._send(is_timeline, period_s, ending)
            self._sent_s, self._is_urgent = now_s, False

    def _take_rows(self, is_forced: bool) -> list[Row]:
        queued, taken = self._recorder.rows, []
        overdue_ns = time.monotonic_ns() - _GPU_PATIENCE_NS
        for _ in range(len(queued)):
            if queued[0].gpu_ns == PENDING and not is_forced:
                # The training thread reads the GPU's answer when the next step ends.
                waited_ns = 2 * max(self._stall.recent_steps_ns, default=queued[0].own_ns)
                if queued[0].end_ns + waited_ns > overdue_ns:
                    break
            row = queued.popleft()
            if row.gpu_ns == PENDING:
                row = copy.copy(row)
                row.gpu_ns = None
            if row.kind == STEP and row.index:
                self._stall.recent_steps_ns.append(row.own_ns + row.wait_ns)
            taken.append(row)
        return taken

    def _read_collectives(self, world_size: int, now_s: int, is_forced: bool) -> None:
        if not self._flight:
            return
        period_s = read_period_s(world_size, self._flight.held)
        is_due = self._read_s and now_s // period_s != self._read_s // period_s
        self._read_s = now_s
        # A large job's ranks would all send theirs in its last seconds.
        is_last = is_forced and _rows.block_steps(world_size) == 1
        if is_due or is_last:
            with harmless("read the Flight Recorder"):
                if fresh := self._flight.news(self._recorder.place.rank, world_size):
                    self._collectives.append(fresh)

    def _send(self, is_timeline: bool, period_s: int, ending: tuple[str, str]) -> None:
        recorder, stall = self._recorder, self._stall
        record: dict[str, Any] = {
            "flopledger_sdk": FORMAT_VERSION,
            "run": self._run,
            "process": self._process,
            "serial": self._serial,
            "time_us": self._epoch_us(time.monotonic_ns()),
            "started_us": self._epoch_us(self._started_ns),
            "opened_us": self._epoch_us(self._opened_ns),
            **{name: value for name, value in vars(recorder.place).items() if value != ""},
            "is_timeline": is_timeline,
            "period_s": period_s,
            "block_steps": _rows.block_steps(recorder.place.world_size or 1),
            "doing": recorder.doing,
            "steps": recorder.steps,
            "seq_len": recorder.seq_len,
            "gc_us": recorder.gc_ns // 1000,
            "longest_gc_us": recorder.longest_gc_ns // 1000,
            "dropped": recorder.dropped + min(o.dropped + o.will_drop() for o in self._outboxes),
        }
        if ending[0]:
            record["state"], record["reason"] = ending
        if is_timeline and (not self._has_introduced or self._serial % _SETTINGS_EVERY == 0):
            record["settings"], self._has_introduced = self._settings, True
        if stall.report:
            record["stall"] = {**stall.report, "since_us": self._epoch_us(stall.since_ns)}
        rows, self._ready = self._ready, []
        collectives, self._collectives = self._collectives, []
        if rows:
            record["rows"] = _rows.columns(rows, self._epoch_ns)
        if collectives:
            record["collectives"] = collectives
        self._serial += 1
        items = len(rows) + sum(len(part["entries"]["record_id"]) for part in collectives)
        text = _as_line(record)
        for outbox in self._outboxes:
            outbox.put(text, items)

    def _epoch_us(self, monotonic_ns: int) -> int:
        return (monotonic_ns + self._epoch_ns) // 1000


def _as_line(record: dict[str, Any]) -> str:
    text = json.dumps(record, separators=(",", ":"))
    if "\\ud" not in text:
        return text
    # A path's undecodable bytes are lone surrogates, for which a reader refuses the record.
    valid = json.dumps(record, ensure_ascii=False).encode(errors="replace")
    return json.dumps(json.loads(valid), separators=(",", ":"))


def _stall_after_s() -> float | None:
    with harmless("read FLOPLEDGER_STALL_S"):
        return max(float(os.environ.get("FLOPLEDGER_STALL_S") or 0), 0) or None
    return None
