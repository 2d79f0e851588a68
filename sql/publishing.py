"""Replace jobs' results whole, and follow the log of changes that says which to replace."""

import secrets
import time
from collections.abc import Collection, Mapping
from typing import NamedTuple

import polars as pl

from flopledger.core.facts import CHANGES
from flopledger.core.frames import ID, TEXT, Frames, with_epoch_us
from flopledger.core.results import RESULT_TABLES
from flopledger.sql.clauses import in_chunks, time_sql
from flopledger.sql.store import Store
from flopledger.sql.views import current_among

DEFAULTS_STATE, PATIENCE_STATE = "defaults", "patience"
RETRACTED = 0
MADE_IN_BULK = 2
"""The fingerprint of a job that grouping has never seen. Those of the others are odd."""
NOT_SHELVED = f"NOT is_shelved AND fingerprint != {RETRACTED}"
_KEYS_IN_A_QUERY = 1000
# Another worker may be between writing a run's rows and moving its pointers.
_KEEP_UNPOINTED_NS = 600 * 10**9
_LEAST_STEP_NS = 5 * 10**8


class Pointer(NamedTuple):
    run: int
    """Epoch nanoseconds."""
    fingerprint: int


def read_pointers(store: Store, condition: str = "1", **parameters: object) -> dict[str, Pointer]:
    sql = f"SELECT job_id, run, fingerprint FROM result_pointers FINAL WHERE {condition}"
    rows = store.frame(sql, parameters).iter_rows()
    return {job_id: Pointer(run, fingerprint) for job_id, run, fingerprint in rows}


def read_pointers_of(
    store: Store, job_ids: Collection[str], condition: str = "1"
) -> dict[str, Pointer]:
    pointers: dict[str, Pointer] = {}
    for keys in in_chunks(sorted(job_ids), _KEYS_IN_A_QUERY):
        pointers.update(read_pointers(store, f"job_id IN %(keys)s AND {condition}", keys=keys))
    return pointers


def latest_run(store: Store) -> int:
    return int(store.frame("SELECT max(run) FROM result_pointers").item())


def next_run(after_run: int) -> int:
    """Run ids must rise even if the clock steps back. The step is then random, since a run that
    was killed has left rows under its id, and long, so that replaced runs still grow old."""
    if (now_ns := time.time_ns()) > after_run:
        return now_ns
    return after_run + _LEAST_STEP_NS + secrets.randbelow(_LEAST_STEP_NS)


def publish(store: Store, results: Frames, fingerprints: Mapping[str, int], after_run: int) -> None:
    """The jobs in `fingerprints` all change in one step; those with no results are retracted."""
    write_results(store, results, run := next_run(after_run))
    pointers = pl.DataFrame(
        list(fingerprints.items()), {"job_id": TEXT, "fingerprint": ID}, orient="row"
    )
    store.insert("result_pointers", pointers.with_columns(run=pl.lit(run, ID)))


def write_results(store: Store, results: Frames, run: int) -> None:
    """No view shows them until their jobs' pointers move."""
    for table in RESULT_TABLES:
        rows = results[table].with_columns(run=pl.lit(run, ID))
        store.insert_in_slices(f"result_{table.name}", rows)


def point_in_bulk(store: Store, job_ids: pl.Series, run: int) -> None:
    pointers = job_ids.rename("job_id").to_frame()
    marks = {"run": pl.lit(run, ID), "fingerprint": pl.lit(MADE_IN_BULK, ID)}
    store.insert("result_pointers", pointers.with_columns(**marks, is_shelved=True))


def mark_shelved(store: Store, job_ids: Collection[str]) -> None:
    _mark(store, read_pointers_of(store, job_ids), is_shelved=True)


def unmark_shelved(store: Store, job_ids: Collection[str]) -> None:
    _mark(store, read_pointers_of(store, job_ids, "is_shelved"), is_shelved=False)


def _mark(store: Store, by_job: Mapping[str, Pointer], *, is_shelved: bool) -> None:
    """Of two pointers to one run, the later one holds."""
    rows = [(job_id, *pointer) for job_id, pointer in by_job.items()]
    pointers = pl.DataFrame(rows, {"job_id": TEXT, "run": ID, "fingerprint": ID}, orient="row")
    store.insert("result_pointers", pointers.with_columns(is_shelved=is_shelved))


def drop_replaced_results(store: Store) -> None:
    is_old = f"run < {max(time.time_ns(), latest_run(store)) - _KEEP_UNPOINTED_NS}"
    condition = f"{is_old} AND NOT ({current_among()})"
    for name in ("shelf_keys", *(f"result_{table.name}" for table in RESULT_TABLES)):
        # The first look spares reading every pointer for a table that is empty or new.
        look = f"SELECT 1 FROM {name} WHERE {{}} LIMIT 1"
        if all(len(store.frame(look.format(which))) for which in (is_old, condition)):
            store.command(
                f"DELETE FROM {name} WHERE {condition} "
                "SETTINGS allow_nondeterministic_mutations = 1"
            )


def read_changes(store: Store, since_us: int) -> pl.DataFrame:
    return with_epoch_us(store.select(CHANGES, f"WHERE received >= {time_sql(since_us)}"))


def read_state(store: Store) -> dict[str, str]:
    return dict(store.frame("SELECT name, value FROM analysis_state FINAL").iter_rows())


def write_state(store: Store, name: str, value: object) -> None:
    store.insert("analysis_state", pl.DataFrame({"name": [name], "value": [str(value)]}))
