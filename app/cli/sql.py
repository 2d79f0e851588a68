"""`flopledger sql`."""

import sys

import click

from flopledger.app.cli.flags import store_flag
from flopledger.app.cli.settings import config_flag


@click.command()
@click.argument("query")
@click.option(
    "--format",
    "output_format",
    metavar="F",
    help="table, csv, tsv, json, jsonl, or any ClickHouse output format. "
    "[default: table on a terminal, tsv otherwise]",
)
@store_flag
@config_flag
def sql(query: str, output_format: str | None, store: str) -> None:
    """Run a read-only QUERY on the store; - reads it from standard input.

    The views are jobs, attempts, ledger, steps, findings, gpus, gpu_metrics and inputs.
    """
    from flopledger.app import queries

    queries.run(store, sys.stdin.read() if query == "-" else query, output_format)
