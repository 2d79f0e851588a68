"""Schemas of the health results, which belong to the fleet and not to one job.

Each is stored under the key in its first column, and is read through the view of its name.
"""

import polars as pl

from flopledger.core.frames import FLAG, ID, INT, REAL, TEXT, TIME, Table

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
