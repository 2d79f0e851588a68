"""Telemetry complains once, and never raises."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager

_log = logging.getLogger("flopledger_sdk")
_said: set[str] = set()


def warn_once(topic: str, message: str) -> None:
    if topic not in _said:
        _said.add(topic)
        _log.warning("flopledger: %s", message)


@contextmanager
def harmless(doing: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warn_once(doing, f"cannot {doing}, and training goes on: {error!r}")
