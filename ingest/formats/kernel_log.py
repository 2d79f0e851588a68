"""The NVIDIA driver's Xid lines in dmesg, syslog or journal output. Each line stands alone."""

import re
from collections.abc import Iterable
from contextlib import suppress

from flopledger.core.errors import InputError
from flopledger.core.facts import GPU_XIDS
from flopledger.core.frames import Frames
from flopledger.core.hosts import short_host
from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.parsing.values import json_object
from flopledger.ingest.reading import Fact, Format, Reading
from flopledger.ingest.source import Source

_ADDRESS = (
    r"(?:PCI:)?(?:[0-9a-f]{0,4}(?P<domain>[0-9a-f]{4}):)?"
    r"(?P<slot>[0-9a-f]{2}:[0-9a-f]{2})(?:\.\d)?"
)
_XID_START = re.compile(r"NVRM:\s+Xid\s+\(", re.IGNORECASE)
_XID = re.compile(
    rf"NVRM:\s+Xid\s+\({_ADDRESS}(?: [^()]*)?\):\s+(?P<code>\d{{1,3}})(?:,|\s)\s*(?P<rest>.*)",
    re.IGNORECASE,
)
_NAMING = re.compile(rf"NVRM:\s+GPU at {_ADDRESS}:\s+GPU-(?P<uuid>[0-9a-f-]{{36}})", re.IGNORECASE)
_PROCESS = re.compile(r"pid='?(?:(\d{1,10})|<unknown>)'?, *(?:name=([^,]*), *)?")
_DATED = re.compile(
    r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[-+]\d\d:?\d\d| UTC)?"
    r"|[A-Za-z]{3} [A-Za-z]{3} +\d\d? \d\d:\d\d:\d\d \d{4}"
    r"|(?<![\d.])\d{10}\.\d{6}"
)
# The word before `kernel:` is the host, unless it is the end of the time.
_HOST = re.compile(r"(?:^|\s)(\w[\w.-]*) (?:kern\.\w+ )?kernel(?::| - )")
_PARALLEL_SHELL_HOST = re.compile(r"([A-Za-z][\w.-]*): +[\[<]")
_NOT_A_HOST = re.compile(r"[\d.]{1,6}|\d{10}\.\d+|localhost.*|.*\.(log|txt)")
_DRIVER_LOADED = "NVRM: loading NVIDIA"
_MAX_MESSAGE_CHARS = 1000


def xid_rows(
    text: str, *, host: str | None, time_us: int | None, times: TimeReader
) -> Iterable[Fact]:
    """What one record says. `host` and `time_us` are its sender's, for a line that lacks its own.

    Raises InputError for an Xid line that is cut short.
    """
    if "NVRM" not in text:
        return []
    if text.lstrip().startswith("{"):
        text, host, time_us = _from_journal_json(text, host, time_us, times)
    rows: list[Fact] = []
    for line in text.splitlines():
        if not (match := _XID.search(line) or _NAMING.search(line)):
            if _XID_START.search(line):
                raise InputError("an Xid line with no PCI address or code")
            continue
        prefix = line[: match.start()][-200:]
        named = _host(prefix) or host
        dated_us = _time_us(prefix, times)
        rows.append(
            {
                "node": short_host(named or ""),
                "host": named,
                "pci": f"{match['domain'] or '0000'}:{match['slot']}".lower(),
                "time": time_us if dated_us is None else dated_us,
                "prefix": prefix.strip(),
                **_content(match),
            }
        )
    return rows


def _content(match: re.Match[str]) -> Fact:
    if match.re is _NAMING:
        uuid = f"GPU-{match['uuid'].lower()}"
        return {"kind": "uuid", "code": 0, "uuid": uuid, "message": uuid}
    process = _PROCESS.match(match["rest"])
    return {
        "kind": "xid",
        "code": int(match["code"]),
        "pid": int(process[1]) if process and process[1] else None,
        "process": process[2] if process and process[2] != "<unknown>" else None,
        "message": match["rest"][:_MAX_MESSAGE_CHARS].strip(),
    }


def _host(prefix: str) -> str | None:
    match = _HOST.search(prefix) or _PARALLEL_SHELL_HOST.match(prefix)
    if not match or match[1] == "kernel" or _NOT_A_HOST.fullmatch(match[1]):
        return None
    return match[1]


def _time_us(prefix: str, times: TimeReader) -> int | None:
    """Seconds since boot, and syslog's dates with no year, are not times. `prefix` keeps them."""
    if match := _DATED.search(prefix):
        with suppress(InputError):  # a month's name in another language
            return times.epoch_us(match[0].replace(",", "."))
    return None


def _from_journal_json(
    text: str, host: str | None, time_us: int | None, times: TimeReader
) -> tuple[str, str | None, int | None]:
    record = json_object(text)
    if stamp := record.get("__REALTIME_TIMESTAMP"):
        time_us = times.epoch_us(str(stamp))
    return str(record.get("MESSAGE", "")), str(record.get("_HOSTNAME") or "") or host, time_us


def recognises(source: Source) -> bool:
    return any(
        "NVRM" in text and (_XID_START.search(text) or _DRIVER_LOADED in text)
        for _, text in source.lines()
    )


def read(reading: Reading) -> Frames:
    rows: list[Fact] = []
    for line, text in reading.source.lines():
        try:
            found = xid_rows(text, host=None, time_us=None, times=reading.times)
        except InputError as error:
            reading.skip(line, error)
            continue
        # With no host, one file for each node is the only safe reading.
        rows += [row | {"line": line, "node": row["node"] or reading.source.name} for row in found]
    reading.records = sum(row["code"] > 0 for row in rows)
    if reading.skipped:
        reading.require_records("Xid lines")
    return {GPU_XIDS: GPU_XIDS.from_rows(rows)}


FORMAT = Format("kernel_log", recognises, read)
