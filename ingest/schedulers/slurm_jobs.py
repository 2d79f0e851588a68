"""Slurm's job records to allocations. Every layout first becomes text under sacct's field names."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import polars as pl

from flopledger.core.facts import JOB_LABELS
from flopledger.core.frames import INT, TEXT, US_PER_S
from flopledger.ingest.parsing.job_labels import comment_labels
from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.schedulers import slurm_values as values
from flopledger.ingest.schedulers.columns import (
    converted,
    duration_s,
    hosts_in,
    once_each,
    times_us,
)

SACCT_FIELDS = (
    *("jobid", "jobidraw", "jobname", "cluster", "user", "account", "comment", "state"),
    *("submit", "start", "end", "elapsed", "elapsedraw", "timelimit", "timelimitraw"),
    *("nodelist", "alloctres", "allocgres", "exitcode", "failednode", "partition"),
)
# `gres` counts the whole job's GPUs where AllocTRES does not, and `cause` is why it ended.
_FIELDS = (*SACCT_FIELDS, "gres", "gpu_indices", "cause")
_TIMES = ("submit", "start", "end")
_HALF_HOUR_US = 1800 * US_PER_S
_GPUS = {"gpus": INT, "gpu_model": TEXT}
STEP_OUT_OF_MEMORY = "a step ended OUT_OF_MEMORY"
# What SLURM_TIME_FORMAT=relative prints within a year of now.
_YEARLESS = (
    r"^(Ystday |Tomorr |[A-Z][a-z]{2} |[0-9]{1,2} [A-Z][a-z]{2} )?[0-9]{2}:[0-9]{2}(:[0-9]{2})?$"
)

Record = dict[str, str]


class Parsed(NamedTuple):
    rows: pl.DataFrame
    """ALLOCATIONS' columns with times in epoch microseconds, `line`, and `fault` if it is bad."""
    hosts: set[str]
    warnings: list[str]


def cells_of(records: Iterable[tuple[int, Mapping[str, str]]]) -> pl.DataFrame:
    rows = [{**record, "line": line} for line, record in records]
    return pl.DataFrame(rows, {"line": INT} | dict.fromkeys(_FIELDS, TEXT))


def _complete(cells: pl.DataFrame) -> pl.DataFrame:
    absent = [pl.lit(None, TEXT).alias(name) for name in _FIELDS if name not in cells.columns]
    unstated = [name for name in _FIELDS if name not in ("jobname", "nodelist")]
    return (
        cells.with_columns(absent)
        .with_columns(pl.when(~pl.col(n).is_in(values.NO_VALUES)).then(n) for n in unstated)
        .with_columns(jobid=pl.coalesce("jobid", "jobidraw", pl.lit("")))
    )


def parse(cells: pl.DataFrame, clock: TimeReader) -> Parsed:
    """`cells` has allocations only. Each distinct value is read once."""
    cells = _complete(cells)
    warnings: list[str] = []
    clock.is_in_order = False
    stacked = times_us(pl.concat(_dated(cells, warnings).get_columns()), clock)
    times = {name: stacked.slice(at * len(cells), len(cells)) for at, name in enumerate(_TIMES)}
    tres = converted(cells["alloctres"], values.tres_gpus, _GPUS)
    gres = converted(cells["gres"].fill_null(cells["allocgres"]), values.gres_gpus, _GPUS)
    labels = converted(cells["comment"], _labels, JOB_LABELS)
    state = converted(cells["state"], lambda text: (values.whole_state(text),), {"state": TEXT})
    nodelist = pl.col("nodelist")
    is_listed = ~(nodelist.is_in(values.NO_VALUES) | nodelist.str.ends_with("+"))
    hostlists = cells.select(pl.when(is_listed).then(nodelist)).to_series()
    hosts, bad_lists = hosts_in(hostlists)
    is_cut = cells.select(pl.col("alloctres", "nodelist").str.ends_with("+").any()).row(
        0, named=True
    )
    warnings += [_cut(name) for name in ("AllocTRES", "NodeList") if is_cut[name.lower()]]

    has_tres = tres["gpus"].fill_null(0) > 0
    text = pl.col("text")
    raw_s = once_each(cells["elapsedraw"], text.str.extract(r"^([0-9]{1,9})(\.0*)?$").cast(INT))
    limit_s = 60 * pl.col("timelimitraw").str.extract(r"^([0-9]{1,7})$").cast(INT)
    halves = (text.str.extract(r"^([0-9]{1,3}):([0-9]{1,3})$", n) for n in (1, 2))
    code, signal = (once_each(cells["exitcode"], half) for half in halves)
    elapsed_s, stated_limit_s = (
        once_each(cells[name], duration_s(text)) for name in ("elapsed", "timelimit")
    )
    rows = cells.select(
        "line",
        *(found["us"].alias(name) for name, found in times.items()),
        *labels.drop("user", "team", "gpu_model", "fault"),
        job="jobid",
        cluster=pl.col("cluster").fill_null(""),
        raw_id="jobidraw",
        name="jobname",
        state=state["state"],
        stated_s=pl.coalesce(raw_s, elapsed_s),
        time_limit_s=pl.coalesce(limit_s, stated_limit_s).replace(0, None),
        hosts=hostlists.fill_null(""),
        is_unplaced=nodelist.is_in(values.NO_VALUES),
        gpus=pl.when(has_tres).then(tres["gpus"]).otherwise(gres["gpus"].fill_null(tres["gpus"])),
        counts_gpus=pl.col("gres").is_not_null(),
        gpu_model=pl.coalesce(labels["gpu_model"], tres["gpu_model"], gres["gpu_model"]),
        gpu_indices="gpu_indices",
        user=pl.coalesce(labels["user"], "user"),
        team=pl.coalesce(labels["team"], "account"),
        reason=pl.coalesce("cause", pl.col("state").str.extract(r"(?i)^(CANCELLED by \w+)$")),
        exit_code=code.cast(INT),
        signal=signal.cast(INT),
        failed_node="failednode",
        fault=pl.coalesce(
            pl.when(pl.col("jobid") == "").then(pl.lit("the record has no job id")),
            *(found["fault"] for found in (*times.values(), tres, gres)),
            hostlists.replace_strict(bad_lists, default=None, return_dtype=TEXT),
        ),
    )
    return Parsed(_settled(_past_repeated_hours(rows, clock)), hosts, warnings)


def _cut(field: str) -> str:
    return f"{field} is cut short and so unknown; run sacct with --parsable2, or {field}%200"


def _labels(comment: str) -> tuple[Any, ...]:
    labels = comment_labels(comment.rpartition(" ")[0] if comment.endswith("+") else comment)
    return tuple(map(labels.get, JOB_LABELS))


def _dated(cells: pl.DataFrame, warnings: list[str]) -> pl.DataFrame:
    """The times that name a moment. Without the others, Elapsed still gives the GPU time."""
    times = cells.select(pl.col(_TIMES).replace("0", None))
    for pattern, warning in (
        (_YEARLESS, "times with no year were left out; run sacct with SLURM_TIME_FORMAT=standard"),
        (r"\+$", _cut("Start")),
    ):
        if times.select(pl.any_horizontal(pl.all().str.contains(pattern)).any()).item():
            times = times.select(pl.when(~pl.col(n).str.contains(pattern)).then(n) for n in _TIMES)
            warnings.append(warning)
    return times


def _past_repeated_hours(rows: pl.DataFrame, clock: TimeReader) -> pl.DataFrame:
    """A local time in the hour that repeats was read as the first. Elapsed or the order of a job's
    times can show that it is the second."""
    if clock.zone_assumed:
        return rows
    halves = pl.concat([rows["start"], rows["end"]]).drop_nulls() // _HALF_HOUR_US
    shifts_us = {half: clock.repeats_after_us(half * _HALF_HOUR_US) for half in halves.unique()}
    if not (shifts_us := {half: shift_us for half, shift_us in shifts_us.items() if shift_us}):
        return rows
    start, end = pl.col("start"), pl.col("end")
    later_start, later_end = (
        time + (time // _HALF_HOUR_US).replace_strict(shifts_us, default=0, return_dtype=INT)
        for time in (start, end)
    )

    def misfit_us(start: pl.Expr, end: pl.Expr) -> pl.Expr:
        return pl.coalesce(end - start - pl.col("stated_s") * US_PER_S, (start - end).clip(0)).abs()

    is_late_start = (start < pl.col("submit")) & (later_start >= pl.col("submit"))
    is_late_start |= misfit_us(later_start, end) < misfit_us(start, end)
    is_late_end = misfit_us(start, later_end) < misfit_us(start, end)
    return rows.with_columns(
        start=pl.when(is_late_start).then(later_start).otherwise(start)
    ).with_columns(end=pl.when(is_late_end).then(later_end).otherwise(end))


def _settled(rows: pl.DataFrame) -> pl.DataFrame:
    """Drop the times that are no facts: forecasts, and the Start of a job that never ran."""
    start, end, stated_s = pl.col("start"), pl.col("end"), pl.col("stated_s")
    is_open = pl.col("state").is_in(values.OPEN_STATES).fill_null(False)
    is_waiting = (pl.col("state") == "PENDING") & (pl.col("hosts") == "")
    never_ran = pl.col("is_unplaced") & (pl.coalesce(stated_s, end - start, 0) == 0)
    has_no_start = (is_waiting | never_ran).fill_null(False)
    return (
        rows.with_columns(start=pl.when(~has_no_start).then(start), end=pl.when(~is_open).then(end))
        .with_columns(
            elapsed_s=pl.when(has_no_start)
            .then(0)
            .otherwise(pl.coalesce(stated_s, (end - start) // US_PER_S)),
        )
        .with_columns(
            fault=pl.coalesce(
                "fault", pl.when(pl.col("elapsed_s") < 0).then(pl.lit("End is before Start"))
            )
        )
    )
