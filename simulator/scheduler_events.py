"""Send a simulated scheduler's events to the service, as OTLP log records in JSON."""

import json
import sys
from typing import Any
from urllib.request import Request, urlopen


class SchedulerEvents:
    def __init__(self, endpoint: str, token: str | None) -> None:
        self._url = f"{endpoint.rstrip('/')}/v1/logs"
        self._headers = {"Content-Type": "application/json"}
        if token:
            self._headers["Authorization"] = f"Bearer {token}"
        self._unsent: list[dict[str, Any]] = []

    def send(self, time_s: float, **columns: object) -> None:
        """What the service does not take is sent again with the next event."""
        attributes = [
            {"key": f"flopledger.{name}", "value": {"stringValue": str(value)}}
            for name, value in columns.items()
        ]
        self._unsent.append({"timeUnixNano": round(time_s * 1e9), "attributes": attributes})
        body = json.dumps({"resourceLogs": [{"scopeLogs": [{"logRecords": self._unsent}]}]})
        try:
            with urlopen(Request(self._url, body.encode(), self._headers), timeout=30):
                self._unsent.clear()
        except OSError as error:
            print(f"{self._url} did not take {len(self._unsent)} events: {error}", file=sys.stderr)
