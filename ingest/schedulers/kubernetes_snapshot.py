"""Objects that were saved or forwarded, read as the agent would have read them at that moment."""

import re
from collections import Counter
from typing import Any

from flopledger.core.errors import InputError
from flopledger.core.facts import JOB_EVENTS
from flopledger.core.frames import Frames
from flopledger.core.place_facts import PLACE_FACTS
from flopledger.ingest.formats.event_table import parse_event
from flopledger.ingest.parsing.place_records import parse_place
from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.schedulers import kubernetes_objects as objects
from flopledger.ingest.schedulers import kubernetes_owners as owners
from flopledger.ingest.schedulers import kubernetes_places
from flopledger.ingest.schedulers.kubernetes_objects import Object
from flopledger.ingest.schedulers.kubernetes_search import Found, latest_s
from flopledger.ingest.schedulers.kubernetes_tracker import MALFORMED, Tracker, above, turn_of
from flopledger.ingest.schedulers.outages import Event

_ASSIGNED = re.compile(r"Successfully assigned (?:\S+/)?\S+ to (\S+)")
_NODE_EVENTS = {
    "NodeNotReady": ("node_down", "NotReady", "DOWN"),
    "NodeReady": ("node_up", "NotReady", None),
    "NodeNotSchedulable": ("node_down", "Cordoned", "DRAIN"),
    "NodeSchedulable": ("node_up", "Cordoned", None),
}
_READ = ("Node", "Pod", "Workload", "Event", *owners.KINDS)
_SHARES = re.compile(r"nvidia\.com/(mig-.*|vgpu|gpu\.shared)|volcano\.sh/vgpu-number")


class Snapshot:
    def __init__(self, found: list[Found], cluster: str = "", now_s: int | None = None) -> None:
        """`now_s` is for a live watch, which will itself tell when a running pod ends."""
        self.faults: dict[int, str] = {}
        """By the object's place in `found`."""
        self.warnings: list[str] = []
        self._is_watch = now_s is not None
        self._cluster, self._now_s = cluster, now_s or latest_s(found)
        self._jobs = {_names(one.item): one.item for one in found if one.kind == "Job"}
        self._tracker = Tracker({}, lambda *names: self._jobs.get(names), cluster, self._now_s)
        self._events: list[dict[str, Any]] = []
        self._places: list[dict[str, Any]] = []
        self._held: dict[str, Event] = {}
        """By owner, its latest start."""
        self._clock = TimeReader()
        for at, one in sorted(enumerate(found), key=lambda pair: turn_of(pair[1].kind)):
            try:
                self._add(one)
            except InputError as error:
                self.faults[at] = f"{one.kind} {_names(one.item)[1]}: {error}"
            except (*MALFORMED, RecursionError) as error:
                fault = f"it has no {error}" if isinstance(error, KeyError) else str(error)
                self.faults[at] = f"{one.kind} {_names(one.item)[1]}: {fault}"
            self._tracker.events, self._tracker.places = [], []
        if unread := Counter(one.kind for one in found if one.kind and one.kind not in _READ):
            kinds = ", ".join(sorted(unread))
            self.warnings.append(f"{kinds}: not read; GPU time comes from their pods, if any")

    def frames(self) -> Frames:
        frames = {JOB_EVENTS: self._events, PLACE_FACTS: self._places}
        return {
            t: t.from_rows(rows).unique(maintain_order=True) for t, rows in frames.items() if rows
        }

    def _add(self, one: Found) -> None:
        kind, item, tracker = one.kind, one.item, self._tracker
        if "metadata" not in item:
            self.warnings.append(_of_fragment(item))
            return
        metadata = item["metadata"]
        if kind not in _READ or (kind == "Pod" and "spec" not in item):
            return
        if kind not in ("Node", "Event") and not metadata.get("creationTimestamp"):
            raise InputError("a manifest with no times; save it with `kubectl get -o yaml`")
        metadata.setdefault("namespace", "default")
        metadata.setdefault("uid", f"{metadata['name']}@{metadata.get('creationTimestamp')}")
        key = f"{kind}/{metadata['name' if kind == 'Node' else 'uid']}"
        if kind == "Event":
            self._event(item)
        elif kind in owners.KINDS:
            self._owner(key, item, one.is_deleted)
        elif kind == "Pod":
            self._pod(key, item, one.is_deleted)
        else:
            tracker.update(kind, key, item, one.is_deleted)
        if kind == "Node" and objects.conditions(item, None) and not objects.node_outage(item):
            back = {"event": "node_up", "time": self._now_s, "hosts": metadata["name"]}
            tracker.events += [back | {"reason": reason} for reason in ("NotReady", "Cordoned")]
        here = {"cluster": self._cluster}
        told = (one for one in tracker.events if not (self._is_watch and one["event"] == "running"))
        events = [parse_event(here | event, self._clock) for event in told]
        self._places += [parse_place(here | place, self._clock) for place in tracker.places]
        self._events += events

    def _pod(self, key: str, pod: Object, is_deleted: bool) -> None:
        tracker = self._tracker
        tracker.update("Pod", key, pod, is_deleted)
        # It may stay Terminating for good, and nothing later will be heard of it.
        if is_deleted or pod["metadata"].get("deletionTimestamp"):
            tracker.forget(key, self._now_s, is_final=True)
        elif not objects.pod_ending(pod, False, self._now_s):
            starts = [event for event in tracker.events if event["event"] == "start"]
            tracker.events += [_seen(start, self._now_s) for start in starts[:1]]
        limits = (
            (one.get("resources") or {}).get("limits") or () for one in pod["spec"]["containers"]
        )
        if any(_SHARES.fullmatch(name) for names in limits for name in names):
            self.warnings.append("pods that hold only slices or shares of a GPU are not counted")
        if pod["spec"].get("resourceClaims") and not objects.pod_gpus(pod["spec"]):
            self.warnings.append("pods that get their devices by resource claims are not counted")

    def _owner(self, key: str, owner: Object, is_deleted: bool) -> None:
        """Its own account of its GPUs, which counts only for as long as no pod of it is known."""
        metadata, events = owner["metadata"], self._tracker.events
        templates = list(objects.pod_templates(owner.get("spec")))
        if above(owner) or any(
            objects.pod_gpus(t["spec"]) and not objects.is_ours_to_count(t) for t in templates
        ):
            return
        common = {
            "job": objects.job_id(metadata["namespace"], metadata),
            "team": metadata["namespace"],
        }
        common |= objects.job_labels(owner) | {"allocation": metadata["uid"]}
        created_s = objects.epoch_s(metadata["creationTimestamp"])
        events.append(common | {"event": "submit", "time": created_s})
        ending = owners.ending(owner) or ((self._now_s, "CANCELLED", "") if is_deleted else None)
        if ending:
            events.append(
                common
                | {"event": "end", "time": ending[0], "state": ending[1], "reason": ending[2]}
            )
        if start_s := owners.started_s(owner):
            start = common | {"event": "start", "time": start_s, "reason": "owner"}
            start |= {
                "allocation": f"{metadata['uid']}@{start_s}",
                "gpus": owners.gpus_asked(owner["spec"]),
            }
            events.append(start)
            self._held[key] = start
        if not (held := self._held.get(key)):
            return
        # Resuming overwrites both startTime and the condition, so only snapshots keep a suspension.
        if not ending and (end_s := owners.suspended_s(owner)) and end_s >= held["time"]:
            ending = end_s, "PREEMPTED", "Suspended"
        if ending:
            events.append(
                _seen(held, ending[0]) | {"event": "end", "state": ending[1], "reason": ending[2]}
            )
        elif start_s:
            events.append(_seen(held, self._now_s))

    def _event(self, item: Object) -> None:
        """Events outlast their pod by an hour. Those of the newer API have only `eventTime`."""
        about, reason = item.get("involvedObject") or item["regarding"], item.get("reason")
        when = (item.get(key) for key in ("firstTimestamp", "eventTime", "lastTimestamp"))
        time_s = objects.epoch_s(
            next(filter(None, when), None) or item["metadata"]["creationTimestamp"]
        )
        assigned = _ASSIGNED.match(item.get("message") or item.get("note") or "")
        if about.get("kind") == "Pod" and assigned:
            namespace = about.get("namespace") or item["metadata"]["namespace"]
            stay = kubernetes_places.stay(namespace, about["name"], assigned[1], time_s)
            node = {"event": "place", "kind": "kubernetes_node", "name": assigned[1], "time": 0}
            self._tracker.places += [stay, node]
        elif about.get("kind") == "Node" and reason in _NODE_EVENTS:
            told = dict(zip(("event", "reason", "state"), _NODE_EVENTS[reason], strict=True))
            self._tracker.events.append(told | {"time": time_s, "hosts": about["name"]})


def _seen(start: Event, time_s: int) -> Event:
    return {name: start[name] for name in ("job", "allocation")} | {
        "event": "running",
        "time": time_s,
    }


def _names(item: Object) -> tuple[str, str]:
    metadata = item.get("metadata")
    named = metadata if isinstance(metadata, dict) else {}
    return str(named.get("namespace") or "default"), str(named.get("name") or "with no name")


def _of_fragment(item: Object) -> str:
    told = ", ".join(
        f"{name} ({one.get('reason')})" for name, one in objects.conditions(item).items()
    )
    return f"a status with no metadata belongs to no job; it says {told or 'nothing'}"
