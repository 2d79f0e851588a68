"""Who is where, and when: any name of a machine to all its others, and to its rack."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import polars as pl

from flopledger.core.facts import GPU_DEVICES, SPANS, STREAMS
from flopledger.core.frames import US_PER_S, Frames, with_epoch_us
from flopledger.core.host_columns import short_hosts
from flopledger.core.hosts import short_host
from flopledger.core.place_facts import PLACE_FACTS, Named

Level = Literal["rack", "switch", "nvlink_domain"]
LEVELS: tuple[Level, ...] = ("nvlink_domain", "rack", "switch")

# A pod that telemetry showed is taken to be there for a few scrapes on either side.
_SLACK_US = 300 * US_PER_S
_FOREVER_US = 2**62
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


class _Row(NamedTuple):
    kind: str
    name: str
    host: str
    start_us: int
    end_us: int
    cluster: str | None
    pod: str | None
    rack: str | None
    switch: str | None
    nvlink_domain: str | None
    gpus: int | None
    gpu_model: str | None
    gpu: str | None
    gpu_index: int | None
    pid: int | None

    def distance_us(self, time_us: int) -> int:
        return max(self.start_us - time_us, time_us - self.end_us, 0)


class Places:
    """A time of None asks for the latest that is known."""

    def __init__(self, facts: pl.DataFrame | None = None) -> None:
        """`facts` are rows of PLACE_FACTS. Of two that start together, the later row wins."""
        self._named: dict[str, list[_Row]] = defaultdict(list)
        self._guests: dict[str, set[str]] = defaultdict(set)
        self._slurm_nodes: set[str] = set()
        self._signatures: dict[str, int] = {}
        self._gpus_on: dict[str, list[_Row]] = defaultdict(list)
        self._processes: dict[tuple[str, int | None], list[_Row]] = defaultdict(list)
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

    @classmethod
    def from_facts(cls, facts: Frames) -> "Places":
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
        rows = pl.concat([stated, *shown]).join(
            streams.select("stream", "imported"), on="stream", how="left"
        )
        return cls(rows.sort("imported", *PLACE_FACTS.columns))

    @property
    def has_aliases(self) -> bool:
        """Whether `host_of` can give anything but the name that it was asked for."""
        return bool(self._aliases)

    @property
    def aliases(self) -> Set[str]:
        """The short names for which it can."""
        return self._aliases

    def host_of(self, name: str, time_us: int | None = None) -> str:
        """The machine under a pod or a Slurm node, or else the name itself."""
        if short_host(name) not in self._aliases:
            return name
        return self._descend(name, time_us)[0][-1]

    def locate(self, name: str, time_us: int | None = None) -> Place:
        """`name` is a host, a Slurm node, a Kubernetes node or a pod."""
        names, pod, gap = self._descend(name, time_us)
        keys, at_us = list(map(short_host, names)), _FOREVER_US if time_us is None else time_us
        above = [] if gap else self._slurm_nodes_on(names[-1], time_us)
        rows = (row for key in dict.fromkeys(above + keys) for row in self._named.get(key, ()))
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
        while rows := self._named.get(key := short_host(names[-1])):
            links = [row for row in rows if short_host(row.host) != key]
            pods = [row for row in rows if row.kind == Named.POD]
            current = _nearest([row for row in links if row.kind == Named.POD], time_us, _SLACK_US)
            others = [row for row in links if row.kind != Named.POD]
            if not (current := current or _nearest(others, time_us, _SLACK_US if pods else None)):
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
            keys = {key, *(short_host(row.host) for row in self._named.get(key, ()))}
            keys |= {
                guest for one in keys for guest in self._guests.get(one, ())
            } & self._slurm_nodes
            rows = (row for one in keys for row in self._named.get(one, ()))
            known = sorted({repr(row._replace(start_us=0, end_us=0)) for row in rows})
            self._signatures[key] = zlib.crc32("".join(known).encode())
        return self._signatures[key]

    def gpus_of(self, name: str, time_us: int | None = None) -> list[str]:
        """The GPUs that telemetry shows a pod to hold, or else all those of the machine."""
        pods = [row for row in self._named.get(short_host(name), ()) if row.gpu and row.pod]
        if held := _nearest(pods, time_us, _SLACK_US):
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
            rows = self._named.get(short_host(name), ())
            if len(held) == 1 and any(row.gpu == held[0] for row in rows):
                return held[0]
            counts = [row.gpus for row in _nearest([r for r in rows if r.gpus], time_us, _SLACK_US)]
            has_all = counts[-1:] == [len(held)] or (
                any(row.gpu for row in rows) and len(held) == len(self._slots(name, time_us))
            )
            if not has_all:
                return None
        return None if index is None else self._slots(name, time_us).get(index)

    def _slots(self, name: str, time_us: int | None) -> dict[int | str, str]:
        """A GPU that was replaced gives way to its successor at the same index."""
        slots: dict[int | str, list[_Row]] = defaultdict(list)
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


def _rows(facts: pl.DataFrame) -> Iterable[_Row]:
    frame = with_epoch_us(PLACE_FACTS.conform(facts)).with_columns(
        pl.col("cluster", "pod", "gpu", *LEVELS).replace("", None),
        pl.col("start_us").fill_null(-_FOREVER_US),
        pl.col("end_us").fill_null(_FOREVER_US),
        host=pl.coalesce(pl.col("host").replace("", None), "name"),
    )
    rows = frame.select(_Row._fields).unique(keep="last", maintain_order=True)
    return map(_Row._make, rows.sort("start_us", maintain_order=True).iter_rows())


def _nearest(rows: Sequence[_Row], time_us: int | None, within_us: int | None = None) -> list[_Row]:
    """Those that hold at that time, or else come closest to it, with the latest last."""
    if time_us is None:
        time_us = max((min(row.end_us, _FOREVER_US - 1) for row in rows), default=0)
    least_us = min((row.distance_us(time_us) for row in rows), default=0)
    if within_us is not None and least_us > within_us:
        return []
    return [row for row in rows if row.distance_us(time_us) == least_us]


def _are_rivals(rows: Sequence[_Row]) -> bool:
    """Namespaces can each have a pod of one name. In one namespace, the later pod replaces."""
    latest = {(row.pod, row.gpu): short_host(row.host) for row in rows if row.pod}
    return len(set(latest.values())) > 1
