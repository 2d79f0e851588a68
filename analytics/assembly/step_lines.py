"""The facts of a log that has a line for its steps, in line order, to its attempts."""

import math
from collections.abc import Sequence
from enum import Enum, auto
from itertools import pairwise
from statistics import median, median_low
from typing import Any, NamedTuple

from flopledger.analytics.assembly.endings import add_signs, end_state, widen_to_evidence
from flopledger.analytics.assembly.log_cuts import segments
from flopledger.analytics.assembly.log_facts import Fact, of_kind, settings_of
from flopledger.analytics.assembly.model import STEP_ROWS, Attempt, Phase
from flopledger.analytics.assembly.pauses import (
    closing_phases,
    in_a_row,
    pauses_in,
    restore_phases,
    with_saves_settled,
)
from flopledger.core.facts import Kind
from flopledger.core.frames import US_PER_S
from flopledger.core.results import Entry

# Between stamps in whole seconds that are this far apart, the error is about 3% at most.
_COARSE_US = 30 * US_PER_S
_UNDATED = (
    "The log's steps have no timestamps, so only the time that its timers show is counted, "
    "which leaves out start-up and any wait after the last step."
)
_UNTIMED = "The log gives neither times nor durations, so only its steps are counted."


class Timer(Enum):
    """What the duration on a step's line measures."""

    MEAN = auto()  # of the steps since the line before
    LAST_LAP = auto()  # from the end of the step before, with any pause between them
    STEP_ALONE = auto()


class Dialect(NamedTuple):
    trainer: str
    timer: Timer = Timer.MEAN
    saves_end_silently: bool = False
    """It prints the start of a save and perhaps no end, so carrying on proves the save."""
    marks_loop_start: bool = False
    """Only that mark dates steps with no stamp. For others, the last time before them does."""


def attempts(facts: Sequence[Fact], dialect: Dialect) -> list[Attempt]:
    """Settings with a dot in their name are left for the trainer's own module to read."""
    found: list[Attempt] = []
    settings: dict[str, str] = {}
    for segment in segments([fact for fact in facts if not _is_foreign(fact)]):
        # A restart inside one process prints no arguments.
        settings = settings | settings_of(segment)
        has_steps = any(fact["step"] for fact in of_kind(segment, Kind.STEP))
        if attempt := _attempt(segment, settings, dialect) if has_steps else _stillborn(segment):
            attempt.settings = {"trainer": dialect.trainer} | settings | _printed(segment)
            if totals := [fact["total_steps"] for fact in segment if fact["total_steps"]]:
                attempt.settings["total_steps"] = str(totals[-1])
            found.append(attempt)
    return found


def whole(settings: dict[str, str], name: str) -> int | None:
    text = settings.get(name, "").removesuffix(".0")
    return int(text) if text.isdecimal() and len(text) < 16 else None


def _is_foreign(fact: Fact) -> bool:
    """Every parser reads a live stream, and MLPerf's names its steps by their kind, not a rank."""
    return bool(fact["kind"] == Kind.STEP and fact["name"].isalpha())


def _printed(facts: list[Fact]) -> dict[str, str]:
    figures = {name: [fact[name] for fact in facts if fact[name]] for name in ("tflops", "mfu")}
    return {f"printed_{name}": f"{median(seen):.6g}" for name, seen in figures.items() if seen}


def _stillborn(facts: list[Fact]) -> Attempt | None:
    """A launch that reached no step."""
    times_us = [fact["time_us"] for fact in facts if fact["time_us"]]
    if not times_us or not of_kind(facts, Kind.LAUNCH):
        return None
    attempt = Attempt(min(times_us), max(times_us), state=end_state(facts), is_watched=True)
    add_signs(attempt, facts)
    return attempt


def _attempt(facts: list[Fact], settings: dict[str, str], dialect: Dialect) -> Attempt:
    # A line for step 0 tells only when training began.
    facts = [
        fact | {"kind": Kind.LOOP_START} if fact["kind"] == Kind.STEP and not fact["step"] else fact
        for fact in facts
    ]
    first_count = _first_count(facts, settings)
    facts = _thinned(_timed_by_rate(facts, settings))
    usual_us = _usual_us(of_kind(facts, Kind.STEP))
    facts = list(with_saves_settled(facts, usual_us or 0, dialect.saves_end_silently))
    timeline = _Timeline(facts, first_count, usual_us or 0, dialect)
    tail = [fact for fact in facts if fact["line"] >= timeline.steps[-1]["line"]]
    attempt = Attempt(
        start_us=None,
        end_us=None,
        is_dated=timeline.is_dated,
        state=end_state(tail),
        saved_steps=[f["step"] for f in of_kind(facts, Kind.SAVED) if f["step"] is not None],
        is_watched=True,
    )
    rows, phases = timeline.lay_out(whole(settings, "tokens_per_step"))
    if usual_us is None:
        untimed = {"start_us": None, "end_us": None}
        attempt.steps = STEP_ROWS.from_rows([row | untimed for row in rows])
        attempt.notes.append(_UNTIMED)
        add_signs(attempt, tail)
        return attempt
    attempt.steps, attempt.phases = STEP_ROWS.from_rows(rows), phases
    attempt.start_us = rows[0]["start_us"]
    attempt.end_us = max([rows[-1]["end_us"], *(phase.end_us for phase in phases)])
    attempt.notes += [] if attempt.is_dated else [_UNDATED]
    widen_to_evidence(attempt, facts)
    add_signs(attempt, tail)
    return attempt


def _first_count(facts: list[Fact], settings: dict[str, str]) -> int:
    steps = of_kind(facts, Kind.STEP)
    first = int(steps[0]["step"])
    head = [fact for fact in facts if fact["line"] < steps[0]["line"] and fact["step"] is not None]
    if (begun := of_kind(head, Kind.LOOP_START)) and begun[-1]["step"] < first:
        return int(first - begun[-1]["step"])
    strides = [later["step"] - earlier["step"] for earlier, later in pairwise(steps)]
    stride = whole(settings, "log_interval") or median_low(strides or [1])
    loaded = [fact["step"] for fact in of_kind(head, Kind.LOADED)]
    since = first - (loaded[-1] if loaded else 0)
    # Base weights load like a checkpoint, but training then starts from step 1.
    return max(min(int(stride), since if since > 0 else first), 1)


def _timed_by_rate(facts: list[Fact], settings: dict[str, str]) -> list[Fact]:
    """A line that was stripped of its timestamp may still give the tokens a second."""
    batch, seq_len, gpus = (whole(settings, n) or 0 for n in ("global_batch", "seq_len", "gpus"))
    tokens = whole(settings, "tokens_per_step") or batch * seq_len
    return [
        fact | {"duration_s": min(tokens / gpus / fact["tokens_per_s"], 1e7)}
        if tokens and gpus and fact["tokens_per_s"] and not fact["time_us"]
        else fact
        for fact in facts
    ]


def _thinned(facts: list[Fact]) -> list[Fact]:
    """Stamps in whole seconds, with no timer beside them, can time only longer stretches."""
    steps = of_kind(facts, Kind.STEP)
    if any(s["duration_s"] or not s["time_us"] or s["time_us"] % US_PER_S for s in steps):
        return facts
    span_us = max(steps[-1]["time_us"] - steps[0]["time_us"], 1)
    every = max(min(math.ceil(_COARSE_US * (len(steps) - 1) / span_us), len(steps) // 4), 1)
    kept = {step["line"] for step in (*steps[:-every:every], steps[-1])}
    return [fact for fact in facts if fact["kind"] != Kind.STEP or fact["line"] in kept]


def _usual_us(steps: list[Fact]) -> int | None:
    timers_us: list[float] = [
        step["duration_s"] * US_PER_S for step in steps if step["duration_s"] is not None
    ]
    gaps_us: list[float] = [
        max(later["time_us"] - earlier["time_us"], 0) / (later["step"] - earlier["step"])
        for earlier, later in pairwise(steps)
        if earlier["time_us"] and later["time_us"]
    ]
    if 2 * len(timers_us) < len(steps) and gaps_us:
        return round(median_low(gaps_us))
    if timers_us:
        return round(median_low(timers_us))
    return 0 if steps[0]["time_us"] else None


class _Timeline:
    """Lays the steps of one attempt end to end, by their stamps or else by their timers."""

    def __init__(
        self, facts: list[Fact], first_count: int, usual_us: int, dialect: Dialect
    ) -> None:
        self._facts, self._usual_us, self._dialect = facts, usual_us, dialect
        self._at = [i for i, fact in enumerate(facts) if fact["kind"] == Kind.STEP]
        self.steps = [facts[i] for i in self._at]
        self._head = facts[: self._at[0]]
        self._counts = [first_count, *(b["step"] - a["step"] for a, b in pairwise(self.steps))]
        self._whole_seconds = all((step["time_us"] or 0) % US_PER_S == 0 for step in self.steps)
        self._origin_us = self._find_origin_us()
        self.is_dated = self._origin_us is not None

    def lay_out(self, tokens_per_step: int | None) -> tuple[list[dict[str, Any]], list[Phase]]:
        cursor_us = self._origin_us or 0
        rows: list[dict[str, Any]] = []
        phases = restore_phases(self._head, cursor_us) if self.is_dated else []
        for n, (step, count) in enumerate(zip(self.steps, self._counts, strict=True)):
            pauses = pauses_in(self._facts[self._at[n - 1] + 1 : self._at[n]]) if n else {}
            usual_us = self._usual_us * count
            reported_us = self._reported_us(step, count, bool(pauses))
            timed_us = sum(length for length in pauses.values() if length)
            # Some timers run on through saves and evaluations.
            is_inside = reported_us - usual_us >= 0.7 * timed_us
            end_us = cursor_us + reported_us + (0 if is_inside else timed_us)
            if stamp_us := step["time_us"]:
                is_cut_off = self._whole_seconds and step["duration_s"] is not None
                latest_us = stamp_us + (US_PER_S - 1 if is_cut_off else 0)
                end_us = max(min(max(end_us, stamp_us), latest_us), cursor_us)
            untimed_us = max(end_us - cursor_us - timed_us - usual_us, 0)
            sees_pauses = stamp_us or self._dialect.timer is not Timer.STEP_ALONE
            phases += in_a_row(pauses, cursor_us, untimed_us if sees_pauses else 0)
            phases += self._data_wait(n, end_us, end_us - cursor_us - timed_us)
            reported_s = step["duration_s"]
            is_too_long = reported_us > end_us - cursor_us + US_PER_S * self._whole_seconds
            if n == 1 and reported_s and is_too_long:
                # Recent versions of Megatron do not reset the timer after the first step.
                reported_s = (end_us - cursor_us) / count / US_PER_S
            tokens = step["tokens"] or tokens_per_step
            rows.append(
                {
                    "step": step["step"],
                    "count": count,
                    "start_us": cursor_us,
                    "end_us": end_us,
                    "reported_s": reported_s,
                    "samples": _samples(step, self.steps[n - 1] if n else None, count),
                    "tokens": float(tokens * count) if tokens else None,
                    "loss": step["loss"],
                }
            )
            cursor_us = end_us
        if 2 * sum(row["reported_s"] is not None for row in rows) < len(rows):
            # A median of a few timers would pass for that of all the steps.
            rows = [row | {"reported_s": None} for row in rows]
        tail = self._facts[self._at[-1] + 1 :]
        return rows, phases + closing_phases(tail, cursor_us, self.is_dated)

    def _data_wait(self, n: int, end_us: int, room_us: int) -> list[Phase]:
        """The timer follows its step's line, and says how long a step waited but not when."""
        until = self._at[n + 1] if n + 1 < len(self._at) else None
        waits_s = [
            fact["duration_s"]
            for fact in self._facts[self._at[n] + 1 : until]
            if fact["kind"] == Kind.TIMER and fact["name"] == Entry.DATA_WAIT
        ]
        waited_us = min(round(max(waits_s, default=0) * self._counts[n] * US_PER_S), room_us)
        return [Phase(Entry.DATA_WAIT, end_us - waited_us, end_us)] if waited_us > 0 else []

    def _reported_us(self, step: Fact, count: int, has_pauses: bool = False) -> int:
        """What the step's timer says of all the steps since the line before."""
        if step["duration_s"] is None:
            return self._usual_us * count
        own_us: int = round(step["duration_s"] * US_PER_S)
        is_one_off = has_pauses or own_us > 2 * self._usual_us
        if self._dialect.timer is not Timer.MEAN and is_one_off:
            return own_us + self._usual_us * (count - 1)
        return own_us * count

    def _find_origin_us(self) -> int | None:
        """When the first step began."""
        first = self.steps[0]
        marks_us = [f["time_us"] for f in of_kind(self._head, Kind.LOOP_START) if f["time_us"]]
        if not first["time_us"]:
            if not marks_us and not self._dialect.marks_loop_start:
                marks_us = [fact["time_us"] for fact in of_kind(self._head, Kind.CLOCK)]
            return int(marks_us[-1]) if marks_us else None
        if first["duration_s"] is None:
            if marks_us and marks_us[-1] <= first["time_us"]:
                return int(marks_us[-1])
            return int(first["time_us"] - self._usual_us * self._counts[0] * self._first_slowness())
        origin_us = int(first["time_us"] - self._reported_us(first, self._counts[0]))
        return origin_us + (self._fraction_cut_off_us(origin_us) if self._whole_seconds else 0)

    def _first_slowness(self) -> float:
        """The trainer's own rate tells how much longer than usual its first steps took."""
        for name in ("tokens_per_s", "tflops"):
            if first := self.steps[0][name]:
                return float(min(median(s[name] for s in self.steps if s[name]) / first, 1e4))
        return 1

    def _fraction_cut_off_us(self, origin_us: int) -> int:
        """Stamps in whole seconds are rounded down; the next few show by how much the first was."""
        late_us, end_us = 0, origin_us
        for step, count in zip(self.steps[:20], self._counts, strict=False):
            end_us += self._reported_us(step, count)
            if (behind_us := (step["time_us"] or 0) - end_us) >= US_PER_S:
                break  # a pause, after which the timers no longer add up to the stamps
            late_us = max(late_us, behind_us)
        return late_us


def _samples(step: Fact, previous: Fact | None, count: int) -> int | None:
    """The difference is right while the batch size ramps up."""
    if previous and step["samples"] and 0 < (previous["samples"] or 0) < step["samples"]:
        return int(step["samples"] - previous["samples"])
    return min(step["global_batch"] * count, 2**62) if step["global_batch"] else None
