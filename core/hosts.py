"""Slurm host lists, and host names as different sources spell them."""

import math
import re
from functools import lru_cache
from typing import NamedTuple

from flopledger.core.errors import InputError

MAX_HOSTS = 200_000
MAX_HOST_CHARS = 255
MAX_HELD_GPUS = 10 * MAX_HOSTS
# In the syntax that Python and Polars share.
HOSTLIST_ITEM = r"(?:[^,\s\[\]]|\[[^\[\]]*\])+"
_ITEM = re.compile(HOSTLIST_ITEM)
_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_RANGE = re.compile(r"(\d{1,18})(?:-(\d{1,18}))?")


class _Range(NamedTuple):
    numbers: range
    digits: int


_Item = tuple[list[str], list[list[_Range]]]
"""The texts around an item's brackets, and what is in each."""


def expand_hosts(hostlist: str) -> list[str]:
    """`a[08-10],b` gives a08, a09, a10 and b."""
    hosts: list[str] = []
    for texts, brackets in _items(hostlist)[0]:
        names = texts[:1]
        for ranges, text in zip(brackets, texts[1:], strict=True):
            ends = [str(n).zfill(digits) + text for numbers, digits in ranges for n in numbers]
            names = [name + end for name in names for end in ends]
        hosts += names
    return hosts


def count_hosts(hostlist: str) -> int:
    """It refuses what `expand_hosts` does, at a cost that does not grow with the count."""
    return _items(hostlist)[1]


def _items(hostlist: str) -> tuple[list[_Item], int]:
    if _ITEM.sub("", hostlist).strip(", \t"):
        raise InputError(f"unbalanced brackets in the host list {hostlist[:60]!r}")
    items, count = [], 0
    for item in _ITEM.findall(hostlist):
        pieces = _BRACKETS.split(item)
        texts, brackets = pieces[::2], list(map(_ranges, pieces[1::2]))
        if sum(map(len, texts)) + sum(own[0].digits for own in brackets) > MAX_HOST_CHARS:
            raise InputError(f"the host {item[:40]!r}… is longer than {MAX_HOST_CHARS} characters")
        count += math.prod(sum(len(one.numbers) for one in own) for own in brackets)
        if count > MAX_HOSTS:
            raise InputError(f"a host list names more than {MAX_HOSTS:,} hosts")
        items.append((texts, brackets))
    return items, count


def _ranges(listed: str) -> list[_Range]:
    ranges = []
    for text in listed.split(","):
        match = _RANGE.fullmatch(text.strip())
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise InputError(f"{text[:60]!r} in a host list is not a number or a rising range")
        ranges.append(_Range(range(int(match[1]), int(match[2] or match[1]) + 1), len(match[1])))
    return ranges


@lru_cache(2**16)
def short_host(host: str) -> str:
    """The name without its domain, to match telemetry with the scheduler. Addresses stay whole."""
    label = host.partition(".")[0]
    return host if label.isdigit() else label.lower()


def expand_gpu_indices(text: str) -> dict[str, set[int]]:
    """`a[1-2]:0-3;b:0,2` gives the GPU indices on each of a1, a2 and b, by short name."""
    held: dict[str, set[int]] = {}
    for hostlist, indices in gpu_index_parts(text):
        for host in expand_hosts(hostlist):
            held.setdefault(short_host(host), set()).update(indices)
    return held


def gpu_index_parts(text: str) -> list[tuple[str, set[int]]]:
    """Each host list with its indices. It refuses what `expand_gpu_indices` does."""
    parts, gpus = [], 0
    for part in filter(str.strip, text.split(";")):
        hostlist, _, listed = part.rpartition(":")
        if not hostlist.strip() or not re.fullmatch(r" *\d{1,2}([-,]\d{1,2}){0,99} *", listed):
            raise InputError(f"{part[:60]!r} in gpu_indices is not written as node[1-2]:0-3")
        indices = {index for one in _ranges(listed) for index in one.numbers}
        if (gpus := gpus + count_hosts(hostlist) * len(indices)) > MAX_HELD_GPUS:
            raise InputError(f"gpu_indices names more than {MAX_HELD_GPUS:,} GPUs")
        parts.append((hostlist, indices))
    return parts
