"""Read who is where, without all the pods that have ever run."""

from collections.abc import Iterator, Set

import polars as pl

from flopledger.core.facts import STREAMS
from flopledger.core.place_facts import PLACE_FACTS, Named
from flopledger.core.place_rows import SLACK_US, in_order_of_import
from flopledger.core.places import Places
from flopledger.sql import inventory
from flopledger.sql.clauses import time_sql
from flopledger.sql.store import COMMITTED, Store
from flopledger.sql.views import short_host_sql

_IS_PROCESS = f"kind = '{Named.PROCESS}'"
_IS_DATED_POD = f"kind = '{Named.POD}' AND stay != 0"
_TELLING = f"SELECT stream FROM {PLACE_FACTS.name} WHERE {_IS_DATED_POD}"
_IS_SLURMS = (
    f"{short_host_sql('name')} IN (SELECT {short_host_sql('arrayJoin([name, host])')} "
    f"FROM {PLACE_FACTS.name} WHERE kind = '{Named.SLURM_NODE}')"
)
_ROWS_IN_A_QUERY = 250_000


def read_places(store: Store, since_us: int) -> Places:
    """For questions about machines, at that time or later. Its only pods are Slurm's nodes."""
    facts = inventory.read_all(store, with_shelved=False)
    stays = _of_stays(f"ifNull(end >= {time_sql(since_us - SLACK_US)}, 1)")
    # One of a pod's GPUs will do.
    pods = _read(store, f"{_IS_SLURMS} AND {stays}", "LIMIT 1 BY name, host, pod, start, end")
    rows = pl.concat([read_others(store, set(facts[STREAMS]["stream"])), pods])
    return Places.from_facts({**facts, PLACE_FACTS: rows})


def read_others(store: Store, streams: Set[int]) -> pl.DataFrame:
    """All but pods with a date. Processes are many, and matter only to those streams' jobs."""
    telling = store.frame(f"SELECT DISTINCT stream FROM {PLACE_FACTS.name} WHERE {_IS_PROCESS}")
    wanted = [stream for (stream,) in telling.iter_rows() if stream in streams]
    rows = _read(store, f"NOT {_IS_PROCESS} AND NOT ({_IS_DATED_POD})")
    return pl.concat([rows, inventory.of_streams(store, PLACE_FACTS, _IS_PROCESS, wanted)])


def read_pods_told_of(store: Store, since_us: int) -> pl.DataFrame:
    return _read(store, _of_stays(f"received >= {time_sql(since_us)}"))


def read_all_pods(store: Store) -> Iterator[pl.DataFrame]:
    """In parts, since the engine holds an answer whole."""
    counts = store.frame(
        f"SELECT stay, count() AS n FROM {PLACE_FACTS.name} WHERE {_IS_DATED_POD} "
        "GROUP BY stay ORDER BY stay"
    )
    if counts.is_empty():
        return
    parts = counts.group_by(pl.col("n").cum_sum() // _ROWS_IN_A_QUERY, maintain_order=True).agg(
        first=pl.min("stay"), last=pl.max("stay")
    )
    files = store.select(STREAMS, f"FINAL WHERE stream IN ({_TELLING}) AND NOT is_live")
    for _, first, last in parts.iter_rows():
        rows = _read(store, f"{_IS_DATED_POD} AND stay BETWEEN {first} AND {last}")
        yield in_order_of_import(rows, files) if len(files) else rows


def files_of_pods(store: Store) -> set[int]:
    sql = f"SELECT stream FROM streams WHERE NOT is_live AND stream IN ({_TELLING})"
    return {stream for (stream,) in store.frame(sql).iter_rows()}


def _of_stays(condition: str) -> str:
    """Whole stays, since a row that is not merged yet has only a part of one."""
    stays = f"SELECT stay FROM {PLACE_FACTS.name} WHERE {_IS_DATED_POD} AND {condition}"
    return f"{_IS_DATED_POD} AND stay IN ({stays})"


def _read(store: Store, condition: str, ending: str = "") -> pl.DataFrame:
    return store.select(PLACE_FACTS, f"FINAL WHERE {condition} AND {COMMITTED} {ending}")
