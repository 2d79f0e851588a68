"""How to find a job that has left the grouping together with its logs and traces.

Such a job offers keys, and what is new asks for them. As with `claims`, a key may be asked for in
vain, which costs only time. A new way for two inputs to meet needs its key here.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from flopledger.analytics.assembly import chains, logs, machine_keys
from flopledger.analytics.assembly.evidence import Evidence
from flopledger.analytics.assembly.matching import words_in
from flopledger.analytics.assembly.model import Attempt, Job, Stream
from flopledger.analytics.assembly.telemetry import Piece
from flopledger.analytics.health.fault import Fault
from flopledger.core.digests import digest_of
from flopledger.core.options import ANNOTATION
from flopledger.core.shelf import Key, Kind

_ALL_STEPS = 0, 2**62


class Belongings(NamedTuple):
    names: set[str]
    """Of its records, events and SDK runs."""
    streams: set[int]
    """Its logs, traces and dumps, which no other job has a part in."""
    is_whole: bool
    """All else that it has is a scheduler's stream or a scraped GPU, and needs no keys."""


def belongings(
    evidence: Evidence, jobs: Sequence[Job], pieces: Sequence[Piece]
) -> dict[str, Belongings]:
    """By job. `jobs` are all that grouping made."""
    streams, records = evidence.streams, (evidence.allocated, evidence.from_events)
    series = {piece.stream for piece in pieces if piece.gpu}
    common = {key for key in series if streams[key].is_live}
    common.update(*(job.streams for known in records for own in known.values() for job in own))
    users = Counter(key for job in jobs for key in job.streams)
    bearers = Counter(name for job in jobs for name in {job.job_id, *job.aliases})
    found = {}
    for job in jobs:
        rest = job.streams - common
        own = {
            key
            for key in rest - series
            if users[key] == 1 and streams[key].format not in (ANNOTATION, *logs.SIDE_FORMATS)
        }
        names = {n for n in job.aliases if any(n in k for k in (*records, evidence.from_sdk))}
        is_alone = all(bearers[name] == 1 for name in (job.job_id, *job.aliases))
        found[job.job_id] = Belongings(names, own, bool(names) and is_alone and own == rest)
    return found


def offered(job: Job, own: Belongings, evidence: Evidence) -> set[Key] | None:
    """None for a job that could not be found again. One that is only one name's records needs no
    keys, since those can be looked up themselves."""
    if not own.is_whole:
        return None
    machines = machine_keys.offered(job, evidence.records_of(own.names), evidence.places)
    if machines is None:
        return None
    is_named_otherwise = own.names != {job.job_id} or "run" in job.settings
    if not (own.streams or job.faults or machines or is_named_otherwise):
        return set()
    streams = [evidence.streams[key] for key in own.streams]
    logged = [stream for stream in streams if _is_a_log(stream, evidence)]
    folders = {stream.folder for stream in streams}
    ids = {job.job_id, *job.aliases, job.settings.get("run"), *(s.options.job for s in streams)}
    words = {logs.stem(stream.path) for stream in logged}
    words.update(*map(words_in, folders), *(words_in(stream.path) for stream in logged))
    return {
        *(Key(Kind.NAME, name) for name in own.names),
        *map(of_stream, own.streams),
        *(Key(Kind.ID, name) for name in ids if name),
        *(Key(Kind.WORD, word) for word in words - ids),
        *(Key(Kind.FOLDER, folder) for folder in folders),
        *map(of_fault, job.faults),
        *machines,
        *(key for stream in logged for key in _offered_by_log(stream, evidence)),
    }


def _offered_by_log(stream: Stream, evidence: Evidence) -> Iterator[Key]:
    """The ways in which `chains` lets a later attempt follow its own."""
    yield Key(Kind.LOG)
    yield _twins(stream)
    for attempt in evidence.logged.get(stream.stream, ()):
        if attempt.first_step is None or attempt.last_step is None:
            continue
        is_finished = chains.is_finished(attempt)
        first = attempt.last_step if is_finished else attempt.first_step
        yield Key(Kind.MODEL, _model(stream, attempt), max(first, 0), max(chains.reach(attempt), 0))
        # Its error stream may yet say that it failed.
        may_have_failed = attempt.has_failed or not (is_finished or attempt.state)
        if attempt.first_step <= 1 and not attempt.saved_steps and may_have_failed:
            yield _setup(attempt)


def asked_by_logs(
    evidence: Evidence, latest_us: int, written: Collection[int]
) -> Iterator[tuple[int, Key]]:
    """Each with its stream. `latest_us` is the end of the last shelved job.

    A log that passed over a job once will do so again, so these keys hold no job back.
    """
    for stream in (one for one in evidence.streams.values() if _is_a_log(one, evidence)):
        # A new file can be a copy of any log, of any time.
        is_new_file = not stream.is_live and stream.stream in written
        yield stream.stream, Key(Kind.LOG) if is_new_file else _twins(stream)
        for attempt in evidence.logged.get(stream.stream, ()):
            if (step := attempt.first_step) is None:
                continue
            model = _model(stream, attempt)
            if not attempt.is_dated or (attempt.end_us or 0) < latest_us + chains.CLOCK_SLACK_US:
                yield stream.stream, Key(Kind.MODEL, model, *_ALL_STEPS)
            yield stream.stream, Key(Kind.MODEL, model, step, step) if step > 1 else _setup(attempt)


def asked_by_names(names: Iterable[str]) -> set[Key]:
    """For the names that jobs have, or that annotations give."""
    return {Key(kind, name) for name in names for kind in (Kind.ID, Kind.WORD)}


def asked_by_folders(streams: Iterable[Stream]) -> set[Key]:
    """For streams that may be given to the only job beside them."""
    folders = {PurePosixPath(folder) for folder in {stream.folder for stream in streams}}
    return {Key(Kind.FOLDER, str(one)) for folder in folders for one in (folder, folder.parent)}


def of_stream(stream: int) -> Key:
    return Key(Kind.STREAM, "", stream, stream)


def of_fault(fault: Fault) -> Key:
    return Key(Kind.FAULT, fault.digest)


def _is_a_log(stream: Stream, evidence: Evidence) -> bool:
    return stream.stream in evidence.logged or stream.stream in evidence.side_facts


def _twins(stream: Stream) -> Key:
    return Key(Kind.TWIN, digest_of((stream.folder, logs.neutral_name(stream))))


def _model(stream: Stream, attempt: Attempt) -> str:
    return digest_of(chains.kind_of(stream, attempt))


def _setup(attempt: Attempt) -> Key:
    return Key(Kind.SETUP, digest_of(sorted(chains.setup_of(attempt).items())))
