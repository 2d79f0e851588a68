"""Schemas of the facts from profiler traces, NCCL's text output and network ports."""

from enum import StrEnum

from flopledger.core.frames import ID, INT, REAL, TEXT, TIME, Table


class Traced(StrEnum):
    """What a row of a profiler's trace is."""

    WINDOW = "window"  # all that was profiled; `seq` counts its events
    STEP = "step"
    TIMED = "timed"  # an NCCL kernel or a Gloo operation, whose length includes its waiting
    CALL = "call"  # the enqueue of an NCCL operation


# `time` is the start. `group` is empty where the trace does not name it, and `seq` is the
# trace's own number, if it has one. `overlapped_us` is the part during which other kernels ran.
TRACE_EVENTS = Table(
    "trace_events",
    {
        "stream": ID,
        "record": INT,
        "kind": TEXT,
        "rank": INT,
        "world_size": INT,
        "backend": TEXT,
        "host": TEXT,
        "pid": INT,
        "gpu_index": INT,
        "gpu_model": TEXT,
        "group": TEXT,
        "description": TEXT,
        "group_rank": INT,
        "group_size": INT,
        "op": TEXT,
        "seq": INT,
        "peer": INT,
        "step": INT,
        "time": TIME,
        "duration_us": REAL,
        "overlapped_us": REAL,
        "size_bytes": INT,
    },
)


YEARLESS = 1972
"""Stands in for the year that the watchdog's lines lack. It is a leap year, so every date fits."""
DATED_US = 10**15
"""Times before this have no year, or no date at all."""


FATAL = "fatal"
"""The `detail` of a timeout as it is repeated by the exception that ends the process."""
UNLISTED = "unlisted"
"""The state of a running rank of which RAS's text tells only the lowest count that it may have."""


class Said(StrEnum):
    """What a line from NCCL, or from PyTorch about NCCL, says."""

    INIT = "init"  # the process is `comm_rank` of `comm`, which all know as `comm_id`
    CALL = "call"  # it enqueued `op`; `seq` is an opCount, which need not advance
    TIMEOUT = "timeout"  # `op` number `seq` had not finished after `duration_us`
    PROGRESS = "progress"  # the numbers last `enqueued` and `completed` in the group `comm`
    NET_ERROR = "net_error"  # a transfer with `peer_address` failed
    AVERAGE = "average"  # the Inspector's Prometheus mode: the mean `op` of this size


# `rank` is global. `comm` means something only in its process, or in its job if it is a group's
# name. `part` tells apart what one line holds, or held before it was overwritten.
NCCL_LINES = Table(
    "nccl_lines",
    {
        "stream": ID,
        "line": INT,
        "part": INT,
        "kind": TEXT,
        "time": TIME,
        "host": TEXT,
        "pid": INT,
        "gpu_index": INT,
        "rank": INT,
        "comm": TEXT,
        "comm_id": TEXT,
        "comm_rank": INT,
        "comm_size": INT,
        "description": TEXT,
        "op": TEXT,
        "seq": INT,
        "enqueued": INT,
        "completed": INT,
        "elements": INT,
        "size_bytes": INT,
        "duration_us": INT,
        "bus_gb_per_s": REAL,
        "peer_address": TEXT,
        "detail": TEXT,
    },
)

# InfiniBand and RoCE ports. A saved page that has no time has the epoch, and a `page` other than 0.
PORT_SAMPLES = Table(
    "port_samples",
    {
        "stream": ID,
        "host": TEXT,
        "device": TEXT,
        "port": TEXT,
        "counter": TEXT,
        "time": TIME,
        "page": ID,
        "value": REAL,
    },
)
