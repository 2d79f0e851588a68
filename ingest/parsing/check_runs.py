"""What the readers of active checks share: a run's id, its node and its time."""

import hashlib
import re
from contextlib import suppress

from flopledger.core.errors import InputError
from flopledger.ingest.parsing.times import TimeReader

MAX_ERRORS = 8
MAX_ERROR_CHARS = 400
_STAMP = re.compile(
    r"(?<!\d)(20\d\d)-?(\d\d)-?(\d\d)(?:[Tt_ -]?(\d\d)[:.-]?(\d\d)(?:[:.-]?(\d\d))?)?(Z)?(?!\d)"
)
_LOOPBACK = re.compile(r"localhost(\..*)?|127\.[\d.]+")


def check_id(*content: object) -> str:
    return hashlib.blake2b(repr(content).encode(errors="replace"), digest_size=8).hexdigest()


def is_host(name: str) -> bool:
    return bool(name) and not _LOOPBACK.fullmatch(name)


def time_in_path(path: str, times: TimeReader) -> int | None:
    """Neither tool prints when it ran, so people put that in the name of its file or folder."""
    for part in reversed(path.split("/")[-5:]):
        for match in _STAMP.finditer(part):
            year, month, day, hour, minute, second = (text or "00" for text in match.groups()[:6])
            with suppress(InputError):
                return times.epoch_us(
                    f"{year}-{month}-{day}T{hour}:{minute}:{second}{match[7] or ''}"
                )
    return None
