"""Count once an attempt that came from several saved files, or from the agent too."""

from collections import defaultdict
from collections.abc import Callable

from flopledger.analytics.assembly.model import Attempt
from flopledger.core.frames import US_PER_HOUR, US_PER_S

_ZONE_STEP_US = 15 * 60 * US_PER_S
_WIDEST_ZONE_US = 14 * US_PER_HOUR


def without_twins(attempts: list[Attempt]) -> list[Attempt]:
    sent = [a for a in attempts if a.record and a.record.is_from_events]
    saved = [a for a in attempts if a.record and not a.record.is_from_events]
    dropped = _repeated(saved)
    saved = [attempt for attempt in saved if id(attempt) not in dropped]
    tests: tuple[Callable[[Attempt, Attempt], bool], ...] = (_same_start, _same_but_zone, _undated)
    for test in tests:
        for live in list(sent):
            twin = next((a for a in saved if _same_job(a, live) and test(a, live)), None)
            if twin is not None:
                _complete(live, twin)
                dropped.add(id(twin))
                sent = [a for a in sent if a is not live]
                saved = [a for a in saved if a is not twin]
    return [attempt for attempt in attempts if id(attempt) not in dropped]


def _repeated(saved: list[Attempt]) -> set[int]:
    """The ids of those that repeat one which knows more, and which takes in what they know."""
    by_job: dict[str, list[Attempt]] = defaultdict(list)
    for attempt in saved:
        by_job[attempt.record.job if attempt.record else ""].append(attempt)
    dropped = set()
    for own in by_job.values():
        kept: list[Attempt] = []
        for one in sorted(
            own, key=lambda a: (not _is_dated(a), not a.has_ended, -(a.duration_us or 0))
        ):
            if fuller := next((a for a in kept if _same_job(one, a) and _repeats(one, a)), None):
                _complete(fuller, one, is_later=False)
                dropped.add(id(one))
            else:
                kept.append(one)
    return dropped


def _is_dated(attempt: Attempt) -> bool:
    return attempt.is_dated and attempt.start_us is not None


def _repeats(one: Attempt, fuller: Attempt) -> bool:
    if not _is_dated(one):
        is_same_kind = not _is_dated(fuller) and one.submit_us != fuller.submit_us
        is_requeue = is_same_kind and None not in (one.submit_us, fuller.submit_us)
        return not is_requeue and one.duration_us in (None, fuller.duration_us)
    if _same_start(one, fuller):
        return None in (one.submit_us, fuller.submit_us) or one.submit_us == fuller.submit_us
    # Requeues can be whole hours apart too, but those of one file have one cluster.
    clusters = {attempt.record.cluster for attempt in (one, fuller) if attempt.record}
    return len(clusters) > 1 and one.submit_us is not None and _same_but_zone(one, fuller)


def _same_job(saved: Attempt, live: Attempt) -> bool:
    assert saved.record
    assert live.record
    clusters = {saved.record.cluster, live.record.cluster} - {""}
    return saved.record.job == live.record.job and len(clusters) < 2


def _same_start(saved: Attempt, live: Attempt) -> bool:
    return saved.is_dated and saved.start_us == live.start_us


def _same_but_zone(saved: Attempt, live: Attempt) -> bool:
    """The file has local times, and was imported with no --tz."""
    if not saved.is_dated or saved.start_us is None or live.start_us is None:
        return False
    shift_us = saved.start_us - live.start_us
    if shift_us % _ZONE_STEP_US or abs(shift_us) > _WIDEST_ZONE_US:
        return False
    if saved.submit_us is not None and live.submit_us is not None:
        return saved.submit_us - live.submit_us == shift_us
    return _could_last_as_long(saved, live)


def _undated(saved: Attempt, live: Attempt) -> bool:
    return (not saved.is_dated or saved.start_us is None) and _could_last_as_long(saved, live)


def _could_last_as_long(saved: Attempt, live: Attempt) -> bool:
    is_over = saved.state not in (None, "RUNNING") and live.has_ended
    return not is_over or saved.duration_us in (None, live.duration_us)


def _complete(live: Attempt, saved: Attempt, *, is_later: bool = True) -> None:
    """The file may have been saved after the agent last spoke."""
    live.allocated_gpus = live.allocated_gpus or saved.allocated_gpus
    live.hosts = live.hosts or saved.hosts
    live.gpu_indices = live.gpu_indices or saved.gpu_indices
    live.submit_us = live.submit_us or saved.submit_us
    live.failed_node = live.failed_node or saved.failed_node
    live.signs = list(dict.fromkeys([*live.signs, *saved.signs]))
    if is_later and not live.has_ended and saved.duration_us is not None:
        end_us = (live.start_us or 0) + saved.duration_us
        live.end_us = end_us if saved.has_ended else max(end_us, live.end_us or 0)
        live.state, live.has_ended = saved.state, saved.has_ended
