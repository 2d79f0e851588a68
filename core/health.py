"""Schemas of the analysis of the fleet: what it reads, and its results, which belong to no job.

A result is stored under the key in its first column, and is read through the view of its name.
"""

import polars as pl

from flopledger.core.facts import JOB_EVENTS
from flopledger.core.frames import FLAG, ID, INT, REAL, TEXT, TIME, US_PER_S, Table
from flopledger.core.results import ATTEMPTS, FINDINGS, JOBS, LEDGER

FAULTS = Table(
    "faults",
    {
        "fault_id": TEXT,
        "host": TEXT,
        "gpus": pl.List(TEXT),
        "kind": TEXT,
        "code": INT,
        "codes": pl.List(INT),
        "blame": TEXT,
        "severity": TEXT,
        "start": TIME,
        "end": TIME,
        "records": INT,
        "is_standing": FLAG,
        "is_live": FLAG,
        "repaired": TIME,
        "summary": TEXT,
        "evidence": pl.List(TEXT),
        "action": TEXT,
        "jobs": pl.List(TEXT),
        "attempts_ended": INT,
        "lost_gpu_hours": REAL,
    },
)

# These appear in the view `findings`, with no job.
FLEET_FINDINGS = Table(
    "fleet_findings",
    {
        "finding_id": TEXT,
        "kind": TEXT,
        "hosts": pl.List(TEXT),
        "gpus": pl.List(TEXT),
        "start": TIME,
        "end": TIME,
        "confidence": REAL,
        "cost_gpu_hours": REAL,
        "summary": TEXT,
        "evidence": pl.List(TEXT),
        "action": TEXT,
        "fault_id": TEXT,
    },
)

CHECKS = Table(
    "checks",
    {
        "check_id": TEXT,
        "tool": TEXT,
        "test": TEXT,
        "hosts": pl.List(TEXT),
        "time": TIME,
        "verdict": TEXT,
        "bus_gb_per_s": REAL,
        "of_peers": REAL,
        "of_history": REAL,
        "detail": TEXT,
        "path": TEXT,
    },
)

RELIABILITY = Table(
    "reliability",
    {
        "fleet": TEXT,
        "cluster": TEXT,
        "provider": TEXT,
        "start": TIME,
        "end": TIME,
        "nodes": INT,
        "node_days": REAL,
        "failures": INT,
        **{
            f"{figure}{bound}": REAL
            for figure in ("failures_per_1000_node_days", "mtbf_h", "median_repair_h")
            for bound in ("", "_low", "_high")
        },
        "repairs": INT,
        "mean_repair_h": REAL,
        "gpu_hours": REAL,
        "interruptions": INT,
        **{f"gpu_hours_per_interruption{bound}": REAL for bound in ("", "_low", "_high")},
        "notes": pl.List(TEXT),
    },
)

FLEET_TABLES = (FAULTS, FLEET_FINDINGS, CHECKS, RELIABILITY)

# What is kept of the GPUs' samples for good: see `analytics/health/signals.py`.
GPU_SIGNALS = Table(
    "gpu_signals",
    {
        "node": TEXT,
        "gpu": TEXT,
        "name": TEXT,
        "time": TIME,
        "since": TIME,
        "value": REAL,
        "detail": TEXT,
        "stream": ID,
    },
)
WINDOW_US = 120 * US_PER_S
WATCHED_FIELDS = (
    "xid",
    "recent_xid",
    "ecc_double_bit_errors",
    "ecc_single_bit_errors",
    "row_remap_failed",
    "row_remap_pending",
    "remapped_rows_correctable",
    "remapped_rows_uncorrectable",
    "pcie_replays",
    "nvlink_crc_errors",
    "nvlink_replays",
    "nvlink_recoveries",
)

# The kernel's lines of one GPU and code in one minute. Times are on the `clock` that it names.
KERNEL_BURSTS = Table(
    "kernel_bursts",
    {
        "node": TEXT,
        "has_host": FLAG,
        "gpu": TEXT,
        "kind": TEXT,
        "code": INT,
        "clock": TEXT,
        "start_us": INT,
        "end_us": INT,
        "uptime_s": REAL,
        "lines": INT,
        "says_fatal": FLAG,
        "prefix": TEXT,
        "message": TEXT,
        "stream": ID,
    },
)


def _part_of(view: Table, names: str) -> Table:
    return Table(view.name, {name: view.columns[name] for name in names.split()})


# What the fleet's analysis reads of the jobs' results.
JOB_PARTS = {
    JOBS: _part_of(JOBS, "job_id cluster provider user"),
    ATTEMPTS: _part_of(
        ATTEMPTS,
        "job_id attempt state start end gpus hosts cause charged_to is_interruption failed_node",
    ),
    LEDGER: _part_of(LEDGER, "job_id attempt entry gpu_seconds"),
    FINDINGS: _part_of(FINDINGS, "job_id attempt fault_id hosts cost_gpu_hours"),
}
NODE_EVENTS = _part_of(JOB_EVENTS, "stream cluster provider hosts time event")
NODE_OUTAGES = Table(
    "node_outages",
    {"host": TEXT, "cluster": TEXT, "start": TIME, "end": TIME, "is_planned": FLAG},
)
