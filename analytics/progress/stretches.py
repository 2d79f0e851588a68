"""Cut a job's attempts into stretches of steady progress, and judge the silence after each."""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from flopledger.analytics.assembly.model import Attempt, Job, Stream
from flopledger.analytics.assembly.running import Present
from flopledger.analytics.progress import witnesses
from flopledger.analytics.progress.allowance import (
    RECENT_GAPS,
    WARM_UP_BEATS,
    Allowance,
    Position,
    Rhythm,
)
from flopledger.analytics.settings import attempt_settings
from flopledger.core.frames import US_PER_S
from flopledger.core.patience import Patience
from flopledger.core.results import Entry

STALLED, UNHEARD = "stalled", "unheard"
# Collectives do not say that a checkpoint is one, and begin long before the first step.
_TRACED_MINIMUMS = 4
_TRACED_WARM_UP_BEATS = 60

Row = dict[str, Any]


class _Beat(NamedTuple):
    """One sign of progress."""

    time_us: int
    phase: Entry | None = None
    step: int | None = None
    steps: int = 1


def watch_progress(
    job: Job,
    streams: Mapping[int, Stream],
    traced_us: Sequence[int],
    present: Present | None,
) -> list[Row]:
    """Rows of the `progress` view. A running attempt that has stalled is marked so."""
    if not traced_us and not any(a.is_watched or len(a.steps) for a in job.attempts):
        return []
    patience = present.patience if present else Patience()
    rhythm, rows, has_progressed = Rhythm(patience), [], False
    for number, attempt in enumerate(job.attempts, 1):
        if not attempt.is_dated or attempt.start_us is None or attempt.end_us is None:
            continue
        first, last = (
            bisect_left(traced_us, attempt.start_us),
            bisect_right(traced_us, attempt.end_us),
        )
        watch = _Watch(job, attempt, streams, traced_us[first:last], rhythm, patience)
        has_progressed |= bool(watch.beats)
        if has_progressed or attempt.is_watched:
            is_running = attempt is job.attempts[-1] and attempt.state == "RUNNING"
            own = watch.stretches(present if is_running and not attempt.has_ended else None)
            rows += [row | {"attempt": number} for row in own]
    return rows


def stalled_since_us(job: Job, rows: list[Row], present: Present | None) -> int | None:
    """After the analysis, in which a trainer's other ranks may have vouched for a silent one."""
    if not (present and rows and job.attempts[-1].is_stalled):
        return None
    if job.attempts[-1].state != "RUNNING" or present.now_us < rows[-1]["overdue"]:
        return None
    rows[-1]["silence"] = STALLED
    return int(rows[-1]["end"])


class _Watch:
    def __init__(
        self,
        job: Job,
        attempt: Attempt,
        streams: Mapping[int, Stream],
        traced_us: Sequence[int],
        rhythm: Rhythm,
        patience: Patience,
    ) -> None:
        self._job, self._attempt, self._streams = job, attempt, streams
        self._traced_us, self._rhythm, self._patience = traced_us, rhythm, patience
        self._has_steps = any(len(one.steps) for one in job.attempts)
        self.beats = _step_beats(attempt) if self._has_steps else list(map(_Beat, traced_us))
        self._gaps_us: deque[int] = deque(maxlen=RECENT_GAPS)
        self._settings = attempt_settings(job, attempt)
        self._last = _Beat(0)
        self._seen = 0

    def stretches(self, present: Present | None) -> Iterator[Row]:
        notable_us = self._patience.min_s * US_PER_S / 2
        is_logged = "trainer" in self._attempt.settings
        start_us, at_us = None, self._attempt.start_us or 0
        for beat in self.beats:
            gap_us = beat.time_us - at_us
            were_lost = self._seen > 1 and self._is_explained_by_lost_steps(beat, gap_us)
            if gap_us > notable_us or beat.phase:
                position = self._position(is_logged and beat.phase is Entry.CHECKPOINT)
                allowed = self._allowance(position)
                if since_us := self._overlong_since_us(at_us, beat.time_us, allowed):
                    verdict = {"silence": UNHEARD if were_lost else STALLED}
                    row = self._row(start_us, since_us, position, allowed)
                    yield row | verdict | {"resumed": beat.time_us}
                    start_us = None
                if not were_lost:
                    self._rhythm.learn(position, gap_us, beat.phase)
            if not beat.phase:
                if self._seen and not were_lost:
                    self._gaps_us.append(gap_us)
                self._last, self._seen = beat, self._seen + 1
            start_us, at_us = start_us or beat.time_us, max(at_us, beat.time_us)
        yield self._last_stretch(start_us, at_us, present)

    def _last_stretch(self, start_us: int | None, at_us: int, present: Present | None) -> Row:
        attempt = self._attempt
        # A log's save that has begun and not ended has no length yet.
        is_announced = any(
            phase.entry is Entry.CHECKPOINT and phase.start_us == phase.end_us >= at_us
            for phase in attempt.phases[-3:]
        ) or bool(present and witnesses.is_pausing(self._job, at_us, present))
        position = self._position(is_announced)
        allowed = self._allowance(position)
        progress_us = max([at_us, *self._traced_us[-1:]])
        row = self._row(start_us, progress_us, position, allowed)
        if present is None:
            is_overlong = self._overlong_since_us(progress_us, attempt.end_us or 0, allowed)
            return row | {"silence": STALLED if is_overlong else None}
        found = list(
            witnesses.witnesses(
                self._job,
                self._streams,
                progress_us,
                allowed.length_us,
                present,
                is_traced=bool(self._traced_us),
            )
        )
        proofs = [witness for witness in found if witness.sees_a_stall(present.now_us)]
        row["overdue"] = min(witness.overdue_us for witness in proofs or found)
        row["heard"] = max(progress_us, *(witness.heard_us for witness in found))
        row["silent_hosts"] = witnesses.silent_hosts(attempt, present)
        attempt.is_stalled = bool(proofs)
        is_unheard = present.now_us >= max(
            row["overdue"], row["heard"] + witnesses.CURRENT_WITHIN_US
        )
        return row | {"silence": STALLED if proofs else UNHEARD if is_unheard else None}

    def _position(self, is_announced: bool) -> Position:
        is_starting = self._seen < (WARM_UP_BEATS if self._has_steps else _TRACED_WARM_UP_BEATS)
        last = self._last
        return Position(last.step, last.steps, tuple(self._gaps_us), is_starting, is_announced)

    def _allowance(self, position: Position) -> Allowance:
        allowed = self._rhythm.allowance(position, self._settings)
        least_us = round(_TRACED_MINIMUMS * self._patience.min_s * US_PER_S)
        if self._has_steps or allowed.length_us > least_us:
            return allowed
        return Allowance(least_us, "its collectives")

    def _is_explained_by_lost_steps(self, beat: _Beat, gap_us: int) -> bool:
        if beat.steps < 2 * self._last.steps or not self._gaps_us:
            return False
        return gap_us / beat.steps < 2 * self._gaps_us[-1] / self._last.steps

    def _overlong_since_us(self, from_us: int, to_us: int, allowed: Allowance) -> int | None:
        """The start of a silence between the two that no collective broke in time."""
        if to_us - from_us <= allowed.length_us:
            return None
        own = [self._streams[stream] for stream in self._job.streams]
        limit_us = allowed.length_us + (0 if self._has_steps else witnesses.unsampled_us(own))
        traced_us = self._traced_us
        inside = traced_us[bisect_right(traced_us, from_us) : bisect_left(traced_us, to_us)]
        return next((a for a, b in pairwise([from_us, *inside, to_us]) if b - a > limit_us), None)

    def _row(
        self, start_us: int | None, end_us: int, position: Position, allowed: Allowance
    ) -> Row:
        return {
            "start": start_us,
            "end": end_us,
            "step": position.step,
            "usual_gap_s": position.usual_us / US_PER_S or None,
            "overdue": end_us + allowed.length_us,
            "allowed_for": allowed.reason,
            "silent_hosts": [],
            "last_collective": self._traced_us[-1] if self._traced_us else None,
        }


def _step_beats(attempt: Attempt) -> Sequence[_Beat]:
    steps = attempt.steps.select("end_us", "step", "count").drop_nulls("end_us")
    beats = [_Beat(end_us, None, step, count) for end_us, step, count in steps.iter_rows()]
    first_us = beats[0].time_us if beats else None
    beats += [
        _Beat(phase.end_us, phase.entry)
        for phase in attempt.phases
        if phase.entry in (Entry.CHECKPOINT, Entry.EVAL) and first_us and phase.end_us > first_us
    ]
    return sorted(beats, key=lambda beat: beat.time_us)
