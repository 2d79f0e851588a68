"""Cut the facts of one log where the trainer started again, and hear each step only once."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from flopledger.analytics.assembly.log_facts import Fact, of_kind
from flopledger.core.facts import Kind
from flopledger.core.frames import US_PER_S

# Ranks say the same thing within this of one another, and nothing restarts so fast.
_ECHO_US = US_PER_S
_LAUNCH_SPREAD_US = 60 * US_PER_S
# A launch that says nothing for longer was given up, and the next is not part of its start-up.
_GIVEN_UP_US = 30 * 60 * US_PER_S
_PROGRESS = (Kind.STEP, Kind.LOOP_START)
_OPENING = (Kind.LAUNCH, Kind.LOADED, Kind.LOOP_START)
_AFTER_A_STEP = (Kind.CLOCK, Kind.TIMER, Kind.SAVE_START, Kind.SAVED, Kind.EVAL_END)


class _Segment:
    def __init__(self, facts: list[Fact]) -> None:
        self.facts = facts
        self.last_step: int | None = None
        self._has_begun = False
        self._launched_at: int | None = None
        self._places: dict[int, int] = {}
        self._by_rank: dict[str, int] = {}
        self._first_us: int | None = None
        self._progress_us: int | None = None

    def add(self, fact: Fact) -> None:
        kind, time_us = fact["kind"], fact["time_us"]
        if kind == Kind.STEP:
            self.last_step = self._by_rank[fact["name"]] = fact["step"]
            self._places[fact["step"]] = len(self.facts)
        elif kind == Kind.LAUNCH:
            self._launched_at = len(self.facts)
        self._has_begun |= kind in (*_PROGRESS, Kind.END)
        if time_us and kind in (*_PROGRESS, Kind.LAUNCH):
            self._first_us = self._first_us or time_us
            self._progress_us = time_us if kind in _PROGRESS else self._progress_us
        self.facts.append(fact)

    def absorbs(self, fact: Fact) -> bool:
        """Whether it repeats another rank's line, whose output may have come much earlier."""
        if fact["kind"] in _OPENING:
            return self._is_past(fact, _ECHO_US)
        if fact["kind"] != Kind.STEP:
            return fact["kind"] in _AFTER_A_STEP and self._is_past(fact, -_ECHO_US)
        step, rank = fact["step"], fact["name"]
        if self.last_step is None or step > self.last_step:
            return False
        if fact["time_us"] and self._progress_us:
            is_echo = self._is_past(fact, _ECHO_US)
        else:
            is_echo = bool(rank) and step > self._by_rank.get(rank, 0) and step in self._places
        if step < self.last_step and not is_echo:
            return False
        self._by_rank[rank] = step
        at = self._places.get(step)
        if at is not None and self.facts[at]["loss"] is None:
            self.facts[at] = self.facts[at] | {"loss": fact["loss"]}
        return True

    def _is_past(self, fact: Fact, margin_us: int) -> bool:
        if not (fact["time_us"] and self._first_us and self._progress_us):
            return False
        from_us = self._first_us - _LAUNCH_SPREAD_US
        return bool(from_us <= fact["time_us"] < self._progress_us + margin_us)

    def is_ended_by(self, fact: Fact) -> bool:
        if fact["kind"] == Kind.LAUNCH:
            return self._has_begun or self._was_given_up(fact)
        if self.last_step is None:
            return False
        if fact["kind"] == Kind.STEP:
            return bool(fact["step"] < self.last_step)
        return fact["kind"] in (Kind.LOADED, Kind.LOOP_START)

    def _was_given_up(self, launch: Fact) -> bool:
        since = [] if self._launched_at is None else [*self.facts[self._launched_at :], launch]
        times_us = [fact["time_us"] for fact in since if fact["time_us"]]
        return any(later - earlier > _GIVEN_UP_US for earlier, later in pairwise(times_us))


def segments(facts: Sequence[Fact]) -> Iterator[list[Fact]]:
    """Cut at each launch, and where the step counter falls back."""
    segment = _Segment([])
    for fact in facts:
        if segment.absorbs(fact):
            continue
        if segment.is_ended_by(fact):
            cut = _start_of_next(segment.facts)
            yield segment.facts[:cut]
            segment = _Segment(segment.facts[cut:])
        segment.add(fact)
    yield segment.facts


def _start_of_next(segment: list[Fact]) -> int:
    """The next attempt's opening lines come before its launch; the longest silence parts them."""
    closing = (Kind.STEP, Kind.END, Kind.SAVED, Kind.EVAL_END, Kind.LAUNCH)
    own = max((i for i, fact in enumerate(segment) if fact["kind"] in closing), default=-1)
    if not of_kind(segment[own + 1 :], Kind.CLOCK, Kind.SHELL_CLOCK):
        return _first_setting(segment, own + 1)
    after = [(i, f["time_us"]) for i, f in enumerate(segment) if i > own and f["time_us"]]
    before = [fact["time_us"] for fact in segment[: own + 1] if fact["time_us"]]
    times = [(own, before[-1] if before else after[0][1]), *after]
    cut = max(pairwise(times), key=lambda pair: pair[1][1] - pair[0][1])[1][0]
    return cut if not of_kind(segment, Kind.STEP) else min(cut, _first_setting(segment, own + 1))


def _first_setting(segment: list[Fact], start: int) -> int:
    """Some trainers print their configuration before they say that they have started."""
    has_steps = any(fact["kind"] == Kind.STEP for fact in segment[:start])
    places = (
        i
        for i, fact in enumerate(segment[start:] if has_steps else [], start)
        if fact["kind"] == Kind.SETTING and "." in fact["name"]
    )
    return next(places, len(segment))
