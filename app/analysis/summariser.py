"""Keep the summaries of jobs' samples and collectives, on threads that a pass need not wait for."""

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from flopledger.analytics.assembly.model import Job, Stream
from flopledger.analytics.job_telemetry import NO_SUMMARIES, Summaries
from flopledger.analytics.series.terms import ALL_TIME
from flopledger.app.analysis.job_books import Sampled, SampleKeeper, Traced, TraceKeeper
from flopledger.app.analysis.messages import LANES
from flopledger.app.analysis.news import News
from flopledger.app.analysis.recent_samples import RecentSamples
from flopledger.app.analysis.telemetry_reader import TelemetryReader
from flopledger.core.facts import COLLECTIVES, GPU_SAMPLES
from flopledger.core.frames import US_PER_S
from flopledger.sql.store import Store

# A job that has just ended still gets late records.
_KEPT_US = 900 * US_PER_S
# A thread rests for a few times as long as it has worked, which leaves a core to the receiver.
_RESTS, _LONGEST_REST_S = 3, 60

T = TypeVar("T")


class Answer(NamedTuple):
    summaries: Summaries
    is_current: bool
    is_blank: bool
    """Some of its telemetry has no summary at all yet."""
    whole_us: int = 0
    """The time of the last pass all of whose news the summaries hold."""
    error: BaseException | None = None
    """Why the last try failed. It is told once, and another try follows."""


@dataclass
class _Slot(Generic[T]):
    on_failure: Callable[[], None]
    latest: T | None = None
    has_answered: bool = False
    error: BaseException | None = None
    whole_us: int = 0
    _future: Future[T | None] | None = None
    _promised_us: int = 0

    def expect(self, future: Future[T | None], whole_us: int) -> None:
        self._future, self._promised_us = future, whole_us

    def collect(self, deadline_s: float | None) -> bool:
        """Whether nothing is under way any more."""
        if future := self._future:
            timeout_s = None if deadline_s is None else max(deadline_s - time.monotonic(), 0)
            if not wait([future], timeout_s).done:
                return False
            self._future, self.error = None, future.exception()
            if self.error:
                self.on_failure()
            else:
                self.latest, self.has_answered = future.result(), True
                self.whole_us = max(self.whole_us, self._promised_us)
        return True


class _Desk:
    def __init__(self) -> None:
        self.samples, self.traces = SampleKeeper(), TraceKeeper()
        self.sampled = _Slot[Sampled](self.samples.take_back)
        self.traced = _Slot[Traced](self.traces.take_back)
        self.files = frozenset[int]()
        self.is_live = self.is_traced = False
        self.asked_us = 0


@dataclass
class _Round:
    """A lane's work since its last rest."""

    began_s: float = 0.0
    busy_before_s: float = 0.0

    def is_resting(self, busy_s: float) -> bool:
        worked_s = busy_s - self.busy_before_s
        if time.monotonic() < self.began_s + worked_s + min(_RESTS * worked_s, _LONGEST_REST_S):
            return True
        self.began_s, self.busy_before_s = time.monotonic(), busy_s
        return False


class Summariser:
    """With `stores`, one for each of LANES, the work is done on threads. Otherwise it is done
    when its answer is asked for."""

    def __init__(
        self,
        store: Store,
        stores: tuple[Store, Store] | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._store, self._is_threaded = store, stores is not None
        sample_store, self._trace_store = stores or (store, store)
        self._closing = threading.Event()
        self._samples = RecentSamples(sample_store, self._closing)
        self._threads = {lane: ThreadPoolExecutor(1, lane) for lane in LANES if stores}
        self._desks: dict[str, _Desk] = {}
        self._rounds = {lane: _Round() for lane in self._threads}
        self._resting: set[str] = set()
        self._now_us, self._clock = 0, clock
        self.busy_s = dict.fromkeys(LANES, 0.0)
        """By lane, on the `clock`."""

    def close(self) -> None:
        """What is under way is given up at its next read."""
        self._closing.set()
        for thread in self._threads.values():
            thread.shutdown(cancel_futures=True)

    def begin(
        self, reader: TelemetryReader, streams: Mapping[int, Stream], news: News, now_us: int | None
    ) -> None:
        """Of a pass. It then calls `note` for every job that the news touches."""
        self._reader, self._streams, self._news, self._now_us = reader, streams, news, now_us or 0
        self._desks = {
            job_id: desk
            for job_id, desk in self._desks.items()
            if desk.asked_us + _KEPT_US >= self._now_us and desk.files.isdisjoint(news.restated)
        }
        self._resting = {
            lane for lane, last in self._rounds.items() if last.is_resting(self.busy_s[lane])
        }
        if now_us:
            self._samples.note(news.spans_us(GPU_SAMPLES), now_us)

    def note(self, job: Job) -> None:
        pieces = self._reader.traces(job)
        if not (pieces or job.gpus):
            self._desks.pop(job.job_id, None)
            return
        desk = self._desks.setdefault(job.job_id, _Desk())
        desk.files = frozenset(key for key in job.streams if not self._streams[key].is_live)
        desk.is_live, desk.asked_us = len(desk.files) < len(job.streams), self._now_us
        desk.is_traced = bool(pieces)
        desk.samples.note(self._news.spans_us(GPU_SAMPLES, job.streams))
        if pieces:
            news_us = self._news.spans_us(COLLECTIVES, job.streams)
            desk.traces.note(job, pieces, self._streams, news_us)

    def start(self, job: Job, fingerprint: int, *, is_thorough: bool) -> None:
        """Set going what is owed, unless something is under way. A pass that `is_thorough` also
        has a sampled window judged that is still arriving."""
        if not (desk := self._desks.get(job.job_id)):
            return

        def is_free(slot: _Slot[T], lane: str) -> bool:
            return slot.collect(0) and (is_thorough or not slot.latest or lane not in self._resting)

        if job.gpus and is_free(desk.sampled, LANES[0]):
            if desk.samples.is_owed(fingerprint):
                task = desk.samples.task(job, fingerprint, self._reader.gpus, self._samples)
                desk.sampled.expect(self._submit(LANES[0], task), self._now_us)
            else:
                desk.sampled.whole_us = self._now_us
        until_us = ALL_TIME[1] if is_thorough else desk.traces.whole_until_us(self._now_us)
        if desk.is_traced and is_free(desk.traced, LANES[1]):
            if desk.traces.is_owed(until_us):
                judge = desk.traces.task(
                    self._trace_store, until_us, self._closing, is_kept=self._is_threaded
                )
                whole_us = 0 if desk.traces.is_owed() else self._now_us
                desk.traced.expect(self._submit(LANES[1], judge), whole_us)
            else:
                desk.traced.has_answered = True
                if not desk.traces.is_owed():
                    desk.traced.whole_us = self._now_us

    def answer(self, job: Job, fingerprint: int, deadline_s: float | None = None) -> Answer:
        """What there is by the deadline, on the monotonic clock. With none, all that is owed."""
        if not (desk := self._desks.get(job.job_id)):
            return Answer(NO_SUMMARIES, is_current=True, is_blank=False, whole_us=self._now_us)
        if deadline_s is None:
            desk.sampled.collect(None)
            desk.traced.collect(None)
            self.start(job, fingerprint, is_thorough=True)
        is_done = [slot.collect(deadline_s) for slot in (desk.sampled, desk.traced)]
        used: list[_Slot[Any]] = [*[desk.sampled] * bool(job.gpus), *[desk.traced] * desk.is_traced]
        error = next((slot.error for slot in used if slot.error), None)
        desk.sampled.error = desk.traced.error = None
        if error and deadline_s is None:
            raise error
        sampled = desk.sampled.latest if job.gpus else None
        traced = (desk.traced.latest if desk.is_traced else None) or Traced(None, [])
        unread_us = desk.traces.stand_ins_us(is_under_way=not is_done[1]) * desk.is_traced
        summaries = Summaries(
            series=desk.samples.series(sampled, self._store) if sampled else None,
            collectives=traced.summary,
            traced_us=sorted([*traced.times_us, *unread_us]) if unread_us else traced.times_us,
            judged_us=traced.times_us[-1] if unread_us and traced.times_us else None,
        )
        is_current = all(is_done) and not unread_us
        is_current &= not (job.gpus and desk.samples.is_owed(fingerprint))
        is_blank = not all(slot.has_answered for slot in used)
        if is_current and not (desk.is_live and self._now_us):
            del self._desks[job.job_id]
        whole_us = min((slot.whole_us for slot in used), default=self._now_us)
        return Answer(summaries, is_current, is_blank, whole_us, error)

    def of(self, job: Job) -> Summaries:
        """For a job that is analysed once."""
        self.note(job)
        return self.answer(job, 0).summaries

    def _submit(self, lane: str, task: Callable[[], T | None]) -> Future[T | None]:
        def timed() -> T | None:
            began_s = self._clock()
            try:
                return task()
            finally:
                self.busy_s[lane] += self._clock() - began_s

        if self._is_threaded:
            return self._threads[lane].submit(timed)
        done: Future[T | None] = Future()
        try:
            done.set_result(timed())
        except Exception as error:
            done.set_exception(error)
        return done
