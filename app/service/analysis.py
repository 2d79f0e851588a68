"""The analysis's part of the service: keep its process going, lend it the store, and count."""

import itertools
import logging
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe

from prometheus_client import CollectorRegistry, Counter, Gauge

from flopledger.app.analysis import messages
from flopledger.app.analysis.messages import CaughtUp, Orders, Passed
from flopledger.sql.relay import answer_calls
from flopledger.sql.store import Store

# -P keeps the working folder out of its import path.
_COMMAND = (sys.executable, "-P", "-m", "flopledger.app.analysis.process")
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1, 60
_STOP_WITHIN_S = 120

log = logging.getLogger(__name__)


class Analysis:
    def __init__(
        self,
        connect: Callable[[], Store],
        worker: tuple[int, int],
        interval_s: float,
        registry: CollectorRegistry,
    ) -> None:
        self.on_results: Callable[[], None] = lambda: None
        self._stores = [connect() for _ in range(messages.CONNECTIONS)]
        self._worker, self._interval_s = worker, interval_s
        self._metrics = _Metrics(registry)
        self._lock = threading.Lock()
        self._line: Connection | None = None
        self._child: subprocess.Popen[bytes] | None = None
        self._tickets = itertools.count()
        self._waiting: dict[int, Future[bool]] = {}
        self._stopping = threading.Event()
        self._keeper = threading.Thread(target=self._keep, name="analysis")

    def start(self) -> None:
        self._keeper.start()

    def is_alive(self) -> bool:
        return self._keeper.is_alive()

    def catch_up(self) -> bool:
        """Wait for results that hold all that came before this call, and say if they came."""
        with self._lock:
            if self._stopping.is_set():
                return False
            ticket, answer = next(self._tickets), Future[bool]()
            self._waiting[ticket] = answer
            self._order(ticket)
        return answer.result()

    def stop(self) -> None:
        """The last passes take in all that was acknowledged, as far as their time allows."""
        with self._lock:
            self._stopping.set()
            self._order(messages.STOP)
        self._keeper.join(_STOP_WITHIN_S)
        if self._keeper.is_alive() and self._child:
            log.warning("the analysis did not stop in time; the next start takes up its work")
            self._child.kill()
        self._keeper.join()

    def _order(self, order: object) -> None:
        with suppress(OSError):
            if self._line:
                self._line.send(order)

    def _keep(self) -> None:
        try:
            self._run_until_stopped()
        finally:
            self._stopping.set()
            self._disappoint()

    def _run_until_stopped(self) -> None:
        pause_s = _FIRST_PAUSE_S
        while True:
            began_s = time.monotonic()
            try:
                ending = f"ended with status {self._run()}"
            except OSError as error:
                ending = f"could not start: {error}"
            self._disappoint()
            if self._stopping.is_set():
                return
            if time.monotonic() - began_s > _LONGEST_PAUSE_S:
                pause_s = _FIRST_PAUSE_S
            self._metrics.failures.inc()
            log.error("the analysis's process %s; another starts in %d s", ending, pause_s)
            if self._stopping.wait(pause_s):
                return
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    def _disappoint(self) -> None:
        with self._lock:
            while self._waiting:
                self._waiting.popitem()[1].set_result(False)

    def _run(self) -> int:
        """The process ends when its line closes, and so cannot outlive a service that is killed."""
        ours, theirs = zip(*(Pipe() for _ in range(1 + len(self._stores))), strict=True)
        line, *to_stores = ours
        descriptors = [end.fileno() for end in theirs]
        command = [*_COMMAND, str(descriptors[0])]
        self._child = child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, pass_fds=descriptors, process_group=0
        )
        for end in theirs:
            end.close()
        relays = [
            threading.Thread(target=answer_calls, args=pair, name="analysis's queries")
            for pair in zip(to_stores, self._stores, strict=True)
        ]
        for relay in relays:
            relay.start()
        with self._lock:
            self._line = line
            level = log.getEffectiveLevel()
            self._order(Orders(self._worker, self._interval_s, descriptors[1:], level))
            for ticket in self._waiting:
                self._order(ticket)
            if self._stopping.is_set():
                self._order(messages.STOP)
        with suppress(EOFError, OSError):
            while True:
                self._take(line.recv())
        with self._lock:
            self._line = None
            line.close()
        for relay in relays:
            relay.join()
        return child.wait()

    def _take(self, message: object) -> None:
        match message:
            case messages.STORED:
                self.on_results()
            case CaughtUp(ticket, is_whole):
                with self._lock:
                    self._waiting.pop(ticket).set_result(is_whole)
            case Passed():
                self._metrics.note(message)
            case messages.FAILED:
                self._metrics.failures.inc()
            case logging.LogRecord():
                logging.getLogger(message.name).handle(message)


class _Metrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def gauge(name: str, text: str) -> Gauge:
            return Gauge(f"flopledger_analysis_{name}", text, registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"flopledger_analysis_{name}", text, labels, registry=registry)

        busy = counter("summary_seconds", "Time spent on summaries, beside the passes", "source")
        self._busy = {lane: busy.labels(lane) for lane in messages.LANES}
        self._behind = gauge("jobs_behind", "Jobs whose results do not yet hold all their facts")
        self._finished_at = gauge("last_success_timestamp_seconds", "When a pass last finished")
        self._took = gauge("last_duration_seconds", "How long that pass took")
        self._redone = counter("jobs", "Jobs analysed, counting each time")
        self.failures = counter("failures", "Passes and jobs whose analysis failed")

    def note(self, passed: Passed) -> None:
        for lane, busy_s in passed.summaries_s.items():
            self._busy[lane].inc(busy_s)
        self._behind.set(passed.jobs_behind)
        self._redone.inc(passed.jobs_redone)
        self._took.set(passed.took_s)
        self._finished_at.set_to_current_time()
