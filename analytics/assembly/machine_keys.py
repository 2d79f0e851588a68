"""Find a shelved job again when its scheduler's node turns out to have been another machine."""

import json
from collections.abc import Iterable
from itertools import pairwise

from flopledger.analytics.assembly.model import Job
from flopledger.core.hosts import short_host
from flopledger.core.place_rows import FOREVER_US
from flopledger.core.places import Places
from flopledger.core.shelf import Key, Kind


def offered(job: Job, records: Iterable[Job], places: Places) -> set[Key] | None:
    """None where a node's moves alone do not say which machine it was."""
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
            earlier = [moved_to for from_us, moved_to in places.moves(node) if from_us <= at_us]
            if machine == name or [machine] != earlier[-1:]:
                return None
            keys.add(Key(Kind.MACHINE, json.dumps([name, machine]), at_us, at_us))
    return keys


def asked(names: Iterable[str], places: Places) -> set[Key]:
    """For each of the offered `names`, the times at which its node was elsewhere."""
    keys = set()
    for name in names:
        node, machine = json.loads(name)
        for (from_us, moved_to), (until_us, _) in pairwise([*places.moves(node), (FOREVER_US, "")]):
            if moved_to != machine and from_us < until_us:
                keys.add(Key(Kind.MACHINE, name, from_us, until_us - 1))
    return keys
