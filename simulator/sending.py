"""Delivers a history to an OTLP/HTTP endpoint, and paces it against the clock."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator

import requests
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from requests.adapters import HTTPAdapter
from urllib3.util import Retry

from flopledger.simulator.otlp import Request

_RETRY = Retry(6, backoff_factor=0.5, status_forcelist=(429, 502, 503, 504), allowed_methods=None)
_TIMEOUT_S = 120


class SendError(OSError):
    pass


class Sender:
    def __init__(self, endpoint: str, token: str | None = None, retry: Retry = _RETRY) -> None:
        self.refused: Counter[str] = Counter()
        """Records that the service took and did not store, by its reason."""
        self._endpoint = endpoint.rstrip("/")
        self._session = requests.Session()
        self._session.mount(self._endpoint, HTTPAdapter(max_retries=retry))
        self._session.headers["Content-Type"] = "application/x-protobuf"
        if token:
            self._session.headers["Authorization"] = f"Bearer {token}"

    def send(self, batch: Iterable[Request]) -> None:
        for path, body in batch:
            url = self._endpoint + path
            try:
                reply = self._session.post(url, body, timeout=_TIMEOUT_S, allow_redirects=False)
            except requests.RequestException as error:
                raise SendError(f"the endpoint could not be reached: {error}") from None
            if reply.status_code != requests.codes.ok:
                hint = "; set FLOPLEDGER_WRITE_TOKEN" if reply.status_code in (401, 403) else ""
                raise SendError(f"{path} answered {reply.status_code} {reply.reason}{hint}")
            if reply.headers.get("Content-Type") == "application/x-protobuf":
                # The replies to logs and to metrics have the same fields.
                partly = ExportLogsServiceResponse.FromString(reply.content).partial_success
                if partly.rejected_log_records:
                    self.refused[partly.error_message] += partly.rejected_log_records


def spans(
    from_s: float, to_s: float, longest_s: float, tick_s: float | None = None
) -> Iterator[tuple[float, float]]:
    """Consecutive spans. With `tick_s`, each is held back until its end has come."""
    while from_s < to_s:
        end_s = min(from_s + longest_s, to_s)
        if tick_s:
            end_s = min(end_s, max(time.time(), from_s + tick_s))
            time.sleep(max(end_s - time.time(), 0))
        yield from_s, end_s
        from_s = end_s
