"""`flopledger report` and `flopledger import`."""

import atexit
import gc
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from flopledger.app.cli.flags import job_flags, options_from, store_flag
from flopledger.app.cli.settings import config_flag
from flopledger.app.cli.window import window_flags, window_from

_PATH = click.Path(path_type=Path, allow_dash=True, readable=False)


def _was_typed(context: click.Context, name: str) -> bool:
    return context.get_parameter_source(name) is ParameterSource.COMMANDLINE


@click.command(short_help="Say where the GPU-hours went, from files or the store.")
@click.argument("paths", nargs=-1, type=_PATH)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every job and GPU.")
@click.option("--all", "every_job", is_flag=True, help="Show every job and GPU in full.")
@click.option(
    "--html",
    "html_file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the report there, with its charts, as a page that opens offline.",
)
@click.option("--finding", metavar="ID", help="Print a ticket for the provider about this finding.")
@window_flags
@job_flags
@store_flag
@config_flag
@click.pass_context
def report(
    context: click.Context,
    /,
    paths: tuple[Path, ...],
    as_json: bool,
    every_job: bool,
    html_file: Path | None,
    finding: str | None,
    since: str | None,
    until: str | None,
    store: str,
    **flags: Any,
) -> None:
    """Report on files, folders or - (standard input), and keep nothing.

    With no PATHS, report on the store; --job then picks one of its jobs.
    """
    atexit.register(gc.freeze)  # the last collection is slow, and finds nothing left to close
    options = options_from(flags)
    if paths and _was_typed(context, "store"):
        click.echo(
            "note: with PATHS, --store is not used; `flopledger import` adds to it", err=True
        )
    window = window_from(since, until, options.tz)
    of_files = ("columns",) if window else ("tz", "columns")
    if not paths and any(_was_typed(context, name) for name in of_files):
        raise click.UsageError("--tz and --columns act on files: import them again with the flag")
    if finding is not None and (html_file or as_json or window):
        raise click.UsageError("--finding prints a ticket, and takes no --html, --json or window")
    is_changed = any(_was_typed(context, name) for name in flags.keys() - {"job", "tz"})
    if (html_file or finding is not None) and not paths and is_changed:
        raise click.UsageError(
            "--html and --finding show the store as it is; `flopledger annotate` changes a job"
        )
    wanted = window, as_json, every_job, html_file, finding
    if not paths:
        from flopledger.app.reporting import Wanted, report_store

        report_store(store, options, Wanted(*wanted))
        return
    from flopledger.ingest.discovery import find_files
    from flopledger.ingest.read_ahead import ReadAhead

    # Large files are parsed on other cores during the second that the analysis takes to load.
    with ReadAhead(find_files(paths), options) as ahead:
        from flopledger.app.reporting import Wanted, report_files

        report_files(paths, options, ahead, Wanted(*wanted))


@click.command("import", short_help="Add files to the store.")
@click.argument("paths", nargs=-1, required=True, type=_PATH)
@job_flags
@store_flag
@config_flag
def import_(paths: tuple[Path, ...], store: str, **flags: Any) -> None:
    """Add files, folders or - (standard input) to the store, and analyse it.

    Flags are kept with the files. Importing a file twice changes nothing.
    """
    options = options_from(flags)
    from flopledger.app import importing

    importing.import_files(store, paths, options)
