"""What `doctor` found, as text."""

from collections.abc import Iterator
from typing import Any

from flopledger.dashboards.wording import counted, printable

_INDENT = " " * 14


def render_checkup(checkup: dict[str, Any]) -> str:
    lines = [f"Sources of the job {checkup['job_id']}" if checkup["job_id"] else "Sources"]
    for source in checkup["sources"]:
        lines += _source(source)
    lines += ["", "Left out in the last day" + ("" if checkup["rejections"] else ": nothing")]
    lines += [
        f"{r['cause']}: {r['records']:,}, such as {r['example']}" for r in checkup["rejections"]
    ]
    return "\n".join(map(printable, [*lines, "", disk_sentence(checkup["disk"])]))


def last_heard(source: dict[str, Any]) -> str | None:
    if source["age_s"] is None:
        return None
    hosts = source["hosts"]
    origin = counted(hosts, "host") if hosts else counted(source["streams"], "stream")
    return f"{origin}, last {age(source['age_s'])} ago"


def _source(source: dict[str, Any]) -> Iterator[str]:
    text = ": ".join(filter(None, (source["status"], last_heard(source))))
    yield f"{source['name']:{len(_INDENT)}}{text}"
    if source["stale_hosts"]:
        yield f"{_INDENT}Stale on {', '.join(source['stale_hosts'])}: check the collector there."
    if source["status"] in ("missing", "stale"):
        yield f"{_INDENT}Adds {source['adds']}."
        yield f"{_INDENT}{source['how']}"


def age(seconds: int) -> str:
    for unit_s, unit in ((86_400, "days"), (3600, "h"), (60, "min")):
        if seconds >= 2 * unit_s:
            return f"{seconds // unit_s} {unit}"
    return f"{max(seconds, 0)} s"


def _size(size_bytes: float) -> str:
    unit_bytes, unit = next(
        (pair for pair in ((1e12, "TB"), (1e9, "GB")) if size_bytes >= pair[0]), (1e6, "MB")
    )
    return f"{size_bytes / unit_bytes:,.1f} {unit}"


def disk_sentence(disk: dict[str, Any]) -> str:
    if disk["bytes_per_day"] is None:
        return "Disk: no projection yet, since too little live data came in the last hour."
    kept = (
        f"kept {counted(disk['retention_days'], 'day')}"
        if disk["retention_days"]
        else "kept for ever"
    )
    return (
        f"Disk: at the last hour's rate, facts take {_size(disk['bytes_per_day'])} a day, and "
        f"{_size(disk['bytes_in_a_year'])} after a year with telemetry {kept}."
    )
