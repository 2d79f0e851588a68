"""Replace jobs' results whole, and follow the log of changes that says which to replace."""

import time
from collections.abc import Mapping
from typing import NamedTuple

import polars as pl

from flopledger.core.facts import CHANGES
from flopledger.core.frames import ID, TEXT, Frames, with_epoch_us
from flopledger.core.results import RESULT_TABLES
from flopledger.sql.store import Store

RETRACTED = 0
# Another worker may be between writing a run's rows and moving its pointers.
_KEEP_UNPOINTED_NS = 600 * 10**9


class Pointer(NamedTuple):
    run: int
    """Epoch nanoseconds."""
    fingerprint: int


def read_pointers(store: Store) -> dict[str, Pointer]:
    rows = store.frame("SELECT job_id, run, fingerprint FROM result_pointers FINAL").iter_rows()
    return {job_id: Pointer(run, fingerprint) for job_id, run, fingerprint in rows}


def publish(store: Store, results: Frames, fingerprints: Mapping[str, int], after_run: int) -> None:
    """The jobs in `fingerprints` all change in one step; those with no results are retracted."""
    # Run ids must rise even if the clock steps back.
    run = pl.lit(max(time.time_ns(), after_run + 1), ID).alias("run")
    for table in RESULT_TABLES:
        store.insert(f"result_{table.name}", results[table].with_columns(run))
    pointers = pl.DataFrame(
        list(fingerprints.items()), {"job_id": TEXT, "fingerprint": ID}, orient="row"
    )
    store.insert("result_pointers", pointers.with_columns(run))


def drop_replaced_results(store: Store) -> None:
    condition = (
        f"run < {time.time_ns() - _KEEP_UNPOINTED_NS} "
        "AND (job_id, run) NOT IN (SELECT job_id, run FROM result_pointers FINAL)"
    )
    for table in RESULT_TABLES:
        if len(store.frame(f"SELECT 1 FROM result_{table.name} WHERE {condition} LIMIT 1")):
            store.command(
                f"DELETE FROM result_{table.name} WHERE {condition} "
                "SETTINGS allow_nondeterministic_mutations = 1"
            )


def read_changes(store: Store, since_us: int) -> pl.DataFrame:
    since = f"fromUnixTimestamp64Micro(toInt64({int(since_us)}))"
    return with_epoch_us(store.select(CHANGES, f"WHERE received >= {since}"))


def read_state(store: Store) -> dict[str, str]:
    return dict(store.frame("SELECT name, value FROM analysis_state FINAL").iter_rows())


def write_state(store: Store, name: str, value: object) -> None:
    store.insert("analysis_state", pl.DataFrame({"name": [name], "value": [str(value)]}))
