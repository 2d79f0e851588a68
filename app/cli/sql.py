"""`flopledger sql`."""

import sys

import click

from flopledger.app.cli.flags import store_flag
from flopledger.app.cli.settings import config_flag


def _by_name(
    _context: click.Context, _flag: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, str]:
    for pair in pairs:
        if "=" not in pair:
            raise click.BadParameter(f"{pair!r} is not NAME=VALUE")
    return dict(pair.split("=", 1) for pair in pairs)


@click.command(short_help="Run a read-only query on the store.")
@click.argument("query")
@click.option(
    "--format",
    "output_format",
    metavar="F",
    help="table, csv, tsv, json, jsonl, or a ClickHouse output format. "
    "[default: table on a terminal, tsv otherwise]",
)
@click.option(
    "--param",
    "parameters",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_by_name,
    help="The value of a {NAME:Type} in the query. May be repeated.",
)
@store_flag
@config_flag
def sql(query: str, output_format: str | None, parameters: dict[str, str], store: str) -> None:
    """Run a read-only QUERY on the store; - reads it from standard input.

    The main views are jobs, attempts, ledger, steps, findings, gpus, gpu_metrics, nodes,
    fleet_daily and alerts. `DESCRIBE jobs` explains each column.
    """
    from flopledger.app import queries

    queries.run(store, sys.stdin.read() if query == "-" else query, output_format, parameters)
