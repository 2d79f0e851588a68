"""Slurm's JSON and YAML: sacct, scontrol, squeue, sinfo, slurmrestd and topology.yaml."""

import re
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

from flopledger.core.errors import InputError
from flopledger.core.frames import Frames
from flopledger.ingest.reading import Format, Reading
from flopledger.ingest.schedulers import slurm_nodes, slurm_objects
from flopledger.ingest.schedulers.documents import documents, json_start
from flopledger.ingest.schedulers.slurm_objects import Object
from flopledger.ingest.source import Source

_SIGNS = (
    ("job_id", "tres", "state"),
    ("job_id", "job_state"),
    ("real_memory", "name", "state"),
    ("sinfo", "nodes"),
    ("topology", "nodes", "switches"),
    ("topology", "nodes", "blocks"),
    ("meta", "errors", "jobs"),
)


def recognises(source: Source) -> bool:
    head = source.head_text
    is_json = json_start(head) is not None
    if not is_json and not re.match(
        r"\s*(?:#.*+\s++)*+(%YAML|---|(- )?(meta|jobs|nodes|topology):)", head
    ):
        return False
    key = '"{}"\\s*:' if is_json else '(?m)^[ -]*"?{}"?:'
    return any(
        all(name in head and re.search(key.format(name), head) for name in names)
        for names in _SIGNS
    )


class _Found(NamedTuple):
    item: Object
    cluster: str
    seen_s: int | None


def read(reading: Reading) -> Frames:
    jobs, places, listed = [], [], slurm_nodes.Listed(reading)
    replies = [reply for document in documents(reading) for reply in _replies(document)]
    for at, (item, cluster, seen_s) in enumerate(chain.from_iterable(map(_objects, replies)), 1):
        nodes = []
        try:
            if "job_id" in item:
                jobs.append((at, slurm_objects.job_record(item, cluster, seen_s)))
                continue
            if "topology" in item and "name" not in item:
                places += slurm_objects.topology(item)
            else:
                nodes = slurm_objects.nodes(item, cluster, seen_s)
            reading.records += 1
        except InputError as error:
            reading.skip(at, error, "record")
        listed.add(nodes, None)
        reading.limit_expansion(len(places), None)
    for fault in (error for reply in replies for error in slurm_objects.errors(reply)):
        if not jobs and not reading.records:
            raise InputError(fault)
        reading.warn(fault)
    return slurm_nodes.with_jobs(jobs, listed.nodes, places, reading, "record")


def _is_object(value: Object) -> bool:
    return not {"job_id", "name", "topology", "partition"}.isdisjoint(value)


def _replies(document: Any) -> list[Object]:
    """`jq` can have taken the objects out of their reply."""
    values = [
        one
        for one in (document if isinstance(document, list) else [document])
        if isinstance(one, dict)
    ]
    return [
        *(one for one in values if not _is_object(one)),
        {"jobs": list(filter(_is_object, values))},
    ]


def _objects(reply: Object) -> Iterator[_Found]:
    cluster, seen_s = slurm_objects.text(reply, "meta.slurm.cluster"), slurm_objects.taken_s(reply)
    for key in ("jobs", "nodes", "sinfo"):
        for item in slurm_objects.items(reply, key):
            if isinstance(item, dict):
                yield _Found(item, cluster, seen_s)


FORMAT = Format("slurm_json", recognises, read)
