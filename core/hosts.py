"""Slurm host lists, and host names as different sources spell them."""

import itertools
import math
import re
from functools import lru_cache

from flopledger.core.errors import InputError

MAX_HOSTS = 200_000
# In the syntax that Python and Polars share.
HOSTLIST_ITEM = r"(?:[^,\s\[\]]|\[[^\[\]]*\])+"
_ITEM = re.compile(HOSTLIST_ITEM)
_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_RANGE = re.compile(r"(\d{1,18})(?:-(\d{1,18}))?")


def expand_hosts(hostlist: str) -> list[str]:
    """`a[08-10],b` gives a08, a09, a10 and b."""
    if _ITEM.sub("", hostlist).strip(", \t"):
        raise InputError(f"unbalanced brackets in the host list {hostlist[:60]!r}")
    hosts: list[str] = []
    for item in _ITEM.findall(hostlist):
        pieces = _BRACKETS.split(item)
        choices = [_numbers(piece) if i % 2 else [piece] for i, piece in enumerate(pieces)]
        _check_count(len(hosts) + math.prod(map(len, choices)))
        hosts.extend(map("".join, itertools.product(*choices)))
    return hosts


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for text in ranges.split(","):
        match = _RANGE.fullmatch(text.strip())
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise InputError(f"{text[:60]!r} in a host list is not a number or a rising range")
        first, last = int(match[1]), int(match[2] or match[1])
        _check_count(len(numbers) + last - first + 1)
        numbers.extend(str(n).zfill(len(match[1])) for n in range(first, last + 1))
    return numbers


def _check_count(count: int) -> None:
    if count > MAX_HOSTS:
        raise InputError(f"a host list names more than {MAX_HOSTS:,} hosts")


@lru_cache(2**16)
def short_host(host: str) -> str:
    """The name without its domain, to match telemetry with the scheduler. Addresses stay whole."""
    label = host.partition(".")[0]
    return host if label.isdigit() else label.lower()


def expand_gpu_indices(text: str) -> dict[str, set[int]]:
    """`a[1-2]:0-3;b:0,2` gives the GPU indices on each of a1, a2 and b, by short name."""
    held: dict[str, set[int]] = {}
    for part in filter(str.strip, text.split(";")):
        hostlist, _, ranges = part.rpartition(":")
        if not hostlist.strip() or not re.fullmatch(r" *\d{1,2}([-,]\d{1,2}){0,99} *", ranges):
            raise InputError(f"{part[:60]!r} in gpu_indices is not written as node[1-2]:0-3")
        indices = set(map(int, _numbers(ranges)))
        for host in expand_hosts(hostlist):
            held.setdefault(short_host(host), set()).update(indices)
    return held
