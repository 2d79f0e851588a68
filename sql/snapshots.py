"""An embedded store at one moment, as hard links to its tables' parts, and a store made of those.

A snapshot is a folder with `contents.json` and `tables/TABLE/PART/FILE`.
"""

import fcntl
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

import msgspec

from flopledger.core.errors import StoreError
from flopledger.sql.connection import ENGINE_FOLDER, Client, clickhouse_errors
from flopledger.sql.write_gate import WRITES

CONTENTS_FILE = "contents.json"
TABLES_FOLDER = "tables"
_SNAPSHOTS_FOLDER = "snapshots"
_CLAIM_FILE = "claim"
_PART = re.compile(r"([\w-]+?)_(\d+)_\d+_\d+(?:_\d+)?", re.ASCII)
_DEFINITION = r"^CREATE (TABLE|VIEW|MATERIALIZED VIEW) "
_ENGINE_OBJECTS = """
SELECT name, create_table_query, toString(uuid),
    name IN (SELECT table FROM system.parts WHERE database = currentDatabase() AND active)
FROM system.tables WHERE database = currentDatabase() ORDER BY engine LIKE '%View', name
"""


class Contents(msgspec.Struct):
    format: int
    taken_s: Annotated[int, msgspec.Meta(ge=0, le=2**35)]
    definitions: list[Annotated[str, msgspec.Meta(pattern=_DEFINITION)]]
    """The tables' own, which hold their retention. Views come last."""
    file_bytes: dict[str, int]


@contextmanager
def claimed(store: Path) -> Iterator[Path]:
    """An empty snapshot, which lasts while this process wants it."""
    for earlier in (store / _SNAPSHOTS_FOLDER).glob("*"):
        drop_once_unclaimed(earlier, wait=False)
    snapshot = store / _SNAPSHOTS_FOLDER / uuid.uuid4().hex
    snapshot.mkdir(parents=True)
    try:
        with (snapshot / "draft").open("x") as claim:
            fcntl.flock(claim, fcntl.LOCK_EX)
            # Under its name it is never seen unlocked, which would mean abandoned.
            (snapshot / "draft").rename(snapshot / _CLAIM_FILE)
            if os.geteuid() == 0:
                # Under sudo, the service that is to fill it is another user.
                for path in (snapshot.parent, snapshot, snapshot / _CLAIM_FILE):
                    os.chown(path, store.stat().st_uid, store.stat().st_gid)
            yield snapshot
    finally:
        _drop(snapshot)


def waiting(store: Path, name: str) -> Path | None:
    """The claimed and still empty snapshot of that name."""
    snapshot = store / _SNAPSHOTS_FOLDER / name
    is_claimed = re.fullmatch("[0-9a-f]{32}", name) and (snapshot / _CLAIM_FILE).exists()
    return snapshot if is_claimed and not (snapshot / TABLES_FOLDER).exists() else None


def drop_once_unclaimed(snapshot: Path, *, wait: bool) -> None:
    """Its links would keep the disk space of parts that the store has long replaced."""
    with suppress(OSError), (snapshot / _CLAIM_FILE).open("rb") as claim:
        fcntl.flock(claim, fcntl.LOCK_SH | (0 if wait else fcntl.LOCK_NB))
        _drop(snapshot)


def take(client: Client, snapshot: Path) -> None:
    """Writes wait only while the links are made."""
    frozen = _frozen_folder(snapshot)
    with clickhouse_errors("cannot take a snapshot of the store"):
        (snapshot / TABLES_FOLDER).mkdir()
        try:
            with WRITES.closed():
                taken_s = int(time.time())
                objects = client.query(_ENGINE_OBJECTS).result_rows
                filled = {name: key for name, _, key, has_parts in objects if has_parts}
                for name in filled:
                    client.command(f"ALTER TABLE `{name}` FREEZE WITH NAME '{snapshot.name}'")
            for name, key in filled.items():
                # A table's last part may have expired since it was listed.
                if (parts := frozen / "store" / key[:3] / key).exists():
                    parts.rename(snapshot / TABLES_FOLDER / name)
            if any(path.is_file() for path in frozen.rglob("*")):
                raise StoreError(f"the engine froze parts where none were expected, in {frozen}")
        finally:
            shutil.rmtree(frozen, ignore_errors=True)
        files = sorted(path for path in (snapshot / TABLES_FOLDER).rglob("*") if path.is_file())
        contents = Contents(
            int(client.raw_query("SELECT max(version) FROM schema_migrations", fmt="TSV")),
            taken_s,
            [definition for _, definition, _, _ in objects],
            {path.relative_to(snapshot).as_posix(): path.stat().st_size for path in files},
        )
        (snapshot / CONTENTS_FILE).write_bytes(msgspec.json.encode(contents))


def read_contents(snapshot: Path) -> Contents:
    return msgspec.json.decode((snapshot / CONTENTS_FILE).read_bytes(), type=Contents)


def adopt(client: Client, contents: Contents, snapshot: Path) -> None:
    """Move the snapshot's parts into a database that has no tables."""
    for definition in contents.definitions:
        client.command(definition)
    listing = "SELECT name, data_paths[1] FROM system.tables WHERE database = currentDatabase()"
    places = {row[0]: row[1] for row in client.query(listing).result_rows}
    for table in sorted((snapshot / TABLES_FOLDER).glob("*")):
        if not places.get(table.name):
            raise StoreError(f"it has rows of a table that it does not define, {table.name}")
        # Of two rows under one key the later often holds, so the parts keep their order.
        for part in sorted(table.iterdir(), key=_order_written):
            part.rename(Path(places[table.name]) / "detached" / part.name)
            client.command(f"ALTER TABLE `{table.name}` ATTACH PART '{part.name}'")


def _order_written(part: Path) -> tuple[str, int]:
    if not (named := _PART.fullmatch(part.name)):
        raise StoreError(f"{part.name!r} is not the name of a table's part")
    return named[1], int(named[2])


def _frozen_folder(snapshot: Path) -> Path:
    return snapshot.parents[1] / ENGINE_FOLDER / "shadow" / snapshot.name


def _drop(snapshot: Path) -> None:
    # The claim goes last, so that the rest is found again if this is cut short.
    for folder in (_frozen_folder(snapshot), snapshot / TABLES_FOLDER, snapshot):
        shutil.rmtree(folder, ignore_errors=True)
