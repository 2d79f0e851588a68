"""The `flopledger` command. Each subcommand imports its work only when it is run."""

import sys
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from flopledger.app.flags import job_flags, options_from, store_flag
from flopledger.core.errors import FlopledgerError
from flopledger.dashboards.wording import printable

_PATH = click.Path(path_type=Path, allow_dash=True, readable=False)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except FlopledgerError as error:
            raise click.ClickException("\n".join(map(printable, str(error).split("\n")))) from None


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="flopledger", prog_name="flopledger")
def main() -> None:
    """Where a training job's GPU-hours went, which rank lost them, and what that cost."""


@main.command()
@click.argument("paths", nargs=-1, type=_PATH)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every job and GPU.")
@click.option("--all", "every_job", is_flag=True, help="Show every job and GPU in full.")
@job_flags
@store_flag
@click.pass_context
def report(
    context: click.Context,
    /,
    paths: tuple[Path, ...],
    as_json: bool,
    every_job: bool,
    store: str,
    **flags: Any,
) -> None:
    """Report on files, folders or - (standard input), and keep nothing.

    With no PATHS, report on the store; --job then picks one of its jobs.
    """
    options = options_from(flags)
    if paths and context.get_parameter_source("store") is ParameterSource.COMMANDLINE:
        click.echo(
            "note: with PATHS, --store is not used; `flopledger import` adds to it", err=True
        )
    if not paths and (options.tz or options.columns):
        raise click.UsageError("--tz and --columns act on files: import them again with the flag")
    from flopledger.app import commands

    if paths:
        commands.report_files(paths, options, as_json=as_json, every_job=every_job)
    else:
        commands.report_store(store, options, as_json=as_json, every_job=every_job)


@main.command("import")
@click.argument("paths", nargs=-1, required=True, type=_PATH)
@job_flags
@store_flag
def import_(paths: tuple[Path, ...], store: str, **flags: Any) -> None:
    """Add files, folders or - (standard input) to the store, and analyse it.

    Flags are kept with the files. Importing a file twice changes nothing.
    """
    options = options_from(flags)
    from flopledger.app import commands

    commands.import_files(store, paths, options)


@main.command()
@click.argument("query")
@click.option(
    "--format",
    "output_format",
    metavar="F",
    help="table, csv, tsv, json, jsonl, or any ClickHouse output format. "
    "[default: table on a terminal, tsv otherwise]",
)
@store_flag
def sql(query: str, output_format: str | None, store: str) -> None:
    """Run a read-only QUERY on the store; - reads it from standard input.

    The views are jobs, attempts, ledger, steps, findings, gpus, gpu_metrics and inputs.
    """
    from flopledger.app import queries

    queries.run(store, sys.stdin.read() if query == "-" else query, output_format)
