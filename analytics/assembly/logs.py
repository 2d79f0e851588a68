"""Trainer logs to jobs, each with its error stream."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePosixPath

import polars as pl

from flopledger.analytics.assembly.chains import ONE_JOB_FOR_EACH_RUN, chains_of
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
_ENDINGS = re.compile(r"(\.(out|err|log|txt|stdout|stderr|gz|zst|xz|bz2))+$")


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
    attempts = without_copies(_logged_attempts(assembled, facts, streams))
    return [_job(chain) for chain in chains_of(attempts)]


def _logged_attempts(
    assembled: Mapping[int, list[Attempt]],
    facts: Mapping[int, list[Fact]],
    streams: Mapping[int, Stream],
) -> list[Logged]:
    errors = defaultdict(list)
    for error in (stream for stream in streams.values() if stream.format == "job_stderr"):
        errors[error.folder, neutral_name(error)].append(error)
    found = []
    for stream in sorted(streams.values(), key=lambda stream: (stream.path, stream.stream)):
        if stream.stream not in assembled:
            continue
        attempts = [attempt.copy() for attempt in assembled[stream.stream]]
        own = {stream.stream}
        twins = errors.get((stream.folder, neutral_name(stream)), ()) if errors and attempts else ()
        for error in twins:
            error_facts = facts.get(error.stream, [])
            apply_stderr(attempts, error_facts)
            own.add(error.stream)
            for attempt in attempts:
                attempt.settings = settings_of(error_facts) | attempt.settings
        found += [Logged(attempt, stream, set(own)) for attempt in attempts]
    return found


def neutral_name(stream: Stream) -> str:
    """The same for `x.out` and `x.err`, `x.o12` and `x.e12`, `stdout.log` and `stderr.log`."""
    return re.sub(r"(std)?(output|error|out|err)|\.[oe](?=\d)", "", stem(stream.path))


def _job(chain: list[Logged]) -> Job:
    first = chain[0].stream
    name = stem(first.path)
    if first.format in ONE_JOB_FOR_EACH_RUN and (folder := PurePosixPath(first.path).parent.name):
        name = f"{folder}/{name}"
    job = Job(name, attempts=[one.attempt for one in chain])
    for one in chain:
        job.streams |= one.streams
        if slurm_id := one.attempt.settings.get("slurm_job_id"):
            job.aliases.add(slurm_id)
    return job
