"""Which logged attempts continue one another."""

import re
from collections import defaultdict
from pathlib import PurePosixPath

from flopledger.analytics.assembly.copies import Logged
from flopledger.analytics.assembly.model import Attempt, Stream
from flopledger.core.frames import US_PER_S
from flopledger.core.models import MEGATRON_IDENTITY_ARGUMENTS

ONE_JOB_FOR_EACH_RUN = ("mllog",)
CLOCK_SLACK_US = 60 * US_PER_S
_OF_THE_MODEL = frozenset((*MEGATRON_IDENTITY_ARGUMENTS, "model", "model_config", "parameters"))


def chains_of(attempts: list[Logged]) -> list[list[Logged]]:
    chains: list[list[Logged]] = []
    ends = _Ends()
    for logged in _in_order(attempts):
        near = sorted(ends.near(logged), reverse=True)
        followed = [at for at in near if _follows(logged, chains[at])]
        at = max(followed, key=lambda at: _kinship(logged, chains[at]), default=len(chains))
        if not followed:
            chains.append([])
        chains[at].append(logged)
        ends.note(at, logged)
    return chains


class _Ends:
    """The chains, by number, that an attempt might follow. To try each takes quadratic time."""

    def __init__(self) -> None:
        self._in_file: dict[int, set[int]] = defaultdict(set)
        self._failed: dict[object, set[int]] = defaultdict(set)
        self._resumed_at: dict[object, dict[int, range]] = defaultdict(dict)
        self._first_steps: dict[int, int] = {}

    def near(self, logged: Logged) -> set[int]:
        attempt, same_file = logged.attempt, self._in_file[logged.stream.stream]
        if (step := attempt.first_step) is None:
            return same_file
        if step <= 1:
            return same_file.union(self._failed.get(frozenset(setup_of(attempt).items()), ()))
        resumed_at = self._resumed_at[kind_of(logged.stream, attempt)]
        return same_file.union(at for at, steps in resumed_at.items() if step in steps)

    def note(self, at: int, logged: Logged) -> None:
        attempt = logged.attempt
        self._in_file[logged.stream.stream].add(at)
        if (step := attempt.first_step) is None:
            return
        if attempt.has_failed and not attempt.saved_steps:
            self._failed[frozenset(setup_of(attempt).items())].add(at)
        first = self._first_steps.setdefault(at, step)
        least = (attempt.last_step or 0) if is_finished(attempt) else first
        self._resumed_at[kind_of(logged.stream, attempt)][at] = range(least, reach(attempt) + 1)


def kind_of(stream: Stream, attempt: Attempt) -> object:
    """What all the attempts of one run share."""
    model = tuple(sorted(model_of(attempt).items()))
    return stream.options.job, attempt.settings.get("trainer"), model


def _in_order(attempts: list[Logged]) -> list[Logged]:
    """By time. Logs with no dates keep their own order, and go by the step that they start at."""
    opening: dict[int, int] = {}
    for attempt, stream, _ in attempts:
        opening.setdefault(stream.stream, attempt.first_step or 0)
    return sorted(
        attempts,
        key=lambda one: (
            (0, one.attempt.start_us or 0)
            if one.attempt.is_dated
            else (1, opening[one.stream.stream])
        ),
    )


def _follows(later: Logged, chain: list[Logged]) -> bool:
    previous, attempt = chain[-1], later.attempt
    same_file = previous.stream is later.stream
    if {previous.stream.format, later.stream.format} & {*ONE_JOB_FOR_EACH_RUN}:
        return False
    if previous.stream.options.job != later.stream.options.job:
        return False
    trained = [one.attempt for one in chain if not one.attempt.steps.is_empty()]
    if attempt.first_step is None or not trained:
        return same_file
    earlier = trained[-1]
    if kind_of(previous.stream, earlier) != kind_of(later.stream, attempt):
        return False
    # With no model to go by, only their place says that two logs are of one run.
    if not model_of(attempt) and not _are_neighbours(previous.stream, later.stream):
        return False
    began_too_soon = (attempt.start_us or 0) < (earlier.end_us or 0) - CLOCK_SLACK_US
    if attempt.is_dated and earlier.is_dated and began_too_soon and not same_file:
        return False
    if attempt.first_step <= 1:
        # Starting afresh repeats a run only if that one died with nothing to resume from.
        nothing_saved = not any(one.saved_steps or one.first_step != 1 for one in trained)
        if same_file:
            return earlier.state != "COMPLETED"
        return earlier.has_failed and nothing_saved and setup_of(earlier) == setup_of(attempt)
    if is_finished(earlier) and not same_file and attempt.first_step < (earlier.last_step or 0):
        return False
    return same_file or (trained[0].first_step or 0) <= attempt.first_step <= reach(earlier)


def is_finished(attempt: Attempt) -> bool:
    return str(attempt.last_step) == attempt.settings.get("total_steps")


def reach(attempt: Attempt) -> int:
    """The last step at which another attempt can take over. It must have steps."""
    return (attempt.last_step or 0) + int(attempt.steps["count"][-1])


def _kinship(later: Logged, chain: list[Logged]) -> tuple[bool, int, bool]:
    """Of runs that a log could continue: its own file's, its job id's, or its checkpoint's."""

    def numbers(one: Logged) -> set[str]:
        stated = one.attempt.settings.get("slurm_job_id", "")
        return set(re.findall(r"\d{3,}(?:_\d+)?", f"{stated} {one.stream.path}"))

    resumed_from = (later.attempt.first_step or 0) - 1
    return (
        chain[-1].stream is later.stream,
        len(numbers(later) & numbers(chain[-1])),
        any(resumed_from in one.attempt.saved_steps for one in chain),
    )


def _are_neighbours(one: Stream, other: Stream) -> bool:
    """In one folder, or in two beside one another."""
    folders = [PurePosixPath(stream.folder) for stream in (one, other)]
    return bool({folders[0], folders[0].parent} & {folders[1], folders[1].parent})


def model_of(attempt: Attempt) -> dict[str, str]:
    """Only what is switched on, since newer versions print more arguments."""
    return {
        name: value
        for name, value in attempt.settings.items()
        if name in _OF_THE_MODEL and value not in ("None", "False")
    }


def setup_of(attempt: Attempt) -> dict[str, str]:
    """What it was launched with, and not what it measured."""
    own = ("slurm_job_id", "printed_tflops", "printed_mfu")
    return {name: value for name, value in attempt.settings.items() if name not in own}
