"""Store and look up the keys of shelved jobs."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import polars as pl

from flopledger.core.frames import ID, TEXT, Table
from flopledger.core.shelf import Key, Kind
from flopledger.sql.publishing import read_pointers_of
from flopledger.sql.store import Store
from flopledger.sql.views import current_among, shelved

_KEY = {"kind": TEXT, "name": TEXT, "low": ID, "high": ID}
_KEYS = Table("shelf_keys", _KEY | {"job_id": TEXT})
_KEYS_IN_A_QUERY = 5000
# With two jobs in a folder, neither is its only one. The rest tell nothing more.
JOBS_OF_A_FOLDER = 2


class Taken(NamedTuple):
    jobs: set[str]
    names: set[str]
    streams: set[int]


def write(store: Store, offered: Mapping[str, Collection[Key]]) -> None:
    """They hold for as long as the job's present results do."""
    pointers = read_pointers_of(store, offered)
    rows = [(*key, job, at.run) for job, at in pointers.items() for key in offered[job]]
    store.insert(_KEYS.name, pl.DataFrame(rows, {**_KEYS.columns, "run": ID}, orient="row"))


def has_any(store: Store) -> bool:
    return bool(len(store.frame("SELECT 1 FROM shelf_keys LIMIT 1")))


def read_faults(store: Store) -> set[Key]:
    return {Key(Kind.FAULT, name) for (name,) in store.frame(shelved(Kind.FAULT)).iter_rows()}


def jobs_offering(store: Store, keys: Collection[Key]) -> set[str]:
    asked = pl.DataFrame(list(keys), _KEY, orient="row")
    jobs: set[str] = set()
    for (kind,), own in asked.partition_by("kind", as_dict=True).items():
        column = "low" if kind == Kind.STREAM else "name"
        clauses = f"WHERE kind = %(kind)s AND {column} IN %(keys)s"
        if kind == Kind.FOLDER:
            clauses += f" AND {current_among('is_shelved')} ORDER BY job_id"
            clauses += f" LIMIT {JOBS_OF_A_FOLDER} BY name"
        for some in own.iter_slices(_KEYS_IN_A_QUERY):
            rows = store.select(_KEYS, clauses, kind=kind, keys=some[column].unique().to_list())
            met = rows.join(some, on=column, suffix="_asked")
            if column == "name":
                met = met.filter(pl.col("low") <= pl.col("high_asked"))
                met = met.filter(pl.col("high") >= pl.col("low_asked"))
            jobs.update(met["job_id"])
    return jobs


def read_belongings(store: Store, job_ids: Collection[str]) -> Taken:
    """Of those that are shelved with keys."""
    among = "job_id IN %(keys)s"
    clauses = f"WHERE kind IN %(kinds)s AND {among} AND {current_among(among)}"
    listed, kinds = sorted(job_ids), [Kind.NAME.value, Kind.STREAM.value]
    parts = (
        store.select(_KEYS, clauses, kinds=kinds, keys=listed[at : at + _KEYS_IN_A_QUERY])
        for at in range(0, len(listed), _KEYS_IN_A_QUERY)
    )
    rows = pl.concat([_KEYS.empty(), *parts])
    names, streams = rows.filter(kind=kinds[0])["name"], rows.filter(kind=kinds[1])["low"]
    return Taken(set(rows["job_id"]), set(names), set(streams))
