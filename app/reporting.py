"""`report` and `import`: ingest, analysis and output, wired together."""

import shutil
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import click
import orjson
import polars as pl

from flopledger.app import windowing
from flopledger.app.analysis.analyst import Analyst, analyse_all
from flopledger.app.cli.settings import section
from flopledger.app.progress import ImportProgress
from flopledger.core.errors import FlopledgerError
from flopledger.core.frames import Frames
from flopledger.core.health import CHECKS, RELIABILITY
from flopledger.core.options import Options
from flopledger.core.results import ATTEMPTS, FINDINGS, GPUS, JOBS, LEDGER, LEDGER_PERIODS
from flopledger.dashboards.document import Document, report_document
from flopledger.dashboards.terminal import render
from flopledger.dashboards.wording import counted, printable
from flopledger.ingest.importer import FactSink, Input, import_paths
from flopledger.ingest.read_ahead import ReadAhead
from flopledger.ingest.remote import RemoteFacts
from flopledger.sql.connection import public_name, running_service
from flopledger.sql.publishing import drop_replaced_results
from flopledger.sql.store import Store, open_store
from flopledger.sql.temporary import temporary_store
from flopledger.sql.upkeep import roll_up

_INPUT_KEYS = ("path", "format", "records", "skipped", "warnings")
# Beyond this, storing the results costs less than the analysis in bulk saves.
_MANY_RECORDS = 5000
_MAX_WIDTH = 100
_MIN_WIDTH = 60


def report_files(
    paths: Sequence[Path],
    options: Options,
    window: tuple[int, int] | None,
    ahead: ReadAhead,
    *,
    as_json: bool,
    every_job: bool,
) -> None:
    with temporary_store() as store:
        inputs = import_with_warnings(store, paths, options, ahead)
        if sum(one.records for one in inputs if "sacct" in (one.format or "")) > _MANY_RECORDS:
            _analyse(store)
            results = _stored_results(store, window)
        else:
            results = analyse_all(store, is_new=True)
        gpus = store.read_gpus()
    _flag_stray_error_streams(inputs, results)
    rows = [{key: getattr(one, key) for key in (*_INPUT_KEYS, "error")} for one in inputs]
    document = report_document(rows, gpus, windowing.cut(results, window)) | windowing.stated(
        window
    )
    is_usable = any(not one.error and not one.is_side_file for one in inputs)
    if is_usable or as_json:
        _print(document, as_json, every_job)
    if not is_usable:
        raise nothing_read(inputs)


def report_store(
    location: str,
    options: Options,
    window: tuple[int, int] | None,
    *,
    as_json: bool,
    every_job: bool,
) -> None:
    """Flags hold for this report only; the stored results stay as they are."""
    overrides = replace(options, job=None, tz=None, columns=None)
    with open_store(location) as store:
        streams = store.read_streams()
        results = _stored_results(store, window)
        if overrides != Options():
            results = analyse_all(store, overrides)
        # The GPUs' means scan every sample, so they are read only when they will be shown.
        is_shown = as_json or every_job or results[JOBS].is_empty()
        gpus = store.read_gpus() if is_shown else GPUS.empty()
    if streams.is_empty():
        raise FlopledgerError(
            f"the store {public_name(location)} is empty; `flopledger import PATH` fills it"
        )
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
    rows = latest.select(*_INPUT_KEYS, error=None).to_dicts()
    document = report_document(rows, gpus, windowing.cut(results, window))
    _print(document | windowing.stated(window), as_json, every_job)


def _stored_results(store: Store, window: tuple[int, int] | None) -> Frames:
    views = CHECKS, RELIABILITY, JOBS, ATTEMPTS, LEDGER, FINDINGS
    periods = {LEDGER_PERIODS: windowing.read_periods(store, window)} if window else {}
    return {view: store.read_view(view) for view in views} | periods


def import_files(location: str, paths: Sequence[Path], options: Options) -> None:
    remote = service_writer(location)
    with open_store(location, create=True) as store:
        if not remote:
            store.settle_imports()
        inputs = import_with_warnings(remote or store, paths, options)
        if all(one.error for one in inputs):
            raise nothing_read(inputs)
        # Also when nothing is new: an earlier import may have been stopped before its analysis.
        if remote:
            remote.await_analysis()
        else:
            bring_up_to_date(store)
        jobs = store.frame("SELECT count() FROM jobs").item()
        if any(one.format == "job_stderr" for one in inputs):
            used = store.frame("SELECT DISTINCT inputs FROM jobs")
            _flag_stray_error_streams(inputs, {JOBS: JOBS.conform(used)})
    new = [one for one in inputs if one.is_new]
    unread = sum(one.error is not None for one in inputs)
    records = counted(sum(one.records for one in new), "record")
    parts = [f"Imported {counted(len(new), 'file')} ({records})"]
    if known := len(inputs) - len(new) - unread:
        parts.append(f"{known:,} already there")
    if unread:
        parts.append(f"{unread:,} not read")
    holds = f"The store {public_name(location)} holds {counted(jobs, 'job')}."
    click.echo(printable(f"{', '.join(parts)}. {holds}"))


def service_writer(location: str) -> RemoteFacts | None:
    if not (service := running_service(location)):
        return None
    if not service.otlp_url:
        raise FlopledgerError(f"the service that holds {location} runs with no receiver")
    return RemoteFacts(service.otlp_url, service.write_token, service.ca_file)


def bring_up_to_date(store: Store) -> None:
    _analyse(store)
    roll_up(store)
    drop_replaced_results(store)


def _analyse(store: Store) -> None:
    for job_id, reason in Analyst(store).run_pass(time.time_ns() // 1000).failed.items():
        click.echo(
            printable(f"warning: the analysis of the job {job_id} failed: {reason}"), err=True
        )


def import_with_warnings(
    store: FactSink, paths: Sequence[Path], options: Options, ahead: ReadAhead | None = None
) -> list[Input]:
    with closing(ImportProgress()) as progress:
        inputs = import_paths(store, paths, options, progress, section("log_pattern"), ahead)
    for one in inputs:
        for message in one.warnings:
            _warn("not read" if one.error else "warning", one.path, message)
    return inputs


def _flag_stray_error_streams(inputs: Sequence[Input], results: Frames) -> None:
    used = {path for paths in results[JOBS]["inputs"].to_list() for path in paths}
    for one in inputs:
        if one.format == "job_stderr" and one.path not in used:
            message = "shows a failure but no training step, and no trainer log shares its name"
            one.warnings = [*one.warnings, message]
            _warn("warning", one.path, message)


def _warn(level: str, path: str, message: str) -> None:
    shown = Path(path).relative_to(Path.cwd()) if Path(path).is_relative_to(Path.cwd()) else path
    click.echo(printable(f"{level}: {shown}: {message}"), err=True)


def nothing_read(inputs: Sequence[Input]) -> FlopledgerError:
    if not inputs:
        return FlopledgerError("there is no file under the paths given")
    if all(one.error for one in inputs):
        return FlopledgerError("no input could be read")
    return FlopledgerError("no step, allocation, trace or GPU sample was found")


def _print(document: Document, as_json: bool, every_job: bool) -> None:
    print_document(document, as_json, partial(render, document, every_job=every_job))


def print_document(document: Document, as_json: bool, as_text: Callable[..., str]) -> None:
    if as_json:
        click.echo(orjson.dumps(document, option=orjson.OPT_INDENT_2))
        return
    width = min(max(shutil.get_terminal_size((_MAX_WIDTH, 0)).columns, _MIN_WIDTH), _MAX_WIDTH)
    text = as_text(width=width)
    encoding = sys.stdout.encoding or "utf-8"
    click.echo(text.encode(encoding, "replace").decode(encoding))
