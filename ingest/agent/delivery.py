"""Send the spool to the service. The SDK's exporters cannot tell "later" from "never"."""

import logging
import time

import requests
from google.protobuf.message import DecodeError
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from flopledger.ingest.agent.http import ask, refusal
from flopledger.ingest.agent.state import AgentError, Request, State

_log = logging.getLogger(__name__)
_HEADERS = {"Content-Type": "application/x-protobuf", "Content-Encoding": "gzip"}
_NEVER = (400, 413)
_LONGEST_WAIT_S = 600


class Delivery:
    name = "delivery"

    def __init__(self, state: State, endpoint: str, token: str | None) -> None:
        self._state, self._endpoint, self._token = state, endpoint, token
        self._not_before_s = 0.0

    def poll(self) -> bool:
        if not (oldest := self._state.oldest()):
            return False
        request_id, request = oldest
        time.sleep(max(self._not_before_s - time.monotonic(), 0))
        url = self._endpoint + request.path
        response = ask("POST", url, self._token, "the service", headers=_HEADERS, data=request.body)
        if response.status_code in _NEVER:
            self._set_aside(request, response)
        elif response.status_code != 200:
            self._not_before_s = time.monotonic() + _retry_after_s(response)
            raise refusal(response, "the service", "FLOPLEDGER_WRITE_TOKEN")
        else:
            _check_answer(response)
        self._state.delivered(request_id)
        return True

    def _set_aside(self, request: Request, response: requests.Response) -> None:
        """It must not block the requests behind it."""
        signal = request.path.rpartition("/")[2]
        path = self._state.folder / "refused" / f"{time.time_ns()}-{signal}.pb.gz"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(request.body)
        _log.warning(
            "the service answered %s%s; the request is kept in %s",
            response.status_code,
            _stated_cause(response),
            path,
        )


def _retry_after_s(response: requests.Response) -> float:
    try:
        wait_s = Retry().parse_retry_after(response.headers.get("Retry-After", "0"))
    except (InvalidHeader, ValueError, OverflowError):
        return 0
    return min(wait_s, _LONGEST_WAIT_S)


def _stated_cause(response: requests.Response) -> str:
    try:
        message = Status.FromString(response.content).message
    except DecodeError:
        return ""  # a proxy's page
    return f" {message[:300]!r}" if message else ""


def _check_answer(response: requests.Response) -> None:
    try:
        # The answer for metrics has the same fields.
        partial = ExportLogsServiceResponse.FromString(response.content).partial_success
    except DecodeError:
        raise AgentError("the answer is not OTLP; --endpoint must be the OTLP/HTTP port") from None
    if rejected := partial.rejected_log_records:
        _log.warning("the service rejected %d records: %r", rejected, partial.error_message[:300])
    elif partial.error_message:
        _log.warning("the service warns: %r", partial.error_message[:300])
