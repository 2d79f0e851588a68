"""Slurm's `sacct --parsable` or `--parsable2`, with any delimiter and any choice of fields."""

import re
from typing import Any

from flopledger.core.errors import InputError
from flopledger.core.facts import ALLOCATIONS
from flopledger.core.frames import US_PER_S, Frames
from flopledger.core.hosts import expand_hosts
from flopledger.ingest.parsing.job_labels import MAX_GPUS, comment_labels, job_labels, job_state
from flopledger.ingest.parsing.sacct_records import JOB_ID, RecordSplitter
from flopledger.ingest.parsing.tables import Layout
from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.parsing.values import count
from flopledger.ingest.reading import Format, Reading
from flopledger.ingest.source import Source

_USED = frozenset(
    (
        *("jobid", "jobidraw", "jobname", "cluster", "user", "account", "comment", "state"),
        *("submit", "start", "end", "elapsed", "elapsedraw", "timelimit", "timelimitraw"),
        *("nodelist", "alloctres", "allocgres"),
    )
)
_DELIMITER = re.compile(r"\W+")
_STATES = "COMPLETED|FAILED|RUNNING|PENDING|TIMEOUT|CANCELLED|REQUEUED|NODE_FAIL|PREEMPTED|OUT_OF_"
_HEADERLESS = re.compile(rf"(?:^|[|]){JOB_ID}[|](?:.*[|])?({_STATES})")
_DURATION = re.compile(r"(?:(\d{1,5})-)?(?:(\d{1,4}):)?(\d\d):(\d\d)")
_NO_TIME = ("", "Unknown", "None", "0")
_MAX_SECONDS = 10**9


def _header(source: Source) -> Layout | None:
    for number, line in enumerate(source.head_text.split("\n")[:30], 1):
        if not (found := _DELIMITER.search(line := line.strip(" "))) or line[0] == "{":
            continue
        delimiter = found[0].strip(" ") or " "
        names = [cell.strip().lower() for cell in line.split(delimiter)]
        is_header = all(re.fullmatch(r"\w*", name) for name in names) and "sacct" not in names
        if is_header and {"jobid", "jobidraw"} & {*names} and len(_USED & {*names}) > 1:
            return Layout(names, delimiter, number)
    return None


def recognises(source: Source) -> bool:
    return bool(
        _header(source) or _HEADERLESS.search(source.head_text.lstrip()[:4096].split("\n")[0])
    )


def read(reading: Reading) -> Frames:
    layout = _header(reading.source) or _layout_from_flag(reading)
    if layout.delimiter == " ":
        raise InputError(
            "sacct's fixed-width output cuts its fields short; run sacct with --parsable2",
            layout.header_line,
        )
    rows, with_steps = [], set()
    splitter = RecordSplitter(layout.names, layout.delimiter, _USED)
    for line, record in splitter.records(reading, layout.header_line):
        job, is_step, _ = (record.get("jobid") or record["jobidraw"]).partition(".")
        try:
            # A step repeats its job's GPUs, so only allocations count.
            if is_step:
                with_steps.add(job)
            else:
                rows.append(parse_allocation(job, record, reading.times))
            reading.records += 1
        except InputError as error:
            reading.skip(line, error)
    reading.require_records("jobs")
    if orphans := with_steps - {row["job"] for row in rows}:
        reading.warn(f"{len(orphans):,} job(s) have steps but no allocation row, and are left out")
    _check_completeness(reading, layout.names, rows)
    return {ALLOCATIONS: ALLOCATIONS.from_rows(rows)}


def _layout_from_flag(reading: Reading) -> Layout:
    names = [name.partition("%")[0].strip().lower() for name in reading.columns or []]
    if not {"jobid", "jobidraw"} & {*names}:
        raise InputError("sacct output with no header; pass its --format fields as --columns", 1)
    first = reading.source.head_text.lstrip().split("\n")[0]
    # `--parsable` ends each line with the delimiter.
    return Layout(
        [*names, ""] if first.count("|") == len(names) and first.endswith("|") else names, "|", 0
    )


def _check_completeness(reading: Reading, names: list[str], rows: list[dict[str, Any]]) -> None:
    if not rows:
        return
    if not any(row["gpus"] for row in rows):
        # Zero would claim that these were CPU jobs, which the file does not show.
        for row in rows:
            row["gpus"] = None
        reading.warn(
            "no job shows a GPU: ask sacct for AllocTRES, check that the cluster's "
            "AccountingStorageTRES has gres/gpu, or pass --gpus"
        )
    if {"submit", "start"}.isdisjoint(names) and len({row["job"] for row in rows}) < len(rows):
        raise InputError("a job id repeats, and only Submit or Start can tell its attempts apart")


def parse_allocation(job: str, record: dict[str, str], clock: TimeReader) -> dict[str, Any]:
    """`record` has sacct's fields under their lower-case names."""
    times = {
        name: clock.epoch_us(text)
        for name in ("submit", "start", "end")
        if (text := record.get(name, "")) not in _NO_TIME
    }
    state = job_state(record.get("state", ""))
    elapsed_s = _seconds(record.get("elapsed", ""))
    if record.get("elapsedraw"):
        elapsed_s = count(record["elapsedraw"], "ElapsedRaw", _MAX_SECONDS)
    if elapsed_s is None and "start" in times and "end" in times:
        if times["end"] < times["start"]:
            raise InputError("End is before Start")
        elapsed_s = (times["end"] - times["start"]) // US_PER_S
    limit_s = _seconds(record.get("timelimit", ""))
    if re.fullmatch(r"[0-9]{1,9}", record.get("timelimitraw", "")):
        limit_s = 60 * int(record["timelimitraw"])
    hosts = record.get("nodelist", "").replace("None assigned", "")
    expand_hosts(hosts)
    gpus, gpu_model = allocated_gpus(record)
    return {
        "job": job,
        "cluster": record.get("cluster", ""),
        "raw_id": record.get("jobidraw"),
        "name": record.get("jobname"),
        "state": state,
        "elapsed_s": elapsed_s,
        "time_limit_s": limit_s,
        "hosts": hosts,
        "gpus": gpus,
        **job_labels({"user": record.get("user"), "team": record.get("account")}),
        "gpu_model": gpu_model,
        **comment_labels(record.get("comment", "")),
        **times,
    }


def _seconds(text: str) -> int | None:
    if not (match := _DURATION.fullmatch(text)):
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def allocated_gpus(record: dict[str, str]) -> tuple[int | None, str | None]:
    """The count, and the type if there is just one. Typed entries repeat the untyped count."""
    text = record.get("alloctres", "")
    entries = re.findall(r"(?:^|,)gres/gpu(?::([^=,]+))?=([^,]*)", text)
    if not entries:
        entries = re.findall(r"(?:^|,)gpu:(?:([^:,]+):)?(\d+)", record.get("allocgres", ""))
    if not entries:
        return (0 if text else None), None
    counts = {kind: _tres_count(number) for kind, number in entries}
    total = counts.pop("") if "" in counts else sum(counts.values())
    return total, next(iter(counts)) if len(counts) == 1 else None


def _tres_count(text: str) -> int:
    """Without --noconvert, sacct can write 2048 as 2K."""
    if match := re.fullmatch(r"(\d{1,4}(?:\.\d+)?)K", text):
        return round(float(match[1]) * 1024)
    return count(text, "gres/gpu", MAX_GPUS)


FORMAT = Format("sacct", recognises, read)
