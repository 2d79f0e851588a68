"""What every receiver has: its settings, its route, and the way to one request."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Annotated, ClassVar, NamedTuple

import httpx2
from msgspec import Meta, Struct

from flopledger.alerts.notice import Notice
from flopledger.alerts.symptoms import SEVERITIES, Severity, Subject


class Request(NamedTuple):
    url: str
    body: bytes | None
    """JSON to post, or None for a GET."""
    headers: dict[str, str]


class Verdict(Enum):
    DELIVERED = auto()
    RETRY = auto()
    SLOW_DOWN = auto()  # all of this receiver's notices wait, not only this one
    REFUSED = auto()
    GONE = auto()  # it wants no more


class Receiver(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: str
    url: str
    severities: Annotated[tuple[Severity, ...], Meta(min_length=1)] = SEVERITIES
    teams: tuple[str, ...] = ()
    clusters: tuple[str, ...] = ()
    timeout_s: Annotated[float, Meta(gt=0, le=300)] = 15

    MIN_GAP_S: ClassVar[float] = 0

    def __post_init__(self) -> None:
        check_url(self.url)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    def takes(self, severity: Severity, subject: Subject) -> bool:
        return (
            severity in self.severities
            and (not self.teams or subject.team in self.teams)
            and (not self.clusters or subject.cluster in self.clusters)
        )

    def request(self, notice: Notice, now_us: int) -> Request:
        raise NotImplementedError

    def verdict(self, status: int) -> Verdict:
        if 200 <= status < 300:
            return Verdict.DELIVERED
        if status == 429:
            return Verdict.SLOW_DOWN
        return Verdict.RETRY if status == 408 or status >= 500 else Verdict.REFUSED

    def explain(self, body: bytes) -> str | None:
        """What a refusal's body says. Most are left unsaid, since a server may echo the URL."""
        return None


class Forgetful(Receiver, frozen=True, kw_only=True):
    """One that resolves an alert unless it is told again and again."""

    resend_s: Annotated[float, Meta(ge=0.1, le=3600)] = 60

    def reminder(self, notices: Sequence[Notice], now_us: int) -> Request:
        raise NotImplementedError

    def request(self, notice: Notice, now_us: int) -> Request:
        return self.reminder([notice], now_us)


def check_url(text: str) -> None:
    """The message leaves the URL out, because it may be a secret."""
    try:
        url = httpx2.URL(text)
        is_valid = url.scheme in ("http", "https") and bool(url.host) and (url.port or 0) < 65536
    except (httpx2.InvalidURL, ValueError):
        is_valid = False
    if not is_valid or any(character.isspace() for character in text):
        raise ValueError("its URL is not of the form https://HOST/PATH")
