"""A store in one process, used from another. Only one process can open the embedded engine."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import polars as pl

from flopledger.core.errors import StoreError
from flopledger.sql.store import Store


class RelayedStore(Store):
    """`answer_calls` is at the other end of the line."""

    def __init__(self, line: Connection) -> None:
        self._line = line

    def insert(self, table_name: str, frame: pl.DataFrame) -> None:
        if not frame.is_empty():
            self._call("insert", table_name, frame.write_ipc_stream(None).getvalue())

    def command(self, sql: str) -> None:
        self._call("command", sql)

    def arrow(self, sql: str, parameters: Mapping[str, Any] | None = None) -> bytes:
        return self._call("arrow", sql, dict(parameters or {}))

    def _call(self, *call: object) -> bytes:
        try:
            self._line.send(call)
            if error := self._line.recv():
                raise error
            return self._line.recv_bytes()
        except (EOFError, OSError):
            raise StoreError("the service that holds the store has gone") from None


def answer_calls(line: Connection, store: Store) -> None:
    """Until the other end closes."""
    methods: dict[str, Callable[..., bytes | None]] = {
        "insert": lambda name, block: store.insert(name, pl.read_ipc_stream(block)),
        "command": store.command,
        "arrow": store.arrow,
    }
    with suppress(EOFError, OSError), line:
        while True:
            method, *arguments = line.recv()
            try:
                block = methods[method](*arguments)
            except Exception as error:
                line.send(error if isinstance(error, StoreError) else RuntimeError(repr(error)))
            else:
                line.send(None)
                line.send_bytes(block or b"")
