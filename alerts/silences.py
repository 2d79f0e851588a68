"""Silences: they hold back pages and updates until they expire."""

from collections.abc import Iterable

from msgspec import Struct

from flopledger.alerts.symptoms import Subject
from flopledger.core.errors import FlopledgerError
from flopledger.core.hosts import short_host

MATCHERS = ("alertname", "cluster", "team", "job_id", "host")
_LATEST_US = 2**62 // 1000


class Silence(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    silence_id: str
    alertname: str | None = None
    cluster: str | None = None
    team: str | None = None
    job_id: str | None = None
    host: str | None = None
    start_us: int
    end_us: int
    author: str = ""
    reason: str = ""

    def check(self) -> None:
        if not any(getattr(self, name) for name in MATCHERS):
            raise FlopledgerError("a silence must name a rule, cluster, team, job or node")
        if not 0 <= self.start_us <= self.end_us < _LATEST_US:
            raise FlopledgerError("a silence must end after it starts, and before the year 2116")

    def matches(self, rule: str, subject: Subject) -> bool:
        pairs = (
            (self.alertname, rule),
            (self.cluster, subject.cluster),
            (self.team, subject.team),
            (self.job_id, subject.job_id),
            (self.host and short_host(self.host), subject.host and short_host(subject.host)),
        )
        return all(wanted == found for wanted, found in pairs if wanted)


def silenced_until_us(
    silences: Iterable[Silence], rule: str, subject: Subject, now_us: int
) -> int | None:
    active = (one for one in silences if one.start_us <= now_us < one.end_us)
    return max((one.end_us for one in active if one.matches(rule, subject)), default=None)
