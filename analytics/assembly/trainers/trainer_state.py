"""Hugging Face's `trainer_state.json`: every step since the first, but the time of few."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from flopledger.analytics.assembly.log_facts import Fact, of_kind, settings_of
from flopledger.analytics.assembly.model import STEP_ROWS, Attempt, Phase
from flopledger.analytics.assembly.step_lines import whole
from flopledger.analytics.assembly.trainers.settings import complete_at
from flopledger.core.facts import Kind
from flopledger.core.frames import US_PER_S
from flopledger.core.results import Entry

_UNFINISHED = (
    "trainer_state.json has a train_runtime only once training has ended, so there is no step "
    "time: add the run's TensorBoard file."
)
_RESUMED = (
    "The closing mean loss shows that the run was resumed, and train_runtime covers only its "
    "last session, so the steps up to {:,} have no time."
)
_MEAN = (
    "trainer_state.json has no timestamps: the step time is train_runtime, less evaluations, "
    "over the steps, and so includes checkpoints and leaves out start-up."
)
# The closing mean loss must be this close to what the history gives.
_LOSS_TOLERANCE = 0.02
_LOSS_ROUNDING = 5e-5  # the history has four decimals


class _Session(NamedTuple):
    """One process's share of the history."""

    after_step: int
    last_step: int
    clock_s: dict[int, float]
    """Its train_runtime at each step that gives one."""
    end: Fact | None = None
    is_resumed: bool = False
    """A later session's train_runtime replaced its own."""


def attempts(facts: Sequence[Fact]) -> list[Attempt]:
    losses: dict[int, float | None] = {}
    for step in of_kind(facts, Kind.STEP):
        losses.setdefault(step["step"], step["loss"])
    settings = settings_of(facts)
    sessions = list(_sessions(facts, losses))
    found = [_attempt(session, facts, losses) for session in sessions]
    batch = _global_batch(sessions[-1], settings) if sessions else None
    for attempt in found:
        attempt.settings = {"trainer": "trainer_state"}
        attempt.settings |= {"global_batch": str(batch)} if batch else {}
    if found:
        complete_at(found[-1], whole(settings, "trainer_state.max_steps"))
    return found


def _sessions(facts: Sequence[Fact], losses: dict[int, float | None]) -> Iterator[_Session]:
    """The clock starts again at each resume."""
    ends = {fact["line"]: fact for fact in of_kind(facts, Kind.END)}
    after = 0
    clock_s: dict[int, float] = {}
    for tick in (fact for fact in of_kind(facts, Kind.TIMER) if fact["name"] == "runtime"):
        if clock_s and tick["duration_s"] < clock_s[last := next(reversed(clock_s))]:
            yield _Session(after, last, clock_s)
            after, clock_s = last, {}
        if tick["step"] < next(reversed(clock_s), after + 1):
            continue
        clock_s[tick["step"]] = tick["duration_s"]
        if end := ends.get(tick["line"]):
            if len(clock_s) == 1 and (resumed := _resumed_after(after, end, losses)) > after:
                yield _Session(after, resumed, {}, is_resumed=True)
                after = resumed
            if after < tick["step"]:
                yield _Session(after, tick["step"], clock_s, end)
            after, clock_s = tick["step"], {}
    if (last := max([*losses, *clock_s])) > after:
        yield _Session(after, last, clock_s)


def _resumed_after(after: int, end: Fact, losses: dict[int, float | None]) -> int:
    """train_loss sums only the last session's losses but divides by all steps, which dates it.

    The last step stands for a resume that is certain, at a step that is not.
    """
    last: int = end["step"]
    logged = {s: x for s, x in sorted(losses.items()) if x is not None and after < s <= last}
    if not logged or end["loss"] is None or not all(0 <= x < math.inf for x in logged.values()):
        return after
    shares = {a: logged[b] * (b - a) for a, b in pairwise([after, *logged])}
    stated = end["loss"] * last
    if not stated < sum(shares.values()) * (1 - _LOSS_TOLERANCE) - _LOSS_ROUNDING * last:
        return after
    # The steps after the last entry are taken to have its loss.
    shares[max(logged)] = logged[max(logged)] * (last - max(logged))
    errors, total = {}, 0.0
    for step in reversed(shares):
        total += shares[step]
        errors[step] = abs(total - stated)
    best = min(errors, key=errors.__getitem__)
    return best if errors[best] <= _LOSS_TOLERANCE * stated else last


def _attempt(session: _Session, facts: Sequence[Fact], losses: dict[int, float | None]) -> Attempt:
    after, last = session.after_step, session.last_step
    steps = sorted({last, *session.clock_s, *(step for step in losses if after < step < last)})
    seen = {fact["step"]: fact["tokens"] for fact in of_kind(facts, Kind.FIGURE)} | {0: 0.0}
    rows: list[dict[str, Any]] = [
        {
            "step": step,
            "count": step - before,
            "loss": losses.get(step),
            "tokens": seen[step] - seen[before]
            if seen.get(step, 0) > seen.get(before, 2**63)
            else None,
        }
        for before, step in pairwise([after, *steps])
    ]
    attempt = Attempt(None, None, is_dated=False, is_watched=True, saved_steps=[last])
    attempt.state = "COMPLETED" if session.end else None
    if session.clock_s:
        attempt.phases = _time(rows, session, _evaluations_us(facts, session))
        attempt.start_us = 0
        attempt.end_us = max([rows[-1]["end_us"], *(phase.end_us for phase in attempt.phases)])
    if session.is_resumed:
        attempt.notes.append(_RESUMED.format(last))
    else:
        attempt.notes.append(_MEAN if session.clock_s else _UNFINISHED)
    attempt.steps = STEP_ROWS.from_rows(rows)
    return attempt


def _evaluations_us(facts: Sequence[Fact], session: _Session) -> list[tuple[int, int]]:
    """The step and length of each that train_runtime covers: not one run after the summary."""
    return [
        (fact["step"], round(fact["duration_s"] * US_PER_S))
        for fact in of_kind(facts, Kind.TIMER)
        if fact["name"] == Entry.EVAL
        and session.after_step < fact["step"] <= session.last_step
        and (session.end is None or fact["line"] < session.end["line"])
    ]


def _time(
    rows: list[dict[str, Any]], session: _Session, evaluations: list[tuple[int, int]]
) -> list[Phase]:
    """Spread the time between two readings of the clock evenly over the steps between them."""

    def evaluating_us(first: int, before: int) -> int:
        return sum(length_us for step, length_us in evaluations if first <= step < before)

    # An evaluation follows its step's entry, and the summary follows everything.
    closing = session.last_step + bool(session.end)
    readings = [(session.after_step, 0.0), *session.clock_s.items()]
    pace_us = {}
    for (first, from_s), (last, to_s) in pairwise(readings):
        paused_us = evaluating_us(first, closing if last == session.last_step else last)
        pace_us[last] = max((to_s - from_s) * US_PER_S - paused_us, 0) / (last - first)
    phases, cursor_us, each_us = [], 0, next(iter(pace_us.values()))
    for row in reversed(rows):
        each_us = pace_us.get(row["step"], each_us)
        row["reported_s"] = each_us / US_PER_S
    for row in rows:
        paused_us = evaluating_us(row["step"] - row["count"], row["step"])
        phases += [Phase(Entry.EVAL, cursor_us, cursor_us + paused_us)] if paused_us else []
        work_us = round(row["reported_s"] * US_PER_S * row["count"])
        row["start_us"], row["end_us"] = cursor_us, cursor_us + paused_us + work_us
        cursor_us = row["end_us"]
    last_us = evaluating_us(session.last_step, session.last_step + 1)
    return phases + ([Phase(Entry.EVAL, cursor_us, cursor_us + last_us)] if last_us else [])


def _global_batch(session: _Session, settings: dict[str, str]) -> int | None:
    """The summary's samples are those of all steps. An epoch's last batch may be short."""
    each_gpu = whole(settings, "trainer_state.train_batch_size")
    is_whole_run = session.last_step == whole(settings, "trainer_state.max_steps")
    if not (session.end and session.end["samples"] and each_gpu and is_whole_run):
        return None
    mean = session.end["samples"] / session.last_step
    batch = round(mean / each_gpu) * each_gpu
    return int(batch) if abs(batch - mean) <= 0.01 * mean else None
