"""Who is where, and when: any name of a machine to all its others, and to its rack."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

import polars as pl

from flopledger.core.digests import digest_of
from flopledger.core.facts import GPU_DEVICES, SPANS, STREAMS
from flopledger.core.frames import Frames
from flopledger.core.host_columns import short_hosts
from flopledger.core.hosts import short_host
from flopledger.core.past_pods import PastPods
from flopledger.core.place_facts import PLACE_FACTS, Named
from flopledger.core.place_rows import FOREVER_US, SLACK_US, Row, in_order_of_import, row_columns

Level = Literal["rack", "switch", "nvlink_domain"]
LEVELS: tuple[Level, ...] = ("nvlink_domain", "rack", "switch")

_OF_A_MACHINE = (*LEVELS, "gpus", "gpu_model", "cluster")
_NODES = (Named.SLURM_NODE, Named.KUBERNETES_NODE, Named.NODE, Named.MACHINE)


@dataclass(frozen=True)
class Place:
    """What is known of one name at one time. Unknown is None."""

    name: str
    """As it was asked for."""
    host: str
    """The physical machine, or else the name itself."""
    slurm_node: str | None = None
    kubernetes_node: str | None = None
    pod: str | None = None
    """`namespace/name`, when the name is a pod's."""
    rack: str | None = None
    switch: str | None = None
    nvlink_domain: str | None = None
    gpus: int | None = None
    gpu_model: str | None = None
    cluster: str | None = None
    is_scheduled: bool = False
    """Some scheduler hands out `host` under that name."""
    gap: str | None = None
    """Why the machine under a pod is unknown."""


class Places:
    """A time of None asks for the latest that is known."""

    def __init__(self, facts: pl.DataFrame | None = None, past: PastPods | None = None) -> None:
        """`facts` are rows of PLACE_FACTS. Of two that start together, the later row wins."""
        self._past = PastPods() if past is None else past
        self._named: dict[str, list[Row]] = defaultdict(list)
        self._with_past: dict[str, Sequence[Row]] = {}
        self._guests: dict[str, set[str]] = defaultdict(set)
        self._slurm_nodes: set[str] = set()
        self._signatures: dict[str, int] = {}
        self._digests: dict[str, int] = {}
        self._routes: dict[str, str | None] = {}
        self._linked: dict[str, list[Row]] = {}
        self._gpus_on: dict[str, list[Row]] = defaultdict(list)
        self._processes: dict[tuple[str, int | None], list[Row]] = defaultdict(list)
        self._aliases: set[str] = set()
        for row in _rows(facts) if facts is not None and len(facts) else ():
            key, host = short_host(row.name), short_host(row.host)
            if row.kind == Named.GPU:
                self._gpus_on[host].append(row)
            elif row.kind == Named.PROCESS:
                self._processes[key, row.pid].append(row)
            else:
                self._named[key].append(row)
                if key != host:
                    self._aliases.add(key)
                    self._guests[host].add(key)
                if row.kind == Named.SLURM_NODE:
                    self._slurm_nodes.add(key)
        # Of a machine's guests, only Slurm's nodes and the pods under them are ever asked for.
        under = {short_host(row.host) for key in self._slurm_nodes for row in self._named[key]}
        for key in (key for key in self._slurm_nodes | under if key in self._past):
            for host in {row.host for row in self._links(key)}:
                self._guests[short_host(host)].add(key)

    @classmethod
    def from_facts(cls, facts: Frames, past: PastPods | None = None) -> "Places":
        """From PLACE_FACTS, and from what STREAMS, SPANS and GPU_DEVICES show of telemetry."""
        stated, streams, spans, devices = (
            facts.get(table, table.empty()) for table in (PLACE_FACTS, STREAMS, SPANS, GPU_DEVICES)
        )
        gpus = devices.join(spans.drop("host"), on=("stream", "gpu"), how="left").select(
            "stream", "host", "start", "end", kind=pl.lit(Named.GPU), name="gpu", gpu_index="index"
        )
        # A node's collector sends the traces of processes that know only their pod's name.
        traced = (
            spans.filter(pl.col("source") == "collectives")
            .select("stream", "start", "end", name="host", kind=pl.lit(Named.HOSTNAME))
            .join(streams.select("stream", "host"), on="stream")
            .filter(short_hosts(pl.col("name")) != short_hosts(pl.col("host")))
        )
        shown = [PLACE_FACTS.conform(rows.filter(pl.col("host") != "")) for rows in (gpus, traced)]
        return cls(in_order_of_import(pl.concat([stated, *shown]), streams), past)

    @property
    def has_aliases(self) -> bool:
        return bool(self._aliases or self._past)

    def is_alias(self, name: str) -> bool:
        """Whether `host_of` can give anything but the name that it was asked for."""
        key = short_host(name)
        return key in self._aliases or (key in self._past and bool(self._links(key)))

    def aliased_nodes(self) -> list[str]:
        """Short names that a scheduler hands out, and that are not their machines'."""
        nodes = (key for key, rows in self._named.items() if any(r.kind in _NODES for r in rows))
        return list(filter(self.is_alias, nodes))

    def alias_since_us(self, name: str) -> int:
        """Before then, that alias leads nowhere."""
        rows = self._rows_of(short_host(name))
        is_pod = any(row.kind == Named.POD for row in rows)
        return max(min(row.start_us for row in self._links(name)) - SLACK_US, 0) if is_pod else 0

    def route(self, name: str) -> str | None:
        """A digest of the stays under a name, which does not change as telemetry lengthens one.

        What only a trace says is left out, since it goes when the trace's job is shelved.
        """
        if name not in self._routes:
            keys, stays = [short_host(name)], set[object]()
            for key in keys:
                links = [row for row in self._links(key) if row.kind != Named.HOSTNAME]
                told = [row for row in links if not row.gpu]
                shown = groupby((row for row in links if row.gpu), lambda row: row.host)
                stays.update((key, row.host, row.start_us, row.end_us) for row in told)
                stays.update((key, host, next(own).start_us) for host, own in shown)
                keys += {short_host(row.host) for row in links}.difference(keys)
            self._routes[name] = digest_of(sorted(map(repr, stays))) if stays else None
        return self._routes[name]

    def _links(self, name: str) -> list[Row]:
        if (key := short_host(name)) not in self._linked:
            self._linked[key] = [row for row in self._rows_of(key) if short_host(row.host) != key]
        return self._linked[key]

    def _rows_of(self, key: str) -> Sequence[Row]:
        if key not in self._with_past:
            self._with_past[key] = self._past.before(key, self._named.get(key, ()))
        return self._with_past[key]

    def host_of(self, name: str, time_us: int | None = None) -> str:
        """The machine under a pod or a Slurm node, or else the name itself."""
        return self._descend(name, time_us)[0][-1] if self.is_alias(name) else name

    def locate(self, name: str, time_us: int | None = None) -> Place:
        """`name` is a host, a Slurm node, a Kubernetes node or a pod."""
        names, pod, gap = self._descend(name, time_us)
        keys, at_us = list(map(short_host, names)), FOREVER_US if time_us is None else time_us
        above = [] if gap else self._slurm_nodes_on(names[-1], time_us)
        rows = (row for key in dict.fromkeys(above + keys) for row in self._rows_of(key))
        own = sorted(
            (row for row in rows if row.kind in _NODES),
            key=lambda row: (-row.distance_us(at_us), row.kind == Named.MACHINE, row.start_us),
        )
        stated: dict[str, Any] = {
            field: value
            for row in own
            for field in _OF_A_MACHINE
            if (value := getattr(row, field)) is not None
        }
        slurm = {short_host(row.name): row.name for row in own if row.kind == Named.SLURM_NODE}
        # Several Slurm nodes can share a machine, and then its name alone picks none of them.
        meant = [key for key in keys if key in slurm] or (above if len(above) == 1 else [])
        kubernetes = [row.name for row in own if row.kind == Named.KUBERNETES_NODE]
        return Place(
            name=name,
            host=names[-1],
            slurm_node=slurm[meant[0]] if meant else None,
            kubernetes_node=kubernetes[-1] if kubernetes else None,
            pod=pod,
            is_scheduled=any(row.kind != Named.MACHINE for row in own),
            gap=gap,
            **stated,
        )

    def _slurm_nodes_on(self, host: str, time_us: int | None) -> list[str]:
        near = self._guests.get(short_host(host), set())
        guests = near.union(*(self._guests.get(key, ()) for key in near))
        return sorted(
            key
            for key in guests & self._slurm_nodes
            if short_host(self.host_of(key, time_us)) == short_host(host)
        )

    def _descend(self, name: str, time_us: int | None) -> tuple[list[str], str | None, str | None]:
        """The names from this one down to its machine's, the pod among them, and any gap."""
        names, pod = [name], None
        while rows := self._rows_of(key := short_host(names[-1])):
            links = self._links(key)
            pods = [row for row in rows if row.kind == Named.POD]
            current = _nearest([row for row in links if row.kind == Named.POD], time_us, SLACK_US)
            others = [row for row in links if row.kind != Named.POD]
            if not (current := current or _nearest(others, time_us, SLACK_US if pods else None)):
                # A pod can have its host's name, and so does its Kubernetes node.
                if pods and not any(row.kind == Named.KUBERNETES_NODE for row in rows):
                    return names, pods[-1].pod or names[-1], "no input says which node ran it then"
                break
            # Kubernetes itself knows when a pod moved. Telemetry knows only its first and last.
            current = [row for row in current if not row.gpu] or current
            if _are_rivals(current):
                return names, names[-1], "pods of that name were on several nodes then"
            host = current[-1].host
            if pods and not pod:
                named = (r.pod for r in current if r.pod and short_host(r.host) == short_host(host))
                pod = next(named, names[-1])
            if short_host(host) in map(short_host, names):
                break
            names.append(host)
        return names, pod, None

    def signature(self, name: str) -> int:
        """It changes when what is known of the name does, but not when a stay merely lengthens."""
        if (key := short_host(name)) not in self._signatures:
            keys = {key, *(short_host(row.host) for row in self._rows_of(key))}
            keys |= {
                guest for one in keys for guest in self._guests.get(one, ())
            } & self._slurm_nodes
            self._signatures[key] = sum(map(self._digest, keys))
        return self._signatures[key]

    def _digest(self, key: str) -> int:
        if key not in self._digests:
            self._digests[key] = sum(
                self._past.marks(key).union(map(Row.mark, self._named.get(key, ())))
            )
        return self._digests[key]

    def gpus_of(self, name: str, time_us: int | None = None) -> list[str]:
        """The GPUs that telemetry shows a pod to hold, or else all those of the machine."""
        pods = [row for row in self._rows_of(short_host(name)) if row.gpu and row.pod]
        if held := _nearest(pods, time_us, SLACK_US):
            return sorted({row.gpu for row in held if row.gpu})
        return sorted(self._slots(name, time_us).values())

    def gpu_of(
        self,
        name: str,
        time_us: int | None = None,
        *,
        index: int | None = None,
        pid: int | None = None,
    ) -> str | None:
        """The GPU at an index of a machine, or the one that a process used."""
        if pid is not None and (
            used := _nearest(self._processes.get((short_host(name), pid), []), time_us)
        ):
            if used[-1].gpu:
                return used[-1].gpu
            index = used[-1].gpu_index if index is None else index
        held = self.gpus_of(name, time_us)
        if self._descend(name, time_us)[1]:
            # A pod numbers its own GPUs from zero, so an index says nothing of a part of a machine.
            rows = self._rows_of(short_host(name))
            if len(held) == 1 and any(row.gpu == held[0] for row in rows):
                return held[0]
            counts = [row.gpus for row in _nearest([r for r in rows if r.gpus], time_us, SLACK_US)]
            has_all = counts[-1:] == [len(held)] or (
                any(row.gpu for row in rows) and len(held) == len(self._slots(name, time_us))
            )
            if not has_all:
                return None
        return None if index is None else self._slots(name, time_us).get(index)

    def _slots(self, name: str, time_us: int | None) -> dict[int | str, str]:
        """A GPU that was replaced gives way to its successor at the same index."""
        slots: dict[int | str, list[Row]] = defaultdict(list)
        for one in {short_host(name), short_host(self.host_of(name, time_us))}:
            for row in self._gpus_on.get(one, ()):
                slots[row.name if row.gpu_index is None else row.gpu_index].append(row)
        return {slot: _nearest(rows, time_us)[-1].name for slot, rows in slots.items()}

    def grouped(
        self, names: Iterable[str], level: Level, time_us: int | None = None
    ) -> dict[str | None, list[str]]:
        """The names by their rack, switch or NVLink domain. Those with none are under None."""
        groups: dict[str | None, list[str]] = defaultdict(list)
        for name in names:
            groups[getattr(self.locate(name, time_us), level)].append(name)
        return dict(groups)


NO_PLACES = Places()


def _rows(facts: pl.DataFrame) -> Iterable[Row]:
    rows = row_columns(facts).unique(keep="last", maintain_order=True)
    return map(Row._make, rows.sort("start_us", maintain_order=True).iter_rows())


def _nearest(rows: Sequence[Row], time_us: int | None, within_us: int | None = None) -> list[Row]:
    """Those that hold at that time, or else come closest to it, with the latest last."""
    if time_us is None:
        time_us = max((min(row.end_us, FOREVER_US - 1) for row in rows), default=0)
    least_us = min((row.distance_us(time_us) for row in rows), default=0)
    if within_us is not None and least_us > within_us:
        return []
    return [row for row in rows if row.distance_us(time_us) == least_us]


def _are_rivals(rows: Sequence[Row]) -> bool:
    """Namespaces can each have a pod of one name. In one namespace, the later pod replaces."""
    latest = {(row.pod, row.gpu): short_host(row.host) for row in rows if row.pod}
    return len(set(latest.values())) > 1
