"""Where a pod ran and where a node stands, as events named `place`."""

import re

from flopledger.core.place_facts import Named
from flopledger.ingest.schedulers import kubernetes_objects as objects
from flopledger.ingest.schedulers.kubernetes_objects import Object
from flopledger.ingest.schedulers.outages import Event

# Kubernetes has no standard label below the zone, so these are the endings of the vendors' own.
_LEVELS = {
    "rack": re.compile(r"(.*[./_-])?rack([._-]?(id|name))?|.*/gce-topology-subblock"),
    "switch": re.compile(r"(.*[./_-])?(leaf|switch)([._-]?(id|name))?|.*/network-node-layer-3"),
    "nvlink_domain": re.compile(
        r".*/gpu\.clique|(.*[./_-])?nvl(ink)?[._-]?domain([._-]?id)?|.*/ultraserver-id"
        r"|network\.topology\.nvidia\.com/accelerator"
    ),
}
_HOSTNAME_CHARS = 63


def _place(kind: Named, name: str, **more: object) -> Event:
    return {"event": "place", "kind": kind.value, "name": name, **more}


def stay(namespace: str, name: str, node: str, start_s: int, **more: object) -> Event:
    return _place(Named.POD, name, host=node, time=start_s, pod=f"{namespace}/{name}", **more)


def of_pod(pod: Object) -> list[Event]:
    """Exporters know a pod by its name, and its own processes by its host name."""
    metadata, spec, start_s = pod["metadata"], pod["spec"], objects.scheduled_s(pod)
    gpus, is_worker = objects.pod_gpus(spec), objects.is_slurm_node(pod)
    if not start_s or not (gpus or is_worker or spec.get("resourceClaims")):
        return []
    own = stay(
        metadata["namespace"], metadata["name"], spec["nodeName"], start_s, gpus=gpus or None
    )
    hostname = spec.get("hostname") or metadata["name"][:_HOSTNAME_CHARS].rstrip("-.")
    return [
        own,
        *([own | {"name": hostname}] if hostname != metadata["name"] else []),
        _place(Named.KUBERNETES_NODE, spec["nodeName"], time=0),
        *([_place(Named.SLURM_NODE, hostname, time=0)] if is_worker else []),
    ]


def of_node(node: Object) -> Event:
    labels = {str(k): str(v) for k, v in (node["metadata"].get("labels") or {}).items()}
    capacity = (node.get("status") or {}).get("capacity") or {}
    offered = sum(int(capacity.get(name, 0)) for name in objects.GPU_RESOURCES)
    # Time slicing multiplies the capacity and MIG hides it, but the label counts the boards.
    counted = labels.get("nvidia.com/gpu.count", "")
    gpus = int(counted) if counted.isdecimal() and int(counted) else offered if capacity else None
    levels = {
        level: labels[name]
        for level, pattern in _LEVELS.items()
        for name in sorted(labels)
        if pattern.fullmatch(name.lower())
    }
    model = labels.get("nvidia.com/gpu.product") or labels.get("cloud.google.com/gke-accelerator")
    model = model or labels.get("amd.com/gpu.product-name")
    return _place(
        Named.KUBERNETES_NODE, node["metadata"]["name"], gpus=gpus, gpu_model=model, **levels
    )
