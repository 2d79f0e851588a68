"""A whole file of Slurm's job records to facts. Only the allocations are kept between batches."""

import polars as pl

from flopledger.core.errors import InputError
from flopledger.core.facts import ALLOCATIONS
from flopledger.core.frames import FLAG, INT, TEXT, TIME, Frames
from flopledger.core.hosts import MAX_HOSTS
from flopledger.core.place_facts import PLACE_FACTS, Named
from flopledger.ingest.reading import Reading
from flopledger.ingest.schedulers import slurm_values as values
from flopledger.ingest.schedulers.slurm_jobs import STEP_OUT_OF_MEMORY, parse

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


def facts(cells: pl.DataFrame, reading: Reading, unit: str = "line") -> Frames:
    jobs = JobRecords(reading, unit)
    jobs.add(cells)
    return jobs.facts()


class JobRecords:
    def __init__(self, reading: Reading, unit: str = "line") -> None:
        self._reading, self._unit = reading, unit
        self._waiting: list[pl.DataFrame] = []
        self._rows: list[pl.DataFrame] = []
        self._hosts: set[str] = set()
        self._warnings: dict[str, None] = {}
        self._steps = 0
        self._with_steps: list[pl.Series] = []
        self._killed_steps = [pl.DataFrame(schema={"line": INT, "job": TEXT})]

    def add(self, cells: pl.DataFrame) -> None:
        """`cells` has a `line` and any of the fields, with a row for each allocation or step."""
        ids = (pl.col(name) for name in ("jobid", "jobidraw") if name in cells.columns)
        stated = (pl.when(~name.is_in(values.NO_VALUES)).then(name) for name in ids)
        names = cells.select(pl.coalesce(*stated, pl.lit(""))).to_series()
        is_step = names.str.contains(".", literal=True)
        # A step repeats its job's GPUs, so only allocations count.
        owners = names.filter(is_step).str.split_exact(".", 1).struct[0].rename("job")
        self._steps += len(owners)
        self._with_steps.append(_compact(owners.unique().to_frame()).to_series())
        if "state" in cells.columns:
            steps = cells.select("line", "state").filter(is_step).with_columns(owners)
            killed = steps.filter(pl.col("state").str.starts_with("OUT_OF"))
            self._killed_steps.append(_compact(killed.select("line", "job")))
        self._waiting.append(cells.filter(~is_step))
        if sum(map(len, self._waiting)) >= _ROWS_IN_A_BATCH:
            self._parse()

    def _parse(self) -> None:
        cells, self._waiting = pl.concat(self._waiting, how="diagonal", rechunk=True), []
        rows, hosts, warnings = parse(cells, self._reading.times)
        stated = (column for column in rows if column.name in _NO_ROWS.columns)
        self._rows.append(_compact(pl.DataFrame([one for one in stated if one.count()])))
        self._hosts |= hosts if len(self._hosts) < MAX_HOSTS else set()
        self._warnings |= dict.fromkeys(warnings)

    def facts(self) -> Frames:
        reading = self._reading
        if self._waiting:
            self._parse()
        parts, self._rows = self._rows, []
        rows = pl.concat([_NO_ROWS, *parts], how="diagonal_relaxed", rechunk=False)
        rows = _with_steps_causes(rows, pl.concat(self._killed_steps))
        for line, fault in rows.select("line", "fault").drop_nulls().sort("line").iter_rows():
            reading.skip(line, fault, self._unit)
        rows = rows.filter(pl.col("fault").is_null())
        reading.records += len(rows) + self._steps
        reading.require_records("jobs")
        warnings, with_steps = list(self._warnings), pl.concat(self._with_steps).unique()
        if orphans := len(with_steps) and (~with_steps.is_in(rows["job"].implode())).sum():
            warnings.append(
                f"{orphans:,} job(s) have steps but no allocation row, and are left out"
            )
        if len(rows) and not rows["gpus"].sum() and not rows["counts_gpus"].any():
            # Zero would claim that these were CPU jobs, which the file does not show.
            rows = rows.with_columns(gpus=None)
            warnings.append(_UNTRACKED)
        for warning in warnings:
            reading.warn(warning)
        _refuse_lookalikes(rows)
        clusters = rows["cluster"].unique()
        nodes = pl.DataFrame({"name": sorted(self._hosts)}, {"name": TEXT}).with_columns(
            kind=pl.lit(Named.SLURM_NODE), cluster=pl.lit(clusters[0] if len(clusters) == 1 else "")
        )
        frames = {ALLOCATIONS: ALLOCATIONS.conform(rows), PLACE_FACTS: PLACE_FACTS.conform(nodes)}
        return {table: frame for table, frame in frames.items() if len(frame)}


def _compact(frame: pl.DataFrame) -> pl.DataFrame:
    """A cell is a view of the text that it was split from, and would keep all of that alive."""
    return frame.with_columns(pl.col(TEXT) + "")


def _with_steps_causes(rows: pl.DataFrame, killed: pl.DataFrame) -> pl.DataFrame:
    """A job is merely FAILED when one of its steps ran out of memory. Steps follow their job."""
    if killed.is_empty():
        return rows
    lines = rows.select("job", "line", own="line").join(killed, on="job", how="semi").sort("line")
    owners = killed.sort("line").join_asof(lines, on="line", by="job", check_sortedness=False)
    is_killed = pl.col("line").is_in(owners["own"].implode())
    return rows.with_columns(
        reason=pl.when(is_killed).then(pl.lit(STEP_OUT_OF_MEMORY)).otherwise("reason")
    )


def _refuse_lookalikes(rows: pl.DataFrame) -> None:
    undated = rows.filter(pl.col("submit").is_null(), pl.col("start").is_null())
    distinct = undated.select("job", "cluster", "state", "elapsed_s", "hosts").unique()
    distinct = distinct.filter(pl.col("elapsed_s") > 0)
    if len(repeated := distinct.filter(pl.struct("job", "cluster").is_duplicated())):
        raise InputError(
            f"the job id {repeated['job'].min()!s} repeats, and only Submit or Start can tell its "
            "attempts apart"
        )
