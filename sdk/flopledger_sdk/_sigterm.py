"""Flush on SIGTERM, and otherwise leave the signal's effect as it was.

Python runs a handler only when the main thread is back from C, and a rank in a hung collective
never is. So a thread hears of the signal through the wake-up descriptor, and where the signal would
have killed the process, it still does.
"""

from __future__ import annotations

import ctypes
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

from flopledger_sdk._warnings import harmless

_watch: _Watch | None = None
_forking = threading.local()


def watch(flush: Callable[[bool], None]) -> None:
    """`flush` is told whether the process is about to die of the signal."""
    global _watch
    if _watch is None and _is_main_thread() and os.name == "posix":
        _watch = _Watch(flush)


def unwatch() -> None:
    global _watch
    if _watch and _is_main_thread():
        _watch.stop()
        _watch = None


def _hold_for_fork() -> None:
    """A new child shares the descriptor, so a SIGTERM meant for it would be heard as ours."""
    if _watch:
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        _forking.is_held = signal.SIGTERM not in blocked


def _release() -> None:
    if vars(_forking).pop("is_held", False):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _leave_in_child() -> None:
    with harmless("restore the handling of SIGTERM"):
        unwatch()
    _release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_hold_for_fork, after_in_parent=_release, after_in_child=_leave_in_child
    )


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class _Watch:
    def __init__(self, flush: Callable[[bool], None]) -> None:
        self._flush = flush
        self._pid = os.getpid()
        self._previous: Any = signal.getsignal(signal.SIGTERM)
        # A trainer that saved an earlier run's handler may have put it back.
        if isinstance(earlier := getattr(self._previous, "__self__", None), _Watch):
            self._previous = earlier._previous
        self._reset = ctypes.CDLL(None).signal
        self._heard, self._told = os.pipe()
        os.set_blocking(self._told, False)
        others = signal.set_wakeup_fd(self._told, warn_on_full_buffer=False)
        if others != -1:  # an event loop's
            signal.set_wakeup_fd(others)
        threading.Thread(target=self._listen, name="flopledger-sigterm", daemon=True).start()
        # A container's first process does not die of a signal that it has no handler for.
        would_die = self._previous == signal.SIG_DFL and self._pid != 1
        if callable(self._previous) or (would_die and others == -1):
            signal.signal(signal.SIGTERM, self._handle)

    def stop(self) -> None:
        if self._is_installed():
            signal.signal(signal.SIGTERM, self._previous)
        if (current := signal.set_wakeup_fd(-1)) != self._told:
            signal.set_wakeup_fd(current)
        if os.getpid() == self._pid:
            with suppress(OSError):
                os.write(self._told, b"\0")
        else:
            os.close(self._heard)
        os.close(self._told)

    def _is_installed(self) -> bool:
        return signal.getsignal(signal.SIGTERM) == self._handle

    def _listen(self) -> None:
        while (numbers := os.read(self._heard, 64)) and 0 not in numbers:
            if signal.SIGTERM in numbers:
                self._react()
        os.close(self._heard)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self._react()
        if callable(self._previous):
            self._previous(number, frame)

    def _react(self) -> None:
        # A handler that was set after ours may call ours, and then means to go on.
        is_fatal = self._previous == signal.SIG_DFL and self._is_installed()
        with harmless("flush on SIGTERM"):
            self._flush(is_fatal)
        if is_fatal:
            # signal.signal refuses any thread but the main one.
            self._reset(int(signal.SIGTERM), None)
            os.kill(os.getpid(), signal.SIGTERM)
