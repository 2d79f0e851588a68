"""The NVIDIA drivers' fault lines in dmesg, syslog or journal output. Each line stands alone."""

import re
from collections.abc import Iterable

from flopledger.core.errors import InputError
from flopledger.core.facts import GPU_XIDS
from flopledger.core.frames import Frames
from flopledger.core.hosts import short_host
from flopledger.ingest.parsing import kernel_prefix
from flopledger.ingest.parsing.json_values import json_object
from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.reading import Fact, Format, Reading
from flopledger.ingest.source import Source

SIGNATURE = re.compile(r"NVRM:|SXid|nvidia [0-9a-f:.]{12}: ")
"""Any line that is read holds this."""

_ADDRESS = (
    r"(?:PCI:)?(?:[0-9a-f]{0,4}(?P<domain>[0-9a-f]{4}):)?"
    r"(?P<slot>[0-9a-f]{2}:[0-9a-f]{2})(?:\.\d)?"
)
_XID_START = re.compile(r"NVRM:\s+Xid\s+\(|SXid\s+\(PCI:", re.IGNORECASE)
_PATTERNS = {
    "xid": rf"NVRM:\s+Xid\s+\({_ADDRESS}(?: [^()]*)?\):\s+(?P<code>\d{{1,3}})[,\s]\s*(?P<rest>.*)",
    "sxid": rf"(?:NVRM:\s+)?SXid\s+\({_ADDRESS}\):\s+(?P<code>\d{{1,6}}),\s*(?P<rest>.*)",
    "uuid": rf"NVRM:\s+GPU at {_ADDRESS}:\s+GPU-(?P<uuid>[0-9a-f-]{{36}})",
    # The driver's other wording takes three lines, and only the first has the address. It is the
    # only message whose first line ends there or goes on to "has".
    "off_bus": rf"NVRM:\s+(?:GPU(?: at)?|The NVIDIA GPU) {_ADDRESS}"
    r"(?P<rest>.*fallen off the bus.*|(?: \(PCI ID: \S+\) installed in this system has)?\s*$)",
    "pcie": rf"nvidia {_ADDRESS}: (?:AER: )?(?P<rest>PCIe Bus Error: severity=.*)",
}
_LINES = {kind: re.compile(pattern, re.IGNORECASE) for kind, pattern in _PATTERNS.items()}
_PROCESS = re.compile(r"pid='?(?:(\d{1,10})|<unknown>)'?, *(?:name=([^,]*), *)?")
_DRIVER_LOADED = "NVRM: loading NVIDIA"
_MAX_MESSAGE_CHARS = 1000


def xid_rows(
    text: str,
    *,
    host: str | None,
    time_us: int | None,
    times: TimeReader,
    read_us: int | None = None,
) -> Iterable[Fact]:
    """What one record says. `host` and `time_us` are its sender's, for a line that lacks its own.

    `read_us` is when a collector read it, which can be long after it was written.
    Raises InputError for an Xid line that is cut short.
    """
    if not SIGNATURE.search(text):
        return []
    if text.lstrip().startswith("{"):
        text, host, time_us = _from_journal_json(text, host, time_us, times)
    rows: list[Fact] = []
    for line in text.splitlines():
        if not (found := _match(line)):
            if _XID_START.search(line):
                raise InputError("an Xid line with no PCI address or code")
            continue
        kind, match = found
        prefix = line[: match.start()][-200:]
        named = kernel_prefix.host(prefix) or host
        dated_us = kernel_prefix.time_us(prefix, times)
        yearless_us = kernel_prefix.yearless_us(prefix) if dated_us is None else None
        if dated_us is None and time_us is None and read_us is not None:
            dated_us = kernel_prefix.written_us(yearless_us, read_us, times)
        rows.append(
            {
                "kind": kind,
                "node": short_host(named or ""),
                "host": named,
                "pci": f"{match['domain'] or '0000'}:{match['slot']}".lower(),
                "time": time_us if dated_us is None else dated_us,
                "yearless": yearless_us,
                "uptime_s": kernel_prefix.uptime_s(prefix),
                "prefix": prefix.strip(),
                **_content(kind, match),
            }
        )
    return rows


def _match(line: str) -> tuple[str, re.Match[str]] | None:
    return next(((kind, m) for kind, rule in _LINES.items() if (m := rule.search(line))), None)


def _content(kind: str, match: re.Match[str]) -> Fact:
    if kind == "uuid":
        uuid = f"GPU-{match['uuid'].lower()}"
        return {"code": 0, "uuid": uuid, "message": uuid}
    process = _PROCESS.match(match["rest"])
    message = match["rest"] if kind != "off_bus" else "GPU has fallen off the bus."
    return {
        "code": int(match.groupdict().get("code", 0)),
        "pid": int(process[1]) if process and process[1] else None,
        "process": process[2] if process and process[2] != "<unknown>" else None,
        "message": message[:_MAX_MESSAGE_CHARS].strip(),
    }


def _from_journal_json(
    text: str, host: str | None, time_us: int | None, times: TimeReader
) -> tuple[str, str | None, int | None]:
    record = json_object(text)
    if stamp := record.get("__REALTIME_TIMESTAMP"):
        time_us = times.epoch_us(str(stamp))
    return str(record.get("MESSAGE", "")), str(record.get("_HOSTNAME") or "") or host, time_us


def recognises(source: Source) -> bool:
    return any(
        SIGNATURE.search(text)
        and (_XID_START.search(text) or _DRIVER_LOADED in text or _match(text))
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
    reading.records = sum(row["kind"] != "uuid" for row in rows)
    if reading.skipped:
        reading.require_records("Xid lines")
    return {GPU_XIDS: GPU_XIDS.from_rows(rows)}


FORMAT = Format("kernel_log", recognises, read)
