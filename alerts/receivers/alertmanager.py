"""Alertmanager's API, version 2."""

from collections.abc import Sequence
from typing import Any

import httpx2
import orjson

from flopledger.alerts.notice import Notice
from flopledger.alerts.receivers.base import Forgetful, Request
from flopledger.alerts.wording import rfc3339
from flopledger.core.frames import US_PER_S

_PATH = "/api/v2/alerts"
# As Prometheus does: an alert outlives three lost reminders.
_LIFETIME_RESENDS = 4


class Alertmanager(Forgetful, frozen=True, kw_only=True):
    token: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.token.isascii() and self.token.isprintable()):
            raise ValueError("its token must be printable ASCII, to travel in a header")

    def reminder(self, notices: Sequence[Notice], now_us: int) -> Request:
        lapses_us = now_us + round(_LIFETIME_RESENDS * self.resend_s * US_PER_S)
        alerts = [_alert(notice, lapses_us) for notice in notices]
        url = httpx2.URL(self.url)
        url = url.copy_with(path=url.path.rstrip("/").removesuffix(_PATH) + _PATH)
        headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        return Request(str(url), orjson.dumps(alerts), headers)


def _alert(notice: Notice, lapses_us: int) -> dict[str, Any]:
    end_us = notice.time_us if notice.resolution else lapses_us
    return {
        "labels": notice.labels,
        "annotations": notice.annotations,
        # It refuses an end before the start, which a clock that stepped back would give.
        "startsAt": rfc3339(min(notice.start_us, end_us)),
        "endsAt": rfc3339(end_us),
        **({"generatorURL": notice.link} if notice.link else {}),
    }
