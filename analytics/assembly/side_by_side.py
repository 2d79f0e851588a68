"""Tell apart jobs that ran at the same time and wrote their traces to one folder."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from flopledger.core.frames import US_PER_S

if TYPE_CHECKING:
    from flopledger.analytics.assembly.telemetry import Piece

# The stages of a pipeline begin and end within a step or so of one another.
_TOGETHER_US = 120 * US_PER_S
_TOGETHER_SHARE = 0.1
# They also wait for one another, so none is always inside its own collectives.
_ALWAYS_BUSY = 0.9


@dataclass
class _Island:
    """Processes that are linked by communicators."""

    pieces: list[Piece]
    start_us: int
    end_us: int
    widest: str

    def could_share_a_job_with(self, other: _Island) -> bool:
        """NCCL before 2.30 records nothing between a pipeline's stages, so each is an island."""
        slack_us = max(_TOGETHER_US, _TOGETHER_SHARE * (self.end_us - self.start_us))
        apart_us = max(abs(self.start_us - other.start_us), abs(self.end_us - other.end_us))
        never_wait = all(
            len(piece.comms) == 1 and (piece.busy_share or 0) > _ALWAYS_BUSY
            for piece in (*self.pieces, *other.pieces)
        )
        return self.widest == other.widest and apart_us <= slack_us and not never_wait


def separate_jobs(pieces: list[Piece]) -> list[list[Piece]]:
    """Launches that follow one another stay together, as attempts."""
    is_trace = [bool(piece.comms and piece.start_us and piece.end_us) for piece in pieces]
    jobs: list[list[_Island]] = []
    for island in _islands([p for p, traced in zip(pieces, is_trace, strict=True) if traced]):
        over = [job for job in jobs if max(one.end_us for one in job) < island.start_us]
        beside = [job for job in jobs if job[-1].could_share_a_job_with(island)]
        fitting = beside or sorted(over, key=lambda job: job[-1].widest != island.widest)
        if fitting:
            fitting[0].append(island)
        else:
            jobs.append([island])
    if len(jobs) < 2:
        return [pieces]
    found = [[piece for island in job for piece in island.pieces] for job in jobs]
    for piece in (p for p, traced in zip(pieces, is_trace, strict=True) if not traced):
        max(found, key=lambda own: _nearness(piece, own)).append(piece)
    return found


def _islands(traces: Sequence[Piece]) -> list[_Island]:
    members: dict[str, list[Piece]] = defaultdict(list)
    for piece in traces:
        for comm in piece.comms:
            members[comm].append(piece)
    islands = []
    for first in sorted(members):
        linked: dict[int, Piece] = {}
        waiting = [first]
        while waiting:
            for piece in members.pop(waiting.pop(), ()):
                waiting += [] if piece.stream in linked else piece.comms
                linked[piece.stream] = piece
        if own := list(linked.values()):
            start_us, end_us = min(p.start_us or 0 for p in own), max(p.end_us or 0 for p in own)
            widest = max(piece.mark.partition(" ")[0] for piece in own)
            islands.append(_Island(own, start_us, end_us, widest))
    return sorted(islands, key=lambda island: island.start_us)


def _nearness(piece: Piece, own: Sequence[Piece]) -> tuple[bool, int]:
    last_us = max(other.end_us or 0 for other in own)
    return any(piece.host == other.host for other in own), -abs((piece.end_us or 0) - last_us)
