"""One notification, in the terms that all receivers share."""

import hashlib
from typing import Literal
from urllib.parse import quote

import orjson
from msgspec import Struct

from flopledger.alerts.symptoms import Severity, Subject, Suspects
from flopledger.alerts.wording import clipped, clock, rfc3339

_MOST_SUSPECTS = 16
_MOST_SUSPECTS_BYTES = 2500
_NAME_BYTES = 255


class Notice(Struct, frozen=True, kw_only=True):
    """It is stored whole, so that every try of it says the same."""

    alert_id: str
    revision: int
    key: str
    """Shared by the notices that open, update and resolve one page."""
    kind: Literal["opened", "updated", "resolved"]
    alertname: str
    severity: Severity
    subject: Subject
    symptom: str
    start_us: int
    time_us: int
    summary: str
    action: str
    evidence: tuple[str, ...] = ()
    suspects: Suspects = Suspects()
    lost_gpu_hours_per_hour: float | None = None
    resolution: str | None = None
    public_url: str = ""

    @property
    def status(self) -> str:
        return "resolved" if self.kind == "resolved" else "firing"

    @property
    def labels(self) -> dict[str, str]:
        subject = self.subject
        named = {"job_id": subject.job_id, "host": subject.host, "cluster": subject.cluster}
        stated = {name: _label(value) for name, value in named.items() if value}
        return {"alertname": self.alertname, **stated, "severity": self.severity}

    @property
    def fingerprint(self) -> str:
        return hashlib.blake2b(orjson.dumps(self.labels), digest_size=8).hexdigest()

    @property
    def link(self) -> str:
        base, subject = self.public_url.rstrip("/"), self.subject
        page, name = ("job?job", subject.job_id) if subject.job_id else ("nodes?node", subject.host)
        if not base or not name or len(name.encode()) > _NAME_BYTES:
            return base
        return f"{base}/{page}={quote(name, safe='')}"

    @property
    def name(self) -> str:
        subject = self.subject
        if subject.job_id is not None:
            return f"job {clipped(subject.job_id, 100)}"
        if subject.host:
            return f"node {clipped(subject.host, 100)}"
        return f"cluster {clipped(subject.cluster, 100)}" if subject.cluster else "the fleet"

    @property
    def owner(self) -> str:
        return ", ".join(clipped(one, 60) for one in (self.subject.user, self.subject.team) if one)

    @property
    def headline(self) -> str:
        """All that decides whether to get up, since a pager may show no more."""
        who = f"{self.name} ({self.owner})" if self.owner else self.name
        if self.resolution:
            return f"{self.symptom} resolved: {who}. {self.resolution}"
        parts = [f"{self.symptom}: {who}. {clipped(self.summary, 350)}"]
        if self.lost_gpu_hours_per_hour is not None:
            parts.append(f"Losing {self._rate} GPU-hours each hour.")
        if self.suspects:
            parts.append(f"Suspect: {self.suspects.text}.")
        return " ".join(parts)

    @property
    def annotations(self) -> dict[str, str]:
        suspects, rate = self.suspects, self.lost_gpu_hours_per_hour
        evidence = [line for line in (suspects.reason, *self.evidence) if line]
        texts = {
            "summary": self.headline,
            "description": "\n".join(clipped(line, 300) for line in evidence[:5]),
            "action": "" if self.resolution else clipped(self.action, 1500),
            "alert_id": self.alert_id,
            "symptom": self.symptom,
            "since": rfc3339(self.start_us),
            "user": clipped(self.subject.user or "", _NAME_BYTES),
            "team": clipped(self.subject.team or "", _NAME_BYTES),
            "lost_gpu_hours_per_hour": "" if rate is None else f"{rate:.6g}",
            "suspect": self.suspects.text,
            "suspects_json": self._suspects_json(),
            "resolution": self.resolution or "",
            "link": self.link,
        }
        return {name: text for name, text in texts.items() if text}

    @property
    def facts(self) -> dict[str, str]:
        """For a reader's eye."""
        return {
            "Owner": self.owner or "unknown",
            "Cluster": clipped(self.subject.cluster or "unknown", 100),
            "Since": clock(self.start_us),
            "GPU-hours lost each hour": self._rate,
            "Suspect": self.suspects.text or "cannot tell yet",
        }

    @property
    def _rate(self) -> str:
        rate = self.lost_gpu_hours_per_hour
        return "unknown" if rate is None else f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"

    def _suspects_json(self) -> str:
        """A program acts on these, so a name or command is given whole or not at all."""
        suspects = self.suspects
        whole = {
            "ranks": suspects.ranks,
            "hosts": suspects.hosts,
            "gpus": suspects.gpus,
            "commands": suspects.commands,
        }
        kept = {name: list(items[:_MOST_SUSPECTS]) for name, items in whole.items()}
        while len(orjson.dumps(kept)) > _MOST_SUSPECTS_BYTES:
            max(kept.values(), key=lambda items: len(orjson.dumps(items))).pop()
        is_complete = all(len(kept[name]) == len(items) for name, items in whole.items())
        return orjson.dumps({**kept, "is_complete": is_complete}).decode()


def _label(value: str) -> str:
    """Two long names that begin alike must not become one alert."""
    if len(value.encode()) <= _NAME_BYTES:
        return value
    return clipped(value, 200) + hashlib.blake2b(value.encode(), digest_size=8).hexdigest()
