"""`report`: the results of some files or of the store, as text, JSON, a page or a ticket."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from flopledger.app import windowing
from flopledger.app.analysis.analyst import analyse_all
from flopledger.app.importing import (
    analyse_changes,
    bring_up_to_date,
    flag_stray_error_streams,
    import_with_warnings,
    nothing_read,
)
from flopledger.app.printing import print_document
from flopledger.core.errors import FlopledgerError
from flopledger.core.frames import Frames
from flopledger.core.health import CHECKS, RELIABILITY
from flopledger.core.options import Options
from flopledger.core.results import ATTEMPTS, FINDINGS, GPUS, JOBS, LEDGER, LEDGER_PERIODS
from flopledger.dashboards.document import report_document
from flopledger.dashboards.text.report import render
from flopledger.ingest.read_ahead import ReadAhead
from flopledger.sql.connection import public_name
from flopledger.sql.store import Store, open_store
from flopledger.sql.temporary import temporary_store

_INPUT_KEYS = ("path", "format", "records", "skipped", "warnings")
# Of sacct. Beyond this, storing the results costs less than the analysis in bulk saves.
_MANY_RECORDS = 5000


@dataclass(frozen=True)
class Wanted:
    window: tuple[int, int] | None
    as_json: bool
    every_job: bool
    html_file: Path | None
    finding_id: str | None

    @property
    def is_exported(self) -> bool:
        return self.html_file is not None or self.finding_id is not None

    @property
    def is_printed(self) -> bool:
        return self.as_json or not self.is_exported


def report_files(paths: Sequence[Path], options: Options, ahead: ReadAhead, wanted: Wanted) -> None:
    with temporary_store() as store:
        inputs = import_with_warnings(store, paths, options, ahead)
        is_usable = any(not one.error and not one.is_side_file for one in inputs)
        if wanted.is_exported and is_usable:
            bring_up_to_date(store)
            _export(store, None, wanted)
            if not wanted.is_printed:
                return
            results = _stored_results(store, wanted.window)
        elif sum(one.records for one in inputs if "sacct" in (one.format or "")) > _MANY_RECORDS:
            analyse_changes(store)
            results = _stored_results(store, wanted.window)
        else:
            results = analyse_all(store, is_new=True)
        gpus = store.read_gpus()
    flag_stray_error_streams(inputs, results)
    if is_usable or wanted.as_json:
        rows = [{key: getattr(one, key) for key in (*_INPUT_KEYS, "error")} for one in inputs]
        _print(rows, gpus, results, wanted)
    if not is_usable:
        raise nothing_read(inputs)


def report_store(location: str, options: Options, wanted: Wanted) -> None:
    """Flags hold for this report only; the stored results stay as they are."""
    overrides = replace(options, job=None, tz=None, columns=None)
    with open_store(location) as store:
        if (streams := store.read_streams()).is_empty():
            name = public_name(location)
            raise FlopledgerError(f"the store {name} is empty; `flopledger import PATH` fills it")
        _export(store, options.job, wanted)
        if not wanted.is_printed:
            return
        if overrides == Options():
            results = _stored_results(store, wanted.window)
        else:
            results = analyse_all(store, overrides)
        # The GPUs' means scan every sample, so they are read only when they will be shown.
        is_shown = wanted.as_json or wanted.every_job or results[JOBS].is_empty()
        gpus = store.read_gpus() if is_shown else GPUS.empty()
    if options.job is not None:
        results = {
            t: frame.filter(pl.col("job_id") == options.job)
            for t, frame in results.items()
            if "job_id" in t.columns
        }
        if results[JOBS].is_empty():
            raise FlopledgerError(
                f"the store has no job {options.job!r}; `report --all` lists them"
            )
        streams = streams.filter(pl.col("path").is_in(results[JOBS]["inputs"][0].to_list()))
    latest = streams.unique("path", keep="last").sort("path")
    _print(latest.select(*_INPUT_KEYS, error=None).to_dicts(), gpus, results, wanted)


def _export(store: Store, job_id: str | None, wanted: Wanted) -> None:
    if not wanted.is_exported:
        return
    from flopledger.app import exporting

    if wanted.finding_id is not None:
        exporting.print_ticket(store, wanted.finding_id)
    elif wanted.html_file:
        file, window = wanted.html_file, wanted.window
        exporting.write_html(store, file, job_id, window, every_job=wanted.every_job)


def _stored_results(store: Store, window: tuple[int, int] | None) -> Frames:
    views = CHECKS, RELIABILITY, JOBS, ATTEMPTS, LEDGER, FINDINGS
    periods = {LEDGER_PERIODS: windowing.read_periods(store, window)} if window else {}
    return {view: store.read_view(view) for view in views} | periods


def _print(
    inputs: Sequence[Mapping[str, Any]], gpus: pl.DataFrame, results: Frames, wanted: Wanted
) -> None:
    document = report_document(inputs, gpus, windowing.cut(results, wanted.window))
    document |= windowing.stated(wanted.window)
    print_document(document, wanted.as_json, partial(render, document, every_job=wanted.every_job))
