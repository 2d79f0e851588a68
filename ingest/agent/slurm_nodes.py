"""Slurm's nodes: their outages, and the map of who is where. Only what has changed is sent."""

import logging
import time
from collections.abc import Callable
from functools import cached_property
from typing import Any

from flopledger.core.errors import InputError
from flopledger.ingest.agent import slurm_commands
from flopledger.ingest.agent.encoding import event_requests
from flopledger.ingest.agent.state import State
from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.schedulers import slurm_controller, slurm_nodes
from flopledger.ingest.schedulers.outages import Event, outage_events
from flopledger.ingest.schedulers.slurm_node_text import KINDS, NodeText

_log = logging.getLogger(__name__)
# The controller takes a lock to list its nodes, and they seldom move.
_EVERY_S = 600

HostFinder = Callable[[str, int], str]
"""A Slurm node and a time, to the machine that it was then."""


def same_host(node: str, time_s: int) -> str:
    return node


class SlurmNodes:
    name = "slurm-nodes"

    def __init__(self, state: State, find_host: HostFinder = same_host) -> None:
        self._state, self._find_host = state, find_host

    @cached_property
    def _cluster(self) -> str:
        return slurm_commands.configuration().get("ClusterName", "")

    def poll(self) -> bool:
        outages, now_s = slurm_commands.node_outages(), int(time.time())
        before, events = self._state.load(self.name), []
        place: dict[str, Event] = {}
        for node in sorted(before.keys() | outages.keys()):
            if outage := outages.get(node):
                outage = outage._replace(host=self._find_host(node, outage.since_s or now_s))
            down, own = outage_events(before.get(node), outage, now_s, self._cluster)
            place |= {node: down} if down else {}
            events += own
        self._state.save(self.name, place, event_requests(events))
        return False


class SlurmPlaces:
    name = "slurm-places"

    def __init__(self, state: State) -> None:
        self._state = state
        self._asked_s = 0

    def poll(self) -> bool:
        if (now_s := int(time.time())) - self._asked_s < _EVERY_S:
            return False
        cluster = slurm_commands.configuration().get("ClusterName", "")
        before, known = self._state.load(self.name), _places(slurm_commands.nodes_and_topology())
        stamp = {"event": "place", "time": now_s, "cluster": cluster}
        changed = (row | stamp for name, row in known.items() if before.get(name) != row)
        self._state.save(self.name, known, event_requests(changed))
        self._asked_s = now_s
        return False


def _places(answer: str) -> dict[str, dict[str, Any]]:
    found = NodeText(TimeReader())
    for entry in slurm_controller.entries(enumerate(answer.splitlines())):
        try:
            if entry.kind in KINDS:
                found.add(entry)
        except InputError as error:
            _log.warning("slurm: %r is left out of the map: %s", entry.lines[0][:80], error)
    places: dict[str, dict[str, Any]] = {}
    stated = (row for node in slurm_nodes.own_hosts(found.nodes) for row in node.places())
    for row in (*stated, *found.places):
        places.setdefault(row["name"], {}).update(row, kind=str(row["kind"]))
    return places
