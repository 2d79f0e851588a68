"""Start the embedded engine, with a cap on its memory and on what its user may do."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from html import escape
from pathlib import Path

from flopledger.core.errors import StoreError

MEMORY_VARIABLE = "FLOPLEDGER_ENGINE_MEMORY_MB"
_DEFAULT_MEMORY_MB = 8192
_LEAST_MEMORY_MB = 256
# By default each of these may grow to gigabytes.
_CACHES = ("mark_cache_size", "primary_index_cache_size", "index_mark_cache_size")

# Every connection to the embedded engine is this one user, so it must be able to write tables.
# Without SOURCES it has no table function or table engine that leads to a file or another host.
_USERS = """<clickhouse>
  <profiles><default/></profiles>
  <quotas><default/></quotas>
  <users><default>
    <password/><profile>default</profile><quota>default</quota>
    <networks><ip>::/0</ip></networks>
    <grants>
      <query>GRANT SHOW, SELECT, INSERT, ALTER, CREATE DATABASE, CREATE TABLE, CREATE VIEW,
        CREATE TEMPORARY TABLE, DROP, TRUNCATE, OPTIMIZE, CHECK, SYSTEM, KILL QUERY ON *.*</query>
    </grants>
  </default></users>
</clickhouse>
"""


def whole_number_setting(variable: str, default: int, least: int = 1) -> int:
    text = os.environ.get(variable, "").strip()
    if not text:
        return default
    if not (text.isdecimal() and least <= int(text) < 2**40):
        raise StoreError(f"{variable} is {text!r}, and must be a whole number from {least} up")
    return int(text)


def memory_cap_bytes(memory_mb: int | None) -> int:
    if memory_mb is None:
        memory_mb = whole_number_setting(MEMORY_VARIABLE, _DEFAULT_MEMORY_MB, _LEAST_MEMORY_MB)
    if memory_mb < _LEAST_MEMORY_MB:
        raise StoreError(f"the engine needs {_LEAST_MEMORY_MB} MB of memory or more")
    return memory_mb * 2**20


@contextmanager
def running(folder: Path, memory_bytes: int) -> Iterator[None]:
    """The first connection starts the engine, and later ones share its configuration."""
    import chdb

    # Not in the store, whose path may hold a '&': options cannot be escaped.
    with tempfile.TemporaryDirectory(prefix="flopledger-") as scratch:
        config = _write_config(Path(scratch), memory_bytes)
        try:
            first = chdb.connect(f"{folder}?config-file={config}")
        except RuntimeError as error:
            raise StoreError(f"cannot start the engine in {folder}: {error}") from None
    with closing(first):
        # The engine says nothing when it has not found its configuration.
        if first.query("CHECK GRANT URL ON *.*", "TSV").bytes() != b"0\n":
            raise StoreError(f"the engine in {folder} did not take its configuration, {config}")
        yield


def _write_config(folder: Path, memory_bytes: int) -> Path:
    users = folder / "users.xml"
    settings = {
        "users_config": escape(str(users)),
        "max_server_memory_usage": memory_bytes,
        # Otherwise every other process in the container counts against the cap.
        "memory_worker_use_cgroup": 0,
        **dict.fromkeys(_CACHES, memory_bytes // 32),
    }
    lines = "".join(f"  <{name}>{value}</{name}>\n" for name, value in settings.items())
    config = users.with_name("engine.xml")
    users.write_text(_USERS, encoding="utf-8")
    config.write_text(f"<clickhouse>\n{lines}</clickhouse>\n", encoding="utf-8")
    return config
