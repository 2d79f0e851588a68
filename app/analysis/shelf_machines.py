"""Find the shelved jobs whose scheduler's node turns out to have been another machine."""

import json
from collections.abc import Iterable

from flopledger.analytics.assembly import machine_keys
from flopledger.core.places import Places
from flopledger.core.shelf import Key, Kind
from flopledger.sql import shelf_keys
from flopledger.sql.store import Store

ROUTES_STATE = "shelf_routes"


class ShelfMachines:
    """A node's jobs are checked when its route changes. The store keeps the routes checked."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._names: dict[str, set[str]] = {}
        """By node, those of its keys."""
        self._checked: dict[str, str | None] = {}

    def open(self, stored: str) -> None:
        self._checked = json.loads(stored)
        self.note(Key(Kind.MACHINE, n) for n in shelf_keys.read_names(self._store, Kind.MACHINE))

    def note(self, keys: Iterable[Key]) -> None:
        for name in {key.name for key in keys if key.kind == Kind.MACHINE}:
            self._names.setdefault(machine_keys.node_of(name), set()).add(name)

    def moved(self, places: Places) -> tuple[set[str], dict[str, str]]:
        """The jobs, and the state to store once they have been dealt with."""
        routes = {node: places.route(node) for node in self._names}
        changed = [node for node in routes if routes[node] != self._checked.get(node, "")]
        if not changed:
            return set(), {}
        names = [name for node in changed for name in self._names[node]]
        offers = shelf_keys.read_offers(self._store, Kind.MACHINE, names)
        jobs = {job_id for key, job_id in offers if not machine_keys.holds(key, places)}
        self._checked = routes
        return jobs, {ROUTES_STATE: json.dumps(routes)}
