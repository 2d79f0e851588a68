"""The analysis loop as a child of `serve`, so that it never holds the receiver's interpreter."""

import gc
import logging
import os
import signal
import sys
import threading
from contextlib import suppress
from functools import partial
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection

from flopledger.app.analysis.messages import STOP, CaughtUp, Orders

# Senders wait for the receiver, and nobody waits as closely for a pass.
_NICENESS = 5


class _Parent(QueueHandler):
    """It takes the records of the log too."""

    def __init__(self, line: Connection) -> None:
        logging.Handler.__init__(self)
        self._line, self._sending = line, threading.Lock()

    def enqueue(self, message: object) -> None:
        with self._sending, suppress(OSError):
            self._line.send(message)


def main() -> None:
    # A service manager signals every process, and the parent says when the last pass is due.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    os.nice(_NICENESS)  # before Polars starts threads, which inherit it
    with suppress(EOFError, OSError):
        _obey(Connection(int(sys.argv[1])))
    # Without the parent there is no store, and nothing to finish.
    os._exit(1)


def _obey(line: Connection) -> None:
    from flopledger.app.analysis.loop import AnalysisLoop
    from flopledger.sql.relay import RelayedStore

    orders: Orders = line.recv()
    tell = (parent := _Parent(line)).enqueue
    logging.getLogger().addHandler(parent)
    logging.getLogger("flopledger").setLevel(orders.log_level)
    threading.excepthook = _die
    # A pass makes many short-lived objects, and few cycles.
    gc.freeze()
    gc.set_threshold(50_000)
    stores = (RelayedStore(Connection(descriptor)) for descriptor in orders.store_descriptors)
    loop = AnalysisLoop(stores.__next__, orders.worker, orders.interval_s, tell)
    loop.start()

    def catch_up(ticket: int) -> None:
        tell(CaughtUp(ticket, loop.catch_up()))

    def stop() -> None:
        loop.stop()
        os._exit(0)

    while True:
        order = line.recv()
        threading.Thread(target=stop if order == STOP else partial(catch_up, order)).start()


def _die(failure: threading.ExceptHookArgs) -> None:
    """The parent starts another process, which is better than this one without a thread."""
    logging.getLogger("flopledger").error("analysis: a thread died", exc_info=failure.exc_value)
    os._exit(1)


if __name__ == "__main__":
    main()
