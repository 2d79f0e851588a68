"""Analyse one job: its findings, its ledger and its figures."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

import polars as pl

from flopledger.analytics.assembly.model import Attempt, Job
from flopledger.analytics.caveats import caveats
from flopledger.analytics.counters import counter_figures
from flopledger.analytics.findings import Finding
from flopledger.analytics.goodput import Booked, goodput_figures
from flopledger.analytics.job_telemetry import JobTelemetry
from flopledger.analytics.ledger import Delay, Telemetry, attempt_ledger
from flopledger.analytics.mfu import TERA, Run, printed_figures, throughput, with_tokens
from flopledger.analytics.setup import Peak, attempt_settings, find_peak, gpu_counts, job_settings
from flopledger.analytics.steps import judge_steps
from flopledger.analytics.stragglers.hangs import find_hang
from flopledger.analytics.verdict import missing_inputs, verdict
from flopledger.core.frames import S_PER_HOUR, US_PER_S
from flopledger.core.options import Options
from flopledger.core.results import Entry

US_PER_HOUR = US_PER_S * S_PER_HOUR
_SOURCES = ("steps", "collectives", "counters")


@dataclass
class JobResult:
    """Rows for the result tables, without their `job_id`."""

    job: dict[str, Any] = field(default_factory=dict)
    attempts: list[dict[str, Any]] = field(default_factory=list)
    ledger: list[dict[str, Any]] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    steps: list[pl.DataFrame] = field(default_factory=list)
    rank_work: list[pl.DataFrame] = field(default_factory=list)


def analyse_job(job: Job, telemetry: JobTelemetry, options: Options) -> JobResult:
    return _Analysis(job, telemetry, options).run()


class _Analysis:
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
        self.notes = [*job.notes, *(n for a in job.attempts for n in a.notes), *telemetry.notes]
        self.runs: list[Run] = []
        self.ledger: Counter[Entry] = Counter()

    def run(self) -> JobResult:
        hangs = self._find_hangs()
        delays = self._find_slow_ranks()
        self._judge_steps()
        booked = self._book(delays)
        for finding, attempt in hangs:
            self._price_hang(finding, attempt, booked)
        self._measure_mfu()
        self._describe()
        return self.result

    def _find_hangs(self) -> list[tuple[Finding, Attempt | None]]:
        hangs = []
        for dumps in self.telemetry.dump_sets:
            if not (finding := find_hang(dumps.groups, dumps.entries)):
                self.notes.append("The Flight Recorder dumps show no unfinished operation.")
                continue
            during = (
                a for a in self.attempts if a.overlap_us(finding.start_us, finding.start_us) >= 0
            )
            hangs.append((finding, next(during, None)))
            self.result.findings.append(finding)
            self._name_hosts(finding)
        return hangs

    def _name_hosts(self, finding: Finding) -> None:
        """Dumps name no host, but the Inspector's files of the same launch do."""
        for launch in self.telemetry.launches:
            if launch.span_us and launch.span_us[0] <= (finding.start_us or 0):
                processes = [
                    p for p, rank in launch.global_ranks().items() if rank in finding.ranks
                ]
                own = launch.collectives.filter(pl.col("process").is_in(processes))
                is_same_launch = (finding.start_us or 0) - launch.span_us[1] < 60 * US_PER_S
                finding.hosts = sorted(set(own["host"])) if is_same_launch else []

    def _find_slow_ranks(self) -> list[Delay]:
        delays: list[Delay] = []
        notes = []
        for launch in self.telemetry.launches:
            found = self.telemetry.slow_ranks(launch, max(self.gpus or 0, launch.ranks))
            self.result.findings += found.findings
            delays += found.delays
            notes += found.notes
        blamed = any(finding.kind == "slow_rank" for finding in self.result.findings)
        self.notes += [] if blamed else notes
        spans = [launch.span_us for launch in self.telemetry.launches if launch.span_us]
        traced_us = sum(end - start for start, end in spans)
        if 0 < (delay_us := sum(delay.delay_us for delay in delays)) < traced_us:
            self.row["slowdown"] = traced_us / (traced_us - delay_us)
        return delays

    def _judge_steps(self) -> None:
        if all(attempt.steps.is_empty() for attempt in self.attempts):
            return
        for at, steps in enumerate(judge_steps(self.attempts)):
            attempt = self.attempts[at]
            settings = attempt_settings(self.job, attempt)
            steps = with_tokens(steps, settings, self.options)
            self.runs.append(Run(steps, settings, self.working[at]))
            self.result.steps.append(
                steps.select(
                    *("step", "step_s", "tokens", "loss", "pace"),
                    attempt=at + 1,
                    steps="count",
                    kept_steps="kept",
                    time=pl.when(attempt.is_dated).then("end_us"),
                )
            )
        every = pl.concat((run.steps for run in self.runs), how="vertical_relaxed")
        # A trainer's own timer is the better measure, wherever it gives one.
        timer = "reported_s" if every["reported_s"].count() else "step_s"
        self.row |= {
            "steps": every["count"].sum(),
            "repeated_steps": every["redone"].sum(),
            "median_step_s": every[timer].median(),
        }

    def _book(self, delays: list[Delay]) -> list[Booked]:
        untimed = any(attempt.duration_us is None for attempt in self.attempts)
        needs_activity = not self.runs or not all(attempt.is_watched for attempt in self.attempts)
        telemetry = Telemetry(
            collectives=self.telemetry.collective_activity() if needs_activity else None,
            counters=self.telemetry.counter_activity(),
            delays=delays,
        )
        booked, sources = [], set()
        for at, attempt in enumerate([] if untimed else self.attempts):
            # Ratios need no count of GPUs.
            held = 1 if self.held[at] is None else self.held[at] or 0
            ledger = attempt_ledger(
                attempt,
                self.runs[at].steps if self.runs else None,
                telemetry,
                gpus=held,
                working_gpus=self.working[at] or held,
                was_restarted=at + 1 < len(self.attempts),
            )
            booked.append(Booked(attempt, ledger.gpu_us, held))
            sources.add(ledger.source)
            self.ledger.update(ledger.gpu_us)
            self.notes += ledger.notes
        source = next((source for source in _SOURCES if source in sources), None)
        self.row |= goodput_figures(booked, has_evidence=source is not None)
        self.row["goodput_source"] = source if "goodput" in self.row else None
        if not untimed and None not in self.held:
            self.row["gpu_hours"] = self.ledger.total() / US_PER_HOUR
            self.row["cost"] = self._cost(self.ledger.total())
            self.result.ledger = [
                {
                    "attempt": at,
                    "entry": entry.value,
                    "gpu_seconds": us / US_PER_S,
                    "cost": self._cost(us),
                }
                for at, one in enumerate(booked, 1)
                for entry, us in one.gpu_us.items()
                if us
            ]
        return booked

    def _cost(self, gpu_us: int) -> float | None:
        return None if self.options.price is None else gpu_us / US_PER_HOUR * self.options.price

    def _price_hang(self, finding: Finding, attempt: Attempt | None, booked: list[Booked]) -> None:
        """From the first unfinished operation to the end of the attempt, if that is known."""
        if attempt is None or not attempt.has_failed or not attempt.end_us or not finding.start_us:
            return
        gpus = next((one.gpus for one in booked if one.attempt is attempt), None)
        finding.end_us = attempt.end_us
        if gpus and self.gpus:
            finding.cost_gpu_hours = (attempt.end_us - finding.start_us) * gpus / US_PER_HOUR

    def _measure_mfu(self) -> None:
        peak = find_peak(job_settings(self.job), self.options, self.telemetry.gpu_models)
        self.row |= {"gpu_model": peak.gpu_model, "precision_assumed": False}
        rates = throughput(self.runs, self.options)
        self.row |= asdict(rates)
        self.notes += rates.notes
        if self.runs:
            self.notes += peak.notes
            self.row |= {"peak_tflops": peak.tflops, "peak_source": peak.source}
            self.row |= {"precision": peak.precision, "precision_assumed": peak.is_assumed}
            self._add_printed_figures(peak)
        if rates.tflops_per_gpu is not None and peak.tflops:
            self.row |= {"mfu": rates.tflops_per_gpu / peak.tflops, "mfu_source": "steps"}
            if rates.hardware_tflops_per_gpu:
                self.row["hfu"] = rates.hardware_tflops_per_gpu / peak.tflops
            if gpu_hours := self.row.get("gpu_hours"):
                paid_flops = gpu_hours * S_PER_HOUR * peak.tflops * TERA
                self.row["effective_mfu"] = (rates.kept_flops or 0) / paid_flops
        self._read_counters(peak)

    def _read_counters(self, peak: Peak) -> None:
        steps = [run.steps for run in self.runs]
        metrics = self.telemetry.metrics
        found = counter_figures(metrics, self.attempts, steps, peak, self.gpus, self.row)
        self.row |= found.row
        self.notes += found.notes

    def _add_printed_figures(self, peak: Peak) -> None:
        printed = printed_figures(self.runs, self.options, peak)
        self.row["trainer_tflops_per_gpu"] = printed.tflops_per_gpu
        self.row |= {"trainer_mfu": printed.mfu, "trainer_difference": printed.difference}
        self.notes += printed.notes

    def _describe(self) -> None:
        settings = job_settings(self.job)
        self.result.attempts = [
            _attempt_row(at, attempt, held)
            for at, (attempt, held) in enumerate(zip(self.attempts, self.held, strict=True), 1)
        ]
        rows = self.result.attempts
        self.row |= {name: settings.get(name) for name in ("cluster", "user", "team", "provider")}
        self.row |= {
            "state": self.attempts[-1].state if rows else settings.get("state") or None,
            "start": rows[0]["start"] if rows else None,
            "end": max((row["end"] for row in rows if row["end"]), default=None),
            "gpus": self.gpus,
            "attempts": len(rows),
            "time_to_train_s": self.attempts[-1].time_to_train_s if rows else None,
            "benchmark": settings.get("benchmark"),
            "score_factor": float(settings.get("score_factor", 0)) or None,
            "ranks": self.telemetry.ranks,
            "collectives": self.telemetry.collectives,
            "collective_coverage": self.telemetry.collective_coverage,
            "missing_inputs": missing_inputs(self.job, self.telemetry, self.ledger),
        }
        findings = self.result.findings
        findings.sort(key=lambda finding: -(finding.cost_gpu_hours or 0))
        self.row["verdict"], self.row["next_step"] = verdict(self.row, self.ledger, findings)
        self.notes += caveats(self.job, self.row, self.runs, self.options)
        self.row["notes"] = list(dict.fromkeys(self.notes))


def _attempt_row(number: int, attempt: Attempt, gpus: int | None) -> dict[str, Any]:
    duration_us = attempt.duration_us
    return {
        "attempt": number,
        "state": attempt.state,
        "submit": attempt.submit_us,
        "start": attempt.start_us if attempt.is_dated else None,
        "end": attempt.end_us if attempt.is_dated else None,
        "gpus": gpus,
        "gpu_hours": None
        if duration_us is None or gpus is None
        else duration_us * gpus / US_PER_HOUR,
        "hosts": attempt.hosts,
        "first_step": attempt.first_step,
        "last_step": attempt.last_step,
    }
