"""A whole file of Slurm's job records to facts. Only the allocations are kept between batches."""

from collections.abc import Iterable, Iterator
from functools import partial

import polars as pl

from flopledger.core.errors import InputError
from flopledger.core.facts import ALLOCATIONS
from flopledger.core.frames import FLAG, INT, TEXT, TIME, Frames
from flopledger.core.hosts import MAX_HOSTS
from flopledger.core.overlap import overlapped
from flopledger.core.place_facts import PLACE_FACTS, Named
from flopledger.ingest.reading import Reading
from flopledger.ingest.schedulers import slurm_values as values
from flopledger.ingest.schedulers.slurm_jobs import STEP_OUT_OF_MEMORY, Parsed, parse
from flopledger.ingest.spool import Spool

_UNTRACKED = (
    "no job shows a GPU: ask sacct for AllocTRES, check that the cluster's "
    "AccountingStorageTRES has gres/gpu, or pass --gpus"
)
_NO_ROWS = pl.DataFrame(
    schema={name: INT if dtype == TIME else dtype for name, dtype in ALLOCATIONS.columns.items()}
    | {"line": INT, "fault": TEXT, "counts_gpus": FLAG}
)
# Each distinct value is read once in a batch, so small ones would repeat that work.
_ROWS_IN_A_BATCH = 100_000
_NAME = (pl.col("job", "line"), pl.col("fault").is_null().alias("is_sound"))
_LOOKS = ("job", "cluster", "state", "elapsed_s", "hosts")


def facts(cells: pl.DataFrame, reading: Reading, unit: str = "line") -> Frames:
    return facts_of_many([cells], reading, unit)


def facts_of_many(blocks: Iterable[pl.DataFrame], reading: Reading, unit: str = "line") -> Frames:
    """Each block has a `line` and any of the fields, with a row for each allocation or step."""
    steps, jobs = _Steps(), _Jobs()
    batches = _in_batches(map(steps.without, blocks))
    for parsed in overlapped(lambda cells: parse(cells, reading.times), batches):
        jobs.add(parsed)
    for line, fault in pl.concat(jobs.faults).sort("line").iter_rows():
        reading.skip(line, fault, unit)
    names = pl.concat(jobs.names, rechunk=False)
    sound = names.filter("is_sound")["job"]
    reading.records += len(sound) + steps.count
    reading.require_records("jobs")
    warnings = list(jobs.warnings)
    if orphans := steps.owners_not_in(sound):
        warnings.append(f"{orphans:,} job(s) have steps but no allocation row, and are left out")
    is_untracked = bool(len(sound)) and not jobs.shows_gpus
    for warning in (*warnings, *[_UNTRACKED] * is_untracked):
        reading.warn(warning)
    _refuse_lookalikes(pl.concat(jobs.undated))
    finished = partial(_finished, killed=steps.killed_lines(names), is_untracked=is_untracked)
    if jobs.spool.has_pieces:
        reading.overflow[ALLOCATIONS] = map(finished, jobs.spool.pieces())
    frames = {ALLOCATIONS: finished(jobs.spool.rest()), PLACE_FACTS: jobs.nodes()}
    return {table: frame for table, frame in frames.items() if len(frame)}


def _in_batches(blocks: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    waiting: list[pl.DataFrame] = []
    for block in blocks:
        waiting.append(block)
        if sum(map(len, waiting)) >= _ROWS_IN_A_BATCH:
            batch, waiting = pl.concat(waiting, how="diagonal", rechunk=True), []
            yield batch
    if waiting:
        yield pl.concat(waiting, how="diagonal", rechunk=True)


class _Steps:
    """A step repeats its job's GPUs, so it is only counted, and asked how it ended."""

    def __init__(self) -> None:
        self.count = 0
        self._owners = [pl.Series("job", dtype=TEXT)]
        self._killed = [pl.DataFrame(schema={"line": INT, "job": TEXT})]

    def without(self, cells: pl.DataFrame) -> pl.DataFrame:
        ids = (pl.col(name) for name in ("jobid", "jobidraw") if name in cells.columns)
        stated = (pl.when(~name.is_in(values.NO_VALUES)).then(name) for name in ids)
        names = cells.select(pl.coalesce(*stated, pl.lit(""))).to_series()
        is_step = names.str.contains(".", literal=True)
        if not is_step.any():
            return cells
        owners = names.filter(is_step).str.split_exact(".", 1).struct[0].rename("job")
        self.count += len(owners)
        self._owners.append(_compact(owners.unique().to_frame()).to_series())
        if "state" in cells.columns:
            steps = cells.select("line", "state").filter(is_step).with_columns(owners)
            killed = steps.filter(pl.col("state").str.starts_with("OUT_OF"))
            self._killed.append(_compact(killed.select("line", "job")))
        return cells.filter(~is_step)

    def owners_not_in(self, jobs: pl.Series) -> int:
        owners = pl.concat(self._owners).unique()
        return len(owners) and int((~owners.is_in(jobs.implode())).sum())

    def killed_lines(self, names: pl.DataFrame) -> pl.Series:
        """Those of the jobs with a step that ran out of memory. Steps follow their job."""
        killed = pl.concat(self._killed).sort("line")
        if killed.is_empty():
            return killed["line"]
        lines = names.select("job", "line", own="line").join(killed, on="job", how="semi")
        owners = killed.join_asof(lines.sort("line"), on="line", by="job", check_sortedness=False)
        return owners["own"]


class _Jobs:
    """The allocations wait in a spool. What is asked of them all together stays in memory."""

    def __init__(self) -> None:
        self.spool = Spool(_joined)
        self.warnings: dict[str, None] = {}
        self.shows_gpus = False
        self.faults = [_NO_ROWS.select("line", "fault")]
        self.names = [_NO_ROWS.select(_NAME)]
        self.undated = [_NO_ROWS.select(_LOOKS)]
        self._hosts: set[str] = set()
        self._clusters: set[str] = set()

    def add(self, parsed: Parsed) -> None:
        stated = (column for column in parsed.rows if column.name in _NO_ROWS.columns)
        rows = _joined([_compact(pl.DataFrame([one for one in stated if one.count()]))])
        self.faults.append(_compact(rows.select("line", "fault").drop_nulls()))
        self.names.append(rows.select(_NAME))
        rows = rows.filter(pl.col("fault").is_null())
        self.shows_gpus |= bool(rows["gpus"].sum() or rows["counts_gpus"].any())
        is_undated = pl.col("submit").is_null() & pl.col("start").is_null()
        self.undated.append(_compact(rows.filter(is_undated).select(_LOOKS)))
        self._clusters.update(rows["cluster"].unique())
        self._hosts |= parsed.hosts if len(self._hosts) < MAX_HOSTS else set()
        self.warnings |= dict.fromkeys(parsed.warnings)
        self.spool.add(rows)

    def nodes(self) -> pl.DataFrame:
        cluster = next(iter(self._clusters)) if len(self._clusters) == 1 else ""
        nodes = pl.DataFrame({"name": sorted(self._hosts)}, {"name": TEXT})
        return PLACE_FACTS.conform(
            nodes.with_columns(kind=pl.lit(Named.SLURM_NODE), cluster=pl.lit(cluster))
        )


def _joined(parts: list[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat([_NO_ROWS, *parts], how="diagonal_relaxed", rechunk=False)


def _compact(frame: pl.DataFrame) -> pl.DataFrame:
    """A cell is a view of the text that it was split from, and would keep all of that alive."""
    return frame.with_columns(pl.col(TEXT) + "")


def _finished(rows: pl.DataFrame, killed: pl.Series, *, is_untracked: bool) -> pl.DataFrame:
    """With what only the whole file shows."""
    if len(killed):
        # Such a job is merely FAILED.
        is_killed = pl.col("line").is_in(killed.implode())
        reason = pl.when(is_killed).then(pl.lit(STEP_OUT_OF_MEMORY)).otherwise("reason")
        rows = rows.with_columns(reason=reason)
    # Zero would claim that these were CPU jobs, which the file does not show.
    return ALLOCATIONS.conform(rows.with_columns(gpus=None) if is_untracked else rows)


def _refuse_lookalikes(undated: pl.DataFrame) -> None:
    distinct = undated.unique().filter(pl.col("elapsed_s") > 0)
    if len(repeated := distinct.filter(pl.struct("job", "cluster").is_duplicated())):
        raise InputError(
            f"the job id {repeated['job'].min()!s} repeats, and only Submit or Start can tell its "
            "attempts apart"
        )
