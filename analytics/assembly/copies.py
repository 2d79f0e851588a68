"""One run is often recorded twice: a copied log, a log for each rank, or TensorBoard beside it."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import polars as pl

from flopledger.analytics.assembly.model import Attempt, Stream
from flopledger.core.frames import US_PER_S

# Records of a run that may have a text log too, the poorest last.
_SECOND_RECORDS = ("tensorboard", "trainer_state")
_A_LOG_FOR_EACH_RANK = ("torchtitan", "maxtext", "nemo", "log_pattern")
_TOGETHER_US = 2 * US_PER_S
_ZONE_US = 15 * 60 * US_PER_S
_ENOUGH_STEPS = 3
_MARGIN = 6e-4


Figures = npt.NDArray[np.float64]


class Logged(NamedTuple):
    attempt: Attempt
    stream: Stream
    streams: set[int]
    """Also its copies, and its error stream."""


class _Curve:
    def __init__(self, attempt: Attempt) -> None:
        logged = attempt.steps.drop_nulls("loss").sort("step")
        self.steps, self.counts = logged["step"].to_numpy(), logged["count"].to_numpy()
        self.losses, self.rows = logged["loss"].to_numpy(), len(attempt.steps)

    def agrees_with(self, other: "_Curve") -> bool | None:
        if not (len(self.steps) and len(other.steps)):
            return None
        at = other.steps[:-1].searchsorted(self.steps)
        # A sparse log's loss can be a mean of steps that TensorBoard has one by one.
        is_alike = (other.steps[at] == self.steps) & (other.counts[at] == self.counts)
        enough = min(_ENOUGH_STEPS, self.rows, other.rows)
        return _agree(self.losses[is_alike], other.losses[at[is_alike]], enough, _MARGIN)


def without_copies(attempts: list[Logged]) -> list[Logged]:
    attempts = _without_exact_copies(attempts)
    kept = list(_without_other_ranks([one for one in attempts if not _poverty(one)]))
    others = [one for one in attempts if _poverty(one)]
    reach: dict[int, tuple[int, bool]] = defaultdict(lambda: (0, False))
    for attempt, stream, _ in others:
        own = (attempt.last_step or 0, attempt.duration_us is not None)
        reach[stream.stream] = max(reach[stream.stream], own)
    others.sort(key=lambda one: (-_poverty(one), reach[one.stream.stream]), reverse=True)
    # Each is tried against all the rest, so the losses, which rule most out, are kept at hand.
    curves = [_Curve(one.attempt) for one in kept] if others else []
    for other in others:
        curve = _Curve(other.attempt)
        twins = [
            at
            for at, one in enumerate(kept)
            if one.stream is not other.stream and curve.agrees_with(curves[at]) is not False
            if _is_same_run(one, other)
        ]
        if not twins:
            kept.append(other)
            curves.append(curve)
        for at in twins:
            kept[at] = _merged(kept[at], other, may_replace=len(twins) == 1)
            curves[at] = _Curve(kept[at].attempt)
    return kept


def _poverty(logged: Logged) -> int:
    found = logged.stream.format
    return _SECOND_RECORDS.index(found) + 1 if found in _SECOND_RECORDS else 0


def _without_exact_copies(attempts: list[Logged]) -> list[Logged]:
    """A log that was copied, or imported again after it grew, opens with the same first step."""
    longest: dict[object, Logged] = {}
    for logged in attempts:
        attempt = logged.attempt
        opening = repr(attempt.steps.head(1).rows() or attempt.start_us)
        if logged.stream.format == "trainer_state":
            opening = repr(id(attempt))  # with no times, a sweep's runs can open alike
        key = (opening, attempt.settings.get("gpus"), logged.stream.options.job)
        rival = longest.setdefault(key, logged)
        if _extent(attempt) > _extent(rival.attempt):
            longest[key] = logged
        longest[key].streams.update(rival.streams, logged.streams)
    return list(longest.values())


def _extent(attempt: Attempt) -> tuple[int, int, int, bool]:
    losses = attempt.steps["loss"].count()
    return len(attempt.steps), losses, attempt.duration_us or 0, attempt.state is not None


def _without_other_ranks(logs: list[Logged]) -> Iterator[Logged]:
    """Also joins a log with its own earlier part, whose first row may have been timed otherwise."""
    by_time = []
    for logged in logs:
        attempt = logged.attempt
        is_timed = attempt.is_dated and attempt.duration_us and not attempt.steps.is_empty()
        if logged.stream.format in _A_LOG_FOR_EACH_RANK and is_timed:
            by_time.append((attempt.steps["end_us"][0], logged))
        else:
            yield logged
    recent: list[tuple[int, Logged]] = []
    for time_us, logged in sorted(by_time, key=lambda pair: pair[0]):
        while recent and time_us - recent[0][0] > _TOGETHER_US:
            yield recent.pop(0)[1]
        at = next((i for i, (_, one) in enumerate(recent) if _is_same_run(one, logged)), None)
        if at is None:
            recent.append((time_us, logged))
            continue
        poorer, better = sorted((recent[at][1], logged), key=lambda one: _extent(one.attempt))
        recent[at] = (time_us, _merged(better, poorer, may_replace=False))
    yield from (logged for _, logged in recent)


def _merged(kept: Logged, other: Logged, may_replace: bool) -> Logged:
    """The poorer record is used only where the better one stops well short of it."""
    streams = kept.streams | other.streams
    stride = int(kept.attempt.steps["count"][-1])
    goes_further = (other.attempt.last_step or 0) > (kept.attempt.last_step or 0) + 2 * stride
    if may_replace and goes_further and other.stream.format == "tensorboard":
        other.attempt.settings |= kept.attempt.settings
        other.attempt.saved_steps = kept.attempt.saved_steps
        return other._replace(streams=streams)
    kept.attempt.settings = other.attempt.settings | kept.attempt.settings
    return kept._replace(streams=streams)


def _is_same_run(one: Logged, other: Logged) -> bool:
    """Runs with one seed share their losses, so timers and clocks decide where there are any."""
    a, b = one.attempt, other.attempt
    if one.stream.options.job != other.stream.options.job or a.steps.is_empty():
        return False
    if max(a.first_step or 0, b.first_step or 0) > min(a.last_step or 0, b.last_step or 0):
        return False
    shared = a.steps.join(b.steps, on="step", suffix="_b", maintain_order="left")
    if shared.is_empty():
        return False
    enough = min(_ENOUGH_STEPS, len(a.steps), len(b.steps))
    losses = _Curve(a).agrees_with(_Curve(b))
    timed = shared.select("reported_s", "reported_s_b").drop_nulls()
    timers_s, other_timers_s = (column.to_numpy() for column in timed.get_columns())
    states = [logged.stream.format == "trainer_state" for logged in (one, other)]
    if all(states):
        return bool(losses) and _agree(timers_s, other_timers_s, 1, margin=0) is not False
    if any(states):
        return bool(losses)
    if not _poverty(other):
        return _keep_time(shared) and losses is not False
    if a.is_dated and b.is_dated and losses is not False and _keep_time(shared):
        return True
    if one.stream.format == "tensorboard":
        return False  # both have true clocks
    if (timers := _agree(timers_s, other_timers_s, enough, _MARGIN)) is not None:
        return timers and losses is not False
    return bool(losses) and not (a.is_dated and a.steps["reported_s"].count() == 0)


def _keep_time(shared: pl.DataFrame) -> bool:
    """A log's local time is some quarters of an hour from TensorBoard's UTC."""
    offsets_us = (shared["end_us"] - shared["end_us_b"]).fill_null(2**62)
    zone_us = round(int(offsets_us[0]) / _ZONE_US) * _ZONE_US
    is_near = (offsets_us - zone_us).abs() <= _TOGETHER_US
    return abs(zone_us) <= 14 * 4 * _ZONE_US and int(is_near.sum()) >= 0.9 * len(shared)


def _agree(these: Figures, those: Figures, enough: int, margin: float) -> bool | None:
    """Whether both give the same figures, as far as they print them. None if too few to tell."""
    if len(these) < enough:
        return None
    with np.errstate(invalid="ignore"):
        apart = abs(these - those) / np.maximum(np.maximum(abs(these), abs(those)), 1)
    is_same = (apart <= margin) | (these == those) | (np.isnan(these) & np.isnan(those))
    return bool(np.count_nonzero(is_same) >= 0.9 * len(these))
