"""Cut finished results down to a window of time."""

from collections import Counter, defaultdict
from typing import Any, NamedTuple

import polars as pl

from flopledger.analytics.findings import Finding
from flopledger.analytics.ledger.goodput import RUNNING_ENTRIES, ledger_ratios
from flopledger.analytics.spans import length_within
from flopledger.analytics.verdict import verdict
from flopledger.core.frames import INT, S_PER_HOUR, TIME, US_PER_S, Frames
from flopledger.core.results import ATTEMPTS, FINDINGS, JOBS, LEDGER, LEDGER_PERIODS, Entry

Row = dict[str, Any]

_NOTE = (
    "GPU-hours, cost, the ledger and the goodputs are those of the window. Steps, MFU, attempts "
    "and the prices of findings are not cut to it."
)
_OF_THE_WHOLE_BILL = ("goodput", "runtime_goodput", "scheduling_goodput", "ettr", "effective_mfu")


class Window(NamedTuple):
    since_us: int
    until_us: int


def in_window(results: Frames, window: Window) -> Frames:
    """Only the jobs that held GPUs in it. Attempts with no dates are in no window."""
    start_us, end_us = pl.col("start").cast(INT), pl.col("end").cast(INT)
    share = (end_us.clip(*window) - start_us.clip(*window)) / (end_us - start_us)
    ledger = LEDGER.conform(
        results[LEDGER_PERIODS]
        .filter(share > 0)
        .with_columns(pl.col("gpu_seconds", "cost") * share)
        .group_by("job_id", "attempt", "entry", "charged_to")
        .agg(
            pl.col("gpu_seconds").sort().sum(),
            pl.when(pl.col("cost").count() > 0).then(pl.col("cost").sort().sum()),
        )
    )
    jobs = results[JOBS].join(ledger, on="job_id", how="semi")
    is_outside = (start_us >= window.until_us) | (end_us <= window.since_us)
    findings = results[FINDINGS].filter(~is_outside.fill_null(False))
    entries, attempts, own_findings = map(_by_job, (ledger, results[ATTEMPTS], findings))
    rows = [
        _job(job, entries[name], attempts[name], own_findings[name], window)
        for name, (job,) in _by_job(jobs).items()
    ]
    return {
        **results,
        JOBS: JOBS.from_rows(rows),
        LEDGER: ledger,
        FINDINGS: findings,
        ATTEMPTS: results[ATTEMPTS].join(ledger, on=("job_id", "attempt"), how="semi"),
    }


def _by_job(frame: pl.DataFrame) -> dict[str, list[Row]]:
    rows = defaultdict(list)
    for row in frame.cast({TIME: INT}).iter_rows(named=True):
        rows[row["job_id"]].append(row)
    return rows


def _job(
    job: Row, entries: list[Row], attempts: list[Row], findings: list[Row], window: Window
) -> Row:
    ledger: Counter[Entry] = Counter()
    for row in entries:
        ledger[Entry(row["entry"])] += round(row["gpu_seconds"] * US_PER_S)
    costs = [row["cost"] for row in entries if row["cost"] is not None]
    cut = job | dict.fromkeys(_OF_THE_WHOLE_BILL)
    cut |= ledger_ratios(ledger, has_evidence=job["goodput_source"] is not None)
    cut |= {
        "gpu_hours": ledger.total() / US_PER_S / S_PER_HOUR,
        "cost": sum(costs) if costs else None,
        "goodput_source": None if cut["goodput"] is None else job["goodput_source"],
        "notes": [_NOTE, *job["notes"]],
    }
    if job["scheduling_goodput"] is not None:
        held = [(attempt["start"], attempt["end"]) for attempt in attempts]
        first_us = min(min(a["submit"] or a["start"], a["start"]) for a in attempts)
        wall_us = length_within([(first_us, job["end"])], *window)
        cut["scheduling_goodput"] = length_within(held, *window) / wall_us
        gpus = {attempt["attempt"]: attempt["gpus"] for attempt in attempts}
        running = (row for row in entries if row["entry"] in RUNNING_ENTRIES)
        running_s = sum(row["gpu_seconds"] / gpus[row["attempt"]] for row in running)
        cut["ettr"] = None if cut["goodput"] is None else running_s * US_PER_S / wall_us
    findings = sorted(findings, key=lambda row: (-(row["cost_gpu_hours"] or 0), row["summary"]))
    stated = [Finding(f["kind"], f["summary"], f["action"], f["confidence"]) for f in findings]
    cut["verdict"], cut["next_step"] = verdict(cut, ledger, stated)
    return cut
