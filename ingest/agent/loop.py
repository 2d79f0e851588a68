"""Poll each source in a thread of its own, so that a slow one costs the others nothing."""

import logging
import threading
from collections.abc import Sequence
from typing import Protocol

from flopledger.core.errors import FlopledgerError

_log = logging.getLogger(__name__)
# The API server remembers little more than a minute of changes, and a hang is seen in the logs.
_LONGEST_WAIT_S = {"kubernetes": 30.0, "logs": 5.0, "delivery": 1.0}
_LONGEST_WAIT_AFTER_FAULT_S = 30.0
_GRACE_S = 5


class Poller(Protocol):
    name: str

    def poll(self) -> bool:
        """Do a bounded piece of work, and say whether more is waiting."""


def run_once(pollers: Sequence[Poller]) -> list[str]:
    """Catch up with each in turn. Returns what went wrong."""
    faults = []
    for poller in pollers:
        try:
            while poller.poll():
                pass
        except (FlopledgerError, OSError) as error:
            faults.append(f"{poller.name}: {error}")
    return faults


def run_until(stop: threading.Event, pollers: Sequence[Poller], interval_s: float) -> None:
    threads = [
        threading.Thread(target=_keep_polling, args=(poller, stop, interval_s), daemon=True)
        for poller in pollers
    ]
    for thread in threads:
        thread.start()
    stop.wait()
    # A poll that is cut short has moved no place, and is redone at the next start.
    for thread in threads:
        thread.join(_GRACE_S / len(threads))


def _keep_polling(poller: Poller, stop: threading.Event, interval_s: float) -> None:
    last_fault = None
    while not stop.is_set():
        fault, has_more = None, False
        try:
            has_more = poller.poll()
        except Exception as error:
            fault = str(error) or type(error).__name__
            if fault != last_fault:
                is_bug = not isinstance(error, FlopledgerError | OSError)
                _log.warning("%s: %s; will keep trying", poller.name, fault, exc_info=is_bug)
        if last_fault and not fault:
            _log.info("%s: working again", poller.name)
        last_fault = fault
        if not has_more:
            usual_s = _LONGEST_WAIT_S.get(poller.name, interval_s)
            stop.wait(min(interval_s, _LONGEST_WAIT_AFTER_FAULT_S if fault else usual_s))
