"""One statement of who is where, from the agent, a saved object or the user's inventory."""

from collections.abc import Mapping
from typing import Any

from flopledger.core.errors import InputError
from flopledger.core.place_facts import Named
from flopledger.ingest.parsing.job_labels import MAX_GPUS
from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.parsing.values import count, is_blank

_TEXTS = ("name", "host", "cluster", "pod", "rack", "switch", "nvlink_domain", "gpu_model", "gpu")
_COUNTS = {"gpus": MAX_GPUS, "gpu_index": 1023, "pid": 2**31}


def parse_place(record: Mapping[str, Any], times: TimeReader) -> dict[str, Any]:
    """A row of PLACE_FACTS. It holds from `time`, or always if that is absent or zero."""
    fields = {name: value for name, value in record.items() if not is_blank(value)}
    if fields.get("kind") not in tuple(Named):
        raise InputError(f"a place's kind is one of {', '.join(Named)}")
    if "name" not in fields:
        raise InputError("the place has no name")
    row: dict[str, Any] = {name: str(fields[name]).strip() for name in _TEXTS if name in fields}
    row |= {name: count(fields[name], name, top) for name, top in _COUNTS.items() if name in fields}
    start_us, end_us = (times.epoch_us(str(fields.get(key, 0))) or None for key in ("time", "end"))
    if start_us and end_us:
        end_us = max(start_us, end_us)
    return row | {
        "kind": str(fields["kind"]),
        "start": start_us,
        "end": end_us,
        "stay": start_us or 0,
    }
