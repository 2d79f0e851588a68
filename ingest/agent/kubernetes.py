"""Follow Kubernetes' GPU pods, their owners and its nodes."""

import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from flopledger.ingest.agent.encoding import event_requests
from flopledger.ingest.agent.kubernetes_api import KINDS, Api, RefusedError
from flopledger.ingest.agent.state import State
from flopledger.ingest.schedulers.kubernetes_tracker import Changes, Entry, Tracker, turn_of

_log = logging.getLogger(__name__)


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
        tracker = Tracker(place, self._api.job, self._cluster, int(time.time()))
        found = {kind: one for kind, one in zip(KINDS, answers, strict=True) if one is not None}
        for kind in sorted(found, key=turn_of):
            tracker.apply(kind, found[kind], marks.get(kind, {}).get("time_s", now_s))
            marks[kind] = {"version": found[kind].version, "time_s": now_s}
        for fault in tracker.faults:
            _log.warning("kubernetes: %s", fault)
        requests = event_requests([*tracker.places, *tracker.events])
        self._state.save(self.name, place | {"marks": marks}, requests)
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
