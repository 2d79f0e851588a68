"""Write ranks' operations as NCCL's Inspector and PyTorch's Flight Recorder do."""

import json
import pickle
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from flopledger.simulator.ranks import GPUS_PER_HOST, Operation


def host_of(rank: int) -> str:
    return f"gpu-{rank // GPUS_PER_HOST + 1:02}"


def write_inspector(
    folder: Path,
    operations: Iterable[Operation],
    *,
    first_pid: int = 4000,
    lost_share: float = 0.0,
    clock_skew_s: float = 0.0,
    hosts: Callable[[int], str] = host_of,
    seed: int = 0,
) -> None:
    chance = random.Random(seed)
    offsets_s: dict[str, float] = defaultdict(lambda: chance.gauss(0, clock_skew_s))
    lines: dict[str, list[str]] = defaultdict(list)
    for op in operations:
        if chance.random() < lost_share:
            continue
        host, pid = hosts(op.rank), first_pid + op.rank
        kind = "p2p" if op.op in ("Send", "Recv") else "coll"
        record = {
            "header": {
                "id": op.comm,
                "rank": op.members.index(op.rank),
                "n_ranks": len(op.members),
                "nnodes": len({hosts(rank) for rank in op.members}),
            },
            "metadata": {
                "inspector_output_format_version": "v4.0",
                "dump_timestamp_us": round((op.end_s + offsets_s[host]) * 1e6),
                "hostname": host,
                "pid": pid,
            },
            f"{kind}_perf": {
                kind: op.op,
                f"{kind}_sn": op.seq,
                f"{kind}_msg_size_bytes": op.size_bytes,
                f"{kind}_exec_time_us": round((op.end_s - op.start_s) * 1e6),
                f"{kind}_timing_source": "kernel_gpu",
            },
        }
        lines[f"{host}-pid{pid}.log"].append(json.dumps(record, separators=(",", ":")) + "\n")
    folder.mkdir(parents=True, exist_ok=True)
    for name, own in lines.items():
        (folder / name).write_text("".join(own))


def recorder_entry(
    group: str, seq: int, time_s: float, *, op: str = "all_reduce", finished: bool = False
) -> dict[str, Any]:
    return {
        "process_group": (group, "default_pg" if group == "0" else "undefined"),
        "collective_seq_id": seq,
        "p2p_seq_id": 0,
        "is_p2p": False,
        "profiling_name": f"nccl:{op}",
        "time_created_ns": round(time_s * 1e9),
        "state": "completed" if finished else "scheduled",
        "retired": finished,
        "timeout_ms": 600_000,
    }


def write_dump(
    path: Path, groups: dict[str, Sequence[int]], entries: Sequence[dict[str, Any]]
) -> None:
    """As JSON if the name ends in .json, and as a pickle otherwise."""
    dump = {
        "version": "2.9",
        "pg_config": {
            name: {"name": name, "desc": "", "ranks": str(list(ranks))}
            for name, ranks in groups.items()
        },
        "pg_status": {},
        "entries": [entry | {"record_id": n} for n, entry in enumerate(entries)],
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(json.dumps(dump).encode() if path.suffix == ".json" else pickle.dumps(dump, 2))
