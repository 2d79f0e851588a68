"""PagerDuty's Events API, version 2."""

import re
from typing import Any, ClassVar

import orjson

from flopledger.alerts.notice import Notice
from flopledger.alerts.receivers.base import Receiver, Request
from flopledger.alerts.wording import clipped, rfc3339


class PagerDuty(Receiver, frozen=True, kw_only=True):
    routing_key: str
    url: str = "https://events.pagerduty.com/v2/enqueue"

    MIN_GAP_S: ClassVar[float] = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"[A-Za-z0-9]{32}", self.routing_key):
            raise ValueError("its routing_key must be the integration's 32 letters and digits")

    def request(self, notice: Notice, now_us: int) -> Request:
        event: dict[str, Any] = {"routing_key": self.routing_key, "dedup_key": notice.key}
        if notice.resolution:
            return Request(self.url, orjson.dumps(event | {"event_action": "resolve"}), {})
        labels = notice.labels
        event |= {"event_action": "trigger", "client": "flopledger"}
        event["payload"] = {
            "summary": clipped(notice.headline, 1024),
            "source": labels.get("host") or labels.get("job_id") or "flopledger",
            "severity": notice.severity,
            "timestamp": rfc3339(notice.start_us),
            "class": notice.alertname,
            **({"group": labels["cluster"]} if "cluster" in labels else {}),
            "custom_details": labels | notice.annotations,
        }
        if notice.link:
            event["links"] = [{"href": notice.link, "text": "Open in flopledger"}]
        return Request(self.url, orjson.dumps(event), {})
