"""GPU readings from a provider's Prometheus API, as they were scraped."""

import logging
import math
import time
from typing import Any

from flopledger.core.gpu_fields import is_gpu_field
from flopledger.ingest.agent.encoding import Point, point_requests
from flopledger.ingest.agent.http import ask, refusal
from flopledger.ingest.agent.state import AgentError, State

_log = logging.getLogger(__name__)
_WINDOW_S = 300
_SMALLEST_WINDOW_S = 10
_NAMES = "DCGM_.+"


class Prometheus:
    name = "prometheus"

    def __init__(
        self,
        state: State,
        url: str,
        token: str | None,
        selector: str | None,
        backfill_hours: float,
        delay_s: float,
    ) -> None:
        """`delay_s` is how long a sample may take to become visible there."""
        self._state, self._url, self._token = state, url.rstrip("/") + "/api/v1/query", token
        self._matchers = ",".join(
            filter(None, (f'__name__=~"{_NAMES}"', (selector or "").strip("{} ")))
        )
        self._backfill_s, self._delay_s = round(backfill_hours * 3600), delay_s
        self._window_s = _WINDOW_S
        self._warning = ""

    def poll(self) -> bool:
        latest_s = int(time.time() - self._delay_s)
        if not (place := self._state.load(self.name)):
            # Kept at once, or an outage at the start would move the beginning.
            self._state.save(self.name, place := {"to_s": latest_s - self._backfill_s})
        from_s = place["to_s"]
        to_s = min(latest_s, from_s + self._window_s)
        if to_s <= from_s or self._state.is_full():
            return False
        # A range selector gives the stored samples. `query_range` would repeat them on a grid.
        query = {"query": f"{{{self._matchers}}}[{to_s - from_s}s]", "time": to_s}
        response = ask("GET", self._url, self._token, "Prometheus", params=query)
        if response.status_code == 422 and self._window_s > _SMALLEST_WINDOW_S:
            self._window_s //= 2  # too many samples for the provider's limit
            return True
        try:
            answer = response.json()
            if answer["status"] != "success":
                raise AgentError(f"Prometheus refused the query: {str(answer['error'])[:300]!r}")
            points = _points(answer["data"]["result"], from_s)
        except (ValueError, KeyError, TypeError):
            if response.status_code != 200:
                raise refusal(response, "Prometheus", "FLOPLEDGER_PROMETHEUS_TOKEN") from None
            raise AgentError(
                "the answer is not from a Prometheus API; check --prometheus"
            ) from None
        # Waiting for a store that is gone for good would lose the others' readings too.
        warning = str(answer.get("warnings") or "")[:300]
        if warning and warning != self._warning:
            _log.warning("prometheus: its answer may lack readings: %r", warning)
        self._warning = warning
        self._state.save(self.name, {"to_s": to_s}, point_requests(points))
        return bool(to_s < latest_s)


def _points(result: list[dict[str, Any]], after_s: int) -> list[Point]:
    points = []
    for series in result:
        labels = dict(series["metric"])
        if is_gpu_field(name := labels.pop("__name__", "")):
            points += [
                (name, labels, round(time_s * 1000), float(value))
                for time_s, value in series.get("values", ())
                if time_s > after_s and math.isfinite(float(value))
            ]
    # One scrape's readings then travel together.
    return sorted(points, key=lambda point: point[2])
