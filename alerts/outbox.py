"""One receiver's notices, in order for each incident, with its retries and rate limit."""

import random
import threading
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from flopledger.alerts.notice import Notice
from flopledger.alerts.receivers.base import Forgetful, Receiver, Request, Verdict
from flopledger.alerts.records import Outcome
from flopledger.alerts.symptoms import SEVERITIES
from flopledger.alerts.transport import Reply, send
from flopledger.core.frames import US_PER_S

_LONGEST_BACKOFF_S = 60
_GIVE_UP_US = 24 * 3600 * US_PER_S
# Nobody should be woken by what ended long ago.
_STALE_US = 3600 * US_PER_S
_REPEAT_RESOLVED_US = 300 * US_PER_S
_IN_A_REMINDER = 64


@dataclass
class _Letter:
    notice: Notice
    tries: int = 0
    due_us: int = 0
    error: str | None = None


def judge(receiver: Receiver, reply: Reply) -> tuple[Verdict, str]:
    if reply.status is None:
        return Verdict.RETRY, reply.text
    detail = receiver.explain(reply.body)
    return receiver.verdict(reply.status), f"{reply.text}: {detail}" if detail else reply.text


class Outbox:
    """Any thread may fill it. One thread calls `deliver`."""

    def __init__(
        self,
        receiver: Receiver,
        clock_us: Callable[[], int],
        transport: Callable[[Request, float], Reply] = send,
    ) -> None:
        self.receiver, self._clock_us, self._send = receiver, clock_us, transport
        self._lock = threading.Lock()
        self._queues: dict[str, deque[_Letter]] = {}
        self._firing: list[Notice] = []
        self._resolved: dict[str, Notice] = {}
        self._free_us = self._remind_us = self._read_us = 0
        self._gone: str | None = None
        self.reminder_error: str | None = None

    def __len__(self) -> int:
        with self._lock:
            return sum(map(len, self._queues.values()))

    def add(self, notice: Notice, tries: int = 0) -> None:
        # By subject, so that an incident's end cannot follow the next one with its labels.
        with self._lock:
            self._queues.setdefault(notice.subject.key, deque()).append(_Letter(notice, tries))

    def keep_firing(self, notices: Iterable[Notice]) -> None:
        self._firing = list(notices)

    def next_due_us(self) -> int | None:
        with self._lock:
            times_us = [queue[0].due_us for queue in self._queues.values()]
        if isinstance(self.receiver, Forgetful) and (self._firing or self._resolved):
            times_us.append(self._remind_us)
        return max(min(times_us), self._free_us) if times_us else None

    def deliver(self) -> Outcome | None:
        """Try the gravest notice that is due, if any is."""
        now_us = self._now_us()
        if now_us < self._free_us:
            return None
        if isinstance(self.receiver, Forgetful) and now_us >= self._remind_us:
            self._remind(self.receiver, now_us)
        with self._lock:
            due = [queue for queue in self._queues.values() if queue[0].due_us <= now_us]
            if not due:
                return None
            queue = min(due, key=lambda q: (SEVERITIES.index(q[0].notice.severity), q[0].due_us))
            refusal = self._gone or _staleness(queue, now_us)
        letter = queue[0]
        verdict, letter.error = (Verdict.REFUSED, refusal) if refusal else self._try(letter, now_us)
        notice = letter.notice
        sent = notice.alert_id, notice.revision, self.receiver.name
        if verdict in (Verdict.RETRY, Verdict.SLOW_DOWN):
            return Outcome(*sent, "retrying", letter.tries, letter.error, now_us)
        with self._lock:
            queue.popleft()
            if not queue:
                del self._queues[notice.subject.key]
        if verdict is not Verdict.DELIVERED:
            return Outcome(*sent, "failed", letter.tries, letter.error, now_us)
        self._resolved.pop(notice.fingerprint, None)
        if notice.resolution and isinstance(self.receiver, Forgetful):
            self._resolved[notice.fingerprint] = notice
        return Outcome(*sent, "delivered", letter.tries, None, now_us)

    def _now_us(self) -> int:
        """When the clock is set back, whatever waits is moved with it."""
        now_us = self._clock_us()
        if (back_us := self._read_us - now_us) > 0:
            self._free_us -= back_us
            self._remind_us -= back_us
            with self._lock:
                for queue in self._queues.values():
                    queue[0].due_us -= back_us
        self._read_us = now_us
        return now_us

    def _try(self, letter: _Letter, now_us: int) -> tuple[Verdict, str]:
        receiver = self.receiver
        try:
            request = receiver.request(letter.notice, now_us)
        except Exception as error:  # it would stop the outbox again at every start
            return Verdict.REFUSED, f"it could not be written ({type(error).__name__})"
        reply = self._send(request, receiver.timeout_s)
        verdict, cause = judge(receiver, reply)
        letter.tries += 1
        backoff_s = min(2 ** min(letter.tries - 1, 10), _LONGEST_BACKOFF_S) * random.uniform(0.8, 1)
        ended_us = self._now_us()
        letter.due_us = ended_us + round(max(backoff_s, reply.retry_after_s) * US_PER_S)
        self._free_us = ended_us + round(receiver.MIN_GAP_S * US_PER_S)
        if verdict is Verdict.SLOW_DOWN or (verdict is Verdict.RETRY and reply.retry_after_s):
            self._free_us = max(self._free_us, letter.due_us)
        if verdict is Verdict.GONE:
            self._gone = f"{cause}, so it gets nothing more until the service restarts"
            return verdict, self._gone
        return verdict, cause

    def _remind(self, receiver: Forgetful, now_us: int) -> None:
        self._remind_us = now_us + round(receiver.resend_s * US_PER_S)
        self._resolved = {
            key: notice
            for key, notice in self._resolved.items()
            if abs(now_us - notice.time_us) < _REPEAT_RESOLVED_US
        }
        with self._lock:
            waiting = set(self._queues)
        latest = self._resolved | {notice.fingerprint: notice for notice in self._firing}
        notices = [notice for notice in latest.values() if notice.subject.key not in waiting]
        self.reminder_error = None
        for at in range(0, len(notices), _IN_A_REMINDER):
            request = receiver.reminder(notices[at : at + _IN_A_REMINDER], now_us)
            verdict, error = judge(receiver, self._send(request, receiver.timeout_s))
            if verdict is not Verdict.DELIVERED:
                self.reminder_error = error
            if verdict in (Verdict.RETRY, Verdict.SLOW_DOWN):
                break


def _staleness(queue: deque[_Letter], now_us: int) -> str | None:
    head = queue[0]
    cause = f" ({head.error})" if head.error else ""
    if now_us - head.notice.time_us > _GIVE_UP_US:
        return f"given up after 24 hours{cause}"
    is_long_over = any(
        later.notice.key == head.notice.key
        and later.notice.resolution
        and now_us - later.notice.time_us > _STALE_US
        for later in queue
    )
    if is_long_over and not head.notice.resolution:
        return f"given up an hour after it was resolved{cause}"
    return None
