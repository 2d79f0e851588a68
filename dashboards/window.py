"""The stretch of time that a page is asked about: in its link, and as conditions in SQL."""

from dataclasses import dataclass
from datetime import UTC, date, datetime

from flopledger.core.errors import InputError

_FIRST, _LAST = datetime(1970, 1, 1, tzinfo=UTC), datetime(2100, 1, 1, tzinfo=UTC)


@dataclass(frozen=True)
class Window:
    start: datetime | None = None
    end: datetime | None = None
    """Exclusive."""

    @classmethod
    def parse(cls, start: str | None, end: str | None) -> "Window":
        window = cls(_moment(start), _moment(end))
        if window.start and window.end and window.end <= window.start:
            raise InputError("the time range in this link ends before it starts")
        return window

    def __bool__(self) -> bool:
        return bool(self.start or self.end)

    @property
    def parameters(self) -> dict[str, str | None]:
        """As a link holds it."""
        texts = (
            f"{m:%Y-%m-%dT%H:%M:%S}".removesuffix("T00:00:00") if m else None
            for m in (self.start, self.end)
        )
        return dict(zip(("from", "to"), texts, strict=True))

    @property
    def seconds(self) -> tuple[float, float]:
        return (self.start or _FIRST).timestamp(), (self.end or _LAST).timestamp()

    def holds(self, column: str) -> str:
        """SQL: the time in `column` is inside. What has no date is only in the whole of time."""
        return self.touches(column, column)

    def touches(self, start: str, end: str) -> str:
        first_s, last_s = self.seconds
        if not self:
            return "1"
        return (
            f"(toFloat64(coalesce({end}, {start})) >= {first_s} AND toFloat64({start}) < {last_s})"
        )

    def has_day(self, column: str = "day") -> str:
        first_s, last_s = self.seconds
        start = f"toFloat64(toDateTime({column}, 'UTC'))"
        return f"({start} + 86400 > {first_s} AND {start} < {last_s})" if self else "1"


def _moment(text: str | None) -> datetime | None:
    if not text:
        return None
    try:
        moment = datetime.fromisoformat(text)
        moment = moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise InputError(f"{text[:40]!r} in this link is not a time such as 2026-05-01") from None
    return min(max(moment, _FIRST), _LAST)


def midnight(day: date) -> datetime:
    return datetime(day.year, day.month, day.day, tzinfo=UTC)
