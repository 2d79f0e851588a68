"""The report as plain data: what `--json` prints and the text report is drawn from."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

import polars as pl

from flopledger.core.frames import Frames
from flopledger.core.health import CHECKS, RELIABILITY
from flopledger.core.results import ATTEMPTS, FINDINGS, JOBS, LEDGER, Entry, Party

Document = dict[str, Any]


def report_document(
    inputs: Sequence[Mapping[str, Any]], gpus: pl.DataFrame, results: Frames
) -> Document:
    ledgers: dict[str, dict[str, float]] = defaultdict(dict)
    totals = (
        results[LEDGER].group_by("job_id", "entry").agg(pl.col("gpu_seconds").sort().sum().round(6))
    )
    for job_id, entry, gpu_seconds in totals.iter_rows():
        ledgers[job_id][entry] = gpu_seconds
    is_lost = ~pl.col("entry").is_in([Entry.PRODUCTIVE, Entry.UNKNOWN])
    costs = results[LEDGER].group_by("job_id").agg(pl.col("cost").filter(is_lost).sort().sum())
    lost_costs = dict(costs.iter_rows())
    findings = defaultdict(list)
    by_cost = results[FINDINGS].sort(
        "cost_gpu_hours",
        "start",
        "summary",
        "fault_id",
        descending=[True, False, False, False],
        nulls_last=True,
    )
    for finding in _rows(by_cost):
        findings[finding.pop("job_id")].append(finding)
    jobs = _rows(results[JOBS].sort("job_id"))
    attempts = defaultdict(list)
    for attempt in _rows(results[ATTEMPTS].sort("attempt")):
        attempts[attempt.pop("job_id")].append(attempt)
    by_party = results[LEDGER].filter(is_lost).group_by("job_id", "charged_to")
    owed = by_party.agg(pl.col("gpu_seconds").sort().sum().round(6)).iter_rows()
    charged = {(job_id, party): gpu_seconds for job_id, party, gpu_seconds in owed}
    for job in jobs:
        booked = ledgers[job["job_id"]]
        is_known = job["gpu_hours"] is not None
        job["ledger"] = {e.value: booked.get(e.value, 0.0) for e in Entry} if is_known else None
        job["lost_cost"] = (
            None if job["cost"] is None else plain(lost_costs.get(job["job_id"], 0.0))
        )
        own = {party.value: charged.get((job["job_id"], party), 0.0) for party in Party}
        job["charged"] = own if is_known else None
        job["attempt_details"] = attempts[job["job_id"]]
        job["findings"] = findings[job["job_id"]]
    checks, fleets = (results.get(view, view.empty()) for view in (CHECKS, RELIABILITY))
    return {
        "inputs": list(inputs),
        "gpus": _rows(gpus.sort("host", "index", "gpu")),
        "jobs": jobs,
        "findings": findings[None],
        "checks": _rows(checks.sort("path", "test", "check_id")),
        "reliability": _rows(fleets.sort("fleet").drop("fleet")),
    }


def _rows(frame: pl.DataFrame) -> list[dict[str, Any]]:
    names, columns = frame.columns, map(_values, frame)
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def _values(column: pl.Series) -> list[Any]:
    is_plain = column.dtype in (pl.String, pl.Boolean, pl.Int64, pl.List(pl.String))
    values = column.to_list()
    return values if is_plain or not column.count() else list(map(plain, values))


def plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, list):
        return [plain(part) for part in value]
    if isinstance(value, datetime):
        return value.isoformat().replace("+00:00", "Z")
    if isinstance(value, float):
        # The last digits of a parallel sum depend on its order; equal facts must print alike.
        return float(f"{value:.13g}") if math.isfinite(value) else None
    return value
