"""The array types, and the seeded generators."""

import zlib

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]


def generator(*key: int | str) -> np.random.Generator:
    """Each purpose has a stream of its own, so that adding a fault changes no other draw."""
    return np.random.default_rng(
        [zlib.crc32(part.encode()) if isinstance(part, str) else part for part in key]
    )
