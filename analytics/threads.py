"""Use a second core for array work, during which NumPy and Polars release the interpreter."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_In = TypeVar("_In")
_Out = TypeVar("_Out")
# Each thread holds its own temporary arrays, so more would raise the peak of memory.
_THREADS = 2
_MIN_ROWS = 100_000


def each(work: Callable[[_In], _Out], items: Iterable[_In], rows: int) -> list[_Out]:
    """As `map`. `rows` is the size of the whole, since threads only slow down small work."""
    if rows < _MIN_ROWS:
        return list(map(work, items))
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(work, items))
