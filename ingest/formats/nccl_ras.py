"""Snapshots from `ncclras`, as JSON or text: one, or several appended to one file."""

import re
from contextlib import suppress
from itertools import pairwise
from typing import Any

from flopledger.core.errors import InputError
from flopledger.core.facts import RAS_RANKS
from flopledger.core.frames import Frames
from flopledger.ingest.parsing import ras_text
from flopledger.ingest.parsing.json_values import json_object
from flopledger.ingest.parsing.values import count, real
from flopledger.ingest.reading import Format, Reading
from flopledger.ingest.source import Source

# NCCL 2.28.9 leaves out a comma in each missing rank.
_NO_COMMA = re.compile(r'(?<=[\w"])(?=\r?\n *"\w+":)')
_JSON_START = re.compile(r'(?=\{\s*"nccl_version")')
_TEXT_TABLE = re.compile(r"(?m)^ *Group +Comms +Nodes +Ranks +Ranks +Ranks +Status +Errors")
_TEXT_START = re.compile(r"(?m)^(?= *NCCL version \S+ compiled with)")
_CLOCK_LINE = re.compile(r"[\s#=*-]*(.{10,60}?)[\s#=*-]*")
_IN_PROGRESS = 7  # ncclInProgress


def recognises(source: Source) -> bool:
    return _is_json(source) or bool(_TEXT_TABLE.search(source.head_text))


def _is_json(source: Source) -> bool:
    head = source.head_text
    start = head.find("{", 0, 500)
    return start >= 0 and all(f'"{key}"' in head for key in ("nccl_version", "communicators"))


def read(reading: Reading) -> Frames:
    rows = []
    is_json, whole = _is_json(reading.source), reading.source.read_text()
    whole = re.sub(r"\r\n?", "\n", whole).replace("\xa0", " ")
    parts = (_JSON_START if is_json else _TEXT_START).split(whole)
    parts = parts if len(parts) > 1 else ["", whole]
    for number, (before, text) in enumerate(pairwise(parts), 1):
        try:
            if is_json:
                text = text[max(text.find("{"), 0) : text.rfind("}") + 1]
                rows += _ranks(json_object(_NO_COMMA.sub(",", text)), reading)
            else:
                time_us = _clock_us(before, reading) or number
                rows += [row | {"time": time_us} for row in ras_text.ranks_in(text)]
            reading.records += 1
        except InputError as error:
            reading.skip(number, error, "snapshot")
        except KeyError as error:
            reading.skip(number, f"it has no {error}", "snapshot")
        except (TypeError, AttributeError) as error:
            reading.skip(number, f"not of a known layout: {error}", "snapshot")
    reading.require_records("snapshots")
    return {RAS_RANKS: RAS_RANKS.from_rows(rows)}


def _clock_us(before: str, reading: Reading) -> int | None:
    """The text has no time, but a loop of `date; ncclras` gives each report one."""
    with suppress(InputError):
        if clock := _CLOCK_LINE.fullmatch(before.rstrip().rpartition("\n")[2][:200]):
            return reading.times.epoch_us(clock[1])
    return None


def _ranks(snapshot: dict[str, Any], reading: Reading) -> list[dict[str, Any]]:
    time_us = reading.times.epoch_us(str(snapshot["timestamp"]))
    return [
        {
            "time": time_us,
            # The first hash alone need not be unique.
            "comm": ":".join(map(str, filter(None, (comm["hash"], comm.get("secondary_hash"))))),
            "comm_rank": count(rank["rank"], "rank"),
            "comm_size": count(comm["size"], "size"),
            "host": str(rank["host"]),
            "pid": count(rank["pid"], "pid"),
            "gpu_index": _gpu_index(rank),
            "state": _state(rank["status"]),
            "launches": _launches(rank),
            "counts": " ".join(f"{op}={n}" for op, n in sorted(_counts(rank).items()) if n),
        }
        for comm in snapshot["communicators"]
        for rank in (*comm["ranks"], *comm.get("missing_ranks", ()))
    ]


def _gpu_index(rank: dict[str, Any]) -> int | None:
    """`cuda_dev` counts only the visible GPUs, so it cannot stand in."""
    index = rank.get("nvml_dev", -1)
    return None if real(index, "nvml_dev") == -1 else count(index, "nvml_dev")


def _counts(rank: dict[str, Any]) -> dict[str, int]:
    return {op: count(n, op) for op, n in rank.get("collective_counts", {}).items()}


def _launches(rank: dict[str, Any]) -> int | None:
    if "collective_counts" not in rank:
        return None
    return count(sum(_counts(rank).values()), "the count")


def _state(status: dict[str, Any]) -> str:
    if "init_state" not in status:
        missing = "unresponsive" if status["unresponsive"] else "absent"
        return "dead" if status.get("considered_dead") else missing
    init_state = count(status["init_state"], "init_state")
    if {init_state, count(status.get("async_error", 0), "async_error")} - {0, _IN_PROGRESS}:
        return "error"
    if status.get("abort_flag"):
        return "aborted"
    if status.get("finalize_called") or status.get("destroy_flag"):
        return "finishing"
    return "starting" if init_state else "running"


FORMAT = Format("nccl_ras", recognises, read)
