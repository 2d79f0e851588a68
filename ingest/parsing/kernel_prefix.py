"""The host and the clocks in whatever stands before a kernel message."""

import re
from contextlib import suppress
from datetime import UTC, datetime

from flopledger.core.errors import InputError
from flopledger.core.facts import ANY_YEAR
from flopledger.core.frames import US_PER_S
from flopledger.ingest.parsing.times import TimeReader

_DATED = re.compile(
    r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[-+]\d\d:?\d\d| UTC)?"
    r"|[A-Za-z]{3} [A-Za-z]{3} +\d\d? \d\d:\d\d:\d\d \d{4}"
    r"|[A-Za-z]{3} +\d\d? \d{4} \d\d:\d\d:\d\d"
    r"|(?<![\d.])\d{10}\.\d{6}"
)
_YEARLESS = re.compile(
    r"(?:(?P<number>\d\d?)[月월]|(?P<name>[^\W\d_]{3,9})\.?) *(?P<day>\d\d?) "
    r"(?P<hour>\d\d):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))?(?P<year> \d{4}\b)?"
)
# The journal prints months in its reader's language. These are the starts of their names in
# English, German, French, Spanish, Portuguese, Italian, Dutch, Polish and Russian.
_MONTH_STARTS = (
    "jan ene gen sty янв",
    "feb fév fev lut фев",
    "mar mär mrt мар",
    "apr avr abr kwi апр",
    "may mai mag mei maj мая май",
    "jun juin giu cze июн",
    "jul juil lug lip июл",
    "aug aoû ago sie авг",
    "sep set wrz сен",
    "oct okt out ott paź окт",
    "nov lis ноя",
    "dec dez déc dic gru дек",
)
_MAX_OFFSET_US, _ZONE_STEP_US, _READ_LAG_US = (s * US_PER_S for s in (14 * 3600, 1800, 30))
_UPTIME = re.compile(r"\[ *(\d{1,9}\.\d{6})\]|^\d{1,3},\d+,(\d{1,15}),")
# The word before `kernel:` is the host, unless it is the end of the time.
_HOST = re.compile(r"(?:^|\s)(\w[\w.-]*) (?:kern\.\w+ )?kernel(?::| - )")
_PARALLEL_SHELL_HOST = re.compile(r"(?!kern(?:el)?:)([A-Za-z][\w.-]*|\d+(?:\.\d+){3}): +[\[<k]")
_NOT_A_HOST = re.compile(r"[\d.]{1,6}|\d{10}\.\d+|localhost.*|.*\.(log|txt)")


def host(prefix: str) -> str | None:
    match = _HOST.search(prefix) or _PARALLEL_SHELL_HOST.match(prefix)
    if not match or match[1] == "kernel" or _NOT_A_HOST.fullmatch(match[1]):
        return None
    return match[1]


def time_us(prefix: str, times: TimeReader) -> int | None:
    if match := _DATED.search(prefix):
        with suppress(InputError):  # a month's name in another language
            return times.epoch_us(match[0].replace(",", "."))
    match = _YEARLESS.search(prefix)
    if match and match["year"] and (moment := _moment(match, int(match["year"]))):
        with suppress(InputError):
            return times.epoch_us(moment.replace(tzinfo=None).isoformat())
    return None


def yearless_us(prefix: str) -> int | None:
    """The local date and time, as if they were UTC in ANY_YEAR."""
    match = _YEARLESS.search(prefix)
    moment = match and _moment(match, ANY_YEAR)
    return round(moment.timestamp() * US_PER_S) if moment else None


def written_us(local_us: int | None, read_us: int, times: TimeReader) -> int:
    """When a line that a collector read at `read_us` was written, given its yearless date."""
    if local_us is None:
        return read_us
    local = datetime.fromtimestamp(local_us / US_PER_S, UTC).replace(tzinfo=None)
    year = datetime.fromtimestamp(read_us / US_PER_S, UTC).year
    for candidate in range(year + 1, year - 8, -1):
        with suppress(ValueError, InputError):  # 29 February
            dated_us = times.epoch_us(local.replace(year=candidate).isoformat())
            age_us = read_us - dated_us
            if age_us < -_MAX_OFFSET_US:
                continue
            # With no zone given, a line that is just whole half-hours off was read as it came.
            is_offset = age_us <= _MAX_OFFSET_US and age_us % _ZONE_STEP_US <= _READ_LAG_US
            return read_us if times.zone_assumed and is_offset else min(dated_us, read_us)
    return read_us


def uptime_s(prefix: str) -> float | None:
    if not (match := _UPTIME.search(prefix)):
        return None
    return float(match[1]) if match[1] else int(match[2]) / US_PER_S


def _moment(match: re.Match[str], year: int) -> datetime | None:
    name = (match["name"] or "").lower()
    named = (n for n, text in enumerate(_MONTH_STARTS, 1) if name.startswith(tuple(text.split())))
    month = int(match["number"] or next(named, 0))
    second, microsecond = divmod(round(float(match["second"] or 0) * US_PER_S), US_PER_S)
    day, hour, minute = (int(match[part]) for part in ("day", "hour", "minute"))
    try:
        return datetime(year, month, day, hour, minute, second, microsecond, UTC)
    except ValueError:
        return None
