"""Write facts through a running service, which holds the store."""

import io
from collections.abc import Collection

import orjson
import polars as pl
import urllib3

from flopledger.core.errors import StoreError
from flopledger.core.facts import STREAM_IMPORTS, STREAMS
from flopledger.core.frames import Frames

ARROW_TYPE = "application/vnd.apache.arrow.stream"
_CHUNK_BYTES = 16 * 2**20
_TIMEOUT = urllib3.Timeout(connect=5, read=600)
# Every request is idempotent, so one that a busy service turned away is simply sent again.
_RETRIES = urllib3.Retry(
    total=4,
    connect=0,
    redirect=0,
    status_forcelist=(429,),
    allowed_methods=None,
    raise_on_status=False,
)


class RemoteFacts:
    def __init__(self, endpoint: str, token: str | None = None, ca_file: str | None = None) -> None:
        self._endpoint = endpoint.rstrip("/")
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._http = urllib3.PoolManager(headers=headers, ca_certs=ca_file, timeout=_TIMEOUT)

    def read_streams(self) -> pl.DataFrame:
        return STREAMS.conform(pl.read_ipc_stream(io.BytesIO(self._call("GET", "/v1/streams"))))

    def write_facts(self, facts: Frames, streams: pl.DataFrame) -> None:
        """Streams go last, so an import that is cut short leaves nothing visible."""
        files = streams.filter(~pl.col("is_live").fill_null(False))
        begun = STREAM_IMPORTS, files.with_columns(is_finished=False)
        for table, frame in (begun, *facts.items(), (STREAMS, streams)):
            rows = max(int(len(frame) * _CHUNK_BYTES / max(frame.estimated_size(), 1)), 1)
            for chunk in frame.iter_slices(rows):
                body = chunk.write_ipc_stream(None).getvalue()
                self._call("POST", f"/v1/facts/{table.name}", body, ARROW_TYPE)

    def forget_streams(self, streams: Collection[int]) -> None:
        self._call("POST", "/v1/streams/forget", orjson.dumps(list(streams)))

    def await_analysis(self) -> None:
        """Return once the service's results include all that was written before."""
        self._call("POST", "/v1/analysis", b"{}")

    def take_snapshot(self, name: str) -> None:
        self._call("POST", f"/v1/snapshots/{name}", b"{}")

    def add_silence(self, silence: bytes) -> None:
        self._call("POST", "/v1/silences", silence)

    def _call(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        content_type: str = "application/json",
    ) -> bytes:
        url = urllib3.util.parse_url(self._endpoint + path)
        name = f"the service at {url.scheme}://{url.netloc}"
        headers = {**self._http.headers, "Content-Type": content_type}
        try:
            reply = self._http.request(
                method, url.url, body=body, headers=headers, retries=_RETRIES, redirect=False
            )
        except urllib3.exceptions.HTTPError as error:
            raise StoreError(f"cannot reach {name}: {getattr(error, 'reason', error)}") from None
        if reply.status != 200:
            raise StoreError(
                f"{name} answered {reply.status}: {reply.data[:300].decode(errors='replace')}"
            )
        return reply.data
