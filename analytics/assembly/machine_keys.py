"""The keys that say which machine was under each of a shelved job's nodes."""

import json
from collections.abc import Iterable

from flopledger.analytics.assembly.model import Job
from flopledger.core.hosts import short_host
from flopledger.core.places import Places
from flopledger.core.shelf import Key, Kind


def offered(job: Job, records: Iterable[Job], places: Places) -> set[Key] | None:
    """None where a node is an alias whose machine is unknown, or known only from traces."""
    keys: set[Key] = set()
    attempts = [attempt for one in (job, *records) for attempt in one.attempts]
    for attempt in attempts if places.has_aliases else ():
        for node in filter(places.is_alias, attempt.hosts):
            if not (attempt.is_dated and attempt.start_us and attempt.end_us):
                return None
            if attempt.end_us < places.alias_since_us(node):
                continue
            at_us, name = attempt.start_us, short_host(node)
            machine = short_host(places.host_of(node, at_us))
            if machine == name or places.route(node) is None:
                return None
            keys.add(Key(Kind.MACHINE, json.dumps([name, machine]), at_us, at_us))
    return keys


def node_of(key_name: str) -> str:
    return str(json.loads(key_name)[0])


def holds(key: Key, places: Places) -> bool:
    node, machine = json.loads(key.name)
    return bool(short_host(places.host_of(node, key.low)) == machine)
