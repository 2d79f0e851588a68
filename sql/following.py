"""Follow the log of changes by the times in it, on a clock that can be set back."""

import logging
import time

import polars as pl

from flopledger.core.facts import HEARD
from flopledger.core.frames import ID, US_PER_HOUR, US_PER_S
from flopledger.sql.clauses import time_sql
from flopledger.sql.publishing import read_changes
from flopledger.sql.store import Store

# A write is stamped before it is visible, so each look at the changes goes back this far.
LATE_COMMIT_US = 60 * US_PER_S
_SET_BACK_WITHIN_US = US_PER_HOUR

log = logging.getLogger(__name__)


class Follower:
    def __init__(self, store: Store) -> None:
        self.followed_us = 0
        """When the latest write that was acted on was received."""
        self._store = store
        self._seen: dict[int, int] = {}
        self._looked_s: float | None = None

    def unseen(self, stored_us: int) -> pl.DataFrame:
        """`stored_us` is how far an earlier process had followed."""
        looked_s = time.monotonic()
        now_us = settle_clock(self._store)
        if self._looked_s is None:
            self.followed_us = resumed_us(stored_us, now_us)
        else:
            # The last look, as the clock would read it now.
            since_us = now_us - round((looked_s - self._looked_s) * US_PER_S)
            self.followed_us = min(self.followed_us, since_us)
        self._looked_s = looked_s
        self._seen = {w: at for w, at in self._seen.items() if at <= now_us + LATE_COMMIT_US}
        changes = read_changes(self._store, self.followed_us - LATE_COMMIT_US)
        seen = pl.Series(list(self._seen), dtype=ID).implode()
        return changes.filter(~pl.col("write").is_in(seen))

    def acted_on(self, changes: pl.DataFrame) -> None:
        self._seen.update(changes.select("write", "received_us").unique("write").iter_rows())
        self.followed_us = max([self.followed_us, *self._seen.values()])
        horizon_us = self.followed_us - 2 * LATE_COMMIT_US
        self._seen = {write: at for write, at in self._seen.items() if at >= horizon_us}


def resumed_us(stored_us: int, now_us: int) -> int:
    """A place in the future was stored before the clock was set back, at a time unknown."""
    return stored_us if stored_us <= now_us else now_us - _SET_BACK_WITHIN_US


def read_clock_us(store: Store) -> int:
    return int(store.frame("SELECT toUnixTimestamp64Micro(now64(6))").item())


def settle_clock(store: Store) -> int:
    """The store's time. Changes from its future are dated anew, or they would be news for good."""
    now_us, latest_us = store.frame(
        "SELECT toUnixTimestamp64Micro(now64(6)), "
        "(SELECT toUnixTimestamp64Micro(max(received)) FROM changes)"
    ).row(0)
    if latest_us > now_us + LATE_COMMIT_US:
        log.warning("the store's clock was set back by %d s", (latest_us - now_us) // US_PER_S)
        is_ahead = f"received > {time_sql(now_us + LATE_COMMIT_US)}"
        store.command(
            "INSERT INTO changes (write, source, stream, job, start, end) "
            f"SELECT {now_us}, source, stream, job, min(start), max(end) FROM changes "
            f"WHERE {is_ahead} AND source != '{HEARD}' GROUP BY source, stream, job, toDate(start)"
        )
        store.command(f"ALTER TABLE changes DELETE WHERE {is_ahead} SETTINGS mutations_sync = 2")
    return int(now_us)
