"""Traces of the PyTorch profiler (Kineto), one file for each rank, on NCCL or Gloo."""

import math
import re
from array import array
from bisect import bisect_right
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import orjson
import polars as pl

from flopledger.core.errors import InputError
from flopledger.core.frames import Frames
from flopledger.core.operations import BATCH, RECV, SEND, element_bytes, nccl_name
from flopledger.core.traces import TRACE_EVENTS, Traced
from flopledger.ingest.parsing.chrome_trace import Args, ChromeTrace, Event, args_of
from flopledger.ingest.parsing.times import checked_us
from flopledger.ingest.parsing.values import MAX_COUNT, count
from flopledger.ingest.reading import Fact, Format, Reading
from flopledger.ingest.source import Source

_OPENING = re.compile(r'\s*(?:\{|\[\s*\{)\s*"')
_OWN_FIELD = re.compile(r'"(?:distributedInfo|deviceProperties)"\s*:')
_OWN_EVENT = re.compile(r'"(?:cpu_op|PyTorch Profiler|ProfilerStep#\d+|aten::\w+)"')
_NCCL_KERNEL = re.compile(r"(?:void )?(?:[nr]ccl|msccl)\w*?[Kk]ernel_?([A-Za-z]*)")
_STEP = re.compile(r"ProfilerStep#(\d{1,15})")
_RANK_IN_NAME = re.compile(r"rank[-_]?(\d{1,7})(?!\d)", re.IGNORECASE)
_MARKS = ("ProfilerStep#", "gloo:", "nccl:")
_LAUNCH_CATEGORIES = frozenset(("cuda_runtime", "cuda_driver", "Runtime"))
_KERNEL_CATEGORIES = frozenset(("kernel", "Kernel"))
_MAX_RANKS = 2**22
_MAX_DURATION_US = 30 * 86_400e6
_THREADS_OF_A_GLOO_GROUP = 2


def recognises(source: Source) -> bool:
    head = source.head_text
    if not _OPENING.match(head):
        return False
    return bool(_OWN_FIELD.search(head) or ('"ph"' in head and _OWN_EVENT.search(head)))


def read(reading: Reading) -> Frames:
    trace, found = ChromeTrace(reading.source), _Found()
    for events in trace.events():
        found.add(events)
    reading.records = found.events
    if found.first_us > found.last_us:
        raise InputError("the trace holds no timed event")
    try:
        rows = _Rows(found, trace.fields, reading).all()
    except (TypeError, AttributeError, ValueError, OverflowError, LookupError) as error:
        raise InputError(f"not a trace of a known layout: {error}") from None
    return {TRACE_EVENTS: TRACE_EVENTS.from_rows(rows)}


class _Found:
    """The few events that matter, and what is needed of the others."""

    def __init__(self) -> None:
        self.events = 0
        self.first_us, self.last_us = math.inf, -math.inf
        self.kernels: list[Event] = []
        self.marks: list[Event] = []
        self.launched_us: dict[int, float] = {}
        self.compute_starts_us, self.compute_ends_us = array("d"), array("d")
        self.device: Any = None
        self.pid: int | None = None

    def add(self, events: list[Event]) -> None:
        self.events += len(events)
        first_us, last_us = self.first_us, self.last_us
        kernel = None
        for event in events:
            start_us, length_us = event.ts, event.dur
            if length_us is None or not start_us or not 0 <= length_us < _MAX_DURATION_US:
                continue
            category, end_us = event.cat, start_us + length_us
            if category == "Trace":
                continue  # it spans the profiler's own set-up too
            if start_us < first_us:
                first_us = start_us
            if end_us > last_us:
                last_us = end_us
            name = event.name or ""
            if category in _LAUNCH_CATEGORIES:
                if "Launch" in name and type(number := args_of(event.args).correlation) is int:
                    self.launched_us[number] = start_us
            elif category in _KERNEL_CATEGORIES:
                kernel = event
                if _NCCL_KERNEL.match(name):
                    self.kernels.append(_kept(event))
                else:
                    self.compute_starts_us.append(start_us)
                    self.compute_ends_us.append(end_us)
            elif name.startswith(_MARKS) and category != "gpu_user_annotation":
                self.marks.append(_kept(event))
                self.pid = _whole(event.pid)
        self.first_us, self.last_us = first_us, last_us
        if kernel:
            self.device = args_of(kernel.args).device


def _kept(event: Event) -> Event:
    event.args = event.args.copy()
    return event


class _Rows:
    def __init__(self, found: _Found, fields: dict[str, Any], reading: Reading) -> None:
        self._found, self._reading, self._fields = found, reading, fields
        self._info = fields.get("distributedInfo") or {}
        self._base_us = int(fields.get("baseTimeNanoseconds") or 0) // 1000
        self._world = _whole(self._info.get("world_size"), _MAX_RANKS) or None
        self._rank = self._find_rank()
        self._groups = {str(g.get("pg_name")): g for g in self._info.get("pg_config") or ()}
        self._places: dict[tuple[str, str, int | None], Fact] = {}
        self._marks = sorted(found.marks, key=_start_us)
        self._steps = [(e, int(m[1])) for e in self._marks if (m := _STEP.fullmatch(e.name or ""))]
        self._step_starts_us = [_start_us(event) for event, _ in self._steps]

    def all(self) -> list[Fact]:
        found = self._found
        window = Event(ts=found.first_us, dur=found.last_us - found.first_us)
        rows = [self._row(Traced.WINDOW, window, seq=found.events)]
        rows += [self._row(Traced.STEP, event, step=step) for event, step in self._steps]
        calls = [self._mark(Traced.CALL, event) for event in self._named("nccl:")]
        timed = self._kernels({call["op"] for call in calls})
        # Beside NCCL, Gloo only does the housekeeping.
        timed = timed if timed or calls else self._gloo()
        if not timed and (calls or self._info.get("backend")):
            self._reading.warn(
                "the trace is of a distributed job, but holds no NCCL kernel or Gloo operation; "
                "profile with ProfilerActivity.CUDA as well"
            )
        devices = {d.get("id"): d.get("name") for d in self._fields.get("deviceProperties") or ()}
        gpu_index = _whole(found.device)
        model = devices.get(gpu_index) or next(iter(devices.values()), None)
        process = {
            "rank": self._rank,
            "world_size": self._world,
            "backend": "gloo" if timed and not found.kernels else "nccl" if timed or calls else "",
            "host": str(self._fields.get("host_name") or ""),
            "pid": found.pid,
            "gpu_index": gpu_index,
            "gpu_model": str(model) if model else None,
        }
        return [row | process | {"record": n} for n, row in enumerate([*rows, *timed, *calls])]

    def _find_rank(self) -> int | None:
        rank = _whole(self._info.get("rank"), _MAX_RANKS)
        if rank is None and (named := _RANK_IN_NAME.search(Path(self._reading.source.name).name)):
            rank = int(named[1])
        if rank is None and self._info:
            self._reading.warn("the trace does not say its rank; put it in the name, as in rank3")
        if rank is not None and self._world and rank >= self._world:
            raise InputError(f"rank {rank} is not in a job of {self._world}")
        return rank

    def _named(self, prefix: str) -> list[Event]:
        return [event for event in self._marks if (event.name or "").startswith(prefix)]

    def _row(self, kind: Traced, event: Event, **columns: Any) -> Fact:
        time_us = checked_us(self._base_us + round(_start_us(event)))
        row = {"kind": kind.value, "time": time_us, "duration_us": event.dur, "group": "", "op": ""}
        return row | columns

    def _step_at(self, time_us: float) -> int | None:
        at = bisect_right(self._step_starts_us, time_us) - 1
        return self._steps[at][1] if at >= 0 else None

    def _mark(self, kind: Traced, event: Event, group: str | None = None) -> Fact:
        return self._row(
            kind,
            event,
            op=nccl_name((event.name or "").partition(":")[2].partition(" ")[0]),
            step=self._step_at(_start_us(event)),
            size_bytes=_input_bytes(args_of(event.args)),
            **self._place(Args(group=group)),
        )

    def _gloo(self) -> list[Fact]:
        """Events name no group. But each group has threads of its own, made in the same order."""
        events = self._named("gloo:")
        callers = {event.tid for event, _ in self._steps} | {self._found.pid}
        threads = sorted({e.tid for e in events if type(e.tid) is int} - callers, key=int)
        names = [n for n, g in self._groups.items() if "gloo" in g.get("backend_config", "gloo")]
        group_of: dict[object, str] = {}
        if len(threads) == _THREADS_OF_A_GLOO_GROUP * len(names):
            group_of = {t: names[n // _THREADS_OF_A_GLOO_GROUP] for n, t in enumerate(threads)}
        return [self._mark(Traced.TIMED, event, group_of.get(event.tid)) for event in events]

    def _kernels(self, called: set[str]) -> list[Fact]:
        kernels = sorted(self._found.kernels, key=_start_us)
        rows = []
        for event, overlapped_us in zip(kernels, self._overlaps_us(kernels), strict=True):
            args, named = args_of(event.args), _NCCL_KERNEL.match(event.name or "")
            op = nccl_name(str(args.op or (named and named[1]) or "Generic"))
            if op == BATCH and "AllToAll" in called and called.isdisjoint((SEND, RECV, BATCH)):
                op = "AllToAll"
            # As in the Inspector's records, one rank's share of a gather or a scatter.
            elements = _whole(args.outputs if op in ("ReduceScatter", RECV) else args.inputs)
            width = element_bytes(str(args.dtype))
            # A kernel can run long after the step that launched it has ended on the CPU.
            launched_us = self._found.launched_us.get(_whole(args.correlation) or -1)
            columns = {
                "op": op,
                "seq": _whole(args.seq),
                "peer": _whole({SEND: args.target, RECV: args.source}.get(op)),
                "step": self._step_at(launched_us or _start_us(event)),
                "size_bytes": elements * width if elements is not None and width else None,
                "overlapped_us": overlapped_us,
            }
            rows.append(self._row(Traced.TIMED, event, **columns, **self._place(args)))
        return rows

    def _overlaps_us(self, kernels: list[Event]) -> Iterable[float]:
        start, end = pl.col("start"), pl.col("end")
        spans = {"start": self._found.compute_starts_us, "end": self._found.compute_ends_us}
        if not kernels or not spans["start"]:
            return [0.0] * len(kernels)
        busy = (
            pl.DataFrame({name: times.tolist() for name, times in spans.items()})
            .sort("start")
            .with_columns(start=pl.max_horizontal(start, end.cum_max().shift(1)))
            .filter(end > start)
            .with_columns(length=end - start, total=(end - start).cum_sum())
        )

        def busy_until(times_us: list[float]) -> pl.Series:
            wanted = pl.Series(times_us)
            last = busy["start"].search_sorted(wanted, "right").cast(pl.Int64) - 1
            span = busy[last.clip(0)]
            return span["total"] - (span["end"] - wanted).clip(0, span["length"])

        starts_us = [_start_us(event) for event in kernels]
        ends_us = [_start_us(event) + (event.dur or 0) for event in kernels]
        return busy_until(ends_us) - busy_until(starts_us) if len(busy) else [0.0] * len(kernels)

    def _place(self, args: Args) -> Fact:
        """The group of an operation, and this rank's place in it."""
        name = "" if args.group is None else str(args.group)
        key = name, str(args.members or ""), _whole(args.group_size, _MAX_RANKS)
        if key not in self._places:
            self._places[key] = self._find_place(*key, args.description)
        return self._places[key]

    def _find_place(self, name: str, listed: str, size: int | None, description: Any) -> Fact:
        if not name and len(self._groups) == 1 == self._info.get("pg_count", 1):
            name = next(iter(self._groups))
        config = self._groups.get(name, {})
        size = size or _whole(config.get("pg_size"), _MAX_RANKS)
        members = [int(n) for n in re.findall(r"\d{1,7}", str(config.get("ranks") or listed))]
        if size and size == self._world and len(members) != size:
            members = list(range(size))
        elif size and len(members) > 2 and len(members) != size:
            # A long list is shortened, and then is only known if its ends fit one stride.
            strided = range(members[0], members[-1] + 1, max(members[1] - members[0], 1))
            members = list(strided) if len(strided) == size else []
        description = description or config.get("pg_desc")
        return {
            # Groups that were split from one parent can share a name.
            "group": f"{name} of rank {members[0]}" if name and members and members[0] else name,
            "description": None if description in (None, "", "undefined") else str(description),
            "group_size": size or len(members) or None,
            "group_rank": members.index(self._rank) if self._rank in members else None,
        }


def _start_us(event: Event) -> float:
    return event.ts or 0.0


def _whole(value: object, highest: int = MAX_COUNT // 16) -> int | None:
    """Every argument is optional, so one that makes no sense is only unknown."""
    try:
        return None if value is None else count(value, "an argument", highest)
    except InputError:
        return None


def _input_bytes(args: Args) -> int | None:
    try:
        dims, types = orjson.loads(bytes(args.dims)), orjson.loads(bytes(args.types))
        return _whole(math.prod(map(int, dims[0])) * (element_bytes(str(types[0])) or -1))
    except (ValueError, TypeError, LookupError):
        return None


FORMAT = Format("profiler_trace", recognises, read)
