"""Read PyTorch's Flight Recorder, the ring in which a process notes its collectives."""

from __future__ import annotations

import math
import pickle
import sys
from typing import Any

Entry = dict[str, Any]

_FIELDS = (
    *("record_id", "process_group", "collective_seq_id", "p2p_seq_id", "seq_id", "is_p2p"),
    *("profiling_name", "state", "retired", "time_created_ns", "duration_ms"),
    *("time_discovered_started_ns", "time_discovered_completed_ns"),
    *("input_sizes", "input_dtypes", "output_sizes", "output_dtypes"),
)
# Reading holds the interpreter for some 20 microseconds an entry, so this keeps it near 0.3%.
_PERIOD_S_PER_ENTRY = 0.007
_MIN_PERIOD_S = 2
_JOB_ENTRIES_PER_READ = 1_000_000
_JOB_ENTRIES_PER_S = 5_000
_MIN_ENTRIES, _MAX_ENTRIES = 128, 2000
_MAX_PENDING = 32
_MAX_LISTED_MEMBERS = 64


def entries_per_read(world_size: int) -> int:
    return min(max(_JOB_ENTRIES_PER_READ // world_size, _MIN_ENTRIES), _MAX_ENTRIES)


def read_period_s(world_size: int, held: int) -> int:
    """A power of two, so that all ranks read, and pause, at the same moments."""
    volume_s = world_size * entries_per_read(world_size) / _JOB_ENTRIES_PER_S
    return 1 << math.ceil(math.log2(max(_MIN_PERIOD_S, held * _PERIOD_S_PER_ENTRY, volume_s)))


class FlightRecorder:
    def __init__(self) -> None:
        self.held = 0
        self.timeout_s: float | None = None
        """The shortest after which PyTorch gives up on a collective."""
        self._sent: dict[str, int] = {}

    def enqueued(self) -> list[Any]:
        """Changes whenever a collective is called, and is cheap to read."""
        statuses = (dump.get("pg_status", {}) for dump in _dumps(False).values())
        return [group.get("last_enqueued_collective") for s in statuses for group in s.values()]

    def news(self, rank: int, world_size: int) -> dict[str, Any] | None:
        """The latest operations that have finished since the last call."""
        fresh: list[Entry] = []
        dumps = self._read()
        for ring, dump in dumps.items():
            entries = [e for e in dump["entries"] if e["record_id"] > self._sent.get(ring, -1)]
            while entries and not _is_finished(entries[-1]):
                entries.pop()
            if entries:
                self._sent[ring] = entries[-1]["record_id"]
            fresh += entries
        fresh.sort(key=lambda entry: entry["time_created_ns"])
        return _message(fresh[-entries_per_read(world_size) :], rank) if fresh else None

    def pending(self, rank: int) -> dict[str, Any] | None:
        """What has not finished, and how far each group has got."""
        entries = [entry for dump in self._read().values() for entry in dump["entries"]]
        entries.sort(key=lambda entry: entry["time_created_ns"])
        done = {_lane(e): at for at, e in enumerate(entries) if _is_finished(e)}
        # The members of a batch are never marked, but a group finishes its operations in order.
        waiting = [at for at, e in enumerate(entries) if at > done.get(_lane(e), -1)]
        last = {_lane(entry): at for at, entry in enumerate(entries)}
        chosen = sorted({*done.values(), *waiting[:_MAX_PENDING], *last.values()})
        return _message([entries[at] for at in chosen], rank) if chosen else None

    def _read(self) -> dict[str, dict[str, Any]]:
        dumps = {ring: dump for ring, dump in _dumps(True).items() if dump.get("entries")}
        entries = [entry for dump in dumps.values() for entry in dump["entries"]]
        self.held = len(entries)
        timeouts_ms = {_lane(entry): entry.get("timeout_ms") for entry in entries}
        self.timeout_s = min((ms / 1e3 for ms in timeouts_ms.values() if ms), default=None)
        return dumps


def _dumps(with_entries: bool) -> dict[str, dict[str, Any]]:
    """NCCL has a ring of its own, and the other backends share one."""
    c10d = getattr(getattr(sys.modules.get("torch"), "_C", None), "_distributed_c10d", None)
    # These bytes come from this process's own PyTorch.
    return {
        name: pickle.loads(getattr(c10d, name)(with_entries, False, False))
        for name in ("_dump_nccl_trace", "_dump_fr_trace")
        if hasattr(c10d, name)
    }


def _is_finished(entry: Entry) -> bool:
    return bool(entry.get("retired")) or entry.get("state") == "completed"


def _lane(entry: Entry) -> str:
    return str(entry["process_group"][0])


def _message(entries: list[Entry], rank: int) -> dict[str, Any]:
    """The entries by column, and this rank's place in each of their groups."""
    names = set(map(_lane, entries))
    world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
    groups = {}
    for group, ranks in list(getattr(world, "pg_group_ranks", {}).items()):
        # A group that this rank is not in is there as a bare number.
        if rank in ranks and group.group_name in names:
            own = {"size": len(ranks), "rank": ranks[rank]}
            # Every rank listing a large group would be quadratic.
            is_listed = len(ranks) <= _MAX_LISTED_MEMBERS or ranks[rank] < 2
            groups[group.group_name] = {**own, "members": list(ranks)} if is_listed else own
    columns = {name: [entry.get(name) for entry in entries] for name in _FIELDS}
    return {
        "groups": groups,
        "entries": {n: c for n, c in columns.items() if any(value is not None for value in c)},
    }
