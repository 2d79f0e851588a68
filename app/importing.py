"""`import`, and the steps of it that other commands take too."""

import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import click

from flopledger.app.analysis.analyst import Analyst
from flopledger.app.cli.settings import section
from flopledger.app.progress import ImportProgress
from flopledger.core.errors import FlopledgerError
from flopledger.core.frames import Frames
from flopledger.core.options import Options
from flopledger.core.results import JOBS
from flopledger.dashboards.wording import counted, printable
from flopledger.ingest.importer import FactSink, Input, import_paths
from flopledger.ingest.read_ahead import ReadAhead
from flopledger.ingest.remote import RemoteFacts
from flopledger.sql.connection import public_name, running_service
from flopledger.sql.publishing import drop_replaced_results
from flopledger.sql.store import Store, open_store
from flopledger.sql.upkeep import roll_up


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
            flag_stray_error_streams(inputs, {JOBS: JOBS.conform(used)})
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
    analyse_changes(store)
    roll_up(store)
    drop_replaced_results(store)


def analyse_changes(store: Store) -> None:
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


def flag_stray_error_streams(inputs: Sequence[Input], results: Frames) -> None:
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
