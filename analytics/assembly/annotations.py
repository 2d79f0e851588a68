"""What `flopledger annotate` said of jobs afterwards. Each annotation is a stream with no facts."""

from collections import defaultdict
from collections.abc import Mapping

from flopledger.analytics.assembly.logs import ASSEMBLERS, stem
from flopledger.analytics.assembly.model import Attempt, Job, Stream
from flopledger.core.options import ANNOTATION, LABELS


def annotations_among(streams: Mapping[int, Stream]) -> dict[str, Stream]:
    """By the name of the job, the earliest first."""
    found = [stream for stream in streams.values() if stream.format == ANNOTATION]
    return {stream.path: stream for stream in sorted(found, key=lambda stream: stream.order)}


def move_to_runs(scheduled: list[Job], annotations: Mapping[str, Stream]) -> None:
    """Before runs are joined, so that a job can leave the run that its comment put it in."""
    for job in scheduled if annotations else ():
        for name in (job.job_id, f"{job.settings.get('cluster')}/{job.job_id}"):
            if name in annotations and (run := annotations[name].options.run):
                job.settings["run"] = run


def annotated(
    jobs: list[Job], annotations: Mapping[str, Stream], streams: Mapping[int, Stream]
) -> list[Job]:
    if not annotations:
        return jobs
    by_id = {job.job_id: job for job in jobs}
    known_as = _by_earlier_names(jobs, streams) | by_id
    joined: dict[int, Job] = {}

    def meant_by(name: str) -> Job | None:
        job = known_as.get(name)
        while id(job) in joined:
            job = joined[id(job)]
        return job

    for name, annotation in annotations.items():
        run, job = annotation.options.run, meant_by(name)
        if not run or job is None or job.job_id == run:
            continue
        del by_id[job.job_id]
        if (target := meant_by(run)) is None or target is job:
            job.job_id = run
            by_id[run] = known_as[run] = job
        else:
            target.absorb(job)
            target.attempts.sort(key=_place_in_run)
            joined[id(job)] = target
    for name, annotation in annotations.items():
        if job := meant_by(name):
            _label(job, annotation)
    return list(by_id.values())


def _by_earlier_names(jobs: list[Job], streams: Mapping[int, Stream]) -> dict[str, Job]:
    """A job is renamed when it joins a run, or when its log meets its scheduler's record."""
    found: dict[str, list[Job]] = defaultdict(list)
    for job in jobs:
        logs = {stem(streams[s].path) for s in job.streams if streams[s].format in ASSEMBLERS}
        in_cluster = {f"{job.settings.get('cluster')}/{alias}" for alias in job.aliases}
        for name in job.aliases | logs | in_cluster:
            found[name].append(job)
    return {name: own[0] for name, own in found.items() if len(own) == 1}


def _place_in_run(attempt: Attempt) -> tuple[bool, int]:
    if attempt.is_dated and attempt.start_us is not None:
        return False, attempt.start_us
    return True, attempt.first_step or 0


def _label(job: Job, annotation: Stream) -> None:
    """Its other options reach the job as the flags of any of its streams do."""
    if annotation.options.to_json() == "{}":
        return
    job.streams.add(annotation.stream)
    given = {name: str(v) for name in LABELS if (v := getattr(annotation.options, name))}
    job.settings = job.settings | given
    for attempt in job.attempts:
        attempt.settings = attempt.settings | given
