"""`flopledger doctor`."""

import click

from flopledger.app.cli.flags import store_flag
from flopledger.app.cli.settings import config_flag


@click.command(short_help="Show which sources are arriving, and which are missing.")
@click.option("--job", metavar="ID", help="Check the sources of this job only.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@store_flag
@config_flag
def doctor(job: str | None, as_json: bool, store: str) -> None:
    """Say which sources are arriving, what the others would add, and the disk needed."""
    from flopledger.app import doctor as work

    work.run(store, job, as_json=as_json)
