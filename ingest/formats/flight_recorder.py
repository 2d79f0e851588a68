"""PyTorch Flight Recorder dumps, as pickle or JSON, one for each rank."""

import math
import re
from itertools import groupby
from pathlib import Path
from typing import Any

from flopledger.core.errors import InputError
from flopledger.core.facts import RECORDER_ENTRIES, RECORDER_GROUPS
from flopledger.core.frames import Frames
from flopledger.core.operations import BATCH, P2P, RECV, element_bytes, nccl_name
from flopledger.ingest.parsing.json_values import is_json_with, json_object
from flopledger.ingest.parsing.plain_pickle import load_plain
from flopledger.ingest.parsing.times import checked_us
from flopledger.ingest.parsing.values import MAX_COUNT, amount, count
from flopledger.ingest.reading import Fact, Format, Reading
from flopledger.ingest.source import Source

_LAST_NUMBER = re.compile(r"(?<!\d)(\d{1,7})(\.[a-z]\w*)*$", re.IGNORECASE)
_NAMED_RANK = re.compile(r"rank[-_]?(\d{1,7})(?!\d)", re.IGNORECASE)
_ENDPOINTS = re.compile(r"\d(?:->|<-)(\d+)")
_PICKLE_STARTS = tuple(b"\x80" + bytes([protocol]) for protocol in range(2, 6))
_LIBRARY_FRAME = re.compile(r"[/\\]torch[/\\]|^torch/|^<|^\?\?")
_DEFAULT_GROUP = "0"
_MAX_RANKS = 2**22
_MAX_TEXT_CHARS = 300
_MAX_STACK_CHARS = 20_000


def recognises(source: Source) -> bool:
    if source.head.startswith(_PICKLE_STARTS):
        return b"pg_config" in source.head or b"profiling_name" in source.head
    return is_json_with(source, "pg_config", "version") or is_json_with(source, "profiling_name")


def read(reading: Reading) -> Frames:
    source = reading.source
    is_pickle = source.head.startswith(_PICKLE_STARTS)
    dump = load_plain(source.read_bytes()) if is_pickle else json_object(source.read_text())
    found = frames(dump, _rank_in(Path(source.name).name))
    reading.records = len(found[RECORDER_ENTRIES])
    return found


def _rank_in(name: str) -> int:
    last = _LAST_NUMBER.search(name)
    ranks = {int(number) for number in _NAMED_RANK.findall(name)}
    if last and ranks and int(last[1]) not in ranks:
        raise InputError(
            f"its name could mean rank {min(ranks)} or rank {int(last[1])}; end it in the rank"
        )
    if not last and len(ranks) != 1:
        raise InputError("a dump does not hold its rank, so its name must end in it, as in trace_3")
    return int(last[1]) if last else ranks.pop()


def frames(
    dump: Any,
    rank: int,
    *,
    host: str | None = None,
    taken_us: int | None = None,
    stack: str | None = None,
) -> Frames:
    """One snapshot of one rank. `stack` is what its main thread was doing then."""
    try:
        groups, entries = _groups_and_entries(dump, rank)
        groups[0]["stack"] = stack[-_MAX_STACK_CHARS:] if stack else None
        snapshot = {"rank": rank, "host": host, "taken": taken_us}
        return {
            RECORDER_GROUPS: RECORDER_GROUPS.from_rows([group | snapshot for group in groups]),
            RECORDER_ENTRIES: RECORDER_ENTRIES.from_rows(entries),
        }
    except KeyError as error:
        raise InputError(f"not a whole Flight Recorder dump: it has no {error}") from None
    except (TypeError, AttributeError, IndexError, ValueError, OverflowError) as error:
        raise InputError(f"not a Flight Recorder dump of a known layout: {error}") from None


def _groups_and_entries(dump: Any, rank: int) -> tuple[list[Fact], list[Fact]]:
    # The first versions list no groups.
    configs = dump.get("pg_config", {}) if "entries" in dump else dump["pg_config"]
    groups = [_group(name, config) for name, config in configs.items()]
    members = {group["group"]: group["members"] for group in groups}
    if any(members.values()) and not any(rank in ranks for ranks in members.values()):
        raise InputError(f"its name says rank {rank}, which is in none of its process groups")
    listed = dump.get("entries") or []
    first = count(listed[0].get("record_id", 0), "record_id") if listed else 0
    entries = [
        _entry(entry, rank, members) | {"rank": rank, "record": record}
        for record, entry in enumerate(listed, first)
    ]
    numbers = [int(entry.get("record_id", n)) for n, entry in enumerate(listed)]
    _finish_unclosed(entries, numbers)
    _finish_overtaken(entries)
    # A frozen rank's dump has no entries, and must still show that the rank was dumped.
    return groups or [{"group": "", "description": "", "members": []}], entries


def _group(name: Any, config: Any) -> Fact:
    members = [int(number) for number in re.findall(r"\d{1,7}", str(config["ranks"]))]
    return {"group": str(name), "description": str(config.get("desc") or ""), "members": members}


def _group_of(entry: Any, rank: int) -> str:
    if "process_group" in entry:
        return str(entry["process_group"][0])
    # Each process numbers its own groups, so only the first is the same one everywhere.
    return f"{entry['pg_id']} of rank {rank}" if entry["pg_id"] else _DEFAULT_GROUP


def _entry(entry: Any, rank: int, members: dict[str, list[int]]) -> Fact:
    group = _group_of(entry, rank)
    backend, _, call = str(entry["profiling_name"]).rpartition(":")
    op, _, endpoints = call.partition(" ")
    is_p2p = bool(entry.get("is_p2p", nccl_name(op) in P2P))
    sequence = "p2p_seq_id" if is_p2p else "collective_seq_id"
    peer = None
    if match := _ENDPOINTS.search(endpoints):
        # Some versions list no members for the default group.
        ranks = members.get(group) or (range(_MAX_RANKS) if group == _DEFAULT_GROUP else ())
        peer = ranks[int(match[1])] if int(match[1]) < len(ranks) else None
    end_ns, retired = entry.get("time_discovered_completed_ns"), bool(entry.get("retired"))
    # As in the Inspector's records, one rank's share of a gather or a scatter.
    side = "output" if nccl_name(op) in ("ReduceScatter", RECV) else "input"
    shapes = zip(entry.get("input_dtypes") or (), entry.get("input_sizes") or (), strict=False)
    return {
        "group": group,
        "seq": count(entry[sequence] if sequence in entry else entry["seq_id"], sequence),
        "op": op,
        "is_p2p": is_p2p,
        "peer": peer,
        # Gloo has no events to poll, so retiring is its only sign of finishing. In NCCL an entry
        # that retired without completing has timed out.
        "finished": entry["state"] == "completed" or (retired and backend == "gloo"),
        "time": _time_us(entry, "time_created_ns"),
        "duration_us": _microseconds(entry, "duration_ms"),
        "end": _time_us(entry, "time_discovered_completed_ns") if end_ns else None,
        "backend": backend,
        "retired": retired,
        "timeout_us": _microseconds(entry, "timeout_ms"),
        "size_bytes": _bytes(entry.get(f"{side}_dtypes"), entry.get(f"{side}_sizes")),
        "shape": " ".join(f"{dtype}{list(size)}" for dtype, size in shapes)[:_MAX_TEXT_CHARS],
        "caller": _caller(entry.get("frames") or ()),
    }


def _time_us(entry: Any, name: str) -> int:
    try:
        return checked_us(int(entry[name]) // 1000)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{name} is {str(entry[name])[:40]!r}, not a time") from None


def _microseconds(entry: Any, name: str) -> int | None:
    milliseconds = entry.get(name)
    return round(amount(milliseconds, name, 1e12) * 1e3) if milliseconds else None


def _bytes(dtypes: Any, sizes: Any) -> int | None:
    if not dtypes or not sizes or not (width := element_bytes(str(dtypes[0]))):
        return None
    total = sum(math.prod(map(int, size)) for size in sizes) * width
    return total if 0 <= total < MAX_COUNT else None


def _caller(stack: Any) -> str | None:
    """The innermost frame that is not PyTorch's own."""
    own = next((f for f in stack if not _LIBRARY_FRAME.search(str(f["filename"]))), None)
    text = own and f"{own['name']} ({own['filename']}:{own['line']})"[-_MAX_TEXT_CHARS:]
    return text and text.encode(errors="replace").decode()  # a path need not be UTF-8


def _finish_unclosed(entries: list[Fact], numbers: list[int]) -> None:
    """A dump of unfinished entries keeps a finished batch's members, without what closed it."""
    held = set(numbers)
    if not held or len(held) == max(held) - min(held) + 1:
        return
    pairs = zip(entries, numbers, strict=True)
    for (_, _, is_p2p), run in groupby(
        pairs, lambda p: (p[0]["group"], p[0]["seq"], p[0]["is_p2p"])
    ):
        batch = list(run)
        last, number = batch[-1]
        if is_p2p and len(batch) > 1 and nccl_name(last["op"]) != BATCH and number + 1 not in held:
            for entry, _ in batch:
                entry["finished"] = True


def _finish_overtaken(entries: list[Fact]) -> None:
    """The members of a batch are never marked, but NCCL finishes a stream's operations in order.

    A group has one stream, and one more for each peer of a send or receive outside a batch.
    """
    advanced, miscounted = set(), set()
    closers: dict[str, Fact] = {}
    batch_seqs: dict[str, int] = {}
    for entry in reversed(entries):
        group, peer = entry["group"], entry["peer"]
        if nccl_name(entry["op"]) == BATCH:
            closers[group] = entry
            batch_seqs.pop(group, None)
        elif entry["is_p2p"] and group in closers:
            if batch_seqs.setdefault(group, entry["seq"]) == entry["seq"]:
                peer = None
                miscounted |= set() if closers[group]["is_p2p"] else {group}
        else:
            closers.pop(group, None)
        if entry["finished"] and entry["backend"] != "gloo":
            advanced.add((group, peer))
        entry["finished"] |= (group, peer) in advanced
    # Some versions count a batch as a collective, and then no two ranks' numbers agree.
    for entry in entries:
        entry["is_p2p"] |= entry["group"] in miscounted


FORMAT = Format("flight_recorder", recognises, read)
