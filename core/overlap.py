"""Use a second core for work during which Polars or the engine releases the interpreter."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_In = TypeVar("_In")
_Out = TypeVar("_Out")


def overlapped(work: Callable[[_In], _Out], items: Iterable[_In]) -> Iterator[_Out]:
    """As `map`, but the caller makes the next item and uses the last result meanwhile.

    Only `work` leaves the caller's thread, and it is given one item at a time, in order.
    """
    with ThreadPoolExecutor(1) as thread:
        waiting = []
        for item in items:
            waiting.append(thread.submit(work, item))
            if len(waiting) > 1:
                yield waiting.pop(0).result()
        if waiting:
            yield waiting.pop().result()
