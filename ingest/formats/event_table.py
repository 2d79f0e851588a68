"""Event tables, as CSV or JSON Lines: the way in for any scheduler or trainer."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from flopledger.core.errors import InputError
from flopledger.core.facts import JOB_EVENTS
from flopledger.core.frames import Frames
from flopledger.core.hosts import expand_gpu_indices, expand_hosts
from flopledger.core.place_facts import PLACE_FACTS, Named
from flopledger.ingest.parsing import tables
from flopledger.ingest.parsing.job_labels import MAX_GPUS, job_labels, job_state
from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.parsing.values import amount, count, is_blank, json_object, real
from flopledger.ingest.reading import Format, Reading
from flopledger.ingest.source import Source

_PHASES = ("checkpoint", "restore", "eval", "data_wait")
_NODE_EVENTS = ("node_down", "node_up")
EVENTS = ("submit", "start", "running", "end", "step", *_PHASES, *_NODE_EVENTS)
_MAX_DURATION_S = 10**8


def _key(name: str) -> str:
    return tables.column_name(name).removeprefix("flopledger_")


def _is_event_table(names: list[str]) -> bool:
    keys = set(map(_key, names))
    return (
        len(keys & {"job", "time", "event"}) == 3
        or ("event" in keys and len(keys & JOB_EVENTS.columns.keys()) > 2)
        or keys >= {"job", "time", "step"}
    )


def _is_json_lines(source: Source) -> bool:
    lines = source.head_text.lstrip().split("\n")[:30]
    return any(
        line.startswith("{") and _is_event_table(re.findall(r'"([\w.]+)"\s*:', line))
        for line in lines
    )


def recognises(source: Source) -> bool:
    return _is_json_lines(source) or tables.find_header(source, _is_event_table) is not None


def read(reading: Reading) -> Frames:
    rows = []
    hostlists, hosts = {""}, set[str]()
    for line, fields in _records(reading):
        try:
            rows.append(row := parse_event(fields, reading.times))
        except InputError as error:
            reading.skip(line, error)
            continue
        reading.records += 1
        if row["hosts"] not in hostlists:
            hostlists.add(row["hosts"])
            hosts.update(expand_hosts(row["hosts"]))
            reading.limit_expansion(len(hosts), line)
    reading.require_records("events")
    return frames(rows)


def frames(rows: list[dict[str, Any]]) -> Frames:
    """A job's hosts are some scheduler's nodes, though events do not say whose."""
    hostlists = {row["hosts"] for row in rows if row["job"]}
    hosts = sorted({host for hostlist in hostlists for host in expand_hosts(hostlist)})
    nodes = PLACE_FACTS.from_rows([{"kind": Named.NODE, "name": host} for host in hosts])
    return {JOB_EVENTS: JOB_EVENTS.from_rows(rows), **({PLACE_FACTS: nodes} if hosts else {})}


def _records(reading: Reading) -> Iterator[tuple[int, dict[str, Any]]]:
    if layout := tables.find_header(reading.source, _is_event_table):
        keys = list(map(_key, layout.names))
        for line, cells in tables.rows(reading, layout):
            yield line, dict(zip(keys, cells, strict=True))
        return
    for line, text in reading.source.lines():
        try:
            if text.strip():
                yield line, {_key(name): value for name, value in json_object(text).items()}
        except InputError as error:
            reading.skip(line, error)


def parse_event(record: Mapping[str, Any], times: TimeReader) -> dict[str, Any]:
    # A job may well be called "none".
    job = str(record["job"]).strip() if record.get("job") is not None else ""
    fields = {name: value for name, value in record.items() if not is_blank(value)}
    event = str(fields.get("event", "step" if "step" in fields else "")).strip().lower()
    if event not in EVENTS:
        raise InputError(f"the event {event[:40]!r} is not one of {', '.join(EVENTS)}")
    if not job and event not in _NODE_EVENTS:
        raise InputError("the event has no job")
    if "time" not in fields:
        raise InputError("the event has no time")
    hosts = fields.get("hosts", "")
    hosts = ",".join(map(str, hosts)) if isinstance(hosts, list) else str(hosts)
    expand_hosts(hosts)
    row: dict[str, Any] = {
        "job": job,
        "event": event,
        "time": times.epoch_us(str(fields["time"])),
        "hosts": hosts,
        "cluster": str(fields.get("cluster", "")),
        "reason": str(fields.get("reason", "")),
        "state": job_state(str(fields.get("state", ""))),
        **job_labels(fields),
    }
    if "duration_s" in fields:
        row["duration_s"] = amount(fields["duration_s"], "duration_s", _MAX_DURATION_S)
    if "step" in fields:
        row["step"] = count(fields["step"], "step", 2**40)
    if "tokens" in fields:
        row["tokens"] = float(count(fields["tokens"], "tokens"))
    if "loss" in fields:
        row["loss"] = real(fields["loss"], "loss")
    if "gpus" in fields:
        row["gpus"] = count(fields["gpus"], "gpus", MAX_GPUS)
    for name in ("exit_code", "signal"):
        if name in fields:
            row[name] = count(str(fields[name]).lstrip("-"), name, 2**32)
    for name in ("attempt", "allocation", "raw_id", "gpu_indices", "failed_node"):
        if name in fields:
            row[name] = str(fields[name])
    expand_gpu_indices(row.get("gpu_indices", ""))
    return row


FORMAT = Format("event_table", recognises, read)
