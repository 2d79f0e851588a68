"""Put allocations and telemetry under the names of physical machines, so that they meet."""

from collections import defaultdict
from collections.abc import Sequence

from flopledger.analytics.assembly.model import Job
from flopledger.analytics.assembly.telemetry import Piece
from flopledger.core.hosts import short_host
from flopledger.core.places import Places


def onto_machines(jobs: list[Job], places: Places) -> None:
    """A Slurm node can be a pod, or go by another name than its host's."""
    if not places.has_aliases:
        return
    for attempt in (a for job in jobs for a in job.attempts):
        start_us = attempt.start_us if attempt.is_dated else None
        machines = {short_host(host): places.host_of(host, start_us) for host in attempt.hosts}
        attempt.hosts = list(dict.fromkeys(machines.values()))
        attempt.failed_node = attempt.failed_node and places.host_of(attempt.failed_node, start_us)
        indices: dict[str, set[int]] = defaultdict(set)
        for host, held in attempt.gpu_indices.items():
            indices[short_host(machines.get(host, host))] |= held
        attempt.gpu_indices = dict(indices)


def pieces_on_machines(pieces: Sequence[Piece], places: Places) -> Sequence[Piece]:
    if not places.has_aliases:
        return pieces
    return [p._replace(host=p.host and places.host_of(p.host, p.start_us)) for p in pieces]


def share_map(jobs: list[Job], pieces: Sequence[Piece], places: Places) -> None:
    traced = {piece.stream: piece.host for piece in pieces if piece.host and not piece.gpu}
    for job in jobs:
        job.places = places
        job.traced_hosts = {traced[stream] for stream in job.streams if stream in traced}


def signature(job: Job) -> list[int]:
    """What the map says of the job's hosts. When that changes, its findings are worded anew."""
    hosts = job.traced_hosts.union(*(attempt.hosts for attempt in job.attempts))
    return [job.places.signature(host) for host in sorted(hosts)]
