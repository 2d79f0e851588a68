"""Kubernetes' GPU pods, their owners and its nodes as events.

Each pod is reported on its own, with the times that it carries, and the analysis makes attempts
of them. So a watch that is replayed says the same things again, and adds nothing.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from flopledger.ingest.schedulers import kubernetes_objects as objects
from flopledger.ingest.schedulers import kubernetes_places
from flopledger.ingest.schedulers.kubernetes_objects import Object
from flopledger.ingest.schedulers.outages import Event, outage_events

Entry = dict[str, Any]
JobFinder = Callable[[str, str], Object | None]
"""A namespace and a name, to that batch Job."""

MALFORMED = (KeyError, TypeError, ValueError, AttributeError, OverflowError)
_RECURRING = {"restart": "start", "eviction": "end"}
_ABOVE_JOBS = ("JobSet", "MPIJob")
# A live node reports the true end within this of the deadline.
_LATE_S = 30
# Kueue admits these, and their pods belong to an object that they make.
_MAKERS = ("TrainJob", "RayJob", "AppWrapper")


def turn_of(kind: str) -> int:
    """Nodes come first, since they name the pods' GPU model. A workload must find its pods."""
    return {"Node": 0, "Workload": 2}.get(kind, 1)


class Changes(NamedTuple):
    updates: list[tuple[Object, bool]]
    """Each object, and whether it was deleted."""
    version: str
    is_everything: bool
    """It is a list, so whatever it lacks is gone."""


class Tracker:
    """Applies changes to `tracked`, which has an entry for each object of interest."""

    def __init__(
        self, tracked: dict[str, Entry], find_job: JobFinder, cluster: str, now_s: int
    ) -> None:
        self.events: list[Event] = []
        self.places: list[Event] = []
        """Events named `place`, for the map of who is where."""
        self.faults: list[str] = []
        self._tracked, self._find_job = tracked, find_job
        self._cluster, self._now_s = cluster, now_s
        self._jobs: dict[str, Object | None] = {}
        self._gone: list[Entry] = []

    def apply(self, kind: str, changes: Changes, last_heard_s: int) -> None:
        listed = set()
        for item, is_deleted in changes.updates:
            metadata = item["metadata"]
            listed.add(key := f"{kind}/{metadata['name' if kind == 'Node' else 'uid']}")
            try:
                self.update(kind, key, item, is_deleted)
            except MALFORMED as error:
                # One odd custom resource must not stop the whole cluster's events.
                self.faults.append(f"cannot read {kind} {metadata['name']}: {error!r}")
            if is_deleted:
                self.forget(key, self._now_s)
        for key in [key for key in self._tracked if key.startswith(f"{kind}/")]:
            if changes.is_everything and key not in listed:
                self.forget(key, last_heard_s)
            elif (due := self._tracked[key].get("due")) and due[0] + _LATE_S < self._now_s:
                self._end(self._tracked[key], "end", due)

    def update(self, kind: str, key: str, item: Object, is_deleted: bool) -> None:
        if kind == "Pod":
            self._pod(key, item, is_deleted)
        elif kind == "Node":
            self._node(key, item)
        elif any(map(objects.is_ours_to_count, objects.pod_templates(item.get("spec")))):
            if kind == "Workload":
                self._workload(key, item)
            else:
                self._owner(key, item, is_deleted)

    def forget(self, key: str, last_seen_s: int, *, is_final: bool = False) -> None:
        """`is_final` when nothing later can be heard, so that a pod's deadline is its end."""
        entry = self._tracked.pop(key, {})
        self._gone.append(entry)
        if due := entry.get("due"):
            last_seen_s = due[0] if is_final else min(due[0], self._now_s)
        if "submit" in entry.get("sent", ()):
            if due:
                self._end(entry, "end", (last_seen_s, due[1], due[2]))
            self._send(entry, "end", last_seen_s)
        self._stay(entry, entry.get("stay", []), last_seen_s)
        if entry.get("down"):
            self.events += outage_events(entry["down"], None, last_seen_s, self._cluster)[1]

    def _entry(self, key: str, job: str, item: Object) -> Entry:
        metadata = item["metadata"]
        common = {"job": job, "cluster": self._cluster, "allocation": metadata["uid"]}
        entry = self._tracked.setdefault(key, {})
        entry.setdefault("sent", {})
        entry["common"] = common | entry.get("common", {}) | objects.job_labels(item)
        if names := objects.queued_as(item):
            entry["queued_as"] = names
        return entry

    def _send(self, entry: Entry, slot: str, time_s: int, **more: Any) -> None:
        """A slot is sent once, except that restarts and evictions recur."""
        sent = entry["sent"]
        if slot not in sent or (slot in _RECURRING and sent[slot] != time_s):
            sent[slot] = time_s
            event = {"event": _RECURRING.get(slot, slot), "time": time_s}
            self.events.append(more | entry["common"] | event)

    def _end(
        self, entry: Entry, slot: str, ending: tuple[int, str, str] | None, **more: Any
    ) -> None:
        if ending:
            self._send(entry, slot, ending[0], state=ending[1], reason=ending[2], **more)

    def _stay(self, entry: Entry, rows: list[Event], end_s: int | None) -> None:
        """A pod's stay on its node is sent when it begins, and again when it ends."""
        if rows and not entry.get("has_left") and (end_s or "stay" not in entry):
            entry |= {"stay": rows, "has_left": bool(end_s)}
            ended = (row | {"end": end_s} if row["kind"] == "pod" else row for row in rows)
            self.places += [row | {"cluster": self._cluster} for row in ended]

    def _pod(self, key: str, pod: Object, is_deleted: bool) -> None:
        metadata, spec, start_s = pod["metadata"], pod["spec"], objects.scheduled_s(pod)
        if objects.is_slurm_node(pod) and start_s:
            names = [metadata["name"], *filter(None, [spec.get("hostname")])]
            worker = {"names": names, "machine": spec["nodeName"], "since_s": start_s}
            self._tracked.setdefault(key, {})["worker"] = worker
        ending = objects.pod_ending(pod, is_deleted, self._now_s)
        if rows := kubernetes_places.of_pod(pod):
            self._stay(self._tracked.setdefault(key, {}), rows, ending[0] if ending else None)
        if not objects.is_ours_to_count(pod):
            return
        job = self._tracked.get(key, {}).get("common", {}).get("job") or self._job_of(pod)
        entry = self._entry(key, job, pod)
        created_s = objects.epoch_s(metadata["creationTimestamp"])
        self._send(entry, "submit", created_s, team=metadata["namespace"])
        if start_s:
            held = {"hosts": spec["nodeName"], "gpus": objects.pod_gpus(spec)}
            held["gpu_model"] = self._tracked.get(f"Node/{spec['nodeName']}", {}).get("gpu_model")
            self._send(entry, "start", start_s, **held)
            if restart_s := objects.restarted_s(pod):
                exit_code, state = objects.last_exit(pod, "lastState")
                died = {"exit_code": exit_code, "state": state}
                self._send(entry, "restart", restart_s, reason="restart", **held, **died)
        self._end(entry, "end", ending, exit_code=objects.last_exit(pod, "state")[0])
        if deadline := metadata.get("deletionTimestamp"):
            # On a dead node a pod stays Terminating for good, and no change will come.
            entry["due"] = objects.pod_ending(pod, True, objects.epoch_s(deadline))

    def _job_of(self, pod: Object) -> str:
        metadata = pod["metadata"]
        namespace, labels = metadata["namespace"], metadata.get("labels") or {}
        jobset = {key: labels.get(objects.JOBSET + key) for key in ("name", "uid")}
        if all(jobset.values()):
            return objects.job_id(namespace, jobset)
        if objects.POD_GROUP in labels:
            return f"{namespace}/{labels[objects.POD_GROUP]}"
        owner = objects.controller(pod) or metadata
        if owner.get("kind") == "Job" and owner["apiVersion"] == "batch/v1":
            if owner["uid"] not in self._jobs:
                self._jobs[owner["uid"]] = self._find_job(namespace, owner["name"])
            job = self._jobs[owner["uid"]]
            if job and job["metadata"]["uid"] == owner["uid"]:
                owner = above(job) or owner
        return objects.job_id(namespace, owner)

    def _owner(self, key: str, owner: Object, is_deleted: bool) -> None:
        if above(owner):
            return
        metadata = owner["metadata"]
        entry = self._entry(key, objects.job_id(metadata["namespace"], metadata), owner)
        created_s = objects.epoch_s(metadata["creationTimestamp"])
        self._send(entry, "submit", created_s, team=metadata["namespace"])
        self._end(entry, "end", objects.owner_ending(owner))
        if is_deleted:
            self._end(entry, "end", (self._now_s, "CANCELLED", ""))

    def _workload(self, key: str, workload: Object) -> None:
        metadata = workload["metadata"]
        if not (eviction := objects.workload_eviction(workload)):
            return
        namespace, owner = metadata["namespace"], objects.controller(workload)
        if not owner or owner["kind"] not in _MAKERS:
            job = objects.job_id(namespace, owner) if owner else f"{namespace}/{metadata['name']}"
            self._end(self._entry(key, job, workload), "eviction", eviction)
            return
        names = {f"Workload/{namespace}/{metadata['name']}"}
        names.add(f"{owner['kind']}/{namespace}/{owner['name']}")
        made = {
            entry["common"]["job"]
            for entry in (*self._tracked.values(), *self._gone)
            if not names.isdisjoint(entry.get("queued_as", ()))
            and entry["sent"].get("submit", 0) <= eviction[0]
        }
        for job in sorted(made):
            common = {"job": job, "cluster": self._cluster, "allocation": metadata["uid"]}
            self._end({"sent": {}, "common": common}, "eviction", eviction)

    def _node(self, key: str, node: Object) -> None:
        entry = self._tracked.setdefault(key, {})
        known = kubernetes_places.of_node(node)
        entry["gpu_model"] = known["gpu_model"]
        if known != entry.get("known"):
            # What a node is first seen to be, it has been since it was made.
            made = node["metadata"].get("creationTimestamp") if "known" not in entry else None
            since_s = objects.epoch_s(made) if made else self._now_s
            self.places.append(known | {"time": since_s, "cluster": self._cluster})
            entry["known"] = known
        outage = objects.node_outage(node)
        entry["down"], events = outage_events(entry.get("down"), outage, self._now_s, self._cluster)
        self.events += events


def above(job: Object) -> Object | None:
    owner = objects.controller(job)
    return owner if owner and owner["kind"] in _ABOVE_JOBS else None
