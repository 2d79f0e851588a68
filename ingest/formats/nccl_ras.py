"""Snapshots from `ncclras -f json`: one, or several appended to one file."""

import re
from typing import Any

from flopledger.core.errors import InputError
from flopledger.core.facts import RAS_RANKS
from flopledger.core.frames import Frames
from flopledger.ingest.parsing.values import count, is_json_with, json_object
from flopledger.ingest.reading import Format, Reading
from flopledger.ingest.source import Source

# NCCL 2.28.9 leaves out a comma in each missing rank.
_NO_COMMA = re.compile(r'(?<=[\w"])(?=\r?\n *"\w+":)')
_NEXT_SNAPSHOT = re.compile(r'(?<=\})\s*(?=\{\s*"nccl_version")')
_IN_PROGRESS = 7  # ncclInProgress


def recognises(source: Source) -> bool:
    return is_json_with(source, "nccl_version", "timestamp", "communicators")


def read(reading: Reading) -> Frames:
    rows = []
    for number, text in enumerate(_NEXT_SNAPSHOT.split(reading.source.read_text()), 1):
        try:
            rows += _ranks(json_object(_NO_COMMA.sub(",", text)), reading)
            reading.records += 1
        except InputError as error:
            reading.skip(number, error, "snapshot")
        except KeyError as error:
            reading.skip(number, f"it has no {error}", "snapshot")
        except (TypeError, AttributeError) as error:
            reading.skip(number, f"not of a known layout: {error}", "snapshot")
    reading.require_records("snapshots")
    return {RAS_RANKS: RAS_RANKS.from_rows(rows)}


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
        }
        for comm in snapshot["communicators"]
        for rank in (*comm["ranks"], *comm.get("missing_ranks", ()))
    ]


def _gpu_index(rank: dict[str, Any]) -> int | None:
    """`cuda_dev` counts only the visible GPUs, so it cannot stand in."""
    index = rank.get("nvml_dev", -1)
    return None if index == -1 else count(index, "nvml_dev")


def _launches(rank: dict[str, Any]) -> int | None:
    if "collective_counts" not in rank:
        return None
    return count(sum(count(n, op) for op, n in rank["collective_counts"].items()), "the count")


def _state(status: dict[str, Any]) -> str:
    if "init_state" not in status:
        missing = "unresponsive" if status["unresponsive"] else "absent"
        return "dead" if status.get("considered_dead") else missing
    if {status["init_state"], status.get("async_error", 0)} - {0, _IN_PROGRESS}:
        return "error"
    if status.get("abort_flag"):
        return "aborted"
    if status.get("finalize_called") or status.get("destroy_flag"):
        return "finishing"
    return "starting" if status["init_state"] else "running"


FORMAT = Format("nccl_ras", recognises, read, is_side_file=True)
