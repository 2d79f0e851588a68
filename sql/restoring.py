"""Make a store from a backup, out of sight, and move it into its folder once it is whole."""

import shutil
from pathlib import Path

from flopledger.core.errors import StoreError
from flopledger.sql import schema, snapshots
from flopledger.sql.archive import Backup, Progress, sync
from flopledger.sql.connection import (
    ENGINE_FOLDER,
    MARKER_FILE,
    RESTORING_FOLDER,
    clickhouse_errors,
    connect,
)
from flopledger.sql.folder import LOCK_FILE, hold

_LEFTOVERS = {RESTORING_FOLDER, LOCK_FILE, "lost+found"}


def restore(backup: Backup, folder: Path, progress: Progress) -> None:
    _refuse_filled(folder)
    folder.mkdir(parents=True, exist_ok=True)
    # Inside the store's folder, which may be a disk of its own.
    work = folder / RESTORING_FOLDER
    with hold(folder):
        _refuse_filled(folder)
        shutil.rmtree(work, ignore_errors=True)
        try:
            work.mkdir()
            _build(backup, work, progress)
            # A folder is no store until it has its marker.
            for name in (ENGINE_FOLDER, MARKER_FILE):
                (work / name).rename(folder / name)
                sync(folder)
        finally:
            shutil.rmtree(work, ignore_errors=True)


def _refuse_filled(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise StoreError(f"{folder} is not a folder")
    found = sorted(path.name for path in folder.glob("*") if path.name not in _LEFTOVERS)
    # A folder of the same name that is not ours must not be cleared away.
    if (folder / RESTORING_FOLDER).exists() and not (folder / LOCK_FILE).exists():
        found.append(RESTORING_FOLDER)
    if found:
        what = "a store" if MARKER_FILE in found else repr(found[0])
        raise StoreError(
            f"{folder} is not empty: it holds {what}. Restore into a new or empty folder; "
            "nothing was changed."
        )


def _build(backup: Backup, work: Path, progress: Progress) -> None:
    backup.unpack(work, progress)
    with (
        connect(str(work), create=True, is_bare=True) as client,
        clickhouse_errors("the engine did not accept the backup"),
    ):
        snapshots.adopt(client, backup.contents, work)
        schema.migrate(client, str(work.parent))
    for path in work.rglob("*"):
        if not path.is_symlink():
            sync(path)
