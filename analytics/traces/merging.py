"""Several sources can see one hang, and it is reported once."""

from collections.abc import Iterable
from dataclasses import replace

from flopledger.analytics.findings import INDIRECT, name_ranks
from flopledger.analytics.traces.dump_sets import ONE_HANG_US
from flopledger.analytics.traces.waits import Hang

_BORROWED_EVIDENCE = 3


def merged(by_source: Iterable[Iterable[Hang | None]]) -> list[Hang]:
    """The better sources come first, and each lists its hangs in order."""
    views: list[list[Hang]] = []
    for found in by_source:
        unmatched = list(views)
        # With no date to go by, a source's last hang is the job's last.
        for hang in reversed([hang for hang in found if hang]):
            near = [view for view in reversed(unmatched) if _apart_us(view[0], hang) < ONE_HANG_US]
            if near:
                view = min(near, key=lambda view: _apart_us(view[0], hang))
                unmatched = [other for other in unmatched if other is not view]
                view.append(hang)
            else:
                views.insert(len(unmatched), [hang])
    return [_combined(view) for view in views]


def _apart_us(one: Hang, other: Hang) -> int:
    return abs(one.start_us - other.start_us) if one.start_us and other.start_us else 0


def _combined(views: list[Hang]) -> Hang:
    best = max(views, key=lambda hang: (bool(hang.ranks or hang.is_the_programs), hang.confidence))
    hang = replace(best, evidence=list(best.evidence))
    for other in views:
        hang.start_us, hang.end_us = hang.start_us or other.start_us, hang.end_us or other.end_us
        hang.waited_us = hang.waited_us or other.waited_us
        if other is best:
            continue
        if other.ranks and set(other.ranks).isdisjoint(hang.ranks):
            hang.evidence.append(f"Another source points to {name_ranks(other.ranks)} instead.")
            hang.confidence = min(hang.confidence, INDIRECT)
        elif other.ranks == hang.ranks:
            hang.hosts = hang.hosts or other.hosts
        hang.evidence += other.evidence[:_BORROWED_EVIDENCE]
    hang.evidence = list(dict.fromkeys(hang.evidence))
    return hang
