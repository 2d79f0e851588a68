"""Which rank of which job this process is, from what its launcher left behind."""

from __future__ import annotations

import os
import socket
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

Environment = Mapping[str, str]

# Rank, world size and rank on the host. The innermost launcher comes first, because the outer
# one's variables are inherited. A batch script has SLURM_NTASKS too, but is one process.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
    ("JOB_COMPLETION_INDEX", "WORLD_SIZE", "LOCAL_RANK"),
)
_RESTART_COUNTS = ("SLURM_RESTART_COUNT", "JOBSET_RESTART_ATTEMPT", "TORCHELASTIC_RESTART_COUNT")
_LABEL_PREFIX = "flopledger."


@dataclass
class Place:
    rank: int
    world_size: int | None
    local_rank: int | None
    host: str
    pid: int
    job: str
    cluster: str
    attempt: str
    rendezvous: str
    gpu_index: int | None = None
    gpu_uuid: str = ""
    gpu_model: str = ""


def find_place(environment: Environment) -> Place:
    rank, world_size, local_rank = _ranks(environment)
    attributes = resource_attributes(environment)
    # A pod's own name is not the one that its GPUs' telemetry carries.
    host = (
        attributes.get("k8s.node.name")
        or attributes.get("host.name")
        or first_set(environment, "K8S_NODE_NAME", "NODE_NAME", "SLURMD_NODENAME")
    )
    place = Place(
        rank=rank,
        world_size=world_size,
        local_rank=local_rank,
        host=host or socket.gethostname(),
        pid=os.getpid(),
        job=attributes.get("flopledger.job") or _job(environment, attributes),
        cluster=attributes.get("flopledger.cluster")
        or environment.get("SLURM_CLUSTER_NAME")
        or attributes.get("k8s.cluster.name", ""),
        attempt=".".join(environment[name] for name in _RESTART_COUNTS if environment.get(name)),
        rendezvous=environment.get("TORCHELASTIC_RUN_ID", ""),
    )
    if environment.get("CUDA_VISIBLE_DEVICES"):
        place.gpu_index = physical_gpu(local_rank or 0, environment)
    return place


def physical_gpu(device: int, environment: Environment) -> int | None:
    if not (listed := environment.get("CUDA_VISIBLE_DEVICES")):
        return device
    # Slurm can show each task only its own GPU.
    visible = listed.split(",")
    return _whole(visible[device % len(visible)])


def resource_attributes(environment: Environment) -> dict[str, str]:
    pairs = (p.partition("=") for p in environment.get("OTEL_RESOURCE_ATTRIBUTES", "").split(","))
    return {name.strip(): unquote(value.strip()) for name, _, value in pairs if value.strip()}


def labels(environment: Environment) -> dict[str, str]:
    """The user, team and so on, as an event table names them."""
    found = {"user": environment.get("SLURM_JOB_USER", "")}
    for name, value in resource_attributes(environment).items():
        if name.startswith(_LABEL_PREFIX):
            found[name.removeprefix(_LABEL_PREFIX)] = value
    return {name: value for name, value in found.items() if value}


def process_age_ns() -> int:
    """Imports and set-up hold GPUs too. 0 where the system does not say."""
    try:
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
        since_boot_ns = time.clock_gettime_ns(time.CLOCK_BOOTTIME)
        return max(since_boot_ns - ticks * 10**9 // os.sysconf("SC_CLK_TCK"), 0)
    except (OSError, AttributeError, IndexError, ValueError):
        return 0


def _ranks(environment: Environment) -> tuple[int, int | None, int | None]:
    rank, world_size, local_rank = 0, None, None
    for names in _LAUNCHERS:
        stated, size, local = (_whole(environment.get(name, "")) for name in names)
        if stated is not None:
            rank, world_size, local_rank = stated, size, local
            break
    # Lightning and torch.multiprocessing start ranks without naming them in the environment.
    distributed = sys.modules.get("torch.distributed")
    if distributed and getattr(distributed, "is_initialized", bool)():
        rank, world_size = distributed.get_rank(), distributed.get_world_size()
    stated_local = _whole(environment.get("LOCAL_RANK", ""))
    return rank, world_size, local_rank if stated_local is None else stated_local


def _job(environment: Environment, attributes: Mapping[str, str]) -> str:
    """As the agent names it."""
    if job := environment.get("FLOPLEDGER_JOB"):
        return job
    if (array := environment.get("SLURM_ARRAY_JOB_ID")) and "SLURM_ARRAY_TASK_ID" in environment:
        return f"{array}_{environment['SLURM_ARRAY_TASK_ID']}"
    if job := first_set(environment, "SLURM_JOB_ID", "SLURM_JOBID"):
        return job
    namespace, name, uid = (
        attributes.get(f"k8s.{key}") for key in ("namespace.name", "job.name", "job.uid")
    )
    return f"{namespace}/{name}-{uid[:8]}" if namespace and name and uid else ""


def first_set(environment: Environment, *names: str) -> str:
    """The value of the first of these variables that has one."""
    return next((environment[name] for name in names if environment.get(name)), "")


def _whole(text: str) -> int | None:
    text = text.strip()
    return int(text) if text.isdecimal() and len(text) < 8 else None
