"""Traces that time compute as well as communication, as in ByteDance's straggler study."""

from flopledger.core.frames import ID, INT, TEXT, Table

# One operation of one traced rank, which stands for its tensor group. `seq` counts that rank's
# operations of one type in one step, `chunk` is the part of the model, from 0 over all stages, and
# `start_us` is counted from the step's start. Communication includes waiting.
PIPELINE_OPS = Table(
    "pipeline_ops",
    {
        "stream": ID,
        "step": INT,
        "rank": INT,
        "op": TEXT,
        "seq": INT,
        "stage": INT,
        "replica": INT,
        "chunk": INT,
        "start_us": INT,
        "duration_us": INT,
        "world_size": INT,
    },
)
