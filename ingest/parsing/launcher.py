"""What launchers, batch scripts and Slurm add to any trainer's log."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from flopledger.core.errors import InputError
from flopledger.core.facts import Kind
from flopledger.core.failures import read_error
from flopledger.ingest.parsing.logs import fact, setting
from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.reading import Fact

STAMP = r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(?:[.,]\d+)?"
# `55: `, `[default3]:`, `[rank0]:`, `host: `, `[1,0]<stdout>:` and `kubectl logs --timestamps`.
PREFIX = r"(?:\s*(?:[\w.-]+: |\[[\w,]+\](?:<\w+>)?:|\[pod/\S+\] |\d{4}-\S+Z )){0,3}\s*"

_DATE = r"\w{3} \w{3} +\d\d? \d\d:\d\d:\d\d (?:[AP]M )?(?:[A-Z+\d-]+ )?\d{4}"
# Only a date that the script printed for its own sake: `uname` and `nvcc` print build dates.
_SHELL_DATE = re.compile(
    rf"\[?({_DATE})(?:\]|\s*$)"
    rf"|(?i:(?:job )?(?:start|end|begin|finish)[a-z ]{{0,60}})[:= ]+({_DATE})\s*$"
)
_LOGGER_STAMP = re.compile(rf"{PREFIX}(?:\[titan\] |\[NeMo \w |\[)?({STAMP})(?:[\] ]|: [IWEF] )")
_ZONED_STAMP = re.compile(rf"{STAMP}(?:Z|[+-]\d\d:?\d\d)?")
_RANK = re.compile(r"^\s*(\d+): |\[(?:rank|default|\d+,)(\d+)\]")
# In torchrun's summary of a failure.
_FAILED_AT = re.compile(r" time {6}: (\d{4}-\d\d-\d\d_\d\d:\d\d:\d\d)")
_CANCELLED = re.compile(
    rf"\*\*\* (?:JOB|STEP) (\d++)\S* ON \S+ CANCELLED AT ({STAMP})(?: DUE TO (\w[\w ]*\w))?"
)
_CANCEL_STATES = {
    "TIME LIMIT": "TIMEOUT",
    "PREEMPTION": "PREEMPTED",
    "NODE FAILURE": "NODE_FAIL",
    "JOB REQUEUE": "REQUEUED",
    "TASK FAILURE": "FAILED",
}
_FAILURES = {
    "Watchdog caught collective operation timeout": "watchdog",
    "CUDA out of memory": "out_of_memory",
    "watchdog got stuck": "watchdog",
    "oom_kill event": "out_of_memory",
    "oom-kill event": "out_of_memory",
    "[CUDA ERROR] at file": "abort",
    "terminate called after throwing": "abort",
    "Segmentation fault": "abort",
    "Traceback (most recent call last)": "traceback",
    "ChildFailedError": "launcher",
    "failed (exitcode: ": "launcher",
    " Killed                  ": "launcher",
    "srun: error: ": "launcher",
    "exits with return code = ": "launcher",
}
_FAILURE = re.compile("|".join(map(re.escape, _FAILURES)))
# A row of nvidia-smi's table, which batch scripts often print. It cuts long names short.
_SMI_ROW = re.compile(r"\| +\d+ +((?:NVIDIA|Tesla) [^|]{1,40}?)(?:[ -]?\w*\.{3})? +(?:On|Off) +\|")
_WAITED = re.compile(r"ran for (\d{1,9}) milliseconds before timing out")
_JOB_ID = re.compile(r"SLURM_JOB_?ID[=:] ?(\d+)")


def shows_an_end(text: str) -> bool:
    return bool(_CANCELLED.search(text) or _FAILURE.search(text))


def rank(prefix: str) -> str:
    """The launchers' labels of the process that printed a line, such as `9/3`."""
    return "/".join(task or local for task, local in _RANK.findall(prefix[:200]))


def stamp_us(prefix: str, times: TimeReader) -> int | None:
    """The time nearest the message, whether its logger wrote it or a launcher did."""
    stamps = _ZONED_STAMP.findall(prefix)
    return times.epoch_us(stamps[-1]) if stamps else None


def step(prefix: str, times: TimeReader, done: int, **columns: Any) -> Fact:
    """`done` steps are complete, says a message that has `prefix` in front of it."""
    columns["time"] = columns.get("time") or stamp_us(prefix, times)
    return fact(Kind.STEP, rank(prefix), step=done, **columns)


def parse_line(text: str, times: TimeReader) -> Iterator[Fact]:
    return map(dict, _remembered(text, times))


@lru_cache(maxsize=1)
def _remembered(text: str, times: TimeReader) -> tuple[Fact, ...]:
    """Every trainer's parser asks about the same line of a live stream in turn."""
    return tuple(_facts(text, times))


def _facts(text: str, times: TimeReader) -> Iterator[Fact]:
    # A stray date that cannot be read is not worth losing the rest of its line.
    with suppress(InputError):
        if match := _SHELL_DATE.match(text):
            yield fact(Kind.SHELL_CLOCK, time=times.epoch_us(match[1] or match[2]))
        elif match := _LOGGER_STAMP.match(text):
            yield fact(Kind.CLOCK, time=times.epoch_us(match[1]))
        elif "time      : " in text and (match := _FAILED_AT.search(text)):
            yield fact(Kind.END, "launcher", value="FAILED", time=times.epoch_us(match[1]))
    if error := read_error(text):
        waited_s = int(match[1]) / 1e3 if (match := _WAITED.search(text)) else None
        yield fact(Kind.ERROR, error[0].value, value=error[1], duration_s=waited_s)
    if "CANCELLED AT" in text and (match := _CANCELLED.search(text)):
        state = _CANCEL_STATES.get(match[3], "CANCELLED")
        yield setting("slurm_job_id", match[1])
        yield fact(Kind.END, "slurm", value=state, time=times.epoch_us(match[2]))
    elif match := _FAILURE.search(text):
        yield fact(Kind.END, _FAILURES[match[0]], value="FAILED")
    elif "SLURM_JOB" in text and (match := _JOB_ID.search(text)):
        yield setting("slurm_job_id", match[1])
    elif " | " in text and (match := _SMI_ROW.search(text)):
        is_cut_short = "..." in match[0]
        if not is_cut_short or "SXM" in match[0]:
            yield setting("gpu_model", match[1])
