"""Set aside an input that grouping cannot cope with, so that all other jobs are still analysed."""

from collections.abc import Collection, Sequence

from flopledger.analytics.assembly.evidence import Evidence
from flopledger.analytics.assembly.grouping import assemble_jobs
from flopledger.analytics.assembly.model import Job
from flopledger.analytics.assembly.running import Present
from flopledger.analytics.assembly.telemetry import Piece

Input = int | str
"""A stream, or the name of a job in a stream that many jobs share."""

# With more than this, the fault is not the inputs'.
_MOST_SET_ASIDE = 20


def assemble_what_can_be(
    evidence: Evidence,
    pieces: Sequence[Piece],
    present: Present | None,
    suspects: Collection[Input] = (),
) -> tuple[list[Job], dict[Input, Exception]]:
    """The jobs, and the inputs left out. `suspects` are tried last, which spares the search."""
    try:
        return assemble_jobs(evidence, pieces, present), {}
    except Exception as error:
        first_error = error

    def outcome(inputs: list[Input]) -> list[Job] | Exception:
        left_out = every.difference(inputs)
        try:
            own = [piece for piece in pieces if piece.stream not in left_out]
            return assemble_jobs(evidence.without(left_out, left_out), own, present)
        except Exception as error:
            return error

    inputs = sorted(_inputs(evidence), key=lambda one: one in suspects)
    every = set(inputs)
    trusted = sum(one not in suspects for one in inputs)
    if trusted == len(inputs) or isinstance(outcome(inputs[:trusted]), Exception):
        trusted = 0
    set_aside: dict[Input, Exception] = {}
    result: list[Job] | Exception = first_error
    while isinstance(result, Exception):
        if trusted == len(inputs) or len(set_aside) == _MOST_SET_ASIDE:
            raise first_error
        failing = len(inputs)
        while failing - trusted > 1:
            middle = (trusted + failing) // 2
            if isinstance(tried := outcome(inputs[:middle]), Exception):
                failing, result = middle, tried
            else:
                trusted = middle
        set_aside[inputs.pop(trusted)] = result
        result = outcome(inputs)
    return result, set_aside


def name_of(one: Input, evidence: Evidence) -> str:
    return one if isinstance(one, str) else evidence.streams[one].path


def _inputs(evidence: Evidence) -> list[Input]:
    named = (evidence.allocated, evidence.from_events)
    shared = {s for by_name in named for own in by_name.values() for j in own for s in j.streams}
    names = sorted({name for by_name in named for name in by_name})
    return [*names, *(stream for stream in evidence.streams if stream not in shared)]
