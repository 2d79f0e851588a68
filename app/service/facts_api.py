"""The routes behind `flopledger import` and the agent. `ingest/remote.py` is their client."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import orjson
import polars as pl
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from flopledger.app.service.shared_store import SharedStore
from flopledger.core.errors import StoreError
from flopledger.core.facts import FACT_TABLES, SPANS, STREAM_IMPORTS, STREAMS
from flopledger.core.options import Options
from flopledger.ingest.otlp.batch import Batch
from flopledger.ingest.otlp.http import writer_endpoint
from flopledger.ingest.otlp.receiver import Receiver, RefusalError, store_away
from flopledger.ingest.remote import ARROW_TYPE
from flopledger.sql.store import Store

_WRITABLE = {
    table.name: table for table in (STREAMS, STREAM_IMPORTS, *FACT_TABLES) if table is not SPANS
}
_STALLED = """
SELECT job_id, hosts, toUnixTimestamp64Second(stalled_since) AS since
FROM jobs AS j JOIN attempts AS a ON j.job_id = a.job_id AND j.attempts = a.attempt
WHERE stalled_since IS NOT NULL ORDER BY job_id
"""


def facts_routes(
    receiver: Receiver, shared: SharedStore, catch_up: Callable[[], bool]
) -> list[Route]:
    @contextmanager
    def store_turn() -> Iterator[Store]:
        try:
            with shared.turn() as store:
                yield store
        except StoreError as error:
            raise store_away(error) from None

    def list_streams(body: bytes, request: Request) -> Response:
        with store_turn() as store:
            store.settle_imports()  # an import begins with this request
            streams = store.read_streams().filter(~pl.col("is_live"))
        return Response(streams.write_ipc_stream(None).getvalue(), media_type=ARROW_TYPE)

    def forget_streams(body: bytes, request: Request) -> Response:
        with _decoding():
            streams = pl.Series(orjson.loads(body), dtype=pl.UInt64).drop_nulls().to_list()
        if streams:
            with store_turn() as store:
                store.forget_streams(streams)
        return JSONResponse({})

    def add_facts(body: bytes, request: Request) -> Response:
        if not (table := _WRITABLE.get(request.path_params["table"])):
            raise RefusalError(
                400, "unknown_table", "no such table; is the sender's version newer?"
            )
        batch = Batch()
        with _decoding():
            frame = table.conform(pl.read_ipc_stream(io.BytesIO(body)))
            for options in frame["options"].unique() if table in (STREAMS, STREAM_IMPORTS) else ():
                Options.from_json(options)  # bad options would stop every analysis
            if table is STREAMS:
                rows = frame.with_columns(pl.col("imported").cast(pl.Int64)).to_dicts()
                batch.streams = {row["stream"]: row for row in rows}
            else:
                batch.facts[table].append(frame)
        receiver.commit(batch)
        return JSONResponse({})

    def analyse(body: bytes, request: Request) -> Response:
        if not catch_up():
            reason = "all was stored, but the analysis has not finished; see the service's log"
            raise RefusalError(503, "analysis_failed", reason)
        return JSONResponse({})

    def stalled(body: bytes, request: Request) -> Response:
        with store_turn() as store:
            return JSONResponse({"jobs": store.frame(_STALLED).to_dicts()})

    routes = (
        ("GET", "/v1/streams", list_streams),
        ("POST", "/v1/streams/forget", forget_streams),
        ("POST", "/v1/facts/{table}", add_facts),
        ("POST", "/v1/analysis", analyse),
        ("GET", "/v1/stalled", stalled),
    )
    return [Route(path, writer_endpoint(receiver, work), methods=[m]) for m, path, work in routes]


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except (
        pl.exceptions.PolarsError,
        pl.exceptions.PanicException,
        OSError,
        ValueError,
        TypeError,
        OverflowError,
    ) as error:
        raise RefusalError(
            400, "undecodable", f"the body is not valid: {str(error)[:200]}"
        ) from None
