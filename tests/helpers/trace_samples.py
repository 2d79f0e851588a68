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


def init_line(rank, size=4, host=None, comm="0xc0", comm_id="0xab"):
    return (
        f"{host or f'n{rank // 2}'}:{70 + rank}:9 [0] NCCL INFO ncclCommInitRankConfig comm {comm} "
        f"rank {rank} nranks {size} cudaDev 0 nvmlDev {rank % 2} busId 1b000 commId {comm_id} "
        "- Init COMPLETE\n"
    )


def call_line(rank, op="AllReduce", size=4, comm="0xc0"):
    return (
        f"n{rank // 2}:{70 + rank}:9 [0] NCCL INFO {op}: opCount 0 sendbuff 0x1 recvbuff (nil) "
        f"count 256 datatype 9 op 0 root 0 comm {comm} [nranks={size}] stream 0x5\n"
    )


def ras_text(warnings="", errors="", size=4):
    trouble = "MISMATCH" if warnings else "OK"
    return f"""NCCL version 2.26.2 compiled with CUDA 12.8

Communicators... (0.00s)
=============

Group     Comms     Nodes     Ranks     Ranks     Ranks    Status  Errors
    #  in group  per comm  per node  per comm  in group
    0         1         4       1-8  {size:8}  {size:8}   RUNNING  {trouble}

Errors
======

{errors}
Warnings
========

{warnings}
"""


def port_line(counter, value, device="mlx5_0", stamp="", **labels):
    pairs = "".join(f',{name}="{text}"' for name, text in labels.items())
    return f'node_infiniband_{counter}{{device="{device}",port="1"{pairs}}} {value} {stamp}\n'


def average_lines(gpu, bus_gb_per_s):
    labels = (
        f'slurm_job_id="77",node="n1",gpu="GPU{gpu}",comm_name="DP",nranks="2",'
        'collective="AllReduce",message_size="4-5GB"'
    )
    return (
        f"nccl_bus_bandwidth_gbs{{{labels}}} {bus_gb_per_s}\n"
        f"nccl_collective_exec_time_microseconds{{{labels}}} 9498.47\n"
    )


TEXT_SAMPLES = {
    "nccl_inspector_metrics": average_lines(0, 400) + average_lines(1, 410),
    "nccl_log": init_line(0) + call_line(0) * 3,
    "node_exporter": "".join(port_line("symbol_error_total", n, f"mlx5_{n}") for n in range(4)),
    "profiler_trace": trace(
        [span("ProfilerStep#1", 0, 900), kernel(100, 50, **in_group("0", range(2)))]
    ),
}
