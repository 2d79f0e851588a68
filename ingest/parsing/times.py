"""Timestamps as sources write them, to epoch microseconds."""

import re
from collections.abc import Callable, Iterable
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from flopledger.core.errors import InputError

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
LATEST_US = 4_102_444_800_000_000  # the year 2100
# Lines of several writers can be this far out of order.
_DISORDER_US = 120_000_000
_NEARBY_US = 1_800_000_000
_MAX_CHARS = 200
_SPREADSHEET_DAYS = (43_831, 51_136)  # 2020 to 2039
_NUMBER = re.compile(r"\d+(\.\d*)?([eE]\+?\d{1,2})?")
_YEAR_FIRST = re.compile(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)[Tt _-]+(\d\d?):(\d\d.*)")
_YEAR_LAST = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4}),? +(\d.*)")
# Go follows an offset with the zone's name, and JavaScript writes GMT before it.
_NAMED_OFFSET = re.compile(r"(?:GMT|UTC)?([-+]\d\d:?\d\d)(?: [A-Z]{2,5}| \(.*\))?$")
_TWELVE_HOUR = re.compile(r"(.*?) ?([AP])M", re.IGNORECASE)
_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
_MONTH = "|".join(_MONTHS)
_MONTH_FIRST = re.compile(rf"(?i)(?:\w+,? +)?({_MONTH})\w* +(\d\d?),? +(\d{{4}}),? +(\d.*)")
_DAY_FIRST = re.compile(rf"(?i)(?:\w+,? +)?(\d\d?)[ -]({_MONTH})\w*[ -](\d{{4}}),? +(\d.*)")
_DATE_COMMAND = re.compile(
    rf"(?i)\w+ +({_MONTH}) +(\d\d?) +(\S+(?: [AP]M)?) +(?:(\S+) +)?(\d{{4}})"
)


def checked_us(time_us: int) -> int:
    if not 0 <= time_us < LATEST_US:
        raise InputError("the time is outside the years 1970 to 2099")
    return time_us


class TimeReader:
    """Reads local times in the zone of `--tz`, or else as UTC, and remembers having assumed so."""

    def __init__(self, zone_name: str | None = None, date_order: str | None = None) -> None:
        try:
            self._zone = ZoneInfo(zone_name) if zone_name else None
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise InputError(f"{zone_name!r} is not a time zone such as Europe/Zurich") from None
        self.date_order = date_order
        self.zone_assumed = False
        self.is_in_order = True
        """Each time follows the one before, which says which pass of a repeated hour it is in."""
        self.read_us: int | None = None
        """When a collector read the line, which says so more surely."""
        self.met_repeated_hour = False
        self.text_around: Callable[[], Iterable[str]] = tuple
        """The file that the times are in. One date such as 13/05/2026 gives the order of all."""
        self._last_us = 0
        self._are_days: bool | None = None

    @property
    def met_only_spreadsheet_days(self) -> bool:
        return bool(self._are_days)

    def epoch_us(self, text: str) -> int:
        text = text.strip()[:_MAX_CHARS]
        if _NUMBER.fullmatch(text):
            number = float(text[:40])
            if self._are_days is not False:
                self._are_days = _SPREADSHEET_DAYS[0] <= number < _SPREADSHEET_DAYS[1]
            return checked_us(_from_epoch(number))
        if not self.date_order and (date := _YEAR_LAST.fullmatch(text)) and date[2] != ".":
            self.date_order = _order_shown_by(self.text_around(), date[2])
            self.text_around = tuple  # it is searched once
        try:
            moment = _parse(text, self.date_order)
        except ValueError:
            raise InputError(
                f"{text[:60]!r} is not a time; write RFC 3339 or epoch seconds"
            ) from None
        if moment.tzinfo is not None:
            return checked_us((moment - _EPOCH) // _MICROSECOND)
        self.zone_assumed |= self._zone is None
        time_us = checked_us((moment.replace(tzinfo=self._zone or UTC) - _EPOCH) // _MICROSECOND)
        if self.is_in_order and (shift_us := self.repeats_after_us(time_us)):
            self.met_repeated_hour = True
            time_us += shift_us * self._is_second_pass(time_us, time_us + shift_us)
        self._last_us = time_us
        return time_us

    def repeats_after_us(self, time_us: int) -> int:
        """How much later clocks show the same time again, as daylight saving ends. Mostly 0."""
        if not self._zone:
            return 0
        local = (_EPOCH + time_us * _MICROSECOND).astimezone(self._zone)
        return max((local.replace(fold=1) - _EPOCH) // _MICROSECOND - time_us, 0)

    def _is_second_pass(self, first_us: int, second_us: int) -> bool:
        if self.read_us and self.read_us < second_us + _NEARBY_US:
            return second_us < self.read_us + _DISORDER_US
        return first_us + _DISORDER_US < self._last_us < second_us + _NEARBY_US


def _from_epoch(number: float) -> int:
    """Seconds, or the milli-, micro- or nanoseconds that no date in seconds could be."""
    for limit, to_us in ((1e11, 1e6), (1e14, 1e3), (1e17, 1)):
        if number < limit:
            return round(number * to_us)
    return round(min(number, 1e30) / 1e3)


def _order_shown_by(texts: Iterable[str], joint: str) -> str | None:
    date = re.compile(rf"(?<![\w/.-])(\d\d?){joint}(\d\d?){joint}20\d\d(?![\w/.-])")
    pairs = {pair for text in texts for pair in date.findall(text)}
    is_day_first, is_day_second = (any(int(pair[at]) > 12 for pair in pairs) for at in (0, 1))
    return None if is_day_first == is_day_second else "dmy" if is_day_first else "mdy"


def _parse(text: str, date_order: str | None) -> datetime:
    if match := _YEAR_FIRST.fullmatch(text):
        return _assemble(match[1], int(match[2]), match[3], f"{match[4]}:{match[5]}")
    if match := _DATE_COMMAND.fullmatch(text):
        # A zone's abbreviation is ambiguous, and the trainer's own lines carry none.
        return _assemble(match[5], _MONTHS.index(match[1].lower()) + 1, match[2], match[3])
    if match := _MONTH_FIRST.fullmatch(text):
        return _assemble(match[3], _MONTHS.index(match[1].lower()) + 1, match[2], match[4])
    if match := _DAY_FIRST.fullmatch(text):
        return _assemble(match[3], _MONTHS.index(match[2].lower()) + 1, match[1], match[4])
    if match := _YEAR_LAST.fullmatch(text):
        if match[2] != "." and not date_order:
            raise InputError(
                f"the date in {text[:60]!r} could be day or month first; pass --date-order dmy "
                "or mdy"
            )
        month, day = match.group(1, 3) if date_order == "mdy" else match.group(3, 1)
        return _assemble(match[4], int(month), day, match[5])
    return datetime.fromisoformat(text)


def _assemble(year: str, month: int, day: str, clock: str) -> datetime:
    clock = _NAMED_OFFSET.sub(r"\1", clock)
    hour, _, rest = re.sub(r" ?(UTC|GMT|z)$", "Z", clock).partition(":")
    hours = int(hour)
    if half := _TWELVE_HOUR.fullmatch(rest):
        rest, hours = half[1], hours % 12 + (12 if half[2].upper() == "P" else 0)
    return datetime.fromisoformat(
        f"{year}-{month:02}-{int(day):02}T{hours:02}:{rest.replace(' ', '')}"
    )
