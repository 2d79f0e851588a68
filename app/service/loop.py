"""The analysis loop, and the upkeep that goes with it."""

import logging
import threading
import time
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge

from flopledger.app.analyst import Analyst
from flopledger.core.errors import StoreError
from flopledger.sql import publishing, upkeep
from flopledger.sql.store import Store

_UPKEEP_EVERY_S = 300

log = logging.getLogger(__name__)


class AnalysisLoop:
    def __init__(
        self, store: Store, worker: tuple[int, int], interval_s: float, registry: CollectorRegistry
    ) -> None:
        self._store = store
        self._analyst = Analyst(store, *worker)
        self._does_upkeep = worker[0] == 0
        self._interval_s = interval_s
        self._turn = threading.Condition()
        self._asked = self._served = self._succeeded = 0
        self._is_stopping = False
        self._upkeep_due_s = 0.0
        self.after_pass: Callable[[], None] = lambda: None
        self._thread = threading.Thread(target=self._run, name="analysis")

        def gauge(name: str, text: str) -> Gauge:
            return Gauge(f"flopledger_analysis_{name}", text, registry=registry)

        def counter(name: str, text: str) -> Counter:
            return Counter(f"flopledger_analysis_{name}", text, registry=registry)

        self._finished_at = gauge("last_success_timestamp_seconds", "When a pass last finished")
        self._took = gauge("last_duration_seconds", "How long that pass took")
        self._redone = counter("jobs", "Jobs analysed, counting each time")
        self._failures = counter("failures", "Passes and jobs whose analysis failed")

    def start(self) -> None:
        self._thread.start()

    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def catch_up(self) -> bool:
        """Wait for a pass that began later than this call, and say whether it got through."""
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
        self._thread.join()

    def _run(self) -> None:
        while True:
            with self._turn:
                ticket, is_last = self._asked, self._is_stopping
            began_s = time.monotonic()
            has_succeeded = self._guarded(self._pass)
            self.after_pass()
            if self._does_upkeep and (is_last or began_s >= self._upkeep_due_s):
                self._upkeep_due_s = began_s + _UPKEEP_EVERY_S
                self._guarded(self._upkeep)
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

    def _pass(self) -> None:
        began_s = time.monotonic()
        outcome = self._analyst.run_pass(time.time_ns() // 1000)
        for job_id, reason in outcome.failed.items():
            log.error("the analysis of the job %r failed: %s", job_id, reason)
        self._failures.inc(len(outcome.failed))
        self._redone.inc(len(outcome.redone))
        self._took.set(time.monotonic() - began_s)
        self._finished_at.set_to_current_time()

    def _upkeep(self) -> None:
        upkeep.roll_up(self._store)
        upkeep.record_row_sizes(self._store)
        publishing.drop_replaced_results(self._store)
