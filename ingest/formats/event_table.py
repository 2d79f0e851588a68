"""Event tables, as CSV, JSON Lines or a JSON list: the way in for any scheduler or trainer."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from flopledger.core.errors import InputError
from flopledger.core.facts import JOB_EVENTS
from flopledger.core.frames import Frames
from flopledger.core.hosts import count_hosts, expand_hosts, gpu_index_parts
from flopledger.core.place_facts import PLACE_FACTS, Named
from flopledger.core.redaction import without_secrets
from flopledger.ingest.parsing import tables
from flopledger.ingest.parsing.job_labels import MAX_GPUS, job_labels, job_state
from flopledger.ingest.parsing.json_values import json_lines, json_object, json_value
from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.parsing.values import amount, count, is_blank, real
from flopledger.ingest.reading import Format, Reading
from flopledger.ingest.source import Source

_PHASES = ("checkpoint", "restore", "eval", "data_wait")
_NODE_EVENTS = ("node_down", "node_up")
EVENTS = ("submit", "start", "running", "end", "step", *_PHASES, *_NODE_EVENTS)
_JSON_KEY = re.compile(r'"([\w.]+)"\s*:')
_FIRST_OF_A_LIST = re.compile(r"\s*\[\s*\{[^{}]*\}")
_MAX_DURATION_S = 10**8
_MAX_REASON_CHARS = 2000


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
    return any(line.startswith("{") and _is_event_table(_JSON_KEY.findall(line)) for line in lines)


def _is_json_list(source: Source) -> bool:
    first = _FIRST_OF_A_LIST.match(source.head_text)
    return first is not None and _is_event_table(_JSON_KEY.findall(first[0]))


def recognises(source: Source) -> bool:
    is_json = _is_json_lines(source) or _is_json_list(source)
    return is_json or tables.find_header(source, _is_event_table) is not None


def read(reading: Reading) -> Frames:
    rows, unit = [], "event" if _is_json_list(reading.source) else "line"
    hostlists, hosts = {""}, set[str]()
    for line, fields in _records(reading):
        try:
            rows.append(row := parse_event(fields, reading.times))
        except InputError as error:
            reading.skip(line, error, unit)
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
    """In a list, an event's place serves as its line."""
    if _is_json_list(reading.source):
        for at, event in enumerate(json_value(reading.source.read_text()), 1):
            yield at, _keyed(event) if isinstance(event, dict) else {}
    elif layout := tables.find_header(reading.source, _is_event_table):
        keys = list(map(_key, layout.names))
        for line, cells in tables.rows(reading, layout):
            yield line, dict(zip(keys, cells, strict=True))
    else:
        for line, text in json_lines(reading):
            try:
                yield line, _keyed(json_object(text))
            except InputError as error:
                reading.skip(line, error)


def _keyed(event: dict[str, Any]) -> dict[str, Any]:
    return {_key(name): value for name, value in event.items()}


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
    count_hosts(hosts)
    row: dict[str, Any] = {
        "job": job,
        "event": event,
        "time": times.epoch_us(str(fields["time"])),
        "hosts": hosts,
        "cluster": str(fields.get("cluster", "")),
        "reason": without_secrets(str(fields.get("reason", ""))[:_MAX_REASON_CHARS]),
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
    gpu_index_parts(row.get("gpu_indices", ""))
    return row


FORMAT = Format("event_table", recognises, read)
