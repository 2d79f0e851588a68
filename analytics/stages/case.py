"""What the stages know of one job so far, and the rows that they leave."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from flopledger.analytics.assembly.model import Job
from flopledger.analytics.findings import Finding
from flopledger.analytics.job_telemetry import JobTelemetry
from flopledger.analytics.ledger.bookkeeper import Activity, Delay
from flopledger.analytics.ledger.causes import Ending
from flopledger.analytics.ledger.goodput import Booked
from flopledger.analytics.mfu.throughput import Run
from flopledger.analytics.settings import gpu_counts
from flopledger.core.options import Options
from flopledger.core.results import Entry


@dataclass
class JobResult:
    """Rows for the result tables, without their `job_id`."""

    job: dict[str, Any] = field(default_factory=dict)
    attempts: list[dict[str, Any]] = field(default_factory=list)
    ledger: list[dict[str, Any]] = field(default_factory=list)
    periods: list[dict[str, Any]] = field(default_factory=list)
    progress: list[dict[str, Any]] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    steps: list[pl.DataFrame] = field(default_factory=list)
    job_metrics: list[pl.DataFrame] = field(default_factory=list)
    rank_work: list[pl.DataFrame] = field(default_factory=list)


class Case:
    """`held`, `working`, `runs`, `endings` and `booked` have an item for each attempt, or none."""

    def __init__(self, job: Job, telemetry: JobTelemetry, options: Options) -> None:
        if not job.attempts and not job.is_scheduled:
            job.attempts = telemetry.attempts()
        self.job, self.telemetry, self.options = job, telemetry, options
        self.attempts = job.attempts
        seen = telemetry.ranks or len(job.gpus) or None
        counts = [gpu_counts(attempt, job, options, seen) for attempt in job.attempts]
        self.held = [held for held, _ in counts]
        self.working = [working for _, working in counts]
        self.gpus = max((held for held in self.held if held is not None), default=None)
        self.result = JobResult()
        self.row = self.result.job
        self.findings = self.result.findings
        self.notes = [*job.notes, *(n for a in job.attempts for n in a.notes), *telemetry.notes]
        self.activity = Activity()
        self.delays: list[Delay] = []
        self.runs: list[Run] = []
        self.endings: list[Ending] = []
        self.booked: list[Booked] = []
        self.ledger: Counter[Entry] = Counter()
        """GPU-microseconds over all attempts."""
