"""Store and look up the keys of shelved jobs."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import polars as pl

from flopledger.core.frames import ID, TEXT, Table
from flopledger.core.shelf import JOBS_OF_A_FOLDER, Key, Kind
from flopledger.sql.clauses import in_chunks
from flopledger.sql.publishing import read_pointers_of
from flopledger.sql.store import Store
from flopledger.sql.views import current_among, shelved

_KEY = {"kind": TEXT, "name": TEXT, "low": ID, "high": ID}
_KEYS = Table("shelf_keys", _KEY | {"job_id": TEXT})
_KEYS_IN_A_QUERY = 5000
_NAMES_IN_A_QUERY = 500


class Taken(NamedTuple):
    jobs: set[str]
    names: set[str]
    streams: set[int]
    waiting: set[str]
    """The jobs that there was no room for, and their names."""


def write(store: Store, offered: Mapping[str, Collection[Key]]) -> None:
    """They hold for as long as the job's present results do."""
    pointers = read_pointers_of(store, offered)
    rows = [(*key, job, at.run) for job, at in pointers.items() for key in offered[job]]
    store.insert(_KEYS.name, pl.DataFrame(rows, {**_KEYS.columns, "run": ID}, orient="row"))


def has_any(store: Store) -> bool:
    return bool(len(store.frame("SELECT 1 FROM shelf_keys LIMIT 1")))


def read_names(store: Store, kind: Kind) -> set[str]:
    return {
        name for (name,) in store.frame(f"SELECT DISTINCT * FROM ({shelved(kind)})").iter_rows()
    }


def read_offers(store: Store, kind: Kind, names: list[str]) -> Iterator[tuple[Key, str]]:
    """The keys of those names that shelved jobs have, each with its job."""
    clauses = f"WHERE kind = '{kind}' AND name IN %(keys)s AND {current_among('is_shelved')}"
    for keys in in_chunks(names, _NAMES_IN_A_QUERY):
        for *key, job_id in store.select(_KEYS, clauses, keys=keys).iter_rows():
            yield Key(*key), job_id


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


def read_belongings(store: Store, job_ids: Collection[str], most_streams: int) -> Taken:
    """Of those that are shelved with keys. Jobs are taken until they have that many streams."""
    names = _of_jobs(store, job_ids, Kind.NAME, "job_id, name")
    keyed = sorted({job_id for job_id, _ in names})
    sizes = dict(_of_jobs(store, keyed, Kind.STREAM, "job_id, count()", "GROUP BY job_id"))
    jobs, held = set[str](), 0
    for job_id in keyed:
        if held < most_streams:
            jobs.add(job_id)
            held += sizes.get(job_id, 0)
    return Taken(
        jobs,
        {name for job_id, name in names if job_id in jobs},
        {stream for (stream,) in _of_jobs(store, jobs, Kind.STREAM, "low")},
        {one for row in names if row[0] not in jobs for one in row},
    )


def _of_jobs(
    store: Store, job_ids: Collection[str], kind: Kind, columns: str, ending: str = ""
) -> list[tuple[Any, ...]]:
    among = "job_id IN %(keys)s"
    where = f"kind = '{kind}' AND {among} AND {current_among(among)}"
    sql = f"SELECT {columns} FROM shelf_keys WHERE {where} {ending}"
    chunks = in_chunks(sorted(job_ids), _KEYS_IN_A_QUERY)
    return [row for keys in chunks for row in store.frame(sql, {"keys": keys}).iter_rows()]
