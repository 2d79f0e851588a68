"""The text report's lines on a job's attempts, its charges and its finish."""

from collections.abc import Iterator

from flopledger.core.durations import duration
from flopledger.core.frames import S_PER_HOUR
from flopledger.core.results import Cause
from flopledger.dashboards.blocks import Row
from flopledger.dashboards.wording import LABEL_WIDTH, field, number, percent, table

_MAX_LISTED = 10
_MAX_DETAILS = 3
_HEADER = ("#", "Ended by", "Charged to", "GPU-hours", "Queued", "Noticed", "Redone")


def charges(job: Row, width: int) -> list[str]:
    owed = sorted((job["charged"] or {}).items(), key=lambda pair: -pair[1])
    parts = [f"{party} {number(seconds / S_PER_HOUR)}" for party, seconds in owed if seconds]
    return field("Charged to", f"{', '.join(parts)} GPU-hours", width) if parts else []


def attempt_lines(job: Row, width: int, *, in_full: bool) -> Iterator[str]:
    attempts = job["attempt_details"]
    if len(attempts) == 1:
        yield from _lone_attempt(attempts[0], width)
    if len(attempts) < 2:
        return
    shown = attempts[-_MAX_LISTED:]
    for at, line in enumerate(table(_HEADER, [_cells(attempt) for attempt in shown], 3)):
        yield ("" if at else "Attempts").ljust(LABEL_WIDTH) + line
    if len(shown) < len(attempts):
        yield from field("", f"The {len(attempts) - len(shown):,} earlier are in --json.", width)
    by_detail: dict[str, list[str]] = {}
    for attempt in shown:
        if in_full and attempt["cause_detail"]:
            by_detail.setdefault(attempt["cause_detail"], []).append(f"#{attempt['attempt']}")
    for detail, numbers in list(by_detail.items())[-_MAX_DETAILS:]:
        yield from field("", f"{', '.join(numbers)}: {detail}", width)


def _lone_attempt(attempt: Row, width: int) -> Iterator[str]:
    if attempt["queue_s"]:
        yield from field("Queued", duration(attempt["queue_s"]), width)
    if attempt["cause"] in (None, Cause.COMPLETED):
        return
    text = attempt["cause"]
    if attempt["detection_s"]:
        text += f", {duration(attempt['detection_s'])} after its last progress"
    text += f"; charged to {attempt['charged_to']}. {attempt['cause_detail'] or ''}"
    yield from field("Ended by", text, width)


def _cells(attempt: Row) -> list[str]:
    shown = (
        (attempt["attempt"], str),
        (attempt["cause"], str),
        (attempt["charged_to"], str),
        (attempt["gpu_hours"], number),
        (attempt["queue_s"], duration),
        (attempt["detection_s"], duration),
        (attempt["repeated_steps"], "{:,}".format),
    )
    return ["-" if value is None else show(value) for value, show in shown]


def finish(job: Row, width: int) -> list[str]:
    if job["remaining_s"] is None:
        return []
    text = f"Step {job['target_step']:,} is {duration(job['remaining_s'])} away"
    text += f" at the recent goodput of {percent(job['recent_goodput'])}"
    if job["expected_end"]:
        text += f": {job['expected_end'][:16].replace('T', ' ')} UTC"
    return field("Finish", text + ".", width)
