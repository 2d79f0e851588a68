"""A thread for each receiver, so that a dead one delays no other."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge

from flopledger.alerts import records
from flopledger.alerts.incidents import Incident
from flopledger.alerts.outbox import Outbox
from flopledger.alerts.receivers.base import Receiver, Request
from flopledger.alerts.records import Outcome
from flopledger.alerts.transport import send
from flopledger.core.errors import StoreError
from flopledger.core.frames import US_PER_S
from flopledger.sql.store import Store

_LONGEST_SLEEP_S = 5
_GRACE_S = 3
_HEARTBEAT_EVERY_S = 60
_HEARTBEAT_TIMEOUT_S = 15

log = logging.getLogger(__name__)


def now_us() -> int:
    return time.time_ns() // 1000


class Dispatch:
    """Its threads write outcomes to `store`, so nothing else may use that connection."""

    def __init__(
        self,
        store: Store,
        receivers: Sequence[Receiver],
        heartbeat_url: str | None,
        registry: CollectorRegistry,
    ) -> None:
        self._store, self._heartbeat_url = store, heartbeat_url
        self._outboxes = {receiver.name: Outbox(receiver, now_us) for receiver in receivers}
        self._bells = {name: threading.Event() for name in self._outboxes}
        self._pulse, self._stopping = threading.Event(), threading.Event()
        self._writing = threading.Lock()
        self._unwritten: list[Outcome] = []
        self._threads: list[threading.Thread] = []
        self._tries = Counter(
            "flopledger_alert_deliveries",
            "Tries to deliver a notification, by outcome",
            ["receiver", "outcome"],
            registry=registry,
        )
        self._beats = Counter(
            "flopledger_alert_heartbeats", "Heartbeats sent", ["outcome"], registry=registry
        )
        waiting = Gauge(
            "flopledger_alert_outbox", "Notifications waiting", ["receiver"], registry=registry
        )
        for name, outbox in self._outboxes.items():
            waiting.labels(name).set_function(outbox.__len__)
            for outcome in ("delivered", "retrying", "failed"):
                self._tries.labels(name, outcome)

    def start(self) -> None:
        for name, notice, tries in records.read_unsent(self._store):
            if name in self._outboxes:
                self._outboxes[name].add(notice, tries)
            else:
                self._give_up(notice.alert_id, notice.revision, name, tries)
        for name in self._outboxes:
            self._spawn(f"alerts to {name}", self._deliver, name)
        if self._heartbeat_url:
            self._spawn("heartbeat", self._beat, self._heartbeat_url)

    def post(self, revisions: Iterable[Incident], open_incidents: Iterable[Incident]) -> None:
        """The revisions must be in the store already."""
        pages = [page for incident in open_incidents for page in incident.pages.values()]
        for name, outbox in self._outboxes.items():
            outbox.keep_firing(page.notice for page in pages if name in page.told)
        for revision in revisions:
            for name in revision.notify:
                if revision.notice and name in self._outboxes:
                    self._outboxes[name].add(revision.notice)
                else:
                    self._give_up(revision.alert_id, revision.revision, name, 0)
        for bell in self._bells.values():
            bell.set()
        self._record()

    def pulse(self) -> None:
        """All is well, so a heartbeat may go."""
        self._pulse.set()

    def is_alive(self) -> bool:
        return all(thread.is_alive() for thread in self._threads)

    def stop(self) -> None:
        """A request that is cut short is sent again at the next start."""
        self._stopping.set()
        for bell in (self._pulse, *self._bells.values()):
            bell.set()
        deadline_s = time.monotonic() + _GRACE_S
        for thread in self._threads:
            thread.join(max(deadline_s - time.monotonic(), 0))
        self._record()
        self._writing.acquire()  # for good: the store is about to close

    def _spawn(self, name: str, work: Callable[[str], None], argument: str) -> None:
        self._threads.append(threading.Thread(target=work, args=[argument], name=name, daemon=True))
        self._threads[-1].start()

    def _deliver(self, name: str) -> None:
        outbox, bell = self._outboxes[name], self._bells[name]
        last_error = None
        while not self._stopping.is_set():
            bell.clear()
            outcome = outbox.deliver()
            if outcome:
                self._tries.labels(name, outcome.status).inc()
                self._record(outcome)
            if outbox.reminder_error:
                self._tries.labels(name, "retrying").inc()
            error = outcome.error if outcome else outbox.reminder_error
            outbox.reminder_error = None
            if error and (error != last_error or (outcome and outcome.status == "failed")):
                log.warning("alerts: the receiver %r: %s", name, error)
            last_error = error if error or outcome else last_error
            due_us = outbox.next_due_us()
            wait_s = _LONGEST_SLEEP_S if due_us is None else (due_us - now_us()) / US_PER_S
            bell.wait(min(wait_s, _LONGEST_SLEEP_S))

    def _give_up(self, alert_id: str, revision: int, name: str, tries: int) -> None:
        cause = "the settings no longer have this receiver"
        self._record(Outcome(alert_id, revision, name, "failed", tries, cause, now_us()))

    def _record(self, *outcomes: Outcome) -> None:
        """With the store away, they wait in memory, and deliveries go on."""
        self._unwritten += outcomes
        if not self._writing.acquire(blocking=False):
            return
        try:
            while batch := self._unwritten[:]:
                records.write_outcomes(self._store, batch)
                del self._unwritten[: len(batch)]
        except StoreError as error:
            log.warning("alerts: %s", error)
        finally:
            self._writing.release()

    def _beat(self, url: str) -> None:
        while self._pulse.wait() and not self._stopping.is_set():
            reply = send(Request(url, None, {}), _HEARTBEAT_TIMEOUT_S)
            is_sent = 200 <= (reply.status or 0) < 300
            self._beats.labels("delivered" if is_sent else "failed").inc()
            if not is_sent:
                log.warning("alerts: the heartbeat: %s", reply.text)
            if self._stopping.wait(_HEARTBEAT_EVERY_S if is_sent else _LONGEST_SLEEP_S):
                return
            self._pulse.clear()
