"""Slurm's JSON and YAML: sacct, scontrol, squeue, sinfo, slurmrestd and topology.yaml."""

import re
from collections.abc import Iterator
from typing import Any

from flopledger.core.errors import InputError
from flopledger.core.frames import Frames
from flopledger.ingest.reading import Format, Reading
from flopledger.ingest.schedulers import slurm_nodes, slurm_objects
from flopledger.ingest.schedulers.documents import documents, json_start
from flopledger.ingest.schedulers.slurm_objects import Object, field, number, text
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
        r"\s*(#.*\s+)*(%YAML|---|(- )?(meta|jobs|nodes|topology):)", head
    ):
        return False
    key = '"{}"\\s*:' if is_json else '(?m)^[ -]*"?{}"?:'
    return any(
        all(name in head and re.search(key.format(name), head) for name in names)
        for names in _SIGNS
    )


def read(reading: Reading) -> Frames:
    jobs, nodes, places = [], [], []
    found = (one for document in documents(reading) for one in _objects(document, {}, reading))
    for at, (item, reply) in enumerate(found, 1):
        cluster = text(reply, "meta.slurm.cluster")
        try:
            if "job_id" in item:
                jobs.append((at, slurm_objects.job_record(item, cluster, _taken_s(reply))))
                continue
            if "topology" in item and "name" not in item:
                places += slurm_objects.topology(item)
            else:
                nodes += slurm_objects.nodes(item, cluster, _taken_s(reply))
            reading.records += 1
        except InputError as error:
            reading.skip(at, error, "record")
    return slurm_nodes.with_jobs(jobs, nodes, places, reading, "record")


def _taken_s(reply: Object) -> int | None:
    return max(number(reply, "last_update") or 0, number(reply, "last_backfill") or 0) or None


def _objects(
    value: Any, reply: Object, reading: Reading, depth: int = 0
) -> Iterator[tuple[Object, Object]]:
    """Each job, node or topology, with the reply that it came in."""
    if isinstance(value, list) and depth < 3:
        for inner in value:
            yield from _objects(inner, reply, reading, depth + 1)
    elif isinstance(value, dict) and depth < 4:
        if not {"job_id", "name", "topology", "partition"}.isdisjoint(value):
            yield value, reply
            return
        errors = field(value, "errors")
        for error in errors if isinstance(errors, list) else ():
            if message := text(error, "description") or text(error, "error"):
                reading.warn(f"Slurm answered with an error: {message[:200]}")
        for key in ("jobs", "nodes", "sinfo"):
            yield from _objects(value.get(key), value, reading, depth + 1)


FORMAT = Format("slurm_json", recognises, read)
