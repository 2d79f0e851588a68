"""Single values as Slurm writes them: states, and counts of GPUs."""

import re
from typing import NamedTuple

from flopledger.core.hosts import expand_gpu_indices
from flopledger.ingest.parsing.job_labels import MAX_GPUS, job_state
from flopledger.ingest.parsing.values import count

JOB_ID = r"\d+(?:_\d+|_\[[^\]|]*\]?|\+\d+)?(?:\.[\w+-]+)?"
OPEN_STATES = (
    *("PENDING", "RUNNING", "SUSPENDED", "COMPLETING", "CONFIGURING", "STOPPED", "SIGNALING"),
    *("STAGE_OUT", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT"),
)
STATES = (
    *("COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "BOOT_FAIL"),
    *("DEADLINE", "OUT_OF_MEMORY", "REQUEUED", "RESIZING", "REVOKED", *OPEN_STATES),
)
NO_VALUES = ("", "Unknown", "None", "N/A", "(null)", "None assigned", "INVALID")

_TRES_GPUS = re.compile(r"(?:^|,)\s*gres/gpu(?::([^=,]+))?=([^,]*)")
# Before 20.11, accounting could write `gpu` as its id.
_GRES_GPUS = re.compile(r"(?:gres[:/])?(?:gpu|7696487)((?::[^:=]+?)*?)(?:[:=](\d+(?:\.\d+)?K?))?")
_GRES_DETAIL = re.compile(r"(?:^|,)gpu(?::([^,(]*?))??(?::\d+)?\(IDX:([\d,-]+)\)")
_OUT_OF_SERVICE = {"down": "DOWN", "drain": "DRAIN", "drng": "DRAIN", "fail": "FAIL"}
_OUT_OF_SERVICE |= {"inval": "INVALID"}


class Gpus(NamedTuple):
    number: int | None = None
    model: str | None = None
    """Their type, if there is just one."""


def whole_state(text: str) -> str | None:
    """A narrow column cuts OUT_OF_MEMORY to `OUT_OF_ME+`."""
    state = job_state(text)
    meant = [name for name in STATES if state and name.startswith(state)]
    return meant[0] if state not in STATES and text.endswith("+") and len(meant) == 1 else state


def tres_gpus(tres: str) -> Gpus:
    """Typed entries repeat the untyped count. `gres/gpumem` and `gres/gpuutil` are no counts."""
    is_cut = tres.endswith("+")
    entries = _TRES_GPUS.findall(tres.rpartition(",")[0] if is_cut else tres)
    counts = {kind: _gpu_count(number) for kind, number in entries}
    if tres in NO_VALUES or (is_cut and "" not in counts):
        return Gpus()
    total = counts.pop("") if "" in counts else sum(counts.values())
    return Gpus(total, next(iter(counts)) if len(counts) == 1 else None)


def gres_gpus(gres: str) -> Gpus:
    """From `gpu:h100:8(S:0-1),nic:4`, or from a request such as `gres/gpu:8`."""
    if gres.endswith("+") and "(" not in gres:
        return Gpus()
    total, kinds = 0, set()
    for item in re.sub(r"\([^)]*(\)|$)", "", gres).split(","):
        if match := _GRES_GPUS.fullmatch(item.strip()):
            total += _gpu_count(match[2] or "1")
            kinds.add(match[1].replace(":no_consume", "").strip(":"))
    return Gpus(total, _only_model(kinds))


def _only_model(kinds: set[str]) -> str | None:
    return (next(iter(kinds)) or None) if len(kinds) == 1 else None


def _gpu_count(text: str) -> int:
    """Without --noconvert, Slurm can write 2048 as 2K."""
    if match := re.fullmatch(r"(\d{1,4}(?:\.\d+)?)K", text):
        return round(float(match[1]) * 1024)
    return count(text, "gres/gpu", MAX_GPUS)


def held_gpus(gres_by_hosts: list[tuple[str, str]]) -> tuple[str, Gpus]:
    """The controller's `gpu:a100:2(IDX:0,3)` for each host list, as `gpu_indices` and a count."""
    entries = [(hosts, *one) for hosts, gres in gres_by_hosts for one in _GRES_DETAIL.findall(gres)]
    indices = ";".join(f"{hosts}:{numbers}" for hosts, _, numbers in entries)
    number = sum(map(len, expand_gpu_indices(indices).values()))
    kinds = {kind for _, kind, _ in entries if not kind.isdigit()}
    return indices, Gpus(number or None, _only_model(kinds))


def outage_state(state: str) -> str | None:
    """From `drng`, `down*` or `IDLE+DRAIN`. A node that is only powered down is not out."""
    words = re.findall(r"[a-z_]+", state.lower())
    kinds = (kind for start, kind in _OUT_OF_SERVICE.items() for w in words if w.startswith(start))
    # sinfo prints this word in place of `down` or `drained` while a node is rebooted.
    return next(kinds, "DOWN" if {"reboot", "boot"}.intersection(words) else None)
