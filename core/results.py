"""Schemas of the results. Each is a public SQL view of the same name, described in its comments."""

from enum import StrEnum

import polars as pl

from flopledger.core.frames import FLAG, INT, REAL, TEXT, TIME, Table

DEFINITIONS = 1
"""A release raises it when the same facts give other results. Stored jobs are then redone."""


class Entry(StrEnum):
    """Every allocated GPU-second has exactly one of these."""

    PRODUCTIVE = "productive"
    STARTUP = "startup"
    RESTORE = "restore"
    CHECKPOINT = "checkpoint"
    EVAL = "eval"
    DATA_WAIT = "data_wait"
    STRAGGLER = "straggler"
    STALL = "stall"
    LOST_WORK = "lost_work"
    TEARDOWN = "teardown"
    IDLE = "idle"
    UNKNOWN = "unknown"


class Party(StrEnum):
    """Who a loss is charged to."""

    PROVIDER = "provider"  # supplies the hardware
    PLATFORM = "platform"  # runs the scheduler and the storage
    USER = "user"
    UNKNOWN = "unknown"


class Cause(StrEnum):
    """Why an attempt ended. `docs/figures.md` gives the evidence for each."""

    COMPLETED = "completed"
    XID = "xid"
    NODE_FAILURE = "node_failure"
    HARDWARE_ERROR = "hardware_error"
    PREEMPTED = "preempted"
    OUT_OF_MEMORY = "out_of_memory"
    STORAGE_ERROR = "storage_error"
    PROGRAM_ERROR = "program_error"
    CUDA_ERROR = "cuda_error"
    NETWORK_ERROR = "network_error"
    WATCHDOG = "watchdog"
    TIME_LIMIT = "time_limit"
    RESIZED = "resized"
    REQUEUED = "requeued"
    CANCELLED = "cancelled"
    CRASH = "crash"
    UNKNOWN = "unknown"


HARDWARE_CAUSES = (Cause.XID, Cause.NODE_FAILURE, Cause.HARDWARE_ERROR)

FINDING_KINDS = (
    # These blame hardware or one process.
    *("slow_rank", "pauses", "slow_link", "hang", "gpu_fault", "lemon_node", "drift"),
    "failed_check",
    # These blame no rank.
    *("stage_imbalance", "sequence_imbalance", "expert_imbalance", "data_stall", "placement"),
    *("idle_gpus", "diverged", "slowdown", "checkpoint_interval", "telemetry_gap"),
)

STRAGGLER_KINDS = ("slow_rank", "slow_link", "pauses", "drift")
"""Their delay is booked as `straggler`."""

JOB_LABELS = ("cluster", "user", "team", "provider")
"""The columns of `jobs` that say whose it is. No other figure but its cost depends on them."""

JOBS = Table(
    "jobs",
    {
        "job_id": TEXT,
        "state": TEXT,
        "verdict": TEXT,
        "next_step": TEXT,
        "cluster": TEXT,
        "user": TEXT,
        "team": TEXT,
        "provider": TEXT,
        "start": TIME,
        "end": TIME,
        "stalled_since": TIME,
        "is_live": FLAG,
        "gpus": INT,
        "gpu_model": TEXT,
        "gpu_type": TEXT,
        "gpu_hours": REAL,
        "cost": REAL,
        "price_source": TEXT,
        "pool": TEXT,
        "energy_kwh": REAL,
        "attempts": INT,
        "steps": INT,
        "repeated_steps": INT,
        "median_step_s": REAL,
        "tokens_per_s": REAL,
        "model": TEXT,
        "attention": TEXT,
        "flops_rule": TEXT,
        "flops_per_token": REAL,
        "tflops_per_gpu": REAL,
        "peak_tflops": REAL,
        "peak_source": TEXT,
        "precision": TEXT,
        "precision_assumed": FLAG,
        "mfu": REAL,
        "mfu_source": TEXT,
        "effective_mfu": REAL,
        "recompute": TEXT,
        "hfu": REAL,
        "trainer_tflops_per_gpu": REAL,
        "trainer_mfu": REAL,
        "trainer_difference": TEXT,
        "goodput": REAL,
        "goodput_source": TEXT,
        "runtime_goodput": REAL,
        "scheduling_goodput": REAL,
        "ettr": REAL,
        "coverage": REAL,
        "recent_goodput": REAL,
        "target_step": INT,
        "remaining_s": REAL,
        "expected_end": TIME,
        "time_to_train_s": REAL,
        "ranks": INT,
        "collectives": INT,
        "collective_coverage": REAL,
        "slowdown": REAL,
        "counter_mfu": REAL,
        "benchmark": TEXT,
        "score_factor": REAL,
        "inputs": pl.List(TEXT),
        "missing_inputs": pl.List(TEXT),
        "notes": pl.List(TEXT),
        "definitions": INT,
    },
)

ATTEMPTS = Table(
    "attempts",
    {
        "job_id": TEXT,
        "attempt": INT,
        "state": TEXT,
        "submit": TIME,
        "start": TIME,
        "end": TIME,
        "gpus": INT,
        "gpu_hours": REAL,
        "hosts": pl.List(TEXT),
        "first_step": INT,
        "last_step": INT,
        "cause": TEXT,
        "cause_detail": TEXT,
        "failed_node": TEXT,
        "charged_to": TEXT,
        "is_interruption": FLAG,
        "detection_s": REAL,
        "queue_s": REAL,
        "repeated_steps": INT,
    },
)

LEDGER = Table(
    "ledger",
    {
        "job_id": TEXT,
        "attempt": INT,
        "entry": TEXT,
        "charged_to": TEXT,
        "gpu_seconds": REAL,
        "cost": REAL,
    },
)

LEDGER_PERIODS = Table("ledger_periods", {**LEDGER.columns, "start": TIME, "end": TIME})

STEPS = Table(
    "steps",
    {
        "job_id": TEXT,
        "attempt": INT,
        "step": INT,
        "steps": INT,
        "kept_steps": INT,
        "time": TIME,
        "step_s": REAL,
        "tokens": REAL,
        "loss": REAL,
        "pace": TEXT,
    },
)

FINDINGS = Table(
    "findings",
    {
        "job_id": TEXT,
        "kind": TEXT,
        "ranks": pl.List(INT),
        "hosts": pl.List(TEXT),
        "gpus": pl.List(TEXT),
        "start": TIME,
        "end": TIME,
        "confidence": REAL,
        "cost_gpu_hours": REAL,
        "slowdown": REAL,
        "lost_gpu_hours_per_hour": REAL,
        "restart_pays": FLAG,
        "restart_pays_after_s": REAL,
        "summary": TEXT,
        "evidence": pl.List(TEXT),
        "action": TEXT,
        "attempt": INT,
        "fault_id": TEXT,
        "finding_id": TEXT,
    },
)

RANK_WORK = Table(
    "rank_work",
    {
        "job_id": TEXT,
        "launch": INT,
        "position": INT,
        "rank": INT,
        "host": TEXT,
        "gpu": TEXT,
        "pod": TEXT,
        "slurm_node": TEXT,
        "rack": TEXT,
        "switch": TEXT,
        "nvlink_domain": TEXT,
        "stage": INT,
        "replica": INT,
        "tensor_group": INT,
        "context_group": INT,
        "expert_group": INT,
        "data_group": INT,
        "bucket": INT,
        "start": TIME,
        "end": TIME,
        "work_ratio": REAL,
        "wait_share": REAL,
        "is_blamed": FLAG,
    },
)

PROGRESS = Table(
    "progress",
    {
        "job_id": TEXT,
        "attempt": INT,
        "start": TIME,
        "end": TIME,
        "step": INT,
        "usual_gap_s": REAL,
        "overdue": TIME,
        "allowed_for": TEXT,
        "silence": TEXT,
        "resumed": TIME,
        "heard": TIME,
        "silent_hosts": pl.List(TEXT),
        "last_collective": TIME,
    },
)

JOB_METRICS = Table(
    "job_metrics",
    {
        "job_id": TEXT,
        "attempt": INT,
        "metric": TEXT,
        "time": TIME,
        "gpus": INT,
        "low": REAL,
        "mean": REAL,
        "high": REAL,
    },
)

RESULT_TABLES = (
    JOB_METRICS,
    PROGRESS,
    JOBS,
    ATTEMPTS,
    LEDGER,
    LEDGER_PERIODS,
    STEPS,
    FINDINGS,
    RANK_WORK,
)

# Views over facts rather than results: they are current as soon as an import ends.
GPUS = Table(
    "gpus",
    {
        "gpu": TEXT,
        "uuid": TEXT,
        "host": TEXT,
        "index": INT,
        "model": TEXT,
        "samples": INT,
        "util": REAL,
        "tensor_active": REAL,
        "power_w": REAL,
        "sm_clock_mhz": REAL,
        "xids": pl.List(INT),
        "notes": pl.List(TEXT),
    },
)

GPU_METRICS = Table(
    "gpu_metrics",
    {
        "gpu": TEXT,
        "time": TIME,
        "util": REAL,
        "tensor_active": REAL,
        "sm_active": REAL,
        "engine_active": REAL,
        "sm_clock_mhz": REAL,
        "power_w": REAL,
        "gpu_temp_c": REAL,
        "clock_events": INT,
        "nvlink_crc_errors": INT,
        "pcie_replays": INT,
        "activity_blank": FLAG,
        "is_shared": FLAG,
    },
)
"""The columns of that view which the analysis reads."""
