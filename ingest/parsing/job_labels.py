"""The optional facts about a job that event tables and Slurm comments share."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from flopledger.core.errors import InputError
from flopledger.core.facts import JOB_LABELS
from flopledger.core.frames import INT
from flopledger.core.redaction import without_secrets
from flopledger.ingest.parsing.values import count, is_blank

MAX_GPUS = 10**7


def job_labels(fields: Mapping[str, object]) -> dict[str, Any]:
    return {
        name: count(fields[name], name, 2**31) if dtype == INT else _text(name, fields[name])
        for name, dtype in JOB_LABELS.items()
        if not is_blank(fields.get(name))
    }


def _text(name: str, value: object) -> str:
    """A model can be given by its address. Names stay whole, since they tell jobs apart."""
    return without_secrets(str(value)) if name == "model" or "://" in str(value) else str(value)


def usable_labels(pairs: Iterable[tuple[str, str]]) -> dict[str, Any]:
    """Comments and annotations are free text, and need not be meant for us."""
    labels: dict[str, Any] = {}
    for name, value in pairs:
        with suppress(InputError):
            labels |= job_labels({name: value})
    return labels


def comment_labels(comment: str) -> dict[str, Any]:
    return usable_labels(re.findall(r"(?:^|[\s,;])(?:flopledger\.)?(\w+)=([^\s,;]+)", comment))


def job_state(text: str) -> str | None:
    """`CANCELLED by 1300204` is CANCELLED."""
    words = text.upper().split()
    return words[0].rstrip("+") if words else None
