"""Schemas of the facts: what inputs said, before any analysis.

Every fact carries its `stream`, the file or live feed that it came from. The migrations in
`sql/migrations` give each table's natural key.
"""

from enum import StrEnum

import polars as pl

from flopledger.core.frames import FLAG, ID, INT, REAL, TEXT, TIME, Table
from flopledger.core.gpu_fields import GPU_FIELDS
from flopledger.core.pipeline_ops import PIPELINE_OPS
from flopledger.core.place_facts import PLACE_FACTS
from flopledger.core.sdk import SDK_TABLES
from flopledger.core.traces import NCCL_LINES, PORT_SAMPLES, TRACE_EVENTS


class Kind(StrEnum):
    """What one line of a trainer's log or a side file says."""

    SETTING = "setting"  # `name` has `value`
    FRAGMENT = "fragment"  # `value` may be part of a setting's line, from the task `name`
    CLOCK = "clock"  # the trainer was alive at `time`
    SHELL_CLOCK = "shell_clock"  # the same from the batch script, whose zone can differ
    YEARLESS_CLOCK = "yearless_clock"  # `value` is the line's epoch microseconds, in ANY_YEAR
    LAUNCH = "launch"  # a trainer process began
    LOOP_START = "loop_start"  # set-up is over, and the step after `step` begins
    STEP = "step"  # training reached `step` or `samples`; `duration_s` is one step's
    FIGURE = "figure"  # the trainer's own `tflops`, printed apart from its step
    SAVE_START = "save_start"
    SAVED = "saved"  # a checkpoint that holds `step` is complete
    LOADED = "loaded"  # a checkpoint that holds `step` was read
    EVAL_START = "eval_start"
    EVAL_END = "eval_end"
    TIMER = "timer"  # the ledger entry `name` blocked for `duration_s`; data_wait's is per step
    ERROR = "error"  # the words `value` point to the cause `name`, should the attempt die
    END = "end"  # the attempt ended in the state `value`, for the reason `name`


ANY_YEAR = 2024
"""Stands in for the year that a line does not give. It is a leap year, so every date fits."""

STREAMS = Table(
    "streams",
    {
        "stream": ID,
        "path": TEXT,
        "folder": TEXT,
        "format": TEXT,
        "records": INT,
        "skipped": INT,
        "warnings": pl.List(TEXT),
        "zone_assumed": FLAG,
        "options": TEXT,
        "imported": TIME,
        "is_live": FLAG,
        "host": TEXT,
        "sample_window_s": REAL,
        "sample_period_s": REAL,
    },
)

# Written before and after a file's facts, so that the next import finds one that was killed.
STREAM_IMPORTS = Table("stream_imports", {**STREAMS.columns, "is_finished": FLAG})
CUT_IMPORT = "its import was cut short, so some of its records may be missing; import it again"

LOG_FACTS = Table(
    "log_facts",
    {
        "stream": ID,
        "line": INT,
        "kind": TEXT,
        "name": TEXT,
        "value": TEXT,
        "time": TIME,
        "step": INT,
        "total_steps": INT,
        "samples": INT,
        "global_batch": INT,
        "duration_s": REAL,
        "loss": REAL,
        "tokens": REAL,
        # The trainer's own figures, for one GPU.
        "tokens_per_s": REAL,
        "tflops": REAL,
        "mfu": REAL,
        "digest": INT,
        "observed": TIME,
    },
)

# A live log does not say which trainer writes it, so its stream has this format until a step
# is seen. A setting of this name, on a line of its own, then gives the real one.
LIVE_TRAINER = "trainer"
LOG_FORMAT_SETTING = "log_format"
HEARD = "heard"
"""In a change from this source, `job` is a host or a voice, and `end` is how far it has got."""


def job_voice(job: str) -> str:
    """Stands for a trainer that sends heartbeats. No host has a slash in its name."""
    return f"job/{job}"


def pause_voice(job: str) -> str:
    """The same, while it says that it is saving or evaluating."""
    return f"pause/{job}"


# What an event table or a Slurm comment can say about a job.
JOB_LABELS = {
    "run": TEXT,
    "user": TEXT,
    "team": TEXT,
    "provider": TEXT,
    "gpu_model": TEXT,
    "model": TEXT,
    "precision": TEXT,
    "seq_len": INT,
    "global_batch": INT,
    "total_steps": INT,
}

JOB_EVENTS = Table(
    "job_events",
    {
        "stream": ID,
        "cluster": TEXT,
        "job": TEXT,
        "time": TIME,
        "event": TEXT,
        "step": INT,
        "hosts": TEXT,
        "reason": TEXT,
        "duration_s": REAL,
        "tokens": REAL,
        "loss": REAL,
        "gpus": INT,
        "state": TEXT,
        "attempt": TEXT,
        "allocation": TEXT,
        "raw_id": TEXT,
        "gpu_indices": TEXT,
        "exit_code": INT,
        "signal": INT,
        "failed_node": TEXT,
        **JOB_LABELS,
    },
)

ALLOCATIONS = Table(
    "allocations",
    {
        "stream": ID,
        "cluster": TEXT,
        "job": TEXT,
        "submit": TIME,
        "start": TIME,
        "end": TIME,
        "elapsed_s": INT,
        "time_limit_s": INT,
        "raw_id": TEXT,
        "name": TEXT,
        "state": TEXT,
        "gpus": INT,
        "hosts": TEXT,
        "gpu_indices": TEXT,
        "reason": TEXT,
        "exit_code": INT,
        "signal": INT,
        "failed_node": TEXT,
        **JOB_LABELS,
    },
)

GPU_DEVICES = Table(
    "gpu_devices",
    {
        "stream": ID,
        "gpu": TEXT,
        "uuid": TEXT,
        "host": TEXT,
        "index": INT,
        "pci": TEXT,
        "model": TEXT,
    },
)

GPU_SAMPLES = Table(
    "gpu_samples",
    {
        "stream": ID,
        "gpu": TEXT,
        "time": TIME,
        "page": ID,
        "slice": TEXT,
        "slice_size": INT,
        "holders": TEXT,
        "activity_blank": FLAG,
        **{field.column: REAL for field in GPU_FIELDS},
    },
)

GPU_XIDS = Table(
    "gpu_xids",
    {
        "stream": ID,
        "node": TEXT,
        "pci": TEXT,
        "code": INT,
        "time": TIME,
        "prefix": TEXT,
        "message": TEXT,
        "line": INT,
        "host": TEXT,
        "uuid": TEXT,
        "pid": INT,
        "process": TEXT,
        "kind": TEXT,
        "yearless": TIME,
        "uptime_s": REAL,
    },
)

CHECK_RUNS = Table(
    "check_runs",
    {
        "stream": ID,
        "check_id": TEXT,
        "test": TEXT,
        "gpu_index": INT,
        "tool": TEXT,
        "line": INT,
        "time": TIME,
        "hosts": pl.List(TEXT),
        "setup": TEXT,
        "status": TEXT,
        "errors": pl.List(TEXT),
        "error_hosts": pl.List(TEXT),
        "measures": pl.List(TEXT),
        "figures": pl.List(REAL),
    },
)

# One rank's part in one operation. `time` is its end, or the nearest to that which is known; with
# no duration it can be the enqueue. `gpu_timed` says that the duration includes waiting for peers.
# `peer` is a rank of the communicator, and `rank` is global.
COLLECTIVES = Table(
    "collectives",
    {
        "stream": ID,
        "comm": TEXT,
        "op": TEXT,
        "seq": INT,
        "comm_rank": INT,
        "comm_size": INT,
        "host": TEXT,
        "pid": INT,
        "time": TIME,
        "duration_us": INT,
        "size_bytes": INT,
        "is_p2p": FLAG,
        "peer": INT,
        "gpu_timed": FLAG,
        "start": TIME,
        "rank": INT,
        "gpu_index": INT,
        "description": TEXT,
        "step": INT,
    },
)

# A dump in a file says neither where nor when it was `taken`, nor what the rank was doing then.
RECORDER_GROUPS = Table(
    "recorder_groups",
    {
        "stream": ID,
        "rank": INT,
        "group": TEXT,
        "description": TEXT,
        "members": pl.List(INT),
        "host": TEXT,
        "taken": TIME,
        "stack": TEXT,
    },
)

# `time` is the enqueue, and `end` when polling saw it finished. `shape` is that of the inputs.
RECORDER_ENTRIES = Table(
    "recorder_entries",
    {
        "stream": ID,
        "rank": INT,
        "record": INT,
        "group": TEXT,
        "seq": INT,
        "op": TEXT,
        "is_p2p": FLAG,
        "peer": INT,
        "finished": FLAG,
        "time": TIME,
        "duration_us": INT,
        "end": TIME,
        "backend": TEXT,
        "retired": FLAG,
        "timeout_us": INT,
        "size_bytes": INT,
        "shape": TEXT,
        "caller": TEXT,
    },
)

# One rank of one communicator in an `ncclras` snapshot. `launches` is the sum of `counts`,
# which are written as `AllGather=2 AllReduce=7`.
RAS_RANKS = Table(
    "ras_ranks",
    {
        "stream": ID,
        "time": TIME,
        "comm": TEXT,
        "comm_rank": INT,
        "comm_size": INT,
        "host": TEXT,
        "pid": INT,
        "gpu_index": INT,
        "state": TEXT,
        "launches": INT,
        "counts": TEXT,
    },
)

# The extent of each stream's telemetry, and of each GPU in it. It outlives the telemetry, so
# grouping neither scans that nor changes when it expires. The store fills it.
SPANS = Table(
    "spans",
    {
        "stream": ID,
        "source": TEXT,
        "gpu": TEXT,
        "host": TEXT,
        "start": TIME,
        "end": TIME,
        "samples": INT,
        "mark": TEXT,
        "comms": pl.List(TEXT),
        "busy_share": REAL,
    },
)

# One row for each stream and job that a write touched. The store fills it.
CHANGES = Table(
    "changes",
    {
        "write": ID,
        "source": TEXT,
        "stream": ID,
        "job": TEXT,
        "start": TIME,
        "end": TIME,
        "received": TIME,
    },
)

CONTRACT_TERMS = {
    "contract": TEXT,
    "provider": TEXT,
    "cluster": TEXT,
    "gpu_model": TEXT,
    "start": TIME,
    "end": TIME,
    "price": REAL,
    "currency": TEXT,
    "gpus": INT,
    "gpus_per_node": INT,
    "sla": REAL,
}
CONTRACT_ROWS = Table("contract_rows", {"stream": ID, "line": INT, **CONTRACT_TERMS})
CONTRACTS = Table("contracts", {"pool": TEXT, **CONTRACT_TERMS})
"""The view of the rows that are in force."""

REJECTIONS = Table("rejections", {"cause": TEXT, "records": INT, "example": TEXT, "received": TIME})

FACT_TABLES = (
    SPANS,
    LOG_FACTS,
    JOB_EVENTS,
    ALLOCATIONS,
    CONTRACT_ROWS,
    GPU_DEVICES,
    GPU_SAMPLES,
    GPU_XIDS,
    CHECK_RUNS,
    COLLECTIVES,
    RECORDER_GROUPS,
    RECORDER_ENTRIES,
    RAS_RANKS,
    *SDK_TABLES,
    PLACE_FACTS,
    PIPELINE_OPS,
    TRACE_EVENTS,
    NCCL_LINES,
    PORT_SAMPLES,
)
