"""The analysis loop, and the upkeep that goes with it."""

import logging
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from flopledger.app.analysis.analyst import Analyst
from flopledger.app.analysis.messages import FAILED, STORED, Passed
from flopledger.app.analysis.redoing import Pace, Pass
from flopledger.app.analysis.reviewing import Reviewer
from flopledger.app.analysis.summariser import Summariser
from flopledger.core.errors import StoreError
from flopledger.sql import expiry, health, publishing, upkeep
from flopledger.sql.store import Store

_UPKEEP_EVERY_S = 300
# Jobs that a pass has not reached by then go first in the next.
_BUDGET_SHARE, _LEAST_BUDGET_S = 0.6, 5
# What is left after this long is the next start's to do.
_LAST_PASSES_S = 20

T = TypeVar("T")

log = logging.getLogger(__name__)


@dataclass
class _Wait:
    """For results that hold all that came before it began. It can take several passes, so that
    a long summary keeps no stall from being seen."""

    ticket: int
    is_last: bool
    since_us: int
    jobs: set[str] | None = None
    failed: set[str] = field(default_factory=set)

    def is_over(self, outcome: Pass) -> bool:
        lacking = {job for job, whole_us in outcome.behind.items() if whole_us < self.since_us}
        # The first failure may be of a try from before the wait.
        hopeless = self.failed & outcome.failed.keys()
        self.failed.update(outcome.failed)
        self.jobs = (lacking if self.jobs is None else self.jobs & lacking) - hopeless
        return not self.jobs


class AnalysisLoop:
    def __init__(
        self,
        connect: Callable[[], Store],
        worker: tuple[int, int],
        interval_s: float,
        tell: Callable[[object], None],
    ) -> None:
        """Each thread has a connection of its own. `tell` takes the `messages`."""
        store = connect()
        self._summariser = Summariser(store, (connect(), connect()))
        self._analyst = Analyst(store, *worker, summariser=self._summariser)
        self._reviewer = Reviewer(connect())
        self._analyst.review_with(self._reviewer)
        self._interval_s, self._tell = interval_s, tell
        self._busy_s = dict(self._summariser.busy_s)
        self._turn = threading.Condition()
        self._asked = self._served = self._succeeded = 0
        self._is_stopping = False
        self._give_up_s = math.inf
        self._has_stopped = threading.Event()
        self._threads = [threading.Thread(target=self._run, name="analysis")]
        if worker[0] == 0:
            self._threads.append(
                threading.Thread(target=self._keep_up, args=[connect()], name="upkeep")
            )

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def catch_up(self) -> bool:
        """Wait for results that hold all that came before this call, and say if they came."""
        with self._turn:
            self._asked += 1
            ticket = self._asked
            self._turn.notify_all()
            self._turn.wait_for(lambda: self._served >= ticket or self._is_stopping)
            return self._succeeded >= ticket

    def stop(self) -> None:
        """The last passes take in all that was acknowledged, as far as their time allows."""
        with self._turn:
            self._is_stopping, self._give_up_s = True, time.monotonic() + _LAST_PASSES_S
            self._turn.notify_all()
        self._threads[0].join()
        self._has_stopped.set()
        self._threads[-1].join()
        self._summariser.close()
        self._reviewer.close()

    def _run(self) -> None:
        wait: _Wait | None = None
        while True:
            with self._turn:
                ticket, is_last = self._asked, self._is_stopping
            began_s, now_us = time.monotonic(), time.time_ns() // 1000
            if (is_last and not (wait and wait.is_last)) or (not wait and ticket > self._served):
                wait = _Wait(ticket, is_last, now_us)
            if wait:
                wait.since_us = min(wait.since_us, now_us)  # the clock may have been set back
            outcome = self._guarded(partial(self._pass, now_us, is_awaited=bool(wait)))
            self._tell(STORED)
            is_whole = bool(wait and outcome and wait.is_over(outcome))
            if wait and outcome and not is_whole and time.monotonic() < self._give_up_s:
                continue
            with self._turn:
                if wait:
                    self._served = wait.ticket
                    self._succeeded = wait.ticket if is_whole else self._succeeded
                    self._turn.notify_all()
                    if wait.is_last:
                        return
                wait = None
                self._turn.wait_for(
                    lambda: self._is_stopping or self._asked > self._served,
                    max(began_s + self._interval_s - time.monotonic(), 0),
                )

    def _keep_up(self, store: Store) -> None:
        while not self._has_stopped.is_set():
            self._guarded(partial(_upkeep, store))
            self._has_stopped.wait(_UPKEEP_EVERY_S)
        self._guarded(partial(_upkeep, store))

    def _guarded(self, work: Callable[[], T]) -> T | None:
        try:
            return work()
        except StoreError as error:
            self._tell(FAILED)
            log.warning("analysis: %s", error)
        except Exception:
            self._tell(FAILED)
            log.exception("analysis failed")
        return None

    def _pass(self, now_us: int, *, is_awaited: bool) -> Pass:
        began_s = time.monotonic()
        budget_s = max(_BUDGET_SHARE * self._interval_s, _LEAST_BUDGET_S)
        budget_s = min(budget_s, _LAST_PASSES_S) if is_awaited else budget_s
        deadline_s = min(began_s + budget_s, self._give_up_s)
        pace = Pace(deadline_s, partial(self._tell, STORED), is_awaited)
        outcome = self._analyst.run_pass(now_us, pace)
        for job_id, reason in outcome.failed.items():
            log.error("the analysis of the job %r failed: %s", job_id, reason)
            self._tell(FAILED)
        before_s, self._busy_s = self._busy_s, dict(self._summariser.busy_s)
        busy_s = {lane: own_s - before_s[lane] for lane, own_s in self._busy_s.items()}
        took_s = time.monotonic() - began_s
        self._tell(Passed(took_s, len(outcome.redone), len(outcome.behind), busy_s))
        return outcome


def _upkeep(store: Store) -> None:
    upkeep.roll_up(store)
    expiry.expire(store)
    health.note_arrivals(store)
    upkeep.record_row_sizes(store)
    publishing.drop_replaced_results(store)
