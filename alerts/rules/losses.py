"""A job that runs, and wastes its GPUs."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Annotated, ClassVar

from msgspec import Meta, structs

from flopledger.alerts.rules.base import JobRule, Seconds, Share, us
from flopledger.alerts.scene import Row, Run, Scene, ended_us
from flopledger.alerts.symptoms import Severity, Suspects, Symptom
from flopledger.alerts.wording import length
from flopledger.core.frames import S_PER_HOUR, US_PER_S
from flopledger.core.results import STRAGGLER_KINDS, Entry

# A finding's end trails its evidence by a window of the analysis.
_LAPSE_US = 300 * US_PER_S
_BUCKET_US = 300 * US_PER_S
_CHRONIC = (Entry.CHECKPOINT, Entry.EVAL, Entry.DATA_WAIT, Entry.STRAGGLER)
_OF_RESTARTS = (Entry.STARTUP, Entry.RESTORE, Entry.LOST_WORK)
# With more starts than this in three windows, what restarts cost is a loss that goes on.
_RESTARTS_ARE_A_HABIT = 3
_ADVICE = {
    Entry.CHECKPOINT: "Save less often, or in the background.",
    Entry.EVAL: "Evaluate less often, or in a job of its own.",
    Entry.DATA_WAIT: "Give the data loader more workers, or faster storage.",
    Entry.STRAGGLER: "See the job's findings for the slow rank or link.",
    Entry.LOST_WORK: "Save more often, and see why its attempts end.",
}


class _OfFindings(JobRule, frozen=True, kw_only=True):
    """Fires when a finding has lasted `for_s`, until evidence comes that does not renew it."""

    for_s: Seconds = 300

    KINDS: ClassVar[tuple[str, ...]]

    def of_job(self, run: Run, scene: Scene) -> Iterator[Symptom]:
        for finding in run.findings:
            attempt = run.attempt_at(finding["end_us"] or finding["start_us"])
            if finding["kind"] not in self.KINDS or not attempt:
                continue
            since_us, seen_us = finding["start_us"], finding["end_us"] or attempt["end_us"]
            rate = self.rate(finding, attempt, seen_us - since_us)
            if seen_us - since_us < us(self.for_s) or not self.is_grave(finding, rate):
                continue
            has_lapsed = self.watched_us(run, attempt) > seen_us + _LAPSE_US
            suspects = scene.suspects(finding)
            yield self.symptom(
                run.subject,
                since_us=since_us,
                due_us=since_us + us(self.for_s),
                until_us=seen_us + _LAPSE_US if has_lapsed else ended_us(attempt),
                seen_us=seen_us,
                summary=finding["summary"],
                action="" if suspects else finding["action"],
                evidence=tuple(finding["evidence"]),
                suspects=structs.replace(suspects, reason="") if suspects else Suspects(),
                lost_gpu_hours_per_hour=rate,
                needs_progress=bool(run.worked_us),
            )

    def rate(self, finding: Row, attempt: Row, lasted_us: int) -> float | None:
        if finding["lost_gpu_hours_per_hour"] is not None:
            return float(finding["lost_gpu_hours_per_hour"])
        cost = finding["cost_gpu_hours"]
        return cost * S_PER_HOUR * US_PER_S / lasted_us if cost and lasted_us else None

    def is_grave(self, finding: Row, rate: float | None) -> bool:
        return True

    def watched_us(self, run: Run, attempt: Row) -> int:
        """How far the evidence goes that would have renewed the finding."""
        own = (row["end_us"] for row in run.progress if row["attempt"] == attempt["attempt"])
        return max(own, default=0)


class Straggler(_OfFindings, frozen=True, kw_only=True):
    min_gpu_hours_per_hour: Annotated[float, Meta(ge=0)] = 1

    KINDS: ClassVar[tuple[str, ...]] = STRAGGLER_KINDS
    PRECEDENCE: ClassVar[int] = 6

    def is_grave(self, finding: Row, rate: float | None) -> bool:
        is_blamed = bool(finding["ranks"] or finding["hosts"])
        return is_blamed and (rate or 0) >= self.min_gpu_hours_per_hour

    def watched_us(self, run: Run, attempt: Row) -> int:
        own = [row for row in run.progress if row["attempt"] == attempt["attempt"]]
        traced_us = own[-1]["last_collective_us"] if own else None
        return traced_us or super().watched_us(run, attempt)


class Diverged(_OfFindings, frozen=True, kw_only=True):
    severity: Severity = "critical"
    for_s: Seconds = 30

    KINDS: ClassVar[tuple[str, ...]] = ("diverged",)
    PRECEDENCE: ClassVar[int] = 2

    def rate(self, finding: Row, attempt: Row, lasted_us: int) -> float | None:
        return float(attempt["gpus"]) if attempt["gpus"] else None


class MfuDrop(_OfFindings, frozen=True, kw_only=True):
    for_s: Seconds = 600
    min_drop: Share = 0.1

    KINDS: ClassVar[tuple[str, ...]] = ("slowdown",)
    PRECEDENCE: ClassVar[int] = 8

    def is_grave(self, finding: Row, rate: float | None) -> bool:
        return bool(1 - 1 / (finding["slowdown"] or 1) >= self.min_drop)


class IdleAllocation(_OfFindings, frozen=True, kw_only=True):
    for_s: Seconds = 1800

    KINDS: ClassVar[tuple[str, ...]] = ("idle_gpus",)
    PRECEDENCE: ClassVar[int] = 7

    def is_grave(self, finding: Row, rate: float | None) -> bool:
        """Short pauses, hours apart, make one finding too."""
        hours = ((finding["end_us"] or 0) - finding["start_us"]) / US_PER_S / S_PER_HOUR
        idle_gpus = finding["lost_gpu_hours_per_hour"] or 1
        return bool((finding["cost_gpu_hours"] or 0) >= idle_gpus * hours / 2)

    def watched_us(self, run: Run, attempt: Row) -> int:
        during = (row["end_us"] for row in run.periods if row["start_us"] < attempt["end_us"])
        return max(during, default=0)


class LowGoodput(JobRule, frozen=True, kw_only=True):
    """Of losses that go on. One stall or crash has had its own page, and must not cause another."""

    below: Share = 0.5
    window_s: Annotated[float, Meta(ge=600, le=7 * 86_400)] = 7200

    PRECEDENCE: ClassVar[int] = 9

    def reach_s(self) -> float:
        return self.window_s

    def of_job(self, run: Run, scene: Scene) -> Iterator[Symptom]:
        if not run.worked_us or not run.attempts:
            return
        low_since_us: int | None = None
        latest: Counter[str] = Counter()
        time_us = 0
        for time_us, window in self._windows(run, scene):
            is_low = window[Entry.PRODUCTIVE] < self.below * window.total()
            if is_low:
                low_since_us, latest = low_since_us or time_us, window
            elif low_since_us:
                yield self._symptom(run, low_since_us, time_us, time_us, latest)
                low_since_us = None
        if low_since_us:
            yield self._symptom(run, low_since_us, ended_us(run.attempts[-1]), time_us, latest)

    def _windows(self, run: Run, scene: Scene) -> Iterator[tuple[int, Counter[str]]]:
        """At each five minutes, the GPU-seconds of the window that ends then, where it is known."""
        buckets, width = _buckets(run), round(us(self.window_s) / _BUCKET_US)
        if not buckets:
            return
        first = max(min(buckets) + width // 2, scene.since_us // _BUCKET_US + width)
        last = min(max(buckets), scene.now_us // _BUCKET_US - 1)
        for at in range(first, last + 1):
            time_us = (at + 1) * _BUCKET_US
            known = [buckets[n] for n in range(at - width + 1, at + 1) if n in buckets]
            if at not in buckets or 2 * len(known) < width:
                continue
            recent_us = time_us - 3 * us(self.window_s)
            starts = sum(recent_us <= attempt["start_us"] < time_us for attempt in run.attempts)
            is_habit = starts > _RESTARTS_ARE_A_HABIT
            entries = (Entry.PRODUCTIVE, *_CHRONIC, *(_OF_RESTARTS if is_habit else ()))
            window: Counter[str] = Counter({e: sum(one[e] for one in known) for e in entries})
            if not is_habit:
                window[Entry.PRODUCTIVE] += sum(one[Entry.LOST_WORK] for one in known)
            yield time_us, window

    def _symptom(
        self, run: Run, due_us: int, until_us: int | None, seen_us: int, window: Counter[str]
    ) -> Symptom:
        goodput = window[Entry.PRODUCTIVE] / window.total()
        worst = max(
            (entry for entry in window if entry != Entry.PRODUCTIVE), key=window.__getitem__
        )
        gpus = run.job["gpus"]
        return self.symptom(
            run.subject,
            since_us=max(due_us - us(self.window_s), run.attempts[0]["start_us"]),
            due_us=due_us,
            until_us=until_us,
            seen_us=seen_us,
            summary=f"Goodput over {length(self.window_s)} is {goodput:.0%}; "
            f"{worst} takes {window[worst] / window.total():.0%}.",
            action=_ADVICE.get(Entry(worst), "Shorten its start-up, and see why its attempts end."),
            lost_gpu_hours_per_hour=gpus and gpus * (1 - goodput),
        )


def _buckets(run: Run) -> dict[int, Counter[str]]:
    buckets: dict[int, Counter[str]] = defaultdict(Counter)
    for period in run.periods:
        start_us, end_us = period["start_us"], period["end_us"]
        for at in range(start_us // _BUCKET_US, (end_us - 1) // _BUCKET_US + 1):
            inside_us = min(end_us, (at + 1) * _BUCKET_US) - max(start_us, at * _BUCKET_US)
            buckets[at][period["entry"]] += period["gpu_seconds"] * inside_us / (end_us - start_us)
    return dict(buckets)
