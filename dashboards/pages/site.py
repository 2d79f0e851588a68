"""What the pages are given by whoever serves them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from flopledger.dashboards.blocks import Row
from flopledger.sql.read_only import Reader
from flopledger.sql.store import Store


@dataclass(frozen=True)
class Site:
    store: Callable[[], Store]
    reader: Callable[[], Reader]
    """For users' own queries."""
    checkup: Callable[[Store], Row]
    freshness: Callable[[Store], Row]
    """The part of the checkup that is quick."""
    compare: Callable[[Store, Sequence[str]], Row]
    label: str | None = None
    """Shown on every page, such as that the data is simulated."""
