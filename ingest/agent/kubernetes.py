"""Kubernetes' GPU pods, their owners and its nodes as events.

Each pod is reported on its own, with the times that it carries, and the analysis makes attempts
of them. So a watch that is replayed says the same things again, and adds nothing.
"""

import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from flopledger.ingest.agent import kubernetes_objects as objects
from flopledger.ingest.agent.encoding import Event, event_requests
from flopledger.ingest.agent.kubernetes_api import KINDS, Api, Changes, Object, RefusedError
from flopledger.ingest.agent.outages import outage_events
from flopledger.ingest.agent.state import State

_log = logging.getLogger(__name__)
Entry = dict[str, Any]

_RECURRING = {"restart": "start", "eviction": "end"}
_ABOVE_JOBS = ("JobSet", "MPIJob")
# A live node reports the true end within this of the deadline.
_LATE_S = 30
_JOBSET = "jobset.sigs.k8s.io/jobset-"


class Kubernetes:
    name = "kubernetes"

    def __init__(self, state: State, api: Api, cluster: str) -> None:
        self._state, self._api, self._cluster = state, api, cluster
        self._forbidden: set[str] = set()
        self._workers = _workers(state.load(self.name))
        self._has_tried = threading.Event()

    def machine_under(self, slurm_node: str, time_s: int) -> str:
        """The node that ran that Slurm worker at that time, or else the name as it was given."""
        self._has_tried.wait()
        machine, since_s = self._workers.get(slurm_node, (slurm_node, 0))
        return machine if since_s <= time_s else slurm_node

    def poll(self) -> bool:
        try:
            self._catch_up()
        finally:
            self._has_tried.set()
        return False

    def _catch_up(self) -> None:
        place = self._state.load(self.name)
        marks = place.pop("marks", {})
        # Whatever happened by this time is in the answers.
        now_s = int(time.time())
        with ThreadPoolExecutor(len(KINDS)) as pool:
            answers = list(pool.map(lambda kind: self._ask(kind, marks.get(kind)), KINDS))
        tracker = Tracker(place, self._api, self._cluster, int(time.time()))
        found = {kind: one for kind, one in zip(KINDS, answers, strict=True) if one is not None}
        # Nodes first, since they name the pods' GPU model.
        for kind in sorted(found, key=lambda kind: kind != "Node"):
            tracker.apply(kind, found[kind], marks.get(kind, {}).get("time_s", now_s))
            marks[kind] = {"version": found[kind].version, "time_s": now_s}
        self._state.save(self.name, place | {"marks": marks}, event_requests(tracker.events))
        self._workers = _workers(place)

    def _ask(self, kind: str, mark: Entry | None) -> Changes | None:
        try:
            return self._api.changes(kind, mark["version"] if mark else None)
        except RefusedError as error:
            if error.status != 403 or kind in ("Pod", "Job"):
                raise
            if kind not in self._forbidden:
                self._forbidden.add(kind)
                _log.warning("kubernetes: going on without %ss, which it may not list", kind)
            return None


def _workers(place: dict[str, Entry]) -> dict[str, tuple[str, int]]:
    workers = (entry["worker"] for entry in place.values() if "worker" in entry)
    in_order = sorted(workers, key=lambda worker: worker["since_s"])
    return {name: (w["machine"], w["since_s"]) for w in in_order for name in w["names"]}


class Tracker:
    """Applies changes to `place`, which has an entry for each object of interest."""

    def __init__(self, place: dict[str, Entry], api: Api, cluster: str, now_s: int) -> None:
        self.events: list[Event] = []
        self._place, self._api, self._cluster, self._now_s = place, api, cluster, now_s
        self._jobs: dict[str, Object | None] = {}

    def apply(self, kind: str, changes: Changes, last_heard_s: int) -> None:
        listed = set()
        for item, is_deleted in changes.updates:
            metadata = item["metadata"]
            listed.add(key := f"{kind}/{metadata['name' if kind == 'Node' else 'uid']}")
            try:
                self._update(kind, key, item, is_deleted)
            except (KeyError, TypeError, ValueError, AttributeError) as error:
                # One odd custom resource must not stop the whole cluster's events.
                _log.warning("kubernetes: cannot read %s %s: %r", kind, metadata["name"], error)
            if is_deleted:
                self._forget(key, self._now_s)
        for key in [key for key in self._place if key.startswith(f"{kind}/")]:
            if changes.is_everything and key not in listed:
                self._forget(key, last_heard_s)
            elif (due := self._place[key].get("due")) and due[0] + _LATE_S < self._now_s:
                self._end(self._place[key], "end", due)

    def _update(self, kind: str, key: str, item: Object, is_deleted: bool) -> None:
        if kind == "Pod":
            self._pod(key, item, is_deleted)
        elif kind == "Node":
            self._node(key, item)
        elif any(map(objects.is_ours_to_count, objects.pod_templates(item.get("spec")))):
            if kind == "Workload":
                self._workload(key, item)
            else:
                self._owner(key, item, is_deleted)

    def _forget(self, key: str, last_seen_s: int) -> None:
        entry = self._place.pop(key, {})
        if "submit" in entry.get("sent", ()):
            if due := entry.get("due"):
                self._end(entry, "end", (min(due[0], self._now_s), due[1], due[2]))
            self._send(entry, "end", last_seen_s)
        if entry.get("down"):
            self.events += outage_events(entry["down"], None, last_seen_s, self._cluster)[1]

    def _entry(self, key: str, job: str, item: Object) -> Entry:
        metadata = item["metadata"]
        common = {"job": job, "cluster": self._cluster, "allocation": metadata["uid"]}
        entry = self._place.setdefault(key, {"common": common, "sent": {}})
        entry["common"] |= objects.job_labels(item)
        return entry

    def _send(self, entry: Entry, slot: str, time_s: int, **more: Any) -> None:
        """A slot is sent once, except that restarts and evictions recur."""
        sent = entry["sent"]
        if slot not in sent or (slot in _RECURRING and sent[slot] != time_s):
            sent[slot] = time_s
            event = {"event": _RECURRING.get(slot, slot), "time": time_s}
            self.events.append(more | entry["common"] | event)

    def _end(self, entry: Entry, slot: str, ending: tuple[int, str, str] | None) -> None:
        if ending:
            self._send(entry, slot, ending[0], state=ending[1], reason=ending[2])

    def _pod(self, key: str, pod: Object, is_deleted: bool) -> None:
        metadata, spec, start_s = pod["metadata"], pod["spec"], objects.scheduled_s(pod)
        if objects.is_slurm_node(pod) and start_s:
            names = [metadata["name"], *filter(None, [spec.get("hostname")])]
            worker = {"names": names, "machine": spec["nodeName"], "since_s": start_s}
            self._place[key] = {"worker": worker}
        if not objects.is_ours_to_count(pod):
            return
        job = self._place[key]["common"]["job"] if key in self._place else self._job_of(pod)
        entry = self._entry(key, job, pod)
        created_s = objects.epoch_s(metadata["creationTimestamp"])
        self._send(entry, "submit", created_s, team=metadata["namespace"])
        if start_s:
            held = {"hosts": spec["nodeName"], "gpus": objects.pod_gpus(spec)}
            held["gpu_model"] = self._place.get(f"Node/{spec['nodeName']}", {}).get("gpu_model")
            self._send(entry, "start", start_s, **held)
            if restart_s := objects.restarted_s(pod):
                self._send(entry, "restart", restart_s, reason="restart", **held)
        self._end(entry, "end", objects.pod_ending(pod, is_deleted, self._now_s))
        if deadline := metadata.get("deletionTimestamp"):
            # On a dead node a pod stays Terminating for good, and no change will come.
            entry["due"] = objects.pod_ending(pod, True, objects.epoch_s(deadline))

    def _job_of(self, pod: Object) -> str:
        metadata = pod["metadata"]
        namespace, labels = metadata["namespace"], metadata.get("labels") or {}
        if _JOBSET + "uid" in labels and _JOBSET + "name" in labels:
            return objects.job_id(namespace, {k: labels[_JOBSET + k] for k in ("name", "uid")})
        if objects.POD_GROUP in labels:
            return f"{namespace}/{labels[objects.POD_GROUP]}"
        owner = objects.controller(pod) or metadata
        if owner.get("kind") == "Job" and owner["apiVersion"] == "batch/v1":
            if owner["uid"] not in self._jobs:
                self._jobs[owner["uid"]] = self._api.job(namespace, owner["name"])
            job = self._jobs[owner["uid"]]
            if job and job["metadata"]["uid"] == owner["uid"]:
                owner = _above(job) or owner
        return objects.job_id(namespace, owner)

    def _owner(self, key: str, owner: Object, is_deleted: bool) -> None:
        if _above(owner):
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
        job = objects.job_id(namespace, owner) if owner else f"{namespace}/{metadata['name']}"
        self._end(self._entry(key, job, workload), "eviction", eviction)

    def _node(self, key: str, node: Object) -> None:
        entry = self._place.setdefault(key, {})
        entry["gpu_model"] = (node["metadata"].get("labels") or {}).get("nvidia.com/gpu.product")
        outage = objects.node_outage(node)
        entry["down"], events = outage_events(entry.get("down"), outage, self._now_s, self._cluster)
        self.events += events


def _above(job: Object) -> Object | None:
    owner = objects.controller(job)
    return owner if owner and owner["kind"] in _ABOVE_JOBS else None
