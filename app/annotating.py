"""`annotate`: store what a user says of jobs afterwards, and analyse them again."""

import difflib
import hashlib
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import click

from flopledger.app.importing import bring_up_to_date, service_writer
from flopledger.core.errors import FlopledgerError
from flopledger.core.facts import (
    ALLOCATIONS,
    COLLECTIVES,
    GPU_SAMPLES,
    JOB_EVENTS,
    RECORDER_ENTRIES,
    STREAMS,
)
from flopledger.core.frames import US_PER_DAY
from flopledger.core.options import ANNOTATION, Options
from flopledger.core.traces import NCCL_LINES, TRACE_EVENTS
from flopledger.dashboards.wording import counted, printable
from flopledger.sql.expiry import RETENTION_STATE
from flopledger.sql.publishing import read_state
from flopledger.sql.store import Store, open_store

_TELEMETRY = (GPU_SAMPLES, COLLECTIVES, RECORDER_ENTRIES, TRACE_EVENTS, NCCL_LINES)


def annotate_jobs(location: str, names: Sequence[str], options: Options, *, clear: bool) -> None:
    if options.gpu is None:
        options = replace(options, custom_gpus=None)
    remote = service_writer(location)
    with open_store(location) as store:
        stored = store.select(STREAMS, "FINAL WHERE format = %(format)s", format=ANNOTATION)
        earlier = {path: Options.from_json(text) for path, text in stored["path", "options"].rows()}
        _require_known(store, names, earlier)
        now_us = time.time_ns() // 1000
        runs = {name: earlier.get(name, Options()).run for name in names}
        for name, run in runs.items():
            if options.run != run and (options.run or clear):
                _require_telemetry(store, {name, run or name, options.run or name}, now_us)
        rows = [
            _stream(name, options if clear else options.over(earlier.get(name, Options())), now_us)
            for name in dict.fromkeys(names)
        ]
        (remote or store).write_facts({}, STREAMS.from_rows(rows))
        if remote:
            remote.await_analysis()
        else:
            bring_up_to_date(store)
    in_run = f", now the run {options.run}" if options.run else ""
    click.echo(printable(f"Annotated {counted(len(rows), 'job')}{in_run}."))


def _require_known(store: Store, names: Sequence[str], earlier: Mapping[str, Options]) -> None:
    """A job that is part of a run is still known by its scheduler's id."""
    ids = [row[0] for row in store.frame("SELECT job_id FROM jobs").iter_rows()]
    for name in sorted(set(names).difference(ids, earlier)):
        if len(scoped := sorted(one for one in ids if one.endswith(f"/{name}"))) > 1:
            raise FlopledgerError(f"{name!r} could be {' or '.join(scoped[:5])}; name one")
        is_scheduled = any(
            len(store.frame(f"SELECT 1 FROM {t.name} WHERE job = %(job)s LIMIT 1", {"job": name}))
            for t in (ALLOCATIONS, JOB_EVENTS)
        )
        if not (name and is_scheduled):
            close = scoped or difflib.get_close_matches(name, ids)
            hint = f"the nearest are {', '.join(close)}" if close else "`report --all` lists them"
            raise FlopledgerError(f"the store has no job {name!r} ({hint}); nothing was changed")


def _require_telemetry(store: Store, ids: Collection[str], now_us: int) -> None:
    """A job that joins or leaves a run is analysed afresh, which would lose what has expired."""
    if not (days := int(read_state(store).get(RETENTION_STATE, 0))):
        return
    for job_id in sorted(ids):
        spans = store.frame(
            "SELECT toUnixTimestamp64Micro(start) AS start_us, "
            "toUnixTimestamp64Micro(end) AS end_us "
            "FROM jobs WHERE job_id = %(job)s AND end_us < %(before_us)s AND "
            "(goodput_source != 'steps' OR ranks IS NOT NULL OR energy_kwh IS NOT NULL)",
            {"job": job_id, "before_us": now_us - days * US_PER_DAY},
        )
        for span in spans.drop_nulls().iter_rows(named=True):
            during = "toUnixTimestamp64Micro(time) BETWEEN %(start_us)s AND %(end_us)s"
            kept = (f"SELECT 1 FROM {table.name} WHERE {during} LIMIT 1" for table in _TELEMETRY)
            if all(store.frame(query, span).is_empty() for query in kept):
                raise FlopledgerError(
                    f"the telemetry of the job {job_id!r} has expired, and a change of run would "
                    "lose the results made from it; nothing was changed"
                )


def _stream(name: str, options: Options, now_us: int) -> dict[str, Any]:
    """A job has one such stream, which each annotation replaces."""
    return {
        "stream": int.from_bytes(hashlib.sha256(f"{ANNOTATION}\0{name}".encode()).digest()[:8]),
        "path": name,
        "folder": "",
        "format": ANNOTATION,
        "records": 1,
        "skipped": 0,
        "warnings": [],
        "zone_assumed": False,
        "options": options.to_json(),
        "imported": now_us,
        "is_live": False,
        "host": "",
    }
