"""Small profiler traces, NCCL logs and reports, and port counters, made here."""

import json

from support import T0


def span(name, start_us, duration_us, cat="user_annotation", tid=1, **args):
    event = {"ph": "X", "cat": cat, "name": name, "pid": 1, "tid": tid}
    return event | {"ts": start_us + 1000, "dur": duration_us, "args": args}


def kernel(start_us, duration_us, name="ncclDevKernel_AllReduce_Sum_f32_RING_LL", **args):
    return span(name, start_us, duration_us, "kernel", 7, device=0, **args)


def in_group(name, members, op="allreduce", elements=1000):
    return {
        "Collective name": op,
        "In msg nelems": elements,
        "Out msg nelems": elements,
        "dtype": "Float",
        "Group size": len(members),
        "Process Group Name": name,
        "Process Group Ranks": str(list(members)),
    }


def trace(events, rank=0, world=2, **fields):
    document = {
        "schemaVersion": 1,
        "deviceProperties": [{"id": 0, "name": "NVIDIA H100 80GB HBM3"}],
        "distributedInfo": {"backend": "nccl", "rank": rank, "world_size": world},
        "traceEvents": events,
        "baseTimeNanoseconds": T0 * 10**9,
    }
    return json.dumps(document | fields, indent=1)


TEXT_SAMPLES = {
    "profiler_trace": trace(
        [span("ProfilerStep#1", 0, 900), kernel(100, 50, **in_group("0", range(2)))]
    ),
}
