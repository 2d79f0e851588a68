"""The analysis loop, and the upkeep that goes with it."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge

from flopledger.app.analyst import Analyst
from flopledger.app.redoing import Pace
from flopledger.app.reviewing import Reviewer
from flopledger.app.summariser import LANES, Summariser
from flopledger.core.errors import StoreError
from flopledger.sql import publishing, upkeep
from flopledger.sql.store import Store

_UPKEEP_EVERY_S = 300
# Jobs that a pass has not reached by then go first in the next.
_BUDGET_SHARE, _LEAST_BUDGET_S = 0.6, 5

log = logging.getLogger(__name__)


class AnalysisLoop:
    def __init__(
        self,
        connect: Callable[[], Store],
        worker: tuple[int, int],
        interval_s: float,
        registry: CollectorRegistry,
    ) -> None:
        """Each thread has a connection of its own."""
        store = connect()
        self._summariser = Summariser(store, (connect(), connect()))
        self._analyst = Analyst(store, *worker, summariser=self._summariser)
        self._reviewer = Reviewer(connect())
        self._analyst.review_with(self._reviewer)
        self._interval_s = interval_s
        self._turn = threading.Condition()
        self._asked = self._served = self._succeeded = 0
        self._is_stopping = False
        self._has_stopped = threading.Event()
        self.after_pass: Callable[[], None] = lambda: None
        """It is also called in the middle of one, once a stall is stored."""
        self._threads = [threading.Thread(target=self._run, name="analysis")]
        if worker[0] == 0:
            self._threads.append(
                threading.Thread(target=self._keep_up, args=[connect()], name="upkeep")
            )

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(f"flopledger_analysis_{name}", text, labels, registry=registry)

        def counter(name: str, text: str) -> Counter:
            return Counter(f"flopledger_analysis_{name}", text, registry=registry)

        busy = gauge("summary_seconds", "Time spent so far on summaries, beside the passes", "of")
        for lane in LANES:
            busy.labels(lane).set_function(partial(self._summariser.busy_s.__getitem__, lane))
        self._behind = gauge("jobs_behind", "Jobs whose results do not yet hold all their facts")
        self._finished_at = gauge("last_success_timestamp_seconds", "When a pass last finished")
        self._took = gauge("last_duration_seconds", "How long that pass took")
        self._redone = counter("jobs", "Jobs analysed, counting each time")
        self._failures = counter("failures", "Passes and jobs whose analysis failed")

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def is_alive(self) -> bool:
        return all(thread.is_alive() for thread in self._threads)

    def catch_up(self) -> bool:
        """Wait for results that hold all that came before this call, and say if they came."""
        with self._turn:
            self._asked += 1
            ticket = self._asked
            self._turn.notify_all()
            self._turn.wait_for(lambda: self._served >= ticket or self._is_stopping)
            return self._succeeded >= ticket

    def stop(self) -> None:
        """One last pass takes in all that was acknowledged."""
        with self._turn:
            self._is_stopping = True
            self._turn.notify_all()
        self._threads[0].join()
        self._has_stopped.set()
        self._threads[-1].join()
        self._summariser.close()
        self._reviewer.close()

    def _run(self) -> None:
        while True:
            with self._turn:
                ticket, is_last = self._asked, self._is_stopping
            began_s = time.monotonic()
            is_thorough = is_last or ticket > self._served
            has_succeeded = self._guarded(partial(self._pass, is_thorough=is_thorough))
            self.after_pass()
            with self._turn:
                self._served = ticket
                self._succeeded = ticket if has_succeeded else self._succeeded
                self._turn.notify_all()
                if is_last:
                    return
                self._turn.wait_for(
                    lambda: self._is_stopping or self._asked > self._served,
                    max(began_s + self._interval_s - time.monotonic(), 0),
                )

    def _keep_up(self, store: Store) -> None:
        while not self._has_stopped.is_set():
            self._guarded(partial(_upkeep, store))
            self._has_stopped.wait(_UPKEEP_EVERY_S)
        self._guarded(partial(_upkeep, store))

    def _guarded(self, work: Callable[[], None]) -> bool:
        try:
            work()
        except StoreError as error:
            self._failures.inc()
            log.warning("analysis: %s", error)
        except Exception:
            self._failures.inc()
            log.exception("analysis failed")
        else:
            return True
        return False

    def _pass(self, *, is_thorough: bool) -> None:
        began_s = time.monotonic()
        budget_s = max(_BUDGET_SHARE * self._interval_s, _LEAST_BUDGET_S)
        pace = Pace(None if is_thorough else began_s + budget_s, self.after_pass)
        outcome = self._analyst.run_pass(time.time_ns() // 1000, pace)
        self._behind.set(len(outcome.behind))
        for job_id, reason in outcome.failed.items():
            log.error("the analysis of the job %r failed: %s", job_id, reason)
        self._failures.inc(len(outcome.failed))
        self._redone.inc(len(outcome.redone))
        self._took.set(time.monotonic() - began_s)
        self._finished_at.set_to_current_time()


def _upkeep(store: Store) -> None:
    upkeep.roll_up(store)
    upkeep.record_row_sizes(store)
    publishing.drop_replaced_results(store)
