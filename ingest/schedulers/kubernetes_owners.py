"""What a job's own object says that it held, for when its pods are gone."""

from typing import Any

from flopledger.ingest.schedulers import kubernetes_objects as objects
from flopledger.ingest.schedulers.kubernetes_objects import Object

# Those that their pods name as owner, so that pods saved later join the same job.
KINDS = (
    "Job",
    "JobSet",
    "MPIJob",
    "PyTorchJob",
    "TFJob",
    "JAXJob",
    "XGBoostJob",
    "PaddleJob",
    "MXJob",
)
_MAX_DEPTH = 12


def gpus_asked(value: Any, depth: int = 0) -> int:
    """Each pod template's GPUs, times the replicas of every level above it."""
    if depth > _MAX_DEPTH or not isinstance(value, dict | list):
        return 0
    if isinstance(value, list):
        return sum(gpus_asked(inner, depth + 1) for inner in value)
    if "containers" in value:
        return objects.pod_gpus(value)
    pods = next((value[k] for k in ("replicas", "parallelism") if value.get(k) is not None), 1)
    pods = min(int(pods), int(value.get("completions") or pods))
    return pods * gpus_asked(list(value.values()), depth + 1)


def ending(owner: Object) -> tuple[int, str, str] | None:
    """Volcano's Job has a phase in place of such conditions."""
    state = (owner.get("status") or {}).get("state")
    phases = {"Completed": "COMPLETED", "Failed": "FAILED", "Aborted": "CANCELLED"}
    if isinstance(state, dict) and (verdict := phases.get(state.get("phase", ""))):
        return objects.epoch_s(state["lastTransitionTime"]), verdict, state["phase"]
    return objects.owner_ending(owner)


def started_s(owner: Object) -> int | None:
    """A controller sets startTime when it admits the job, though its pods may go on waiting."""
    status = owner.get("status") or {}
    parts = [status, *(status.get("replicatedJobsStatus") or ())]
    is_at_work = any(part.get("ready", part.get("active")) or part.get("running") for part in parts)
    ended = ending(owner)
    has_run = "Running" in objects.conditions(owner, None) or (ended and ended[1] == "COMPLETED")
    if not (is_at_work or has_run or (ended and "replicaStatuses" not in status)):
        return None
    if "startTime" in status or "Suspended" in objects.conditions(owner):
        return objects.epoch_s(status["startTime"]) if status.get("startTime") else None
    # A JobSet has no startTime. Kueue's admission shows as the end of its suspension.
    resumed = objects.conditions(owner, "False").get("Suspended", {}).get("lastTransitionTime")
    conditions = status.get("conditions") or ()
    running = (
        one.get("lastTransitionTime") for one in conditions if one.get("status") == "Running"
    )
    return objects.epoch_s(resumed or next(running, None) or owner["metadata"]["creationTimestamp"])


def suspended_s(owner: Object) -> int | None:
    suspended = objects.conditions(owner).get("Suspended")
    return objects.epoch_s(suspended["lastTransitionTime"]) if suspended else None
