"""Which facts make one job. `docs/report.md` gives the rules in their order."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePosixPath

from flopledger.analytics.assembly import allocations, logs, placing, scheduler, telemetry
from flopledger.analytics.assembly.annotations import annotated, annotations_among, move_to_runs
from flopledger.analytics.assembly.endings import add_stderr_signs
from flopledger.analytics.assembly.evidence import Evidence
from flopledger.analytics.assembly.log_facts import Fact, settings_of
from flopledger.analytics.assembly.matching import Directory, jobs_meant, joined_by_raw_id, overlaps
from flopledger.analytics.assembly.model import Job, Stream
from flopledger.analytics.assembly.running import Present, last_until_now
from flopledger.analytics.assembly.telemetry import Piece
from flopledger.analytics.sdk import joining
from flopledger.core.sdk import SDK_FORMAT


def assemble_jobs(
    evidence: Evidence, pieces: Sequence[Piece], present: Present | None
) -> list[Job]:
    streams = evidence.streams
    # A write that is under way shows its spans before its streams.
    pieces = [piece for piece in pieces if piece.stream in streams]

    def copies(by_name: Mapping[str, list[Job]]) -> list[Job]:
        known = (job for name in sorted(by_name) for job in by_name[name])
        return [job.copy() for job in known if job.streams <= streams.keys()]

    scheduled = _scheduled_jobs(copies(evidence.allocated), copies(evidence.from_events))
    annotations = annotations_among(streams)
    move_to_runs(scheduled, annotations)
    scheduled = _in_runs(scheduled)
    placing.onto_machines(scheduled, evidence.places)
    logged = logs.jobs(evidence.logged, evidence.side_facts, streams)
    # Allocations must reach the present before logs and telemetry are matched with them.
    if present:
        for job in scheduled:
            last_until_now(job, streams, present)
    if runs := copies(evidence.from_sdk):
        placing.onto_machines(runs, evidence.places)
        joining.label_holders(runs, scheduled)
        if present:
            joining.end_the_silent(runs, streams, present)
            for job in runs:
                last_until_now(job, streams, present)
        scheduled = _in_runs([*scheduled, *runs])
    jobs = _with_logs(scheduled, logged, streams)

    def forced_name(job: Job) -> str | None:
        forced = (streams[stream] for stream in job.streams if streams[stream].options.job)
        latest = max(forced, key=lambda stream: stream.order, default=None)
        return latest.options.job if latest else None

    # A name that a scheduler knows means that job, whatever it is called here.
    meant = jobs_meant(jobs, {stream.options.job for stream in streams.values()})
    targets = {id(job) for job in meant.values()}

    def merged_name(job: Job) -> str | None:
        if (name := forced_name(job)) in meant:
            return meant[name].job_id
        return name or (job.job_id if id(job) in targets else None)

    jobs = _merged_by(jobs, merged_name)
    for job in jobs:
        job.attempts = scheduler.reconcile(job.attempts)
        if present:
            last_until_now(job, streams, present)
    _add_lone_errors(jobs, evidence.side_facts, streams)
    jobs += telemetry.bind(jobs, placing.pieces_on_machines(pieces, evidence.places), streams)
    placing.share_map(jobs, pieces, evidence.places)
    _apply_side_files(jobs, evidence.side_facts, streams)
    _make_ids_unique(jobs, streams)
    return sorted(annotated(jobs, annotations, streams), key=lambda job: job.job_id)


def _merged_by(jobs: list[Job], name_of: Callable[[Job], str | None]) -> list[Job]:
    """Jobs with the same name become one job of that name."""
    named: dict[str, Job] = {}
    rest = []
    for job in jobs:
        if (name := name_of(job)) is None:
            rest.append(job)
        elif name in named:
            named[name].absorb(job)
        else:
            job.job_id = name
            named[name] = job
    return [*named.values(), *rest]


def _scheduled_jobs(allocated: list[Job], from_events: list[Job]) -> list[Job]:
    jobs = allocations.joined(allocated)
    directory = Directory(jobs if from_events else [])
    for job in joined_by_raw_id(from_events):
        cluster = job.settings.get("cluster")
        same = [
            other
            for other in directory.with_id(job.job_id)
            if not cluster or other.settings.get("cluster") in (None, cluster)
        ]
        if same:
            same[0].absorb(job)
        else:
            jobs.append(job)
    return jobs


def _in_runs(jobs: list[Job]) -> list[Job]:
    """A run may be named after its first job, which could not know its own id."""
    runs = {job.settings.get("run") for job in jobs}
    return _merged_by(
        jobs, lambda job: job.settings.get("run") or (job.job_id if job.job_id in runs else None)
    )


def _with_logs(scheduled: list[Job], logged: list[Job], streams: Mapping[int, Stream]) -> list[Job]:
    """A chain of logs joins the allocations that held it, and so joins those to one another."""
    directory = Directory(scheduled if logged else [])

    def holders_of(job: Job) -> list[Job]:
        holders = [holder for alias in sorted(job.aliases) for holder in directory.with_id(alias)]
        for path in sorted(streams[stream].path for stream in job.streams):
            holders += directory.named_in(path)
        return holders or _holders_by_time(job, scheduled, directory, streams)

    absorbed_by: dict[int, Job] = {}
    unscheduled = []
    # All are matched first: an allocation that had taken one log would fit every log beside it.
    for job, holders in [(job, holders_of(job)) for job in logged]:
        roots: list[Job] = []
        for holder in holders:
            while id(holder) in absorbed_by:
                holder = absorbed_by[id(holder)]
            if all(holder is not root for root in roots):
                roots.append(holder)
        if not roots:
            unscheduled.append(job)
            continue
        first = min(
            roots, key=lambda root: min((a.start_us or 0 for a in root.attempts), default=0)
        )
        for other in (*roots, job):
            if other is not first:
                first.absorb(other)
                absorbed_by[id(other)] = first
    return [*(job for job in scheduled if id(job) not in absorbed_by), *unscheduled]


def _is_in(stream: Stream, folders: set[str]) -> bool:
    """The SDK writes two folders below the one that its trainer runs in."""
    above = PurePosixPath(stream.folder).parents[:2] if stream.format == SDK_FORMAT else ()
    return not folders.isdisjoint([stream.folder, *map(str, above)])


def _holders_by_time(
    job: Job, scheduled: list[Job], directory: Directory, streams: Mapping[int, Stream]
) -> list[Job]:
    """Logs seldom name their hosts, so a lone allocation of the same size and time will do."""
    folders = {PurePosixPath(streams[stream].folder) for stream in job.streams}
    near = {str(place) for folder in folders for place in (folder, folder.parent)}
    candidates = [h for h in scheduled if any(_is_in(streams[s], near) for s in h.streams)]
    # A collector does name the host that it tails a log on.
    hosts = sorted({streams[stream].host for stream in job.streams} - {""})
    holders = []
    for attempt in job.attempts:
        gpus = attempt.settings.get("gpus")
        span_us = attempt.start_us or 0, attempt.end_us or 0
        on_hosts = {id(h): h for host in hosts for h in directory.on_host(host, *span_us)}
        fitting = [
            holder
            for holder in on_hosts.values() or candidates
            if attempt.is_dated
            and overlaps(holder, attempt.start_us, attempt.end_us)
            and any(
                held.overlap_us(attempt.start_us, attempt.end_us)
                >= 0.9 * (attempt.duration_us or 0)
                and (None in (gpus, held.allocated_gpus) or gpus == str(held.allocated_gpus))
                and (not held.sdk or gpus in (None, held.settings["gpus"]))
                for held in holder.attempts
            )
        ]
        holders += fitting if len(fitting) == 1 else []
    return holders


def _add_lone_errors(
    jobs: list[Job], log_facts: Mapping[int, list[Fact]], streams: Mapping[int, Stream]
) -> None:
    """An error stream with no trainer log beside it can still say why a scheduled job died."""
    errors = {key for key in log_facts if key in streams and streams[key].format == "job_stderr"}
    lone = sorted(errors.difference(*(job.streams for job in jobs))) if errors else []
    directory = Directory(jobs if lone else [])
    for key in lone:
        stated = settings_of(log_facts[key]).get("slurm_job_id", "")
        owners = directory.with_id(stated) or directory.named_in(streams[key].path)
        if len(owners) == 1 and owners[0].attempts:
            add_stderr_signs(owners[0].attempts, log_facts[key])
            owners[0].streams.add(key)


def _apply_side_files(
    jobs: list[Job], log_facts: Mapping[int, list[Fact]], streams: Mapping[int, Stream]
) -> None:
    # A file that was edited and imported again replaces its earlier self.
    latest = {(s.folder, s.path): s for s in sorted(streams.values(), key=lambda s: s.order)}
    beside: dict[str, list[Stream]] = defaultdict(list)
    for stream in latest.values():
        if stream.format in logs.SIDE_FORMATS:
            beside[stream.folder].append(stream)
    for job in jobs if beside else ():
        trained = any(not attempt.steps.is_empty() for attempt in job.attempts)
        folders = sorted({streams[stream].folder for stream in job.streams}) if trained else []
        sides = [side for folder in folders for side in beside[folder]]
        for kind in logs.SIDE_FORMATS:
            of_kind = [side for side in sides if side.format == kind]
            stated = [settings_of(log_facts.get(side.stream, [])) for side in of_kind]
            if any(settings != stated[0] for settings in stated):
                job.notes.append(f"The {kind} files beside this job disagree, so none was used.")
            elif stated:
                job.settings = stated[0] | job.settings
                job.streams |= {side.stream for side in of_kind}


def _make_ids_unique(jobs: list[Job], streams: Mapping[int, Stream]) -> None:
    """A clash is settled by the cluster or the folder, and failing that by a number."""
    counts = Counter(job.job_id for job in jobs)
    taken = set()
    for job in jobs:
        if counts[job.job_id] > 1:
            places = PurePosixPath(min(streams[stream].folder for stream in job.streams)).parts
            folder = next((part for part in reversed(places) if part not in job.job_id), None)
            if scope := job.settings.get("cluster") if job.is_scheduled else folder:
                job.job_id = f"{scope}/{job.job_id}"
        name, number = job.job_id, 1
        while job.job_id in taken or (job.job_id != name and job.job_id in counts):
            number += 1
            job.job_id = f"{name}#{number}"
        taken.add(job.job_id)
