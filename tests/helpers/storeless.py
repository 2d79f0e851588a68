"""Files through their readers and one job's analysis, without the time that a store takes."""

from collections import defaultdict
from dataclasses import asdict

import polars as pl

from flopledger.analytics.assembly.model import Job, Stream
from flopledger.analytics.job import analyse_job
from flopledger.analytics.job_telemetry import job_telemetry
from flopledger.core.options import Options
from flopledger.ingest.formats import detect, nccl_log
from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.reading import Reading
from flopledger.ingest.source import Source


def read(path):
    """The file's frames, and its reading."""
    reading = Reading(Source(path), TimeReader())
    found = detect(reading.source)
    frames = found.read(reading)
    if found.name in nccl_log.HOSTING_FORMATS:
        frames = nccl_log.within(reading, frames)
    return {table: table.conform(frame) for table, frame in frames.items()}, reading


def telemetry_of(place, job=None):
    facts, streams = defaultdict(list), {}
    files = sorted(p for p in place.rglob("*") if p.is_file()) if place.is_dir() else [place]
    for n, path in enumerate(files, 1):
        streams[n] = Stream(n, str(path), str(path.parent), "", False, Options(), n)
        for table, frame in read(path)[0].items():
            facts[table].append(frame.with_columns(stream=pl.lit(n, pl.UInt64)))
    job = job or Job("j")
    job.streams |= set(streams)
    return job_telemetry(job, {table: pl.concat(own) for table, own in facts.items()}, streams)


def analysed(place, *attempts):
    """The job that a file or a folder makes, as in a report."""
    job = Job("j", list(attempts))
    result = analyse_job(job, telemetry_of(place, job), Options())
    return result.job | {"findings": [asdict(finding) for finding in result.findings]}


def hang_in(place, *attempts):
    (hang,) = (f for f in analysed(place, *attempts)["findings"] if f["kind"] == "hang")
    return hang


def says(finding, text):
    return any(text in sentence for sentence in finding["evidence"])
