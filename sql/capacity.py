"""Copies of `capacity_daily`, which is too slow for a page once there are many jobs."""

from datetime import datetime
from typing import NamedTuple

from flopledger.sql.clauses import time_sql
from flopledger.sql.store import Store

_PARTS = ("paid", "allocated", "free", "down", "unobserved", "on_demand")
_COLUMNS = ", ".join(
    ["day, pool", *(f"{p}_gpu_hours" for p in _PARTS), "paid_cost, free_cost, allocated_by_hour"]
)
_CONTRACTED = "SELECT count() FROM contracts WHERE gpus > 0"


class Capacity(NamedTuple):
    source: str
    """SQL: the view, or a copy of it."""
    taken: datetime | None = None


def take_snapshot(store: Store) -> None:
    if store.frame(_CONTRACTED).item():
        store.command(
            f"INSERT INTO capacity_snapshots (taken, {_COLUMNS}) "
            f"SELECT (SELECT now64(6)), {_COLUMNS} FROM capacity_daily"
        )


def find_capacity(store: Store) -> Capacity:
    """A copy serves only while the service is keeping them."""
    contracts, taken, taken_us = store.frame(
        f"SELECT ({_CONTRACTED}), maxOrNull(taken) AS latest, toUnixTimestamp64Micro(latest) "
        "FROM capacity_snapshots WHERE taken > now() - INTERVAL 1 HOUR"
    ).row(0)
    if not contracts:
        return Capacity("(SELECT * FROM capacity_snapshots WHERE 0)")
    if taken is None:
        return Capacity("capacity_daily")
    is_latest = f"taken = {time_sql(taken_us)}"
    return Capacity(f"(SELECT * FROM capacity_snapshots WHERE {is_latest})", taken)
