"""`scontrol show` of jobs, nodes and topology, their .conf files, and the jobcomp log."""

import re

from flopledger.core.errors import InputError
from flopledger.core.frames import Frames
from flopledger.ingest.reading import Format, Reading
from flopledger.ingest.schedulers import slurm_controller, slurm_nodes
from flopledger.ingest.schedulers.slurm_node_text import KINDS, NodeText
from flopledger.ingest.source import Source

_PAIR = re.compile(r"\s*[A-Za-z][\w:/]*=")
_OURS = re.compile(r"(?im)^[ \t]*(JobId=\d.*\b(Job)?Name=|(Node|Switch|Block)Name=\S+\s+\w+=)")


def recognises(source: Source) -> bool:
    """Many batch scripts print their own record, and their logs are not this."""
    lines = [line for line in source.head_text.split("\n")[:2000] if line.strip()[:1] not in "#"]
    pairs = sum(bool(_PAIR.match(line)) for line in lines)
    return pairs >= len(lines) / 2 and bool(_OURS.search(source.head_text))


def read(reading: Reading) -> Frames:
    jobs, found = [], NodeText(reading.times)
    for entry in slurm_controller.entries(reading.source.lines()):
        try:
            if entry.kind == "jobid":
                jobs.append((entry.line, slurm_controller.job_record(entry)))
            elif entry.kind in KINDS:
                found.add(entry)
                reading.records += 1
        except InputError as error:
            reading.skip(entry.line, error)
        reading.limit_expansion(max(len(found.nodes), len(found.places)), entry.line)
    return slurm_nodes.with_jobs(jobs, found.nodes, found.places, reading)


FORMAT = Format("scontrol", recognises, read)
