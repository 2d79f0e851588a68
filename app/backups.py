"""`backup` and `restore`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import click
from tqdm import tqdm

from flopledger.app.progress import QUIET_FOR_S
from flopledger.core.errors import StoreError
from flopledger.dashboards.wording import printable
from flopledger.ingest.remote import RemoteFacts
from flopledger.sql import archive, restoring, snapshots
from flopledger.sql.connection import connect, is_url, public_name, require_store, running_service
from flopledger.sql.snapshots import Contents


def back_up(location: str, file: Path) -> None:
    _require_folder(location, "BACKUP DATABASE flopledger TO Disk('backups', 'NAME.zip')")
    folder = Path(location)
    with _file_errors("no backup was made"):
        require_store(folder)
        archive.refuse_existing(file)
        if not file.parent.is_dir():
            raise StoreError(f"there is no folder {file.parent} to hold the backup")
        with snapshots.claimed(folder) as snapshot:
            _take(location, snapshot)
            contents = snapshots.read_contents(snapshot)
            with _progress("Writing", contents) as progress:
                archive.pack(snapshot, contents, file, progress)
    click.echo(printable(f"Wrote {file}: {_described(contents)}."))


def restore(file: Path, location: str) -> None:
    _require_folder(location, "RESTORE DATABASE flopledger FROM Disk('backups', 'NAME.zip')")
    with (
        _file_errors("nothing was restored"),
        archive.open_backup(file) as backup,
        _progress("Restoring", backup.contents) as progress,
    ):
        restoring.restore(backup, Path(location), progress)
    click.echo(printable(f"Restored {location}: {_described(backup.contents)}."))


def check(file: Path) -> None:
    with (
        _file_errors("the backup was not checked"),
        archive.open_backup(file) as backup,
        _progress("Checking", backup.contents) as progress,
    ):
        backup.check(progress)
    click.echo(printable(f"{file} is whole: {_described(backup.contents)}."))


def _require_folder(location: str, statement: str) -> None:
    if is_url(location):
        raise StoreError(
            f"{public_name(location)} is a URL, and this command works on a store's folder.\n"
            f"On a ClickHouse server, use its own statement: {statement}\n"
            "The SQL port of `flopledger serve` and its read token cannot do this: run the "
            "command on the service's machine, with --store FOLDER."
        )


def _take(location: str, snapshot: Path) -> None:
    if not (service := running_service(location)):
        with connect(location, create=False, is_bare=True) as client:
            snapshots.take(client, snapshot)
    elif service.otlp_url:
        remote = RemoteFacts(service.otlp_url, service.write_token, service.ca_file)
        remote.take_snapshot(snapshot.name)
    else:
        raise StoreError(
            f"the service that holds {location} runs with no receiver; stop it for the backup"
        )


@contextmanager
def _file_errors(outcome: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        raise StoreError(f"{where}{error.strerror or error}; {outcome}") from None


@contextmanager
def _progress(doing: str, contents: Contents) -> Iterator[archive.Progress]:
    with tqdm(
        desc=doing,
        total=sum(contents.file_bytes.values()),
        unit="B",
        unit_scale=True,
        delay=QUIET_FOR_S,
        leave=False,
        disable=not sys.stderr.isatty(),
    ) as bar:
        yield bar.update


def _described(contents: Contents) -> str:
    taken = datetime.fromtimestamp(contents.taken_s, UTC)
    size_mb = sum(contents.file_bytes.values()) / 1e6
    return f"the store as of {taken:%Y-%m-%d %H:%M:%S} UTC, {size_mb:,.1f} MB"
