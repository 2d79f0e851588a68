"""The optional facts about a job that event tables and Slurm comments share."""

from collections.abc import Mapping
from typing import Any

from flopledger.core.facts import JOB_LABELS
from flopledger.core.frames import INT
from flopledger.ingest.parsing.values import count, is_blank

MAX_GPUS = 10**7


def job_labels(fields: Mapping[str, object]) -> dict[str, Any]:
    return {
        name: count(fields[name], name, 2**31) if dtype == INT else str(fields[name])
        for name, dtype in JOB_LABELS.items()
        if not is_blank(fields.get(name))
    }


def job_state(text: str) -> str | None:
    """`CANCELLED by 1300204` is CANCELLED."""
    words = text.upper().split()
    return words[0].rstrip("+") if words else None
