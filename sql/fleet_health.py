"""What the analysis of the fleet's health reads from the store, and how it writes to it."""

import secrets
import time
from collections.abc import Collection, Iterator, Sequence

import polars as pl

from flopledger.core.facts import CHANGES, GPU_XIDS
from flopledger.core.frames import FLAG, ID, Frames, Table
from flopledger.core.health import (
    GPU_SIGNALS,
    JOB_PARTS,
    KERNEL_BURSTS,
    NODE_EVENTS,
    NODE_OUTAGES,
    WATCHED_FIELDS,
    WINDOW_US,
)
from flopledger.core.results import FINDINGS, LEDGER
from flopledger.sql.clauses import during, in_chunks
from flopledger.sql.store import COMMITTED, Store
from flopledger.sql.views import current_among

_KEYS_IN_A_QUERY = 500
_JOBS_IN_A_BATCH = 125_000
# Beyond this, one pass over a table costs less than its lookups.
_MAX_LOOKED_UP = 4 * _KEYS_IN_A_QUERY
# NVML's bits of `clock_events`: the two thermal ones, hardware slowdown, power brake, power cap.
_HOT_BITS, _SLOWDOWN_BIT, _BRAKE_BIT, _CAP_BIT = 0x60, 0x8, 0x80, 0x4

_WATCHED = ", ".join(
    f"(minMapIf([assumeNotNull({f})], [at_us], {f} IS NOT NULL) AS {f}_firsts).1 "
    f"AS {f}_values, {f}_firsts.2 AS {f}_times_us"
    for f in WATCHED_FIELDS
)
_WINDOWS = f"""
WITH toUnixTimestamp64Micro(time) AS at_us,
    toUInt64(ifNull(clock_events, 0)) AS bits,
    coalesce(s.util, s.power_w, s.gpu_temp_c, s.sm_clock_mhz, s.engine_active) IS NOT NULL
        AS has_answered
SELECT toString(gpu) AS gpu, intDiv(at_us, {WINDOW_US}) * {WINDOW_US} AS window_us,
    max(s.stream) AS stream, min(at_us) AS first_us, max(at_us) AS last_us,
    toInt64(uniqExact(at_us)) AS samples,
    toInt64(uniqExactIf(at_us, has_answered)) AS answers,
    maxIf(at_us, has_answered) AS last_answer_us,
    toInt64(uniqExactIf(at_us, bitAnd(bits, {_HOT_BITS}) > 0
        OR bitAnd(bits, {_SLOWDOWN_BIT | _BRAKE_BIT}) = {_SLOWDOWN_BIT})) AS hot,
    toInt64(uniqExactIf(at_us, bitAnd(bits, {_BRAKE_BIT}) > 0)) AS braked,
    toInt64(uniqExactIf(at_us, bitAnd(bits, {_CAP_BIT}) > 0)) AS capped,
    avg(coalesce(s.util, s.engine_active)) AS util, avg(s.sm_clock_mhz) AS sm_clock_mhz,
    avg(s.gpu_temp_c) AS gpu_temp_c, avg(s.power_w) AS power_w,
    max(s.thermal_violation_s) AS thermal_violation_s,
    {_WATCHED}
FROM gpu_samples AS s FINAL
WHERE s.{COMMITTED} AND {{during}}
GROUP BY gpu, window_us
"""

_BURSTS = """
WITH multiIf(time IS NOT NULL, 'dated', yearless IS NOT NULL, 'yearless',
        k.uptime_s IS NOT NULL, 'uptime', 'undated') AS clock,
    ifNull(coalesce(toUnixTimestamp64Micro(coalesce(time, yearless)), toInt64(k.uptime_s * 1e6)), 0)
        AS at_us,
    match(k.message, '(?i)(^|[^-n])fatal|^Severity 1|to 0x[0-9a-f]+ [(][^)]*(Required|Drain)')
        OR (code = 45 AND k.message LIKE '%%caused by previous Xid%%') AS fatal,
    (NOT fatal, startsWith(k.message, 'Severity'), at_us, ifNull(k.uptime_s, 0), k.message) AS rank
SELECT node, toBool(max(host IS NOT NULL)) AS has_host, gpu, kind, code, clock,
    min(at_us) AS start_us, max(at_us) AS end_us, min(k.uptime_s) AS uptime_s,
    toInt64(count()) AS lines, toBool(max(fatal)) AS says_fatal,
    argMin(k.prefix, (rank, k.prefix)) AS prefix, argMin(k.message, rank) AS message,
    max(k.stream) AS stream
FROM kernel_xids AS k WHERE {condition}
GROUP BY node, gpu, kind, code, clock, intDiv(at_us, 60000000)
"""


def tables_with_rows(store: Store, names: Sequence[str]) -> set[str]:
    """The views are slow to plan, and most stores lack what most of them read."""
    found = store.frame(" UNION ALL ".join(f"(SELECT '{n}' FROM {n} LIMIT 1)" for n in names))
    return {name for (name,) in found.iter_rows()}


def read_windows(store: Store, from_us: int, until_us: int) -> pl.DataFrame:
    """Each GPU's samples by window. A watched field has each value, and its first time."""
    return store.frame(_WINDOWS.format(during=during(from_us, until_us - 1)))


def read_bursts(store: Store, nodes: Collection[str] | None = None) -> pl.DataFrame:
    parts = (
        KERNEL_BURSTS.conform(store.frame(_BURSTS.format(condition=condition), {"keys": keys}))
        for condition, keys in _lookups("node", nodes)
    )
    return _only(pl.concat([KERNEL_BURSTS.empty(), *parts]), "node", nodes)


def logging_nodes(store: Store, streams: Collection[int]) -> set[str]:
    parts = (
        store.frame(f"SELECT DISTINCT node FROM {GPU_XIDS.name} WHERE {condition}", {"keys": keys})
        for condition, keys in _lookups("stream", streams)
    )
    return {node for part in parts for (node,) in part.iter_rows()}


def read_signals_between(store: Store, from_us: int, until_us: int) -> pl.DataFrame:
    clauses = f"FINAL WHERE NOT is_retracted AND {during(from_us, until_us - 1)}"
    return store.select(GPU_SIGNALS, clauses)


def read_signals(store: Store, nodes: Collection[str] | None = None) -> pl.DataFrame:
    """Those of the GPUs that have ever shown anything but zeros."""
    parts = (
        store.select(
            GPU_SIGNALS,
            f"FINAL WHERE NOT is_retracted AND {COMMITTED} AND {condition} "
            f"AND gpu IN (SELECT gpu FROM gpu_signals WHERE value > 0 AND {condition})",
            keys=keys,
        )
        for condition, keys in _lookups("node", nodes)
    )
    return _only(pl.concat([GPU_SIGNALS.empty(), *parts]), "node", nodes)


def announce_signals(store: Store, nodes: Collection[str]) -> None:
    """Tell the other workers. In a change from this source, `job` is a node."""
    change = {"write": secrets.randbits(64), "source": GPU_SIGNALS.name, "stream": 0}
    rows = CHANGES.from_rows([change | {"job": node} for node in nodes])
    store.insert(CHANGES.name, rows.drop("received"))


def read_node_events(store: Store) -> Frames:
    events = store.select(
        NODE_EVENTS, f"WHERE job = '' AND event IN ('node_down', 'node_up') AND {COMMITTED}"
    )
    outages = store.read_view(NODE_OUTAGES) if len(events) else NODE_OUTAGES.empty()
    return {NODE_EVENTS: events, NODE_OUTAGES: outages}


def read_job_parts(store: Store) -> Iterator[Frames]:
    """Some of the jobs at a time, the highest ids first, since those are mostly the latest."""
    wanted = {FINDINGS: "fault_id IS NOT NULL", LEDGER: "entry IN ('stall', 'lost_work')"}
    cuts = store.frame(
        "SELECT min(job_id), max(job_id) FROM (SELECT job_id, row_number() OVER "
        "(ORDER BY job_id DESC) AS number FROM result_pointers FINAL) "
        f"GROUP BY intDiv(number, {_JOBS_IN_A_BATCH}) AS batch ORDER BY batch"
    )
    among = "job_id BETWEEN %(first)s AND %(last)s"
    for first, last in cuts.iter_rows():
        yield {
            view: _current(store, part, among, wanted.get(view, "1"), first=first, last=last)
            for view, part in JOB_PARTS.items()
        }


def read_ties(store: Store) -> pl.DataFrame:
    """The jobs' findings that are about a fault."""
    is_tie = "fault_id IS NOT NULL"
    among = f"job_id IN (SELECT job_id FROM result_findings WHERE {is_tie})"
    return _current(store, JOB_PARTS[FINDINGS], among, is_tie)


def _current(store: Store, part: Table, among: str, condition: str, **keys: str) -> pl.DataFrame:
    """As its view would give, but without reading the pointers of all other jobs."""
    return store.select(
        Table(f"result_{part.name}", part.columns),
        f"WHERE {among} AND {condition} AND {current_among(among)}",
        **keys,
    )


def has_more_jobs_than(store: Store, count: int) -> bool:
    return bool(len(store.frame(f"SELECT 1 FROM result_pointers FINAL LIMIT 1 OFFSET {count}")))


def results_mark(store: Store) -> int:
    """It changes whenever any worker publishes a job."""
    return int(store.frame("SELECT sum(intHash64(run)) FROM result_pointers").item())


def read_results(store: Store, table: Table) -> pl.DataFrame:
    return table.conform(
        store.frame(f"SELECT * FROM result_{table.name} FINAL WHERE NOT is_retracted")
    )


def write_changed(
    store: Store, table_name: str, keys: Sequence[str], old: pl.DataFrame, new: pl.DataFrame
) -> pl.DataFrame:
    """Make the table say `new` where it said `old`, in one insert. Gives the rows written."""
    changed = new.filter(~_digests(new).is_in(_digests(old).implode()))
    gone = old.join(new, on=list(keys), how="anti")
    rows = pl.concat(
        part.with_columns(is_retracted=pl.lit(part is gone, FLAG)) for part in (changed, gone)
    )
    if len(rows):
        # Run ids must rise even if the clock steps back.
        latest = store.frame(f"SELECT max(run) FROM {table_name}").item()
        store.insert(table_name, rows.with_columns(run=pl.lit(max(time.time_ns(), latest + 1), ID)))
    return rows


def _digests(frame: pl.DataFrame) -> pl.Series:
    return frame.select(pl.struct(pl.all()).struct.json_encode().hash()).to_series()


def _lookups(column: str, keys: Collection[object] | None) -> Iterator[tuple[str, list[object]]]:
    if keys is None or len(keys) > _MAX_LOOKED_UP:
        yield "1", []
        return
    for some in in_chunks(list(keys), _KEYS_IN_A_QUERY):
        yield f"{column} IN %(keys)s", some


def _only(frame: pl.DataFrame, column: str, keys: Collection[str] | None) -> pl.DataFrame:
    return frame if keys is None else frame.filter(pl.col(column).is_in(list(keys)))
