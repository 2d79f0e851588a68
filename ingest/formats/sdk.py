"""The records of `flopledger-sdk`: one line of JSON each, in a file or in an OTLP log record."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from flopledger.core.errors import InputError
from flopledger.core.facts import RECORDER_ENTRIES, RECORDER_GROUPS
from flopledger.core.frames import INT, TIME, Frames
from flopledger.core.models import MEGATRON_MODEL_ARGUMENTS, is_set
from flopledger.core.redaction import without_secrets
from flopledger.core.sdk import (
    LOSS,
    PHASES,
    SDK_COLLECTIVES,
    SDK_FORMAT,
    SDK_RANKS,
    SDK_STEPS,
    STEP,
)
from flopledger.ingest.formats import flight_recorder
from flopledger.ingest.parsing.job_labels import MAX_GPUS, usable_labels
from flopledger.ingest.parsing.json_values import json_lines, json_object
from flopledger.ingest.parsing.side_files import model_config
from flopledger.ingest.parsing.times import checked_us
from flopledger.ingest.parsing.values import amount, count, real
from flopledger.ingest.reading import Fact, Format, Reading
from flopledger.ingest.source import Source

VERSION = 1
_SIGNATURE = re.compile(r'^[ \t]*\{.*?"flopledger_sdk"\s*:', re.MULTILINE)
_STATES = ("", "COMPLETED", "FAILED", "CANCELLED")
_TEXTS = ("host", "cluster", "attempt", "rendezvous", "gpu_uuid", "gpu_model", "doing")
_COUNTS = ("serial", "pid", "period_s", "block_steps", "steps", "gc_us", "longest_gc_us", "dropped")
_MAX_COUNT = 2**47  # some years of microseconds, which still add up within 64 bits
_PRECISIONS = ("fp4", "fp8", "bf16", "fp16")


@dataclass
class Records:
    """The facts of any number of records. One that is refused adds none."""

    ranks: list[Fact] = field(default_factory=list)
    rows: list[Fact] = field(default_factory=list)
    calls: list[pl.DataFrame] = field(default_factory=list)

    def add(self, text: str) -> Fact:
        """Returns the record's row of `sdk_ranks`."""
        record = json_object(text)
        if (version := record.get("flopledger_sdk")) != VERSION:
            raise InputError(
                f"the SDK's format {version!r:.20} is not {VERSION}, the one that this flopledger "
                "reads; upgrade flopledger"
                if isinstance(version, int)
                else "not a record of the SDK: it has no number as flopledger_sdk"
            )
        try:
            status = _status(record)
            own = {name: status[name] for name in ("job", "process", "is_timeline")}
            rows = [own | _row(cells) for cells in _by_row(record.get("rows", {}))]
            calls = [_calls(part, status) for part in record.get("collectives", ())]
        except KeyError as error:
            raise InputError(f"the record has no {error}") from None
        except (TypeError, AttributeError, ValueError, OverflowError) as error:
            raise InputError(f"a part of the record has the wrong shape: {error}") from None
        self.ranks.append(status)
        self.rows += rows
        self.calls += calls
        return status

    def frames(self) -> Frames:
        """Built in one call each, because a large job sends a hundred small requests a second."""
        in_order = sorted(self.ranks, key=lambda row: row["serial"])
        latest = {(row["job"], row["process"], row["settings"]): row for row in in_order}
        frames = {
            table: pl.DataFrame(rows, table.columns)
            for table, rows in ((SDK_RANKS, list(latest.values())), (SDK_STEPS, self.rows))
            if rows
        }
        return frames | ({SDK_COLLECTIVES: pl.concat(self.calls)} if self.calls else {})


def recognises(source: Source) -> bool:
    head = source.head_text
    return '"flopledger_sdk"' in head and bool(_SIGNATURE.search(head))


def read(reading: Reading) -> Frames:
    records = Records()
    for line, text in json_lines(reading):
        try:
            records.add(text)
            reading.records += 1
        except InputError as error:
            reading.skip(line, error)
    reading.require_records("records")
    return records.frames()


def _status(record: Mapping[str, Any]) -> Fact:
    if not (isinstance(run := record["run"], str) and run.strip()):
        raise InputError("the record names no run")
    if not re.fullmatch(r"[0-9a-f]{16}", str(record["process"])):
        raise InputError(f"process is {record['process']!r:.40}, not 16 hexadecimal digits")
    if (state := record.get("state", "")) not in _STATES:
        raise InputError(f"the state {state!r:.40} is not one of {', '.join(_STATES[1:])}")
    row: Fact = {
        "job": run,
        "process": int(record["process"], 16),
        "scheduler_job": str(record.get("job") or ""),
        "rank": count(record["rank"], "rank", MAX_GPUS),
        "is_timeline": bool(record["is_timeline"]),
        "state": state,
        "settings": _settings(record["settings"]) if "settings" in record else "",
        "reason": without_secrets(str(record.get("reason") or "")),
        "stack": "",
        "pending": "",
        **{name: _time_us(record[f"{name}_us"], name) for name in ("time", "started", "opened")},
        **{name: str(record.get(name) or "") for name in _TEXTS},
        **{name: count(record[name], name, _MAX_COUNT) for name in _COUNTS},
        **{n: _optional(record, n, MAX_GPUS) for n in ("world_size", "gpu_index", "seq_len")},
    }
    if stall := record.get("stall"):
        row["stalled"] = _time_us(stall["since_us"], "the stall's start")
        row["stack"] = without_secrets("\n".join(map(str, stall["stack"])))
        if stall.get("timeout_s"):
            row["timeout_s"] = amount(stall["timeout_s"], "timeout_s")
        if stall.get("collectives"):
            row["pending"] = _pending(stall["collectives"], row["rank"])
    return row


def _settings(stated: Mapping[str, Any]) -> str:
    """Under the names that a trainer's log would give them."""
    settings: dict[str, str] = {}
    if arguments := stated.get("megatron_arguments"):
        settings |= {
            k: without_secrets(str(v))
            for k, v in arguments.items()
            if k in MEGATRON_MODEL_ARGUMENTS
        }
        common = {
            "seq_len": arguments.get("seq_length"),
            "precision": next((p for p in _PRECISIONS if is_set(arguments.get(p))), None),
        }
        stated = {k: v for k, v in common.items() if v} | dict(stated)
    if "model_config" in stated:
        settings["model_config"] = model_config(stated["model_config"], is_named=True)
    if "flops_per_token" in stated:
        settings["flops_per_token"] = str(stated["flops_per_token"])
    settings |= {name: str(value) for name, value in usable_labels(stated.items()).items()}
    return json.dumps(settings, sort_keys=True)


def _row(cells: Mapping[str, Any]) -> Fact:
    if (kind := cells["kind"]) not in (STEP, LOSS, *PHASES):
        raise InputError(f"{kind!r:.40} is no kind of row")
    row = {
        "kind": kind,
        "time": _time_us(cells["end_us"], "a row's end"),
        "count": max(count(cells["count"], "count", _MAX_COUNT), 1),
        "gpu_us": _optional(cells, "gpu_us", _MAX_COUNT),
        **{
            name: count(cells[name], name, _MAX_COUNT)
            for name in ("index", "length_us", "own_us", "wait_us", "gc_us")
        },
    }
    # A trainer's own numbers must not cost the record: a step is then counted instead.
    step, value = cells.get("step"), cells.get("value")
    row["step"] = int(step) if isinstance(step, int | float) and abs(step) < _MAX_COUNT else None
    number = None if value is None else real(value, "a loss or a count of tokens")
    row["value"] = number if kind == LOSS or 0 <= (number or 0) < _MAX_COUNT else None
    return row


def _recorded(part: Mapping[str, Any], rank: int) -> tuple[list[Fact], Frames]:
    """The entries, and what the reader of dumps makes of them."""
    entries = [
        {name: cell for name, cell in cells.items() if cell is not None}
        for cells in _by_row(part["entries"])
    ]
    described = {str(entry["process_group"][0]): entry["process_group"][-1] for entry in entries}
    groups = {
        name: {"desc": description, "ranks": part["groups"].get(name, {}).get("members", [])}
        for name, description in described.items()
    }
    return entries, flight_recorder.frames({"pg_config": groups, "entries": entries}, rank)


def _calls(part: Mapping[str, Any], status: Fact) -> pl.DataFrame:
    entries, frames = _recorded(part, status["rank"])
    places = [part["groups"].get(str(entry["process_group"][0]), {}) for entry in entries]
    return SDK_COLLECTIVES.conform(
        frames[RECORDER_ENTRIES].with_columns(
            job=pl.lit(status["job"]),
            process=pl.lit(status["process"], pl.UInt64),
            record=pl.Series([count(e["record_id"], "record_id") for e in entries], dtype=INT),
            description=pl.Series([str(e["process_group"][-1]) for e in entries], dtype=pl.String),
            comm_rank=pl.Series([_optional(p, "rank", MAX_GPUS) for p in places], dtype=INT),
            comm_size=pl.Series([_optional(p, "size", MAX_GPUS) for p in places], dtype=INT),
        )
    )


def _pending(part: Mapping[str, Any], rank: int) -> str:
    _, frames = _recorded(part, rank)
    rows = {
        name: frames[table].drop("stream").with_columns(pl.col(TIME).cast(INT)).to_dicts()
        for name, table in (("groups", RECORDER_GROUPS), ("entries", RECORDER_ENTRIES))
    }
    return json.dumps(rows, separators=(",", ":"))


def _by_row(columns: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _optional(fields: Mapping[str, Any], name: str, highest: int) -> int | None:
    return None if fields.get(name) is None else count(fields[name], name, highest)


def _time_us(value: object, name: str) -> int:
    return checked_us(count(value, name))


FORMAT = Format(SDK_FORMAT, recognises, read)
