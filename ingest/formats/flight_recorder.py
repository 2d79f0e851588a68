"""PyTorch Flight Recorder dumps, as pickle or JSON, one for each rank."""

import re
from pathlib import Path
from typing import Any

from flopledger.core.errors import InputError
from flopledger.core.facts import RECORDER_ENTRIES, RECORDER_GROUPS
from flopledger.core.frames import Frames
from flopledger.ingest.parsing.plain_pickle import load_plain
from flopledger.ingest.parsing.times import checked_us
from flopledger.ingest.parsing.values import amount, count, is_json_with, json_object
from flopledger.ingest.reading import Format, Reading
from flopledger.ingest.source import Source

_RANK_IN_NAME = re.compile(r"(?<!\d)(\d{1,7})(\.[a-z]\w*)*$", re.IGNORECASE)
_ENDPOINTS = re.compile(r"\d+(?:->|<-)(\d+)")
_PICKLE_STARTS = tuple(b"\x80" + bytes([protocol]) for protocol in range(2, 6))


def recognises(source: Source) -> bool:
    if source.head.startswith(_PICKLE_STARTS):
        return b"pg_config" in source.head or b"profiling_name" in source.head
    return is_json_with(source, "pg_config", "version") or is_json_with(source, "profiling_name")


def read(reading: Reading) -> Frames:
    source = reading.source
    is_pickle = source.head.startswith(_PICKLE_STARTS)
    dump = load_plain(source.read_bytes()) if is_pickle else json_object(source.read_text())
    if not (named := _RANK_IN_NAME.search(Path(source.name).name)):
        raise InputError("a dump does not hold its rank, so its name must end in it, as in trace_3")
    rank = int(named[1])
    try:
        groups = [_group(rank, name, config) for name, config in dump["pg_config"].items()]
        members = {group["group"]: group["members"] for group in groups}
        if any(ranks and rank not in ranks for ranks in members.values()) and not any(
            rank in ranks for ranks in members.values()
        ):
            raise InputError(f"its name says rank {rank}, which is in none of its process groups")
        entries = [
            _entry(rank, ordinal, entry, members)
            for ordinal, entry in enumerate(dump.get("entries", []))
        ]
    except KeyError as error:
        raise InputError(f"not a whole Flight Recorder dump: it has no {error}") from None
    except (TypeError, AttributeError, IndexError, ValueError, OverflowError) as error:
        raise InputError(f"not a Flight Recorder dump of a known layout: {error}") from None
    _finish_overtaken(entries)
    reading.records = len(entries)
    # A frozen rank's dump has no entries, and must still show that the rank was dumped.
    groups = groups or [{"rank": rank, "group": "", "description": "", "members": []}]
    return {
        RECORDER_GROUPS: RECORDER_GROUPS.from_rows(groups),
        RECORDER_ENTRIES: RECORDER_ENTRIES.from_rows(entries),
    }


def _group(rank: int, name: Any, config: Any) -> dict[str, Any]:
    members = [int(number) for number in re.findall(r"\d{1,7}", str(config["ranks"]))]
    description = str(config.get("desc", ""))
    return {"rank": rank, "group": str(name), "description": description, "members": members}


def _entry(rank: int, ordinal: int, entry: Any, members: dict[str, list[int]]) -> dict[str, Any]:
    group = str(entry["process_group"][0])
    op, _, endpoints = str(entry["profiling_name"]).rpartition(":")[2].partition(" ")
    is_p2p = bool(entry.get("is_p2p", op in ("send", "recv")))
    sequence = "p2p_seq_id" if is_p2p else "collective_seq_id"
    seq = count(entry[sequence] if sequence in entry else entry["seq_id"], sequence)
    peer = None
    if match := _ENDPOINTS.search(endpoints):
        ranks = members.get(group)
        peer = ranks[int(match[1])] if ranks and int(match[1]) < len(ranks) else None
    duration_ms = entry.get("duration_ms")
    return {
        "rank": rank,
        "record": ordinal,
        "group": group,
        "seq": seq,
        "op": op,
        "is_p2p": is_p2p,
        "peer": peer,
        "finished": _finished(entry),
        "time": checked_us(int(entry["time_created_ns"]) // 1000),
        "duration_us": round(amount(duration_ms, "duration_ms", 1e9) * 1e3)
        if duration_ms
        else None,
    }


def _finished(entry: Any) -> bool:
    if entry["state"] == "completed":
        return True
    # Gloo has no events to poll, so retiring is its only sign of finishing. In NCCL an entry that
    # retired without completing has timed out.
    return bool(entry.get("retired")) and str(entry["profiling_name"]).startswith("gloo")


def _finish_overtaken(entries: list[dict[str, Any]]) -> None:
    """The members of a batch are never marked, but a group finishes its operations in order."""
    advanced = set()
    for entry in reversed(entries):
        if entry["finished"]:
            advanced.add(entry["group"])
        entry["finished"] = entry["group"] in advanced


FORMAT = Format("flight_recorder", recognises, read)
