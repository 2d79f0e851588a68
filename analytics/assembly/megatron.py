"""The facts of one Megatron log, in line order, to its attempts."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import median_low
from typing import Any

from flopledger.analytics.assembly.endings import (
    Fact,
    end_state,
    of_kind,
    settings_of,
    widen_to_evidence,
)
from flopledger.analytics.assembly.model import STEP_ROWS, Attempt, Phase
from flopledger.analytics.assembly.torn_lines import mend
from flopledger.core.facts import Kind
from flopledger.core.frames import US_PER_S
from flopledger.core.models import is_set
from flopledger.core.results import Entry

_COMMON_NAMES = {"world_size": "gpus", "seq_length": "seq_len", "global_batch_size": "global_batch"}
_PRECISION_ARGUMENTS = ("fp4", "fp8", "fp8_hybrid", "fp8_e4m3", "bf16", "fp16")


def attempts(facts: Sequence[Fact]) -> list[Attempt]:
    found: list[Attempt] = []
    settings: dict[str, str] = {}
    for segment in _segments(mend(facts)):
        # A restart inside one process prints no arguments.
        settings = settings | settings_of(segment)
        attempt = (
            _attempt(segment, settings) if of_kind(segment, Kind.STEP) else _stillborn(segment)
        )
        if attempt:
            attempt.settings = _with_common_names(settings)
            found.append(attempt)
    return found


def _with_common_names(arguments: dict[str, str]) -> dict[str, str]:
    settings = {_COMMON_NAMES.get(name, name): value for name, value in arguments.items()}
    if stated := [name for name in _PRECISION_ARGUMENTS if is_set(arguments.get(name))]:
        settings["precision"] = stated[0].partition("_")[0]
    return settings


def _segments(facts: Sequence[Fact]) -> Iterator[list[Fact]]:
    """Cut at each launch, and where the step counter falls back."""
    segment: list[Fact] = []
    last_step: int | None = None
    has_begun = False
    for fact in facts:
        is_step = fact["kind"] == Kind.STEP
        if is_step and fact["step"] == last_step:
            continue  # printed by two ranks, or by a logger and by print
        relaunch = fact["kind"] == Kind.LAUNCH and has_begun
        reloaded = fact["kind"] == Kind.LOADED and last_step is not None
        if relaunch or reloaded or (is_step and last_step is not None and fact["step"] < last_step):
            cut = _start_of_next(segment)
            yield segment[:cut]
            segment, last_step, has_begun = segment[cut:], None, False
        segment.append(fact)
        has_begun |= fact["kind"] in (Kind.STEP, Kind.LOOP_START, Kind.END)
        if is_step:
            last_step = fact["step"]
    yield segment


def _start_of_next(segment: list[Fact]) -> int:
    """The next attempt's opening lines come before its launch; the longest silence parts them."""
    closing = (Kind.STEP, Kind.END, Kind.SAVED, Kind.EVAL_END)
    own = max((i for i, fact in enumerate(segment) if fact["kind"] in closing), default=-1)
    after = [(i, f["time_us"]) for i, f in enumerate(segment) if i > own and f["time_us"]]
    if not after:
        return len(segment)
    before = [fact["time_us"] for fact in segment[: own + 1] if fact["time_us"]]
    times = [(own, before[-1] if before else after[0][1]), *after]
    return max(pairwise(times), key=lambda pair: pair[1][1] - pair[0][1])[1][0]


def _stillborn(facts: list[Fact]) -> Attempt | None:
    """A launch that reached no step."""
    times_us = [fact["time_us"] for fact in facts if fact["time_us"]]
    if not times_us or not of_kind(facts, Kind.LAUNCH):
        return None
    return Attempt(min(times_us), max(times_us), state=end_state(facts), is_watched=True)


def _attempt(facts: list[Fact], settings: dict[str, str]) -> Attempt:
    at = [i for i, fact in enumerate(facts) if fact["kind"] == Kind.STEP]
    steps, head, tail = [facts[i] for i in at], facts[: at[0]], facts[at[-1] + 1 :]
    counts = [_first_count(steps, head, settings)]
    counts += [later["step"] - earlier["step"] for earlier, later in pairwise(steps)]
    usual_us = round(median_low(step["duration_s"] for step in steps) * US_PER_S)

    origin_us = _origin_us(steps[0], counts[0], head)
    whole_seconds = all((step["time_us"] or 0) % US_PER_S == 0 for step in steps)
    if origin_us and whole_seconds:
        origin_us += _fraction_cut_off_us(origin_us, steps, counts)
    cursor_us = origin_us or 0
    rows: list[dict[str, Any]] = []
    phases = _restore(head, cursor_us) if origin_us else []
    for n, (step, count) in enumerate(zip(steps, counts, strict=True)):
        reported_us = round(step["duration_s"] * US_PER_S) * count
        pauses = _pauses(facts[at[n - 1] + 1 : at[n]]) if n else {}
        excess_us = max(reported_us - usual_us * count, 0)
        timed_us = sum(length for length in pauses.values() if length)
        # Older versions leave the step timer running through saves and evaluations.
        end_us = cursor_us + reported_us + (timed_us if excess_us < 0.7 * timed_us else 0)
        if stamp_us := step["time_us"]:
            latest_us = stamp_us + (US_PER_S - 1 if whole_seconds else 0)
            end_us = max(min(max(end_us, stamp_us), latest_us), cursor_us)
        untimed_us = max(end_us - cursor_us - timed_us - usual_us * count, 0)
        phases += _in_a_row(pauses, cursor_us, untimed_us)
        reported_s = step["duration_s"]
        if n == 1 and reported_us > end_us - cursor_us + US_PER_S * whole_seconds:
            # Recent versions do not reset the timer after the first step.
            reported_s = (end_us - cursor_us) / count / US_PER_S
        rows.append(
            {
                "step": step["step"],
                "count": count,
                "start_us": cursor_us,
                "end_us": end_us,
                "reported_s": reported_s,
                "samples": _samples(step, steps[n - 1] if n else None, count),
                "loss": step["loss"],
            }
        )
        cursor_us = end_us
    phases += _closing_phases(tail, cursor_us)

    attempt = Attempt(
        start_us=rows[0]["start_us"],
        end_us=max([cursor_us, *(phase.end_us for phase in phases)]),
        is_dated=origin_us is not None,
        state=end_state([fact for fact in facts if fact["line"] >= steps[-1]["line"]]),
        steps=STEP_ROWS.from_rows(rows),
        phases=phases,
        saved_steps=[fact["step"] for fact in of_kind(facts, Kind.SAVED)],
        is_watched=True,
    )
    widen_to_evidence(attempt, facts)
    return attempt


def _first_count(steps: list[Fact], head: list[Fact], settings: dict[str, str]) -> int:
    interval = settings.get("log_interval", "")
    strides = [later["step"] - earlier["step"] for earlier, later in pairwise(steps)]
    stride = int(interval) if interval.isdecimal() else median_low(strides or [1])
    loaded = [fact["step"] for fact in of_kind(head, Kind.LOADED)]
    since = steps[0]["step"] - (loaded[-1] if loaded else 0)
    # Base weights load like a checkpoint, but training then starts from step 1.
    return max(min(stride, int(since if since > 0 else steps[0]["step"])), 1)


def _origin_us(first: Fact, count: int, head: list[Fact]) -> int | None:
    """When the first step began."""
    if first["time_us"]:
        return int(first["time_us"] - round(first["duration_s"] * US_PER_S) * count)
    marks = of_kind(head, Kind.LOOP_START)
    return int(marks[-1]["time_us"]) if marks else None


def _fraction_cut_off_us(origin_us: int, steps: list[Fact], counts: list[int]) -> int:
    """Stamps in whole seconds are rounded down; the next few show by how much the first was."""
    late_us, end_us = 0, origin_us
    for step, count in zip(steps[:20], counts, strict=False):
        end_us += round(step["duration_s"] * US_PER_S) * count
        if (behind_us := (step["time_us"] or 0) - end_us) >= US_PER_S:
            break  # a pause, after which the timers no longer add up to the stamps
        late_us = max(late_us, behind_us)
    return late_us


def _samples(step: Fact, previous: Fact | None, count: int) -> int | None:
    """The difference is right while the batch size ramps up."""
    if previous and step["samples"] and 0 < (previous["samples"] or 0) < step["samples"]:
        return int(step["samples"] - previous["samples"])
    return min(step["global_batch"] * count, 2**62) if step["global_batch"] else None


def _pauses(between: Sequence[Fact]) -> dict[Entry, int | None]:
    """What blocked training between two steps, and for how long if the log says."""
    pauses: dict[Entry, int | None] = {}
    if of_kind(between, Kind.EVAL_END):
        pauses[Entry.EVAL] = None
    if began := of_kind(between, Kind.SAVE_START):
        ended = of_kind(between, Kind.SAVED)
        start_us, end_us = began[0]["time_us"], ended[-1]["time_us"] if ended else None
        pauses[Entry.CHECKPOINT] = max(end_us - start_us, 0) if start_us and end_us else None
    for entry in (Entry.EVAL, Entry.CHECKPOINT):
        if timers := [f["duration_s"] for f in of_kind(between, Kind.TIMER) if f["name"] == entry]:
            pauses[entry] = round(sum(timers) * US_PER_S)
    return pauses


def _in_a_row(pauses: dict[Entry, int | None], start_us: int, untimed_us: int) -> list[Phase]:
    """The first pause with no timer is given the time that nothing else explains."""
    phases = []
    for entry, length_us in pauses.items():
        if length_us is None:
            length_us, untimed_us = untimed_us, 0
        phases.append(Phase(entry, start_us, start_us + length_us))
        start_us += length_us
    return phases


def _closing_phases(tail: list[Fact], start_us: int) -> list[Phase]:
    """A pause with no timer lasts until the trainer says that it is done, if it does."""
    done = next(
        (f for f in of_kind(tail, Kind.END) if f["name"] == "trainer" and f["time_us"]), None
    )
    untimed_us = 0
    if done and start_us:
        before = _pauses([fact for fact in tail if fact["line"] < done["line"]])
        if None in before.values():
            untimed_us = max(done["time_us"] - start_us - sum(filter(None, before.values())), 0)
    return _in_a_row(_pauses(tail), start_us, untimed_us)


def _restore(head: list[Fact], first_step_us: int) -> list[Phase]:
    timers = [fact for fact in of_kind(head, Kind.TIMER) if fact["name"] == Entry.RESTORE]
    if not timers or not of_kind(head, Kind.LOADED):
        return []
    later_us = [f["time_us"] for f in of_kind(head, Kind.CLOCK) if f["line"] > timers[-1]["line"]]
    end_us = min([first_step_us, *later_us])
    return [Phase(Entry.RESTORE, end_us - round(timers[-1]["duration_s"] * US_PER_S), end_us)]
