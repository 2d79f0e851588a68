"""Read schedulers' files and assemble their jobs, with no store."""

from pathlib import Path

import polars as pl

from flopledger.analytics.assembly.evidence import Evidence
from flopledger.analytics.assembly.grouping import assemble_jobs
from flopledger.core.facts import ALLOCATIONS, JOB_EVENTS, STREAMS
from flopledger.core.frames import ID
from flopledger.core.places import Places
from flopledger.ingest.formats import detect
from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.reading import Reading
from flopledger.ingest.source import Source

from support import write


def read_facts(path, columns=None, zone=None):
    source = Source(path)
    reading = Reading(source, TimeReader(zone), columns and columns.split(","))
    frames = detect(source).read(reading)
    return {table: table.conform(frame) for table, frame in frames.items()}, reading


class Files:
    """Each text is a file or its path, imported in turn."""

    def __init__(self, folder, *texts, **hints):
        self.facts, self.warnings, streams = {}, [], []
        for key, text in enumerate(texts, 1):
            path = text if isinstance(text, Path) else write(folder / f"saved-{key}", text)
            frames, reading = read_facts(path, **hints)
            self.warnings += reading.warnings()
            for table, frame in frames.items():
                own = frame.with_columns(stream=pl.lit(key, ID))
                self.facts[table] = pl.concat([self.facts.get(table, table.empty()), own])
            streams.append({"stream": key, "path": str(path), "folder": "/", "imported": key})
        self.facts[STREAMS] = STREAMS.from_rows([row | {"options": "{}"} for row in streams])
        self.places = Places.from_facts(self.facts)

    @property
    def jobs(self):
        evidence = Evidence()
        evidence.places = self.places
        evidence.set_streams(self.facts[STREAMS])
        evidence.set_allocations(self.facts.get(ALLOCATIONS, ALLOCATIONS.empty()))
        evidence.set_events(self.facts.get(JOB_EVENTS, JOB_EVENTS.empty()))
        return assemble_jobs(evidence, [], None)

    @property
    def attempt(self):
        ((attempt,),) = (job.attempts for job in self.jobs)
        return attempt

    @property
    def held(self):
        """By job, each attempt's state, GPUs and seconds."""
        return {
            job.job_id: [(a.state, a.allocated_gpus, _seconds(a.duration_us)) for a in job.attempts]
            for job in self.jobs
        }

    def node_events(self, name, since_s):
        events = self.facts[JOB_EVENTS].filter(pl.col("event") == name)
        return sorted(
            events.select("hosts", "reason", pl.col("time").dt.epoch("s") - since_s).rows()
        )


def _seconds(duration_us):
    return None if duration_us is None else duration_us / 1e6
