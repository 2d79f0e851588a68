"""A Slack incoming webhook."""

import html
import re
from typing import Any, ClassVar

import orjson

from flopledger.alerts.notice import Notice
from flopledger.alerts.receivers.base import Receiver, Request, Verdict

_HEADER_CHARS, _SECTION_CHARS, _FIELD_CHARS = 150, 3000, 2000
_ERROR_WORD = re.compile(rb"[a-z]{1,20}(_[a-z]{1,20}){1,5}")


class Slack(Receiver, frozen=True, kw_only=True):
    MIN_GAP_S: ClassVar[float] = 1

    def request(self, notice: Notice, now_us: int) -> Request:
        annotations = notice.annotations
        mark = {"opened": notice.severity, "updated": "update", "resolved": "resolved"}[notice.kind]
        title = f"[{mark.upper()}] {notice.symptom}: {notice.name}"
        fields = [_plain(f"{name}: {text}", _FIELD_CHARS) for name, text in notice.facts.items()]
        texts = [notice.headline, annotations.get("action"), annotations.get("description")]
        blocks: list[dict[str, Any]] = [
            {"type": "header", "text": _plain(title, _HEADER_CHARS)},
            *(
                {"type": "section", "text": _plain(text, _SECTION_CHARS)}
                for text in texts[: 1 if notice.resolution else None]
                if text
            ),
        ]
        if not notice.resolution:
            blocks.insert(2, {"type": "section", "fields": fields})
        if notice.link:
            link = f"<{_escaped(notice.link, _SECTION_CHARS - 30)}|Open in flopledger>"
            blocks.append(
                {"type": "section", "text": {"type": "mrkdwn", "text": link, "verbatim": True}}
            )
        message = {"text": _escaped(notice.headline, _SECTION_CHARS), "mrkdwn": False}
        return Request(self.url, orjson.dumps(message | {"blocks": blocks}), {})

    def verdict(self, status: int) -> Verdict:
        return Verdict.GONE if status == 410 else super().verdict(status)

    def explain(self, body: bytes) -> str | None:
        word = body.strip()
        return (
            word.decode() if _ERROR_WORD.fullmatch(word) and word.decode() not in self.url else None
        )


def _plain(text: str, most_chars: int) -> dict[str, Any]:
    return {"type": "plain_text", "text": _escaped(text, most_chars), "emoji": False}


def _escaped(text: str, most_chars: int) -> str:
    escaped = html.escape(text, quote=False)
    if len(escaped) <= most_chars:
        return escaped
    return re.sub(r"&\w*$", "", escaped[: most_chars - 1]) + "…"
