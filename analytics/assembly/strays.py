"""Events that a wrong clock has put years from the rest of their job."""

from itertools import pairwise

from flopledger.analytics.assembly.event_steps import Event
from flopledger.core.frames import US_PER_DAY, US_PER_S

APART_US = 366 * US_PER_DAY
_MOST_SHARE = 0.2
_EDGES = ("submit", "start", "end")


def without_strays(events: list[Event]) -> tuple[list[Event], int]:
    """A job's events in order of time, and how many strayed.

    A stray start or end still says what the job was, and is moved to the edge of the rest.
    """
    if events[-1]["time_us"] - events[0]["time_us"] <= APART_US:
        return events, 0
    eras = [[events[0]]]
    for previous, event in pairwise(events):
        if event["time_us"] - previous["time_us"] > APART_US:
            eras.append([])
        eras[-1].append(event)
    main = max(eras, key=len)
    strays = [era for era in eras if _has(main, "step") and _is_stray(era, len(main))]
    if not strays:
        return events, 0
    kept = [event for era in eras if era not in strays for event in era]
    edges = [event for era in strays for event in era if event["event"] in _EDGES]
    first_us = min(e["time_us"] - round((e["duration_s"] or 0) * US_PER_S) for e in main)
    before = [e | {"time_us": first_us} for e in edges if e["event"] != "end"]
    after = [e | {"time_us": main[-1]["time_us"]} for e in edges if e["event"] == "end"]
    ordered = sorted([*before, *kept, *after], key=lambda event: event["time_us"])
    return ordered, sum(map(len, strays))


def _is_stray(era: list[Event], main_events: int) -> bool:
    """A name can be used again years later, but that run has a start and more of its own."""
    is_a_run = _has(era, "start") and (_has(era, "step") or _has(era, "end"))
    return len(era) <= _MOST_SHARE * main_events and not is_a_run


def _has(era: list[Event], kind: str) -> bool:
    return any(event["event"] == kind for event in era)
