"""The `digest` of a live log's fact: which text it came from, and which trainer read it."""

import zlib

_MAX_PART = 2**15 - 1


def digest_of(record_crc: int, part: int, trainer: str | None) -> int:
    """`part` counts the lines within one record. `trainer` is given for a step's line."""
    return min(part, _MAX_PART) << 48 | (trainer_tag(trainer) if trainer else 0) << 32 | record_crc


def trainer_tag(trainer: str) -> int:
    return zlib.crc32(trainer.encode()) & 0xFFFF or 1


def crc_in(digest: int) -> int:
    return digest & 0xFFFF_FFFF


def tag_in(digest: int) -> int:
    return digest >> 32 & 0xFFFF


def part_in(digest: int) -> int:
    return digest >> 48
