"""Slurm's nodes and topology to the map of who is where, and to outages."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import polars as pl

from flopledger.core.errors import InputError
from flopledger.core.facts import JOB_EVENTS
from flopledger.core.frames import US_PER_S, Frames
from flopledger.core.hosts import MAX_HOSTS, expand_hosts, short_host
from flopledger.core.place_facts import PLACE_FACTS, Named
from flopledger.core.redaction import without_secrets
from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.reading import Reading
from flopledger.ingest.schedulers import slurm_facts, slurm_jobs
from flopledger.ingest.schedulers.outages import Outage, outage_events
from flopledger.ingest.schedulers.slurm_jobs import Record
from flopledger.ingest.schedulers.slurm_values import NO_VALUES, Gpus, outage_state

Place = dict[str, Any]
"""A row of PLACE_FACTS."""

_FEATURES = {
    level: re.compile(rf"(?i)(?:{words})(?:[=:](.+)|[-_]?\d.*|[-_].+)")
    for level, words in (
        ("rack", "rack"),
        ("switch", "switch|leaf"),
        ("nvlink_domain", "nvlink[-_]?domain|nvl[-_]?domain|clique"),
    )
}
_SIGNED = re.compile(r"(?s)(.*)\[([^\[\]@]*)@([^\[\]]+)\]")
MAX_NODE_STATES = 5 * MAX_HOSTS
_DATED_BY_FILE = "it holds no time, so its node states are dated by when the file was last changed"


@dataclass(frozen=True)
class Node:
    name: str
    state: str | None = None
    reason: str = ""
    since_s: int | None = None
    """When its reason was set."""
    seen_s: int | None = None
    """The latest time in its record."""
    hostname: str = ""
    instance: str = ""
    """Soperator's nodes are pods, and name their machine here."""
    gpus: Gpus = Gpus()  # noqa: RUF009 (a tuple)
    features: str = ""
    cluster: str = ""

    @property
    def host(self) -> str:
        return self.instance if self.instance.startswith("computeinstance-") else self.name

    def outage(self) -> Outage | None:
        kind = outage_state(self.state or "")
        reason = "" if self.reason.lower() in ("none", "(null)") else self.reason
        return Outage(self.host, kind, without_secrets(reason), self.since_s) if kind else None

    def places(self) -> list[Place]:
        row: Place = {"kind": Named.SLURM_NODE, "name": self.name, "cluster": self.cluster}
        row |= {"gpus": self.gpus.number, "gpu_model": self.gpus.model}
        row["host"] = self.host if short_host(self.host) != short_host(self.name) else ""
        for feature in re.split(r"[,\s]+", self.features):
            for level, pattern in _FEATURES.items():
                if match := pattern.fullmatch(feature):
                    row[level] = match[1] or feature
        if short_host(self.hostname) in map(short_host, (*NO_VALUES, "localhost", self.name)):
            return [row]
        return [row, {"kind": Named.HOSTNAME, "name": self.hostname, "host": self.name}]


class Listed:
    """A file's nodes. A loop of snapshots names each of them many times."""

    def __init__(self, reading: Reading) -> None:
        self.nodes: list[Node] = []
        self._names: set[str] = set()
        self._reading = reading

    def add(self, nodes: list[Node], line: int | None) -> None:
        self.nodes += nodes
        self._names.update(node.name for node in nodes)
        self._reading.limit_expansion(len(self._names), line)
        if len(self.nodes) > MAX_NODE_STATES:
            raise InputError(f"it lists more than {MAX_NODE_STATES:,} nodes' states; split it")


def unsigned(reason: str) -> tuple[str, str]:
    """scontrol follows a reason with `[user@time]`."""
    match = _SIGNED.fullmatch(reason)
    return (match[1].rstrip(), match[3]) if match else (reason, "")


def time_s(text: str, clock: TimeReader) -> int | None:
    """None where Slurm has no time, or printed it with no year."""
    try:
        return clock.epoch_us(text) // US_PER_S or None
    except InputError:
        return None


def each_of(node: Node) -> list[Node]:
    """A record can stand for a list of nodes, with a list of their host names."""
    names, hostnames = expand_hosts(node.name), expand_hosts(node.hostname)
    if not names:
        raise InputError("the record names no node")
    hostnames = hostnames if len(hostnames) == len(names) else [""] * len(names)
    return [replace(node, name=n, hostname=h) for n, h in zip(names, hostnames, strict=True)]


def topology(level: str, name: str, hostlist: str) -> list[Place]:
    return [{"kind": Named.SLURM_NODE, "name": n, level: name} for n in expand_hosts(hostlist)]


def facts(nodes: Iterable[Node], places: list[Place], reading: Reading) -> Frames:
    """A snapshot shows since when a node is out. That it is back shows only at the snapshot."""
    # A node is listed once for each of its partitions.
    nodes = own_hosts(list(dict.fromkeys(nodes)))
    stated_s = max((t for node in nodes for t in (node.since_s, node.seen_s) if t), default=None)
    now_s = stated_s or int(reading.source.path.stat().st_mtime)
    if not stated_s and any(node.state for node in nodes):
        reading.warn(_DATED_BY_FILE)
    events = []
    for node in nodes:
        up = {"event": "node_up", "time": now_s, "hosts": node.host, "cluster": node.cluster}
        if outage := node.outage():
            events += outage_events(None, outage, now_s, node.cluster)[1]
            # A node has one reason, so an earlier snapshot's reason ended where this one began.
            events += [up | {"time": outage.since_s - 1}] if outage.since_s else []
        elif node.state:
            events.append(up)
    start_us = stated_s and stated_s * US_PER_S
    frames = {
        PLACE_FACTS: PLACE_FACTS.from_rows(
            [*(row | {"start": start_us} for n in nodes for row in n.places()), *places]
        ),
        JOB_EVENTS: JOB_EVENTS.from_rows(
            [{"job": "", "reason": ""} | one | {"time": one["time"] * US_PER_S} for one in events]
        ),
    }
    return {
        table: frame.unique(maintain_order=True) for table, frame in frames.items() if len(frame)
    }


def with_jobs(
    jobs: list[tuple[int, Record]],
    nodes: list[Node],
    places: list[Place],
    reading: Reading,
    unit: str = "line",
) -> Frames:
    """One file can hold the answers to several commands."""
    frames = facts(nodes, places, reading)
    if not jobs:
        reading.require_records("jobs, nodes or switches")
        return frames
    held = slurm_facts.facts(slurm_jobs.cells_of(jobs), reading, unit)
    both = {table: pl.concat([frames[table], held[table]]) for table in frames if table in held}
    return {**frames, **held, **both}


def own_hosts(nodes: list[Node]) -> list[Node]:
    """Test clusters run many nodes on one host. There the name says more than the host does."""
    names: dict[str, set[str]] = {}
    for node in nodes:
        names.setdefault(node.hostname, set()).add(node.name)
    own = {node.name for node in nodes}
    is_own = {h: len(same) == 1 and h not in own for h, same in names.items()}
    return [node if is_own[node.hostname] else replace(node, hostname="") for node in nodes]
