"""A small file in each format, made here."""

import json
import pickle

import scheduler_samples
import yaml

from flopledger.simulator.formats.flight_recorder import recorder_entry
from flopledger.simulator.formats.megatron_log import MegatronLog

import health_samples
import pipeline_samples
import sdk_records
import trace_samples
import trainer_samples
from support import T0, worked_example


def exporter_line(name, value, gpu=0, **labels):
    labels = {"gpu": gpu, "UUID": f"GPU-aa{gpu}", "modelName": "NVIDIA H200"} | labels
    pairs = ",".join(f'{key}="{text}"' for key, text in labels.items())
    return f"DCGM_FI_{name}{{{pairs}}} {value}\n"


def prometheus_reply(points, name="DCGM_FI_DEV_POWER_USAGE", **labels):
    metric = {"__name__": name, **labels} if name else labels
    series = {"metric": metric, "values": [[at, str(value)] for at, value in points]}
    return {"status": "success", "data": {"resultType": "matrix", "result": [series]}}


def inspector_line(rank, seq, duration_us=900, **changes):
    record = {
        "header": {"id": "0xab", "rank": rank, "n_ranks": 2, "nnodes": 1},
        "metadata": {"dump_timestamp_us": (T0 + seq) * 10**6, "hostname": "n1", "pid": 70 + rank},
        "coll_perf": {
            "coll": "AllReduce",
            "coll_sn": seq,
            "coll_msg_size_bytes": 2**20,
            "coll_exec_time_us": duration_us,
        },
    }
    return json.dumps({k: v for k, v in (record | changes).items() if v}) + "\n"


def mllog_line(key, at_s, value=None, **metadata):
    record = {"time_ms": round((T0 + at_s) * 1e3), "key": key, "value": value, "metadata": metadata}
    return f":::MLLOG {json.dumps(record)}\n"


def mllog(status="success", from_s=0):
    lines = [
        mllog_line("init_start", from_s),
        mllog_line("submission_benchmark", from_s + 1, "llama31_8b"),
        mllog_line("global_batch_size", from_s + 1, 32),
        mllog_line("max_sequence_length", from_s + 1, 8192),
        mllog_line("run_start", from_s + 50),
    ]
    for n in range(1, 11):
        stats = {"train_step_time": 2.0, "reduced_train_loss": 5.0}
        lines.append(mllog_line("tracked_stats", from_s + 50 + 2 * n, stats, samples_count=32 * n))
    lines.append(mllog_line("eval_start", from_s + 70, samples_count=320))
    lines.append(mllog_line("eval_stop", from_s + 75, samples_count=320))
    return "".join([*lines, mllog_line("run_stop", from_s + 75, status=status)])


def megatron(first=1, last=10, from_s=0, log=None, planned=1000, **arguments):
    """A launch that takes 60 s to start, then steps of 10 s."""
    log = log or MegatronLog(batch=64, last_step=planned)
    log.launch(T0 + from_s, 8, **arguments)
    if first > 1:
        log.load(first - 1, T0 + from_s + 50, 20)
    log.mark("before the start of training step", T0 + from_s + 60)
    for n in range(first, last + 1):
        log.step(n, T0 + from_s + 60 + 10 * (n - first + 1), 10)
    return log


def _dump():
    config = {"0": {"name": "0", "desc": "default_pg", "ranks": "[0, 1]"}}
    entries = [recorder_entry("0", n, T0 + n, finished=n < 3) for n in range(4)]
    return {"version": "2.9", "pg_config": config, "pg_status": {}, "entries": entries}


def ras_snapshot(missing=()):
    def rank(n, **more):
        return {"rank": n, "host": "10.0.0.1", "pid": 70 + n, "nvml_dev": n, **more}

    counts = {"AllReduce": 7, "AllGather": 2}
    ranks = [rank(0, status={"init_state": 0, "async_error": 0}, collective_counts=counts)]
    absent = [rank(n, status={"unresponsive": True, "considered_dead": False}) for n in missing]
    comm = {"hash": "0xab", "size": 1 + len(absent), "ranks": ranks, "missing_ranks": absent}
    snapshot = {"nccl_version": "2.28.9", "timestamp": "2026-05-01 10:00:00"}
    return json.dumps(snapshot | {"communicators": [comm]}, indent=2)


CONFIG = {
    "model_type": "llama",
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 128,
    "vocab_size": 1000,
}

TEXT_SAMPLES = {
    **trace_samples.TEXT_SAMPLES,
    **trainer_samples.TEXT_SAMPLES,
    "contract_table": "provider,cluster,gpu_model,start,gpus,price\n"
    + "".join(f"east,c{n},H100,2026-05-0{n + 1},64,2.{n}5\n" for n in range(4)),
    "dcgm_exporter": "# TYPE DCGM_FI_DEV_GPU_UTIL gauge\n"
    + "".join(exporter_line("DEV_GPU_UTIL", 40 + gpu, gpu, Hostname="n1") for gpu in range(4)),
    "amd_exporter": "".join(
        f'gpu_gfx_activity{{gpu_id="{n}",hostname="n1",serial_number="S{n}"}} 9{n}\n'
        for n in range(4)
    ),
    "dcgmi_dmon": f"{T0} #Entity   TENSO     POWER\n{T0} ID                  W\n"
    + "".join(f"{T0 + n} GPU 0     0.500     60{n}.250\n" for n in range(5)),
    "grafana_csv": '"Time","DCGM_FI_DEV_POWER_USAGE{Hostname=""n1"", gpu=""0""}"\n'
    + "".join(f"2026-05-01 10:00:0{n},60{n}.5\n" for n in range(5)),
    "prometheus_api": json.dumps(
        prometheus_reply([(T0 + n, 600 + n) for n in range(5)], gpu="0", Hostname="n1")
    ),
    "bytedance_meta": pipeline_samples.META,
    "dcgm_table": "timestamp,host,gpu,tensor_active,power_w\n"
    + "".join(f"{T0 + n},n1,0,0.5,{600 + n}\n" for n in range(5)),
    "event_table": "job,time,event,step,duration_s,gpus\n"
    + "".join(f"a,{T0 + 10 * n},step,{n},10,8\n" for n in range(1, 6)),
    "flight_recorder": json.dumps(_dump()),
    "job_stderr": "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-05-01T10:00:00 ***\n",
    "kernel_log": "".join(
        f"2026-05-01T10:00:0{n}+00:00 n1 kernel: NVRM: Xid (PCI:0000:9b:00): 13, pid=7, Fault {n}\n"
        for n in range(3)
    ),
    "megatron": "\n".join(megatron().lines) + "\n",
    "mllog": mllog(),
    "mlperf_scaling": '{"scaling_factor": 1.25}',
    "mlperf_system": '{"number_of_nodes": "2", "accelerators_per_node": 4, '
    '"accelerator_model_name": "NVIDIA H100-SXM5-80GB"}',
    "model_config": json.dumps(CONFIG, indent=1),
    "nccl_inspector": "".join(inspector_line(0, seq) for seq in range(5)),
    "dcgm_diag": health_samples.diag_4(),
    "nccl_tests": health_samples.nccl_run(["n1", "n2"]),
    "nccl_ras": ras_snapshot(),
    "nvidia_smi": "timestamp, index, uuid, utilization.gpu [%], power.draw [W]\n"
    + "".join(f"2026/05/01 10:00:0{n}.000, 0, GPU-aa0, 9{n} %, 401.5 W\n" for n in range(5)),
    **scheduler_samples.SAMPLES,
    "sdk": sdk_records.Launch().steps(range(1, 4)).phase("checkpoint", 3, 2).end().text(),
    "sacct": "JobID|State|Start|End|AllocTRES\n"
    + "".join(
        f"10{n}|COMPLETED|2026-05-01T10:00:00|2026-05-01T12:00:00|gres/gpu=4\n" for n in range(4)
    ),
}
SAMPLES = [
    *((name, text.encode()) for name, text in TEXT_SAMPLES.items()),
    ("flight_recorder", pickle.dumps(_dump(), 2)),
    ("bytedance_trace", pipeline_samples.sample()),
    ("tensorboard", trainer_samples.megatron_events(last=5)),
]


_RAS_WARNING = """#0-0 (ab12) MISMATCH
  Communicator ranks have different AllReduce operation counts
  3 ranks have launched up to operation 9
  Rank 2 has launched up to operation 8 -- GPU 2 managed by process 72 on node n1
"""
_PLACED = {"hosts": "n[1-2]", "gpu_indices": "n[1-2]:0-3", "model": "llama3-8b", "seq_len": 8192}
_QUEUED_JOB = {
    "job_id": 7,
    "job_state": ["RUNNING"],
    "nodes": "n[1-2]",
    "node_count": 2,
    "submit_time": T0,
    "start_time": {"set": True, "number": T0 + 9},
    "gres_detail": ["gpu:h100:2(IDX:0-1)"] * 2,
    "tres_alloc_str": "cpu=8,gres/gpu=4",
}
_DRAINED_NODE = {"name": "n1", "state": ["DRAIN"], "reason": "xid 79", "reason_changed_at": T0}
_OTHER_LAYOUTS = (
    ("contract_table", "provider;from;to;price;sla;gpus\neast;1.5.2026;30.4.2027;2,50 €;99%;64\n"),
    ("dcgm_diag", health_samples.diag_4({1: (5, 2, "It fell off the bus")}, hostname="n1")),
    ("dcgm_table", f"time,gpu,metric,value\n{T0},0,DCGM_FI_DEV_GPU_UTIL,40\n"),
    ("event_table", "".join(f"{json.dumps(one | _PLACED)}\n" for one in worked_example()[::4])),
    ("kernel_log", "May  1 10:00:00 n1 kernel: [ 81.250000] NVRM: Xid (PCI:0000:9b:00): 79, x\n"),
    ("kubernetes", yaml.safe_dump(json.loads(TEXT_SAMPLES["kubernetes"]))),
    ("nccl_ras", trace_samples.ras_text(_RAS_WARNING)),
    ("nvidia_smi", "".join(f"2026/05/01 10:00:0{n}.000, GPU-aa0, 40{n}.5 W\n" for n in range(3))),
    ("scontrol", "SwitchName=s1 Nodes=n[1-4]\nNodeName=n[1-4] Gres=gpu:8 Features=rack=r1\n"),
    ("sinfo", "Fri May  1 10:00:00 2026\nNODELIST|STATE|GRES\nn[1-4]|drain|gpu:h100:8\n"),
    ("slurm_json", json.dumps({"jobs": [_QUEUED_JOB], "nodes": [_DRAINED_NODE]}, indent=1)),
)
OTHER_LAYOUTS = [(name, text.encode()) for name, text in _OTHER_LAYOUTS]
"""Those that take another way through their reader than its sample does."""
