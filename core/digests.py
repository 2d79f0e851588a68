"""A short name for something long. Stores keep these, so the way to make one must not change."""

import hashlib


def digest_of(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()
