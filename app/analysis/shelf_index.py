"""The part of the shelf that holds jobs with logs, traces, faults or several names."""

from collections.abc import Collection, Iterable, Mapping

from flopledger.analytics.assembly.shelf_keys import of_fault
from flopledger.analytics.health.fault import Fault
from flopledger.core.shelf import Key, Kind
from flopledger.sql import shelf_keys
from flopledger.sql.shelf_keys import Taken
from flopledger.sql.store import Store


class ShelfIndex:
    """A key is looked up when it is first asked for, and not in each pass that it lasts."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.is_filled = False
        self._asked: set[Key] = set()
        self._asked_by_logs: set[tuple[int, Key]] = set()
        self._faults: set[Key] = set()
        self._down: set[str] = set()

    def open(self) -> None:
        self.is_filled = shelf_keys.has_any(self._store)
        names = shelf_keys.read_names(self._store, Kind.FAULT) if self.is_filled else ()
        self._faults = {Key(Kind.FAULT, name) for name in names}

    def put(self, offered: Mapping[str, Collection[Key]]) -> None:
        if offered:
            shelf_keys.write(self._store, offered)
            self.is_filled = True
            self._down -= offered.keys()
            # What they asked for themselves is news again when another does.
            self._asked = set()

    def offering(self, keys: Collection[Key]) -> set[str]:
        return shelf_keys.jobs_offering(self._store, keys) if self.is_filled and keys else set()

    def new_faults(self, faults: Iterable[Fault]) -> list[Fault]:
        return [fault for fault in faults if of_fault(fault) not in self._faults]

    def newly_offering(
        self, keys: set[Key], by_logs: set[tuple[int, Key]], faults: Iterable[Fault]
    ) -> set[str]:
        """Also the jobs of the faults that have changed or gone.

        Logs hold no job back, so what one of them has asked for is still news from the next.
        """
        present = set(map(of_fault, faults))
        of_logs = {key for _, key in by_logs - self._asked_by_logs}
        jobs = self.offering((keys - self._asked) | of_logs | (self._faults - present))
        self._asked, self._asked_by_logs, self._faults = keys, by_logs, present
        return jobs

    def take_down(self, names: set[str], most_streams: int) -> Taken:
        """`names` are of jobs, or of their records."""
        if not (self.is_filled and names):
            return Taken(set(), set(), set(), set())
        jobs = names | self.offering([Key(Kind.NAME, name) for name in names])
        taken = shelf_keys.read_belongings(self._store, jobs - self._down, most_streams)
        self._down |= taken.jobs
        return taken
