"""The route behind `flopledger backup`.

It sends nothing back. Every node has the write token, so reading takes access to the folder.
"""

import threading
from contextlib import closing
from pathlib import Path

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from flopledger.core.errors import StoreError
from flopledger.ingest.otlp.http import writer_endpoint
from flopledger.ingest.otlp.receiver import Receiver, RefusalError
from flopledger.sql import snapshots
from flopledger.sql.connection import another_client, is_url


def snapshot_route(receiver: Receiver, location: str) -> Route:
    def take(body: bytes, request: Request) -> Response:
        name = request.path_params["name"]
        if is_url(location) or not (snapshot := snapshots.waiting(Path(location), name)):
            raise RefusalError(400, "no_backup", "no `flopledger backup` waits for this snapshot")
        try:
            with closing(another_client(location)) as client:
                snapshots.take(client, snapshot)
        except StoreError as error:
            raise RefusalError(503, "snapshot_failed", str(error)) from None
        finally:
            # A command that is killed cannot clear up after itself.
            drop = snapshots.drop_once_unclaimed
            threading.Thread(target=lambda: drop(snapshot, wait=True), daemon=True).start()
        return JSONResponse({})

    return Route("/v1/snapshots/{name}", writer_endpoint(receiver, take), methods=["POST"])
