"""The faults of all nodes, kept between passes and redone only for nodes with news."""

from bisect import bisect_right
from collections import ChainMap, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import polars as pl

from flopledger.analytics.assembly.model import Job, Stream
from flopledger.analytics.health.fault import Fault
from flopledger.analytics.health.host_names import host_in_path
from flopledger.analytics.health.incidents import incidents
from flopledger.analytics.health.symptoms import (
    YEARLESS,
    Symptom,
    kernel_symptoms,
    telemetry_symptoms,
)
from flopledger.analytics.spans import Span
from flopledger.core.facts import SPANS
from flopledger.core.frames import US_PER_DAY, US_PER_S, with_epoch_us
from flopledger.core.health import KERNEL_BURSTS
from flopledger.core.hosts import short_host
from flopledger.core.places import Places

AFTER_END_US = 600 * US_PER_S
"""No fault that starts later than this after an attempt's last evidence can bear on it."""


class FaultBook:
    """Each `set_` method replaces what was known of the nodes that it is given, or of all."""

    def __init__(self) -> None:
        self.by_node: dict[str, list[Fault]] = {}
        self.version = 0
        """It rises whenever a fault changes."""
        self.gpu_hosts: set[str] = set()
        self.shelved_spans: Mapping[str, Span] = {}
        """By host and by folder, the extent of the jobs that `attach` lacks. 0 is unknown."""
        self._bursts = KERNEL_BURSTS.empty()
        self._file_hosts: dict[str, str | None] = {}
        self._unread: set[str] = set()
        self._spans: dict[str, Span] = {}
        self._sampled = SPANS.empty()
        self._hosts: dict[str, str] = {}
        self._indices: dict[str, int] = {}
        self._symptoms: dict[str, dict[tuple[bool, str], list[Symptom]]] = defaultdict(dict)
        """By the node that they are about, and then by whether and where they were logged."""
        self._nodes_of: dict[tuple[bool, str], set[str]] = {}
        self._stale: set[str] = set()

    def __iter__(self) -> Iterator[Fault]:
        return (fault for faults in self.by_node.values() for fault in faults)

    def set_gpus(self, gpus: pl.DataFrame) -> None:
        """`gpus` is what `gpu_places` gives."""
        self._hosts = dict(gpus.select("gpu", "host").drop_nulls().iter_rows())
        self._indices = dict(gpus.select("gpu", "index").drop_nulls().iter_rows())
        self.gpu_hosts = set(self._hosts.values())
        self._stale.update(self._symptoms)

    def set_sampled(self, spans: pl.DataFrame) -> None:
        """The extent of each GPU's telemetry, from SPANS."""
        self._sampled = spans

    def set_bursts(self, bursts: pl.DataFrame, nodes: Collection[str] | None = None) -> None:
        nodes = {*(self._bursts["node"] if nodes is None else nodes), *bursts["node"]}
        kept = self._bursts.filter(~pl.col("node").is_in(list(nodes)))
        self._bursts = pl.concat([kept, bursts])
        self._unread |= nodes

    def set_signals(self, signals: pl.DataFrame, nodes: Collection[str] | None = None) -> None:
        if nodes is None:
            nodes = [node for is_logged, node in self._nodes_of if not is_logged]
        found: dict[str, list[Symptom]] = {node: [] for node in (*nodes, *signals["node"].unique())}
        for symptom in telemetry_symptoms(signals) if len(signals) else ():
            found[symptom.node].append(symptom)
        for node, symptoms in found.items():
            self._replace((False, node), symptoms)

    def attach(self, jobs: Sequence[Job], streams: Mapping[int, Stream], places: Places) -> None:
        """Bring the faults up to date, and give each job those that may bear on it."""
        self._settle(jobs, streams, places)
        if not self.by_node:
            return
        lookup = _Lookup(self.by_node, streams, places)
        for job in jobs:
            job.faults = lookup.during(job)

    def _settle(self, jobs: Sequence[Job], streams: Mapping[int, Stream], places: Places) -> None:
        if files := set(self._bursts.filter(~pl.col("has_host"))["node"]):
            held = {host for job in jobs for attempt in job.attempts for host in attempt.hosts}
            shelved = (place for place in self.shelved_spans if not place.startswith("/"))
            known = {*self.gpu_hosts, *map(short_host, held), *shelved, *places.aliased_nodes()}
            named = {path: host_in_path(path, known) for path in files}
            self._unread.update(path for path, _ in named.items() - self._file_hosts.items())
            self._file_hosts = named
        self._date_yearless(jobs, streams, places)
        if self._unread:
            unread = self._bursts.filter(pl.col("node").is_in(list(self._unread)))
            by_node = unread.partition_by("node", as_dict=True)
            for node in self._unread:
                own = by_node.get((node,), unread.clear())
                hosts = ChainMap(self._hosts, {node: self._file_hosts.get(node) or ""})
                self._replace(
                    (True, node), kernel_symptoms(own, streams, hosts, self._spans.get(node))
                )
            self._unread.clear()
        for node in self._stale:
            symptoms = (one for own in self._symptoms[node].values() for one in own)
            faults = incidents(symptoms, self._indices)
            self.version += faults != self.by_node.pop(node, [])
            if faults:
                self.by_node[node] = faults
        self._stale.clear()

    def _date_yearless(
        self, jobs: Sequence[Job], streams: Mapping[int, Stream], places: Places
    ) -> None:
        """A line with no year gets one from what ran on its host, or else beside its file."""
        yearless = self._bursts.filter(clock=YEARLESS).select("node", "stream").unique().rows()
        if not yearless:
            return
        times_us: dict[str, list[int]] = defaultdict(list)
        for key, span_us in self.shelved_spans.items():
            times_us[key] += filter(None, span_us)
        for job in jobs:
            folders = {streams[key].folder for key in job.streams if key in streams}
            for attempt in (a for a in job.attempts if a.is_dated):
                for key in (*map(short_host, attempt.hosts), *folders):
                    times_us[key] += filter(None, (attempt.start_us, attempt.end_us))
        sampled = with_epoch_us(self._sampled).select("gpu", "start_us", "end_us").drop_nulls()
        for gpu, start_us, end_us in sampled.iter_rows():
            times_us[self._hosts.get(gpu, "")] += start_us, end_us
        spans = {}
        for node, stream in sorted(yearless):
            host = short_host(places.host_of(self._file_hosts.get(node) or node))
            folder = streams[stream].folder if stream in streams else None
            if own_us := times_us.get(host) or (folder and times_us.get(folder)):
                # In whole days, so that it seldom changes.
                first_day, last_day = min(own_us) // US_PER_DAY, max(own_us) // US_PER_DAY
                spans[node] = first_day * US_PER_DAY, (last_day + 1) * US_PER_DAY
        self._unread.update(node for node, _ in spans.items() ^ self._spans.items())
        self._spans = spans

    def _replace(self, origin: tuple[bool, str], symptoms: Iterable[Symptom]) -> None:
        for node in self._nodes_of.pop(origin, ()):
            del self._symptoms[node][origin]
            self._stale.add(node)
        for symptom in symptoms:
            self._symptoms[symptom.node].setdefault(origin, []).append(symptom)
            self._nodes_of.setdefault(origin, set()).add(symptom.node)
            self._stale.add(symptom.node)


class _Lookup:
    """Dated faults by host, by GPU, and by the folder of the file that told of them."""

    def __init__(
        self, by_node: Mapping[str, list[Fault]], streams: Mapping[int, Stream], places: Places
    ) -> None:
        self._streams = streams
        self._under: dict[tuple[str, str], list[Fault]] = defaultdict(list)
        dated = (f for own in by_node.values() for f in own if f.start_us and not f.is_standing)
        for fault in sorted(dated, key=lambda fault: fault.start_us or 0):
            files = [s for key in fault.streams if (s := streams.get(key)) and not s.is_live]
            keys = {("gpu", gpu) for gpu in fault.gpus}
            if host := fault.host(places):
                keys.add(("host", short_host(host)))
            for file in files if fault.is_logged else ():
                keys.add(("beside" if host else "hostless beside", file.folder))
            for key in keys:
                self._under[key].append(fault)

    def during(self, job: Job) -> list[Fault]:
        own = [self._streams[stream] for stream in job.streams if stream in self._streams]
        folders = {stream.folder for stream in own if not stream.is_live}
        shared = [*(("gpu", gpu) for gpu in job.gpus), *(("hostless beside", f) for f in folders)]
        unplaced = [("host", short_host(s.host)) for s in own if s.is_live and s.host]
        unplaced += [("host", short_host(job.places.host_of(name))) for name in job.traced_hosts]
        unplaced += [("beside", folder) for folder in folders]
        found: dict[str, Fault] = {}
        # A job of telemetry alone gets its attempts later.
        spans = [(a.hosts, a.start_us, a.end_us) for a in job.attempts if a.is_dated]
        for hosts, start_us, end_us in spans if job.attempts else [([], 0, 2**62)]:
            keys = [("host", short_host(host)) for host in hosts] or unplaced
            for faults in filter(None, map(self._under.get, (*keys, *shared))):
                until = bisect_right(
                    faults, (end_us or 0) + AFTER_END_US, key=lambda fault: fault.start_us or 0
                )
                found |= {
                    f.fault_id: f for f in faults[:until] if (f.end_us or 0) >= (start_us or 0)
                }
        return sorted(found.values(), key=lambda fault: (fault.start_us, fault.fault_id))
