"""Let telemetry expire, by the days on which the service has run.

A TTL would trust the clock, and one jump ahead would empty the tables. Here a jump is one day.
"""

import json

from flopledger.core.facts import COLLECTIVES, GPU_SAMPLES, RECORDER_ENTRIES, RECORDER_GROUPS
from flopledger.core.frames import S_PER_DAY
from flopledger.core.sdk import SDK_COLLECTIVES, SDK_STEPS
from flopledger.core.traces import NCCL_LINES, PORT_SAMPLES, TRACE_EVENTS
from flopledger.sql.publishing import read_state, write_state
from flopledger.sql.store import Store

RETENTION_STATE = "retention_days"
EXPIRING_TABLES = (
    *(SDK_STEPS, SDK_COLLECTIVES, GPU_SAMPLES, PORT_SAMPLES, COLLECTIVES),
    *(RECORDER_ENTRIES, RECORDER_GROUPS, TRACE_EVENTS, NCCL_LINES),
)
_DAYS_STATE = "days_served"
_EXPIRED_STATE = "expired_before_day"


def set_retention(store: Store, days: int) -> None:
    """0 is for ever."""
    if int(read_state(store).get(RETENTION_STATE, 0)) != days:
        write_state(store, RETENTION_STATE, days)


def expire(store: Store, today: int | None = None) -> None:
    """By time received, so that old files stay. Days are counted from the epoch, in UTC."""
    if today is None:
        today = store.frame(f"SELECT intDiv(toUnixTimestamp(now()), {S_PER_DAY})").item()
    state = read_state(store)
    kept_days = int(state.get(RETENTION_STATE, 0))
    known: list[int] = json.loads(state.get(_DAYS_STATE, "[]"))
    served = [*(day for day in known if day < today), today]
    if kept_days:
        served = served[-(kept_days + 2) :]
    if served != known:
        write_state(store, _DAYS_STATE, json.dumps(served))
    # A day that does not follow the one before may be a clock's mistake, until it is over.
    trusted = served if today - 1 in served else served[:-1]
    if not 0 < kept_days < len(trusted):
        return
    first_day = trusted[-(kept_days + 1)]
    if str(first_day) != state.get(_EXPIRED_STATE):
        _delete_before(store, first_day * S_PER_DAY)
        write_state(store, _EXPIRED_STATE, first_day)


def _delete_before(store: Store, first_s: int) -> None:
    """Only parts with rows on both sides are written again, and partitions also end at midnight."""
    for table in EXPIRING_TABLES:
        which = " AND NOT is_timeline" if table is SDK_STEPS else ""
        where = f"WHERE received < toDateTime({first_s}){which}"
        if len(store.frame(f"SELECT 1 FROM {table.name} {where} LIMIT 1")):
            store.command(f"ALTER TABLE {table.name} DELETE {where} SETTINGS mutations_sync = 1")
