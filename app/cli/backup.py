"""`flopledger backup` and `flopledger restore`."""

from pathlib import Path

import click

from flopledger.app.cli.flags import store_flag
from flopledger.app.cli.settings import config_flag

_FILE = click.Path(dir_okay=False, readable=False, path_type=Path)


def _not_a_pipe(context: click.Context, parameter: click.Parameter, file: Path) -> Path:
    if str(file) == "-":
        raise click.BadParameter("a backup is a file, and cannot go through a pipe")
    return file


@click.command()
@click.argument("file", type=_FILE, callback=_not_a_pipe)
@store_flag
@config_flag
def backup(file: Path, store: str) -> None:
    """Copy the store to FILE, a new ZIP file. `serve` can go on running.

    It holds every record that was acknowledged before the command began.
    """
    from flopledger.app import backups

    backups.back_up(store, file)


@click.command(short_help="Make a store from a backup.")
@click.argument("file", type=_FILE, callback=_not_a_pipe)
@click.option("--check", is_flag=True, help="Only test that FILE is whole, and write nothing.")
@store_flag
@config_flag
def restore(file: Path, check: bool, store: str) -> None:
    """Make a store from the backup FILE, in a new or empty folder."""
    from flopledger.app import backups

    if check:
        backups.check(file)
    else:
        backups.restore(file, store)
