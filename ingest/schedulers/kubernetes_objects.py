"""What a pod, its owner, a Kueue workload or a node says, read from that object alone."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from flopledger.ingest.parsing.job_labels import usable_labels
from flopledger.ingest.schedulers.outages import Outage

Object = dict[str, Any]

POD_GROUP = "kueue.x-k8s.io/pod-group-name"
JOBSET = "jobset.sigs.k8s.io/jobset-"
# Exact names: `nvidia.com/gpumem` and its like are shares of one device.
GPU_RESOURCES = ("nvidia.com/gpu", "amd.com/gpu")
_WORKLOAD = "kueue.x-k8s.io/workload"
_RAY_CLUSTER = re.compile(r"(.+?)(?:-raycluster)?-[a-z0-9]{5}")
_OUR_KEY = re.compile(r"flopledger[./](\w+)")
_DISRUPTIONS = {
    "PreemptionByScheduler": "PREEMPTED",
    "Preempted": "PREEMPTED",
    "DeletionByTaintManager": "NODE_FAIL",
    "DeletionByPodGC": "NODE_FAIL",
    "NodeFailures": "NODE_FAIL",
}
_VERDICTS = {"Complete": "COMPLETED", "Completed": "COMPLETED", "Succeeded": "COMPLETED"}
_VERDICTS |= {"Failed": "FAILED"}


def epoch_s(text: str) -> int:
    moment = datetime.fromisoformat(text)
    return int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())


def conditions(item: Object, status: str | None = "True") -> dict[str, Object]:
    found = (item.get("status") or {}).get("conditions") or ()
    dated = (one for one in found if one.get("lastTransitionTime"))
    return {one["type"]: one for one in dated if status in (None, str(one["status"]))}


def _container_gpus(container: Object) -> int:
    resources = container.get("resources") or {}
    asked = (resources.get("requests") or {}) | (resources.get("limits") or {})
    counts = (str(asked.get(name, "")).removesuffix(".0") for name in GPU_RESOURCES)
    return sum(int(count) for count in counts if count.isdecimal())


def pod_gpus(spec: Object) -> int:
    """Init containers run one at a time before the rest, except those that stay as sidecars."""
    most = in_sidecars = 0
    for container in spec.get("initContainers") or ():
        most = max(most, in_sidecars + _container_gpus(container))
        in_sidecars += _container_gpus(container) * (container.get("restartPolicy") == "Always")
    return max(most, in_sidecars + sum(map(_container_gpus, spec.get("containers") or ())))


def pod_templates(value: object) -> Iterator[Object]:
    """Each kind nests them in its own way."""
    if isinstance(value, dict):
        if isinstance(spec := value.get("spec"), dict) and "containers" in spec:
            yield value
            return
        value = list(value.values())
    for inner in value if isinstance(value, list) else ():
        yield from pod_templates(inner)


def is_slurm_node(pod: Object) -> bool:
    """A worker of SUNK, Slinky or Soperator. Slurm accounts for the jobs inside it."""
    owners = (pod.get("metadata") or {}).get("ownerReferences") or ()
    names = {container.get("name") for container in pod["spec"].get("containers") or ()}
    return "slurmd" in names or any(owner["kind"] == "NodeSet" for owner in owners)


def is_ours_to_count(pod: Object) -> bool:
    """A pod that Slurm placed has a job there too."""
    metadata = pod.get("metadata") or {}
    return bool(pod_gpus(pod["spec"])) and not (
        is_slurm_node(pod)
        or "slurm" in (pod["spec"].get("schedulerName") or "")
        or "slurm.coreweave.com/job-id" in (metadata.get("annotations") or {})
        or "scheduler.slinky.slurm.net/slurm-jobid" in (metadata.get("labels") or {})
    )


def controller(item: Object) -> Object | None:
    owners = item["metadata"].get("ownerReferences") or []
    return next((owner for owner in owners if owner.get("controller")), None)


def job_id(namespace: str, named: Object) -> str:
    """`named` is an owner reference or an object's metadata. Names are reused, and UIDs are not."""
    return f"{namespace}/{named['name']}-{named['uid'][:8]}"


def job_labels(item: Object) -> dict[str, Any]:
    metadata = item["metadata"]
    pairs = (metadata.get("labels") or {}) | (metadata.get("annotations") or {})
    ours = ((key[1], value) for name, value in pairs.items() if (key := _OUR_KEY.fullmatch(name)))
    return usable_labels(ours)


def scheduled_s(pod: Object) -> int | None:
    """A pod holds its GPUs from when it has a node, even while it is Pending."""
    if not pod["spec"].get("nodeName"):
        return None
    placed = conditions(pod).get("PodScheduled", {})
    return epoch_s(placed.get("lastTransitionTime") or pod["metadata"]["creationTimestamp"])


def _terminations(pod: Object, which: str, *, only_gpus: bool = False) -> list[Object]:
    status = pod.get("status") or {}
    with_gpus = {one["name"] for one in pod["spec"]["containers"] if _container_gpus(one)}
    containers = [
        *(status.get("containerStatuses") or ()),
        *(status.get("initContainerStatuses") or ()),
    ]
    return [
        ended
        for container in containers
        if not only_gpus or container["name"] in with_gpus
        if (ended := (container.get(which) or {}).get("terminated")) and ended.get("finishedAt")
    ]


def restarted_s(pod: Object) -> int | None:
    """When its trainer last died and was started again in the same pod."""
    ended = _terminations(pod, "lastState", only_gpus=True)
    return max((epoch_s(one["finishedAt"]) for one in ended), default=None)


def last_exit(pod: Object, which: str) -> tuple[int | None, str | None]:
    """The exit code of the first GPU container to fail, and the state if memory was why."""
    ended = sorted(_terminations(pod, which, only_gpus=True), key=lambda one: one["finishedAt"])
    first = next((one for one in ended if one.get("exitCode")), {})
    return first.get("exitCode"), "OUT_OF_MEMORY" if first.get("reason") == "OOMKilled" else None


def pod_ending(pod: Object, is_deleted: bool, now_s: int) -> tuple[int, str, str] | None:
    """When, in what state and why it let go of its GPUs."""
    metadata, status = pod["metadata"], pod.get("status") or {}
    ended = _terminations(pod, "state")
    deadline_s = epoch_s(text) if (text := metadata.get("deletionTimestamp")) else None
    has_stopped = status.get("phase") in ("Succeeded", "Failed")
    if has_stopped:
        times = [one["finishedAt"] for one in ended]
        times = times or [one["lastTransitionTime"] for one in conditions(pod, None).values()]
        end_s = epoch_s(max(times or [status.get("startTime") or metadata["creationTimestamp"]]))
    elif is_deleted:
        end_s = min(deadline_s or now_s, now_s)
    else:
        return None
    asked_s = deadline_s and deadline_s - (metadata.get("deletionGracePeriodSeconds") or 0)
    if disruption := conditions(pod).get("DisruptionTarget"):
        reason = disruption.get("reason", "")
        if epoch_s(disruption["lastTransitionTime"]) <= end_s or status.get("phase") != "Succeeded":
            return end_s, _DISRUPTIONS.get(reason, "EVICTED"), reason
    if status.get("reason") == "Evicted":
        return end_s, "EVICTED", "Evicted"
    # A pod that finished is often cleaned up within the same second.
    if status.get("phase") == "Succeeded" and not (asked_s and asked_s < end_s):
        return end_s, "COMPLETED", ""
    if not has_stopped or (asked_s and asked_s < end_s):
        return end_s, "CANCELLED", "Deleted"
    if any(one.get("reason") == "OOMKilled" for one in ended):
        return end_s, "OUT_OF_MEMORY", "OOMKilled"
    reason = status.get("reason", "")
    return end_s, "TIMEOUT" if reason == "DeadlineExceeded" else "FAILED", reason


def owner_ending(owner: Object) -> tuple[int, str, str] | None:
    for name, condition in conditions(owner).items():
        if state := _VERDICTS.get(name):
            reason = condition.get("reason") or name
            state = "TIMEOUT" if reason == "DeadlineExceeded" else state
            # Older operators copied one transition time to every condition.
            times = (condition.get(key) for key in ("lastTransitionTime", "lastUpdateTime"))
            end_s = max(map(epoch_s, filter(None, (*times, owner["status"].get("completionTime")))))
            return end_s, state, reason
    return None


def workload_eviction(workload: Object) -> tuple[int, str, str] | None:
    """Kueue suspends the job, and its pods are then deleted with no word of why."""
    if not (evicted := conditions(workload).get("Evicted")):
        return None
    reason = evicted.get("reason") or "Evicted"
    return epoch_s(evicted["lastTransitionTime"]), _DISRUPTIONS.get(reason, "EVICTED"), reason


def queued_as(item: Object) -> list[str]:
    """What Kueue may have admitted a pod or a JobSet as, where that is not its job's own object.

    A TrainJob's JobSet has its name. A RayJob's RayCluster has its name and five random letters.
    """
    metadata, owner = item["metadata"], controller(item) or {}
    names = {
        "Workload": (metadata.get("annotations") or {}).get(_WORKLOAD),
        "TrainJob": (metadata.get("labels") or {}).get(f"{JOBSET}name"),
    }
    if owner.get("kind") == "TrainJob":
        names["TrainJob"] = owner["name"]
    elif owner.get("kind") == "RayCluster" and (stem := _RAY_CLUSTER.fullmatch(owner["name"])):
        names["RayJob"] = stem[1]
    return [f"{kind}/{metadata['namespace']}/{name}" for kind, name in names.items() if name]


def node_outage(node: Object) -> Outage | None:
    name, ready = node["metadata"]["name"], conditions(node, None).get("Ready")
    if ready and str(ready["status"]) != "True":
        return Outage(name, "DOWN", "NotReady", epoch_s(ready["lastTransitionTime"]))
    spec = node.get("spec") or {}
    if not spec.get("unschedulable"):
        return None
    taints = {taint["key"]: taint.get("timeAdded") for taint in spec.get("taints") or ()}
    since = taints.get("node.kubernetes.io/unschedulable")
    return Outage(name, "DRAIN", "Cordoned", epoch_s(since) if since else None)
