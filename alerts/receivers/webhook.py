"""Alertmanager's webhook format, version 4, signed to Standard Webhooks."""

import base64

import orjson
from standardwebhooks import Webhook as Signer

from flopledger.alerts.notice import Notice
from flopledger.alerts.receivers.base import Receiver, Request, Verdict
from flopledger.alerts.wording import moment, rfc3339
from flopledger.core.frames import US_PER_S

_MOST_BYTES = 20_000
_NOT_ENDED = "0001-01-01T00:00:00Z"
_BAD_MESSAGE = (400, 413, 415, 422)


class Webhook(Receiver, frozen=True, kw_only=True):
    secret: str = ""
    """Several, with spaces between, while one replaces another."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(map(_is_key, self.secret.split())):
            raise ValueError(
                "its secret must be whsec_ and then 24 to 64 bytes in base64; "
                "`echo whsec_$(openssl rand -base64 32)` makes one"
            )

    def request(self, notice: Notice, now_us: int) -> Request:
        body, message_id = self._body(notice), f"msg_{notice.alert_id}_{notice.revision}"
        headers = {"webhook-id": message_id, "webhook-timestamp": str(now_us // US_PER_S)}
        if keys := self.secret.split():
            signatures = (Signer(key).sign(message_id, moment(now_us), body) for key in keys)
            headers["webhook-signature"] = " ".join(signatures)
        return Request(self.url, body, headers)

    def verdict(self, status: int) -> Verdict:
        """Any other failure may be a deployment under way, so the standard has it tried again."""
        if 200 <= status < 300:
            return Verdict.DELIVERED
        if status == 410:
            return Verdict.GONE
        if status in (429, 502, 504):
            return Verdict.SLOW_DOWN
        return Verdict.REFUSED if status in _BAD_MESSAGE else Verdict.RETRY

    def _body(self, notice: Notice) -> bytes:
        labels, annotations = notice.labels, notice.annotations
        alert = {
            "status": notice.status,
            "labels": labels,
            "annotations": annotations,
            "startsAt": rfc3339(notice.start_us),
            "endsAt": rfc3339(notice.time_us) if notice.resolution else _NOT_ENDED,
            "generatorURL": notice.link,
            "fingerprint": notice.fingerprint,
        }
        message = {
            "version": "4",
            "groupKey": notice.key,
            "truncatedAlerts": 0,
            "status": notice.status,
            "receiver": self.name,
            "groupLabels": labels,
            "commonLabels": labels,
            "commonAnnotations": annotations,
            "externalURL": notice.public_url,
            "alerts": [alert],
        }
        if len(body := orjson.dumps(message)) < _MOST_BYTES:
            return body
        return orjson.dumps(message | {"commonAnnotations": {"summary": notice.headline}})


def _is_key(text: str) -> bool:
    encoded = text.removeprefix("whsec_")
    try:
        key = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    except ValueError:
        return False
    return text != encoded and 24 <= len(key) <= 64
