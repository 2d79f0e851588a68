"""Find schedulers' records by name, host and time, without reading all of them."""

from collections.abc import Collection

import polars as pl

from flopledger.core.facts import ALLOCATIONS, JOB_EVENTS
from flopledger.core.frames import ID, INT, TEXT, Table
from flopledger.core.shelf import Kind
from flopledger.sql.clauses import in_chunks
from flopledger.sql.publishing import MADE_IN_BULK, RETRACTED
from flopledger.sql.store import COMMITTED, Store
from flopledger.sql.views import shelved

RECORD_TABLES = (ALLOCATIONS, JOB_EVENTS)
_SHELVED = "SELECT job_id FROM result_pointers FINAL WHERE is_shelved"
HAS_KEYS = f"job_id IN (SELECT job_id FROM shelf_keys WHERE kind = '{Kind.NAME}')"
_NAMES = " UNION ALL ".join(
    f"SELECT job, raw_id, stream FROM {table.name} WHERE job != ''" for table in RECORD_TABLES
)
_KEYS_IN_A_QUERY = 500
# Beyond this, one pass over a table costs less than its lookups.
_MAX_LOOKED_UP = 20 * _KEYS_IN_A_QUERY
_START_US, _END_US = "toUnixTimestamp64Micro(start)", "toUnixTimestamp64Micro(end)"
_SPAN = {"start_us": INT, "end_us": INT}


def _names(store: Store, sql: str, **parameters: object) -> pl.Series:
    found = store.frame(sql, parameters)
    return (found.to_series() if len(found) else pl.Series(dtype=TEXT)).rename("job")


def _typed(frame: pl.DataFrame, schema: dict[str, pl.DataType]) -> pl.DataFrame:
    return Table("", schema).conform(frame)


def names_in(store: Store, table: Table, streams: Collection[int]) -> pl.Series:
    listed = ", ".join(str(int(stream)) for stream in streams)
    return _names(store, f"SELECT DISTINCT job FROM {table.name} WHERE stream IN ({listed})")


def read_names(store: Store, *, with_shelved: bool) -> pl.Series:
    is_unshelved = f"job NOT IN ({_SHELVED}) AND job NOT IN ({shelved(Kind.NAME)})"
    is_wanted = "1" if with_shelved else is_unshelved
    return _names(store, f"SELECT DISTINCT job FROM ({_NAMES}) WHERE {COMMITTED} AND {is_wanted}")


def shelved_names(store: Store) -> pl.Series:
    return _names(store, _SHELVED)


def vanished_names(store: Store) -> pl.Series:
    """Shelved jobs whose records are gone, as when a file is read again with other columns."""
    names = f"{_SHELVED} AND NOT ({HAS_KEYS}) UNION ALL {shelved(Kind.NAME)}"
    return _names(
        store,
        f"SELECT job_id FROM ({names}) "
        f"WHERE job_id NOT IN (SELECT job FROM ({_NAMES}) UNION ALL SELECT job FROM sdk_ranks)",
    )


def tangled_names(store: Store) -> pl.Series:
    """Those with events, with an id that another name shares, or that were analysed singly."""
    return _names(
        store,
        f"SELECT DISTINCT job FROM job_events UNION ALL {shelved(Kind.NAME)} UNION ALL "
        "SELECT job_id FROM result_pointers FINAL "
        f"WHERE fingerprint NOT IN ({RETRACTED}, {MADE_IN_BULK}) UNION ALL "
        "SELECT arrayJoin(groupUniqArray(job)) FROM "
        f"(SELECT job, arrayJoin([job, ifNull(raw_id, job)]) AS id FROM ({_NAMES})) "
        f"WHERE id IN (SELECT raw_id FROM ({_NAMES}) WHERE raw_id != job) "
        "GROUP BY id HAVING uniqExact(job) > 1",
    )


def names_with_ids(store: Store, ids: Collection[str]) -> set[str]:
    sql = " UNION ALL ".join(
        f"SELECT DISTINCT job FROM {table.name} WHERE {column} IN %(keys)s"
        for table in RECORD_TABLES
        for column in ("job", "raw_id")
    )
    # Each is in the query four times.
    chunks = in_chunks(sorted(ids), _KEYS_IN_A_QUERY // 2)
    return {name for keys in chunks for name in _names(store, sql, keys=keys)}


def some_names(store: Store, stream: int, count: int) -> set[str]:
    of_stream = f"SELECT DISTINCT job FROM ({_NAMES}) WHERE stream = {int(stream)}"
    return set(_names(store, f"{of_stream} ORDER BY job LIMIT {count}"))


def read_records(store: Store, table: Table, names: Collection[str]) -> pl.DataFrame:
    if len(names) <= _MAX_LOOKED_UP:
        return store.read_keys(table, "job", names)
    return read_between(store, table, pl.Series(sorted(names)))


def read_between(store: Store, table: Table, names: pl.Series) -> pl.DataFrame:
    """`names` are sorted, and near to one another."""
    clauses = f"FINAL WHERE {COMMITTED} AND job BETWEEN %(first)s AND %(last)s"
    rows = store.select(table, clauses, first=names[0], last=names[-1])
    return rows.filter(pl.col("job").is_in(names.implode()))


def of_run(run: int) -> str:
    return f"run = {int(run)}"


def read_attempts(store: Store, start_us: int, end_us: int, among: str) -> pl.DataFrame:
    """Those with no date too. Unless `among` says otherwise they are of any run, current or not."""
    found = store.frame(
        f"SELECT job_id, hosts, {_START_US} AS start_us, {_END_US} AS end_us FROM result_attempts "
        f"WHERE ifNull(start_us <= {int(end_us)} AND end_us >= {int(start_us)}, 1) "
        f"AND {among}"
    )
    return _typed(found, {"job_id": TEXT, "hosts": pl.List(TEXT), **_SPAN})


def read_shelved_hosts(store: Store) -> pl.DataFrame:
    """Each host's first and last time, in the form of attempts."""
    found = store.frame(
        f"SELECT own AS hosts, min({_START_US}) AS start_us, max({_END_US}) AS end_us "
        "FROM (SELECT start, end, arrayJoin(if(empty(hosts), [hosts], arrayMap(h -> [h], hosts))) "
        f"AS own FROM result_attempts WHERE job_id IN ({_SHELVED})) GROUP BY own"
    )
    return _typed(found, {"job_id": TEXT, "hosts": pl.List(TEXT), **_SPAN})


def read_stream_spans(store: Store) -> pl.DataFrame:
    """The first and last time of each stream that holds records of jobs."""
    found = store.frame(
        f"SELECT stream, min({_START_US}) AS start_us, "
        f"max({_START_US} + ifNull(elapsed_s, 0) * 1000000) AS end_us "
        "FROM allocations GROUP BY stream UNION ALL "
        "SELECT stream, toUnixTimestamp64Micro(min(time)), toUnixTimestamp64Micro(max(time)) "
        "FROM job_events WHERE job != '' GROUP BY stream"
    )
    return _typed(found, {"stream": ID, **_SPAN})


def has_shelved(store: Store) -> bool:
    return bool(len(store.frame("SELECT 1 FROM result_pointers WHERE is_shelved LIMIT 1")))
