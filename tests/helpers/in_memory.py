"""The analysis with no store, for tests that have many cases."""

import polars as pl

from flopledger.analytics.pipeline import analyse
from flopledger.analytics.series.book import Series
from flopledger.analytics.series.summary import summarise
from flopledger.analytics.series.terms import terms_of
from flopledger.analytics.stragglers.witnesses import gpu_readings
from flopledger.core.facts import FACT_TABLES, GPU_DEVICES, JOB_EVENTS, LOG_FACTS, STREAMS
from flopledger.core.frames import with_epoch_us
from flopledger.core.results import GPU_METRICS, GPUS
from flopledger.dashboards.document import report_document
from flopledger.ingest.formats import megatron
from flopledger.ingest.formats.event_table import parse_event
from flopledger.ingest.parsing import launcher
from flopledger.ingest.parsing.times import TimeReader

from support import event


def facts_of(events=(), logs=None):
    """`logs` holds lines by file name: Megatron's, or an error stream's if it ends in `.err`."""
    times = TimeReader()
    streams = [{"stream": 1, "path": "/run/events.csv", "format": "event_table"}]
    lines = []
    for key, (name, text) in enumerate((logs or {}).items(), 2):
        is_stderr = name.endswith(".err")
        found = "job_stderr" if is_stderr else "megatron"
        streams.append({"stream": key, "path": f"/run/{name}", "format": found})
        parse = launcher.parse_line if is_stderr else megatron.parse_line
        for number, line in enumerate(text, 1):
            lines += [fact | {"stream": key, "line": number} for fact in parse(line, times)]
    rows = [parse_event(one, times) | {"stream": 1} for one in events]
    return {table: table.empty() for table in FACT_TABLES} | {
        JOB_EVENTS: JOB_EVENTS.from_rows(rows),
        LOG_FACTS: LOG_FACTS.from_rows(lines),
        STREAMS: STREAMS.from_rows(streams).with_columns(
            folder=pl.lit("/run"), options=pl.lit("{}")
        ),
    }


def jobs_in(results):
    return report_document([], GPUS.empty(), results)["jobs"]


def job_from(events=(), logs=None):
    (job,) = jobs_in(analyse(facts_of(events, logs)))
    return job


def run_of(*events, end_s=None, state="COMPLETED", gpus=2):
    """A job that starts at 0."""
    ending = [] if end_s is None else [event("end", end_s, state=state)]
    return job_from([event("start", 0, gpus=gpus), *events, *ending])


def of_attempts(job, *columns):
    return [tuple(attempt[name] for name in columns) for attempt in job["attempt_details"]]


def found(job, kind):
    return [finding for finding in job["findings"] if finding["kind"] == kind]


def series_of(job, samples):
    """From rows of GPU_METRICS, all of which are the job's."""
    rows = with_epoch_us(GPU_METRICS.from_rows(samples))
    summary = summarise(rows, terms_of(job, GPU_DEVICES.empty(), 3600 * 10**6))
    return Series(
        summary,
        [],
        lambda *span_us: gpu_readings(rows.filter(pl.col("time_us").is_between(*span_us))),
    )
