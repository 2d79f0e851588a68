"""Trainer logs to jobs: which attempts continue one another."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import PurePosixPath

import polars as pl

from flopledger.analytics.assembly.copies import Logged, without_copies
from flopledger.analytics.assembly.endings import apply_stderr
from flopledger.analytics.assembly.log_facts import Fact, settings_of
from flopledger.analytics.assembly.model import Attempt, Job, Stream
from flopledger.analytics.assembly.trainers import (
    maxtext,
    megatron,
    mllog,
    own_pattern,
    small_gpts,
    torchtitan,
    trainer_state,
)
from flopledger.core.frames import US_PER_S
from flopledger.core.models import MEGATRON_IDENTITY_ARGUMENTS

ASSEMBLERS: dict[str, Callable[[Sequence[Fact]], list[Attempt]]] = {
    "llmc": small_gpts.llmc_attempts,
    "log_pattern": own_pattern.attempts,
    "maxtext": maxtext.attempts,
    "megatron": megatron.attempts,
    "mllog": mllog.attempts,
    "nanogpt": small_gpts.nanogpt_attempts,
    "nemo": megatron.nemo_attempts,
    "tensorboard": megatron.tensorboard_attempts,
    "torchtitan": torchtitan.attempts,
    "trainer_state": trainer_state.attempts,
}
SIDE_FORMATS = ("mlperf_system", "mlperf_scaling", "model_config")
_ONE_JOB_FOR_EACH_RUN = ("mllog",)
_ENDINGS = re.compile(r"(\.(out|err|log|txt|stdout|stderr|gz|zst|xz|bz2))+$")
_CLOCK_SLACK_US = 60 * US_PER_S


def facts_by_stream(log_facts: pl.DataFrame) -> dict[int, list[Fact]]:
    groups = log_facts.sort("line", "kind", "name").partition_by("stream", as_dict=True)
    return {key[0]: frame.to_dicts() for key, frame in groups.items()}


def stem(path: str) -> str:
    return _ENDINGS.sub("", PurePosixPath(path).name) or PurePosixPath(path).name


def jobs(
    assembled: Mapping[int, list[Attempt]],
    facts: Mapping[int, list[Fact]],
    streams: Mapping[int, Stream],
) -> list[Job]:
    """`assembled` holds each log's attempts, and `facts` those of the error streams."""
    chains: list[list[Logged]] = []
    for logged in _in_order(without_copies(_logged_attempts(assembled, facts, streams))):
        candidates = [chain for chain in reversed(chains) if _follows(logged, chain)]
        if candidates:
            max(candidates, key=partial(_kinship, logged)).append(logged)
        else:
            chains.append([logged])
    return [_job(chain) for chain in chains]


def _logged_attempts(
    assembled: Mapping[int, list[Attempt]],
    facts: Mapping[int, list[Fact]],
    streams: Mapping[int, Stream],
) -> list[Logged]:
    errors = [stream for stream in streams.values() if stream.format == "job_stderr"]
    found = []
    for stream in sorted(streams.values(), key=lambda stream: (stream.path, stream.stream)):
        if stream.stream not in assembled:
            continue
        attempts = [attempt.copy() for attempt in assembled[stream.stream]]
        own = {stream.stream}
        for error in errors:
            error_facts = facts.get(error.stream, [])
            if attempts and _is_stderr_of(stream, error):
                apply_stderr(attempts, error_facts)
                own.add(error.stream)
                for attempt in attempts:
                    attempt.settings = settings_of(error_facts) | attempt.settings
        found += [Logged(attempt, stream, set(own)) for attempt in attempts]
    return found


def _is_stderr_of(log: Stream, error: Stream) -> bool:
    return log.folder == error.folder and neutral_name(log) == neutral_name(error)


def neutral_name(stream: Stream) -> str:
    """The same for `x.out` and `x.err`, `x.o12` and `x.e12`, `stdout.log` and `stderr.log`."""
    return re.sub(r"(std)?(output|error|out|err)|\.[oe](?=\d)", "", stem(stream.path))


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
    if {previous.stream.format, later.stream.format} & {*_ONE_JOB_FOR_EACH_RUN}:
        return False
    if previous.stream.options.job != later.stream.options.job:
        return False
    trained = [one.attempt for one in chain if not one.attempt.steps.is_empty()]
    if attempt.first_step is None or not trained:
        return same_file
    earlier = trained[-1]
    if earlier.settings.get("trainer") != attempt.settings.get("trainer"):
        return False
    if model_of(earlier) != model_of(attempt):
        return False
    # With no model to go by, only their place says that two logs are of one run.
    if not model_of(attempt) and not _are_neighbours(previous.stream, later.stream):
        return False
    began_too_soon = (attempt.start_us or 0) < (earlier.end_us or 0) - _CLOCK_SLACK_US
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
        if name in (*MEGATRON_IDENTITY_ARGUMENTS, "model", "model_config", "parameters")
        and value not in ("None", "False")
    }


def setup_of(attempt: Attempt) -> dict[str, str]:
    """What it was launched with, and not what it measured."""
    own = ("slurm_job_id", "printed_tflops", "printed_mfu")
    return {name: value for name, value in attempt.settings.items() if name not in own}


def _job(chain: list[Logged]) -> Job:
    first = chain[0].stream
    name = stem(first.path)
    if first.format in _ONE_JOB_FOR_EACH_RUN and (folder := PurePosixPath(first.path).parent.name):
        name = f"{folder}/{name}"
    job = Job(name, attempts=[one.attempt for one in chain])
    for one in chain:
        job.streams |= one.streams
        if slurm_id := one.attempt.settings.get("slurm_job_id"):
            job.aliases.add(slurm_id)
    return job
