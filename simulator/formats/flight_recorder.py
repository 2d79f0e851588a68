"""The dumps that PyTorch's Flight Recorder writes when the watchdog times out."""

import json
import pickle
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from flopledger.simulator.conditions import NEVER_S
from flopledger.simulator.layout import Role
from flopledger.simulator.recording import Recording
from flopledger.simulator.run import Attempt

# How many kernels a CPU gets ahead of its GPU before something makes it wait.
_RUN_AHEAD = 3
_DESCRIPTIONS = {
    "world": "default_pg",
    "tensor": "TENSOR_MODEL_PARALLEL_GROUP",
    "context": "CONTEXT_PARALLEL_GROUP",
    "data": "DATA_PARALLEL_GROUP_WITH_CP",
    "expert": "EXPERT_MODEL_PARALLEL_GROUP",
    "expert_data": "EXPERT_DATA_PARALLEL_GROUP",
    "pipeline": "PIPELINE_MODEL_PARALLEL_GROUP",
    "embedding": "EMBEDDING_GROUP",
}
_NAMES = {
    "AllReduce": "all_reduce",
    "AllGather": "_all_gather_base",
    "ReduceScatter": "_reduce_scatter_base",
}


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
    path: Path, groups: Mapping[str, Sequence[int]], entries: Sequence[dict[str, Any]]
) -> None:
    """As JSON if the name ends in .json, and as a pickle otherwise."""
    dump = _dump({name: ("", str(list(ranks))) for name, ranks in groups.items()}, entries, {})
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(json.dumps(dump).encode() if path.suffix == ".json" else pickle.dumps(dump, 2))


def dumps(attempt: Attempt, recording: Recording) -> Iterator[tuple[str, bytes]]:
    """The path and content of each rank's dump: its last whole step, and the hung one."""
    job, cluster = attempt.launch.job, attempt.launch.seats.cluster
    errors_s = recording.clock_errors_s(cluster)[attempt.launch.seats.hosts]
    texts: dict[range, str] = {}
    folder = f"flight-recorder-{job.job_id}/restart-{attempt.launch.attempt - 1}"
    for (rank,), own in enqueued(attempt).group_by("rank", maintain_order=True):
        roles = [job.layout.roles[name] for name in dict.fromkeys(["world", *own["role"]])]
        groups = {}
        for role in roles:
            members = role.members(rank)
            texts[members] = texts.get(members) or str(list(members))
            groups[group_name(attempt, role, rank)] = (_DESCRIPTIONS[role.name], texts[members])
        ids = {
            role.name: (n, name) for n, (role, name) in enumerate(zip(roles, groups, strict=True))
        }
        entries = []
        status: dict[str, dict[str, int]] = {}
        for row in own.iter_rows(named=True):
            pg_id, name = ids[row["role"]]
            entry = _entry(row, job.layout.roles[row["role"]], name, errors_s[rank])
            entries.append(entry | {"pg_id": pg_id, "timeout_ms": round(job.timeout_s * 1e3)})
            _count(status.setdefault(str(pg_id), {}), row)
        yield f"{folder}/nccl_trace_rank_{rank}", pickle.dumps(_dump(groups, entries, status), 2)


def enqueued(attempt: Attempt) -> pl.DataFrame:
    """What each rank's CPU had issued when everything stood still, with `finished`."""
    launch, failure = attempt.launch, attempt.failure
    assert failure
    steps = [attempt.hung_step()]
    if len(launch.steps):
        before = launch.operations(launch.steps[-1:], attempt.step_starts_s[-1:])
        shift_s = attempt.step_ends_s[-1] - before.select(pl.max("end_s")).item()
        steps.insert(0, before.with_columns(pl.col("start_s", "end_s") + shift_s))
    never_s = attempt.stopped_s + NEVER_S
    started, finished = pl.col("start_s") < never_s, pl.col("end_s") < never_s
    # A stopped process issues nothing more. One whose GPU is lost runs ahead as the others do.
    frozen = pl.col("rank").is_in([] if failure.xid else failure.planted.ranks.tolist())
    ahead = (~started).cum_sum().over("rank")
    last_s = pl.col("start_s").filter(started).max().over("rank").fill_null(attempt.stopped_s)
    return (
        pl.concat(steps)
        # An all-to-all is one entry, which ends with its last message.
        .group_by("rank", "role", "launch", pl.when(pl.col("role") != "expert").then("order"))
        .agg(
            pl.col("op", "peer", "place", "size_bytes", "start_s").first(),
            pl.col("end_s").max(),
            turn=pl.col("order").min(),
        )
        .sort("rank", "turn")
        .filter(started | (~frozen & (ahead <= _RUN_AHEAD)))
        .with_columns(
            finished=finished,
            start_s=pl.when(started).then("start_s").otherwise(last_s + ahead * 1e-3),
        )
    )


def group_name(attempt: Attempt, role: Role, rank: int) -> str:
    """Every process creates every group, in the same order, and a counter names them."""
    layout = attempt.launch.job.layout
    earlier = list(layout.roles.values())[: list(layout.roles.values()).index(role)]
    first = sum(layout.ranks // one.size for one in dict.fromkeys(earlier))
    return str(first + int(role.group_of(np.array([rank]))[0]))


def _entry(row: dict[str, Any], role: Role, name: str, clock_error_s: float) -> dict[str, Any]:
    count, place, peer = row["size_bytes"] // 2, row["place"], row["peer"]
    is_p2p = role.name == "pipeline"
    if is_p2p:
        op = f"send {place}->{peer}" if row["op"] == "Send" else f"recv {place}<-{peer}"
    else:
        op = _NAMES.get(row["op"], "all_to_all")
    inputs = count * (role.size if op in ("_reduce_scatter_base", "all_to_all") else 1)
    outputs = count * (role.size if op in ("_all_gather_base", "all_to_all") else 1)
    done_ns = round((row["end_s"] + clock_error_s) * 1e9) if row["finished"] else None
    time_s = row["start_s"] + clock_error_s
    return recorder_entry(name, row["launch"], time_s, op=op, finished=row["finished"]) | {
        "process_group": (name, _DESCRIPTIONS[role.name]),
        **({"is_p2p": True, "collective_seq_id": 0, "p2p_seq_id": row["launch"]} if is_p2p else {}),
        "op_id": row["launch"],
        "input_sizes": [[inputs]],
        "input_dtypes": ["BFloat16"],
        "output_sizes": [[outputs]],
        "output_dtypes": ["BFloat16"],
        "time_discovered_started_ns": None,
        "time_discovered_completed_ns": done_ns,
    }


def _count(status: dict[str, int], row: dict[str, Any]) -> None:
    before = row["launch"] - 1 or -1
    status["last_enqueued_collective"] = row["launch"]
    status["last_started_collective"] = -1
    status.setdefault("last_completed_collective", before)
    if row["finished"]:
        status["last_completed_collective"] = row["launch"]


def _dump(
    groups: Mapping[str, tuple[str, str]],
    entries: Sequence[dict[str, Any]],
    status: dict[str, dict[str, int]],
) -> dict[str, Any]:
    return {
        "version": "2.9",
        "pg_config": {
            name: {"name": name, "desc": description, "ranks": ranks}
            for name, (description, ranks) in groups.items()
        },
        "pg_status": status,
        "entries": [entry | {"record_id": n} for n, entry in enumerate(entries)],
    }
