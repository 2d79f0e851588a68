"""Schemas of what `flopledger-sdk` says. `job` is the name of the run."""

from flopledger.core.frames import FLAG, ID, INT, REAL, TEXT, TIME, Table

SDK_FORMAT = "sdk"
STEP, LOSS = "step", "loss"
PHASES = ("restore", "checkpoint", "eval")

# A process's latest word. `started` is when the process did, and `opened` when its Run was made.
# `settings` and `pending`, the Flight Recorder's unfinished operations in a stall, are JSON.
SDK_RANKS = Table(
    "sdk_ranks",
    {
        "stream": ID,
        "job": TEXT,
        "process": ID,
        "settings": TEXT,
        "serial": INT,
        "time": TIME,
        "started": TIME,
        "opened": TIME,
        "rank": INT,
        "world_size": INT,
        "host": TEXT,
        "pid": INT,
        "scheduler_job": TEXT,
        "cluster": TEXT,
        "attempt": TEXT,
        "rendezvous": TEXT,
        "gpu_index": INT,
        "gpu_uuid": TEXT,
        "gpu_model": TEXT,
        "is_timeline": FLAG,
        "period_s": INT,
        "block_steps": INT,
        "doing": TEXT,
        "steps": INT,
        "seq_len": INT,
        "gc_us": INT,
        "longest_gc_us": INT,
        "dropped": INT,
        "state": TEXT,
        "reason": TEXT,
        "stalled": TIME,
        "timeout_s": REAL,
        "stack": TEXT,
        "pending": TEXT,
    },
)

# Steps, phases and losses. `index` counts a process's steps from 0, whatever the trainer calls
# them. A row is the sum of the `count` steps up to it, which is 1 on the few timeline ranks.
# `own_us` is `length_us` without what lay between or within the steps; `value` is tokens or loss.
SDK_STEPS = Table(
    "sdk_steps",
    {
        "stream": ID,
        "job": TEXT,
        "is_timeline": FLAG,
        "process": ID,
        "kind": TEXT,
        "index": INT,
        "time": TIME,
        "step": INT,
        "count": INT,
        "length_us": INT,
        "own_us": INT,
        "gpu_us": INT,
        "wait_us": INT,
        "gc_us": INT,
        "value": REAL,
    },
)

# Flight Recorder entries, as in `recorder_entries`. Group names mean nothing outside a launch, and
# only the analysis knows which processes were one.
SDK_COLLECTIVES = Table(
    "sdk_collectives",
    {
        "stream": ID,
        "job": TEXT,
        "time": TIME,
        "process": ID,
        "record": INT,
        "group": TEXT,
        "description": TEXT,
        "comm_rank": INT,
        "comm_size": INT,
        "seq": INT,
        "op": TEXT,
        "backend": TEXT,
        "is_p2p": FLAG,
        "peer": INT,
        "end": TIME,
        "duration_us": INT,
        "size_bytes": INT,
    },
)

SDK_TABLES = (SDK_RANKS, SDK_STEPS, SDK_COLLECTIVES)
