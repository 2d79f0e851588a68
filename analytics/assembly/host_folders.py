"""Where each host wrote its traces to a folder of its own, they count as the folder above them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from flopledger.core.facts import COLLECTIVES, RECORDER_GROUPS
from flopledger.core.frames import US_PER_S
from flopledger.core.traces import TRACE_EVENTS

if TYPE_CHECKING:
    from flopledger.analytics.assembly.telemetry import Piece

_ONE_HANG_US = 1800 * US_PER_S
_ONE_STEP_US = 60 * US_PER_S
_BY_RANK = frozenset((RECORDER_GROUPS.name, TRACE_EVENTS.name))
_TRACES = _BY_RANK | {COLLECTIVES.name}


class _Folder:
    def __init__(self, path: str) -> None:
        self.path = path
        self.pieces: list[Piece] = []
        self.marks: dict[str, set[str]] = {}
        """By the table that holds the pieces."""
        self.start_us: int | None = None
        self.end_us: int | None = None

    def add(self, pieces: Sequence[Piece]) -> None:
        self.pieces += pieces
        for piece in pieces:
            self.marks.setdefault(piece.source, set()).add(piece.mark)
        times_us = list(filter(None, (self.start_us, self.end_us, *span_us(pieces))))
        self.start_us, self.end_us = min(times_us, default=None), max(times_us, default=None)


def span_us(pieces: Sequence[Piece]) -> tuple[int | None, int | None]:
    times_us = [
        time_us for piece in pieces for time_us in (piece.start_us, piece.end_us) if time_us
    ]
    return min(times_us, default=None), max(times_us, default=None)


def hosts_folders_joined(folders: Mapping[str, list[Piece]]) -> list[tuple[str, list[Piece]]]:
    joined: list[_Folder] = []
    # Folders of collectives alone are the many, and only a communicator joins two of them.
    by_comm: dict[str, set[int]] = defaultdict(set)
    with_more: set[int] = set()
    for path, pieces in sorted(folders.items()):
        (new := _Folder(path)).add(pieces)
        comms = new.marks.get(COLLECTIVES.name, set())
        has_more = new.marks.keys() != {COLLECTIVES.name}
        near = range(len(joined)) if has_more else with_more
        fitting = {at for at in near if _are_of_one_run(new, joined[at])}
        at = min(fitting.union(*(by_comm[comm] for comm in comms)), default=len(joined))
        if at == len(joined):
            joined.append(new)
        else:
            joined[at].path = _above_both(path, joined[at].path)
            joined[at].add(pieces)
        for comm in comms:
            by_comm[comm].add(at)
        if has_more:
            with_more.add(at)
    return [(folder.path, folder.pieces) for folder in joined]


def _above_both(path: str, other: str) -> str:
    pairs = zip(PurePosixPath(path).parts, PurePosixPath(other).parts, strict=False)
    common = [part for part, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
    return str(PurePosixPath(*common))


def _are_of_one_run(one: _Folder, other: _Folder) -> bool:
    """Other ranks' files of the same kind, or files of another kind from the same moment."""
    shared = one.marks.keys() & other.marks.keys()
    if not (_are_one_set(one, other, shared) if shared else _are_of_one_moment(one, other)):
        return False
    outer, inner = sorted(PurePosixPath(folder.path).parent for folder in (one, other))
    return inner.is_relative_to(outer)


def _are_one_set(one: _Folder, other: _Folder, sources: set[str]) -> bool:
    """Different ranks, at about the same time. A frozen rank's dump has no time at all."""
    if one.end_us and other.end_us and abs(one.end_us - other.end_us) > _ONE_HANG_US:
        return False
    return any(one.marks[source].isdisjoint(other.marks[source]) for source in sources & _BY_RANK)


def _are_of_one_moment(one: _Folder, other: _Folder) -> bool:
    if not (one.start_us and one.end_us and other.start_us and other.end_us):
        return False
    # A hang's dumps can hold only what came after the last finished collective.
    apart_us = max(one.start_us, other.start_us) - min(one.end_us, other.end_us)
    return apart_us < _ONE_STEP_US and {*one.marks, *other.marks} <= _TRACES
