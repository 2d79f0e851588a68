"""The results of many jobs at once, where each is no more than its rows in one scheduler's file.

Only arithmetic is done here. Every word and every cause comes from the analysis of one job, which
is run on the first job of each kind. A test holds the two to the same results.
"""

from collections.abc import Mapping
from typing import Any

import polars as pl

from flopledger.analytics.assembly import allocations
from flopledger.analytics.assembly.model import Attempt, Stream
from flopledger.analytics.assembly.scheduler_signs import signs_of
from flopledger.analytics.ledger.causes import ending_of
from flopledger.analytics.ledger.timeline import UNKNOWN
from flopledger.analytics.pipeline import result_frames, result_of
from flopledger.core.frames import (
    FLAG,
    ID,
    INT,
    REAL,
    S_PER_DAY,
    TEXT,
    US_PER_DAY,
    US_PER_HOUR,
    US_PER_S,
    Frames,
    with_epoch_us,
)
from flopledger.core.host_columns import expand_host_lists
from flopledger.core.options import Options
from flopledger.core.results import (
    ATTEMPTS,
    JOB_LABELS,
    JOBS,
    LEDGER,
    LEDGER_PERIODS,
    RESULT_TABLES,
)

_WORDED_LABELS = ("gpu_model", "seq_len", "global_batch")
_OF_AN_ENDING = (
    *("state", "reason", "failed_node", "exit_code", "signal", "time_limit_s", "was_restarted"),
)
_ENDING = {"cause": TEXT, "cause_detail": TEXT, "charged_to": TEXT, "is_interruption": FLAG}
_KIND = ("stream", "state", "cause", "gpus", "has_started", "has_time", *_WORDED_LABELS)
_OWN_FIGURES = ("start", "end", "gpu_hours", "cost", "attempts", "scheduling_goodput")


def plain_results(rows: pl.DataFrame, streams: Mapping[int, Stream], defaults: Options) -> Frames:
    """`rows` are all the ALLOCATIONS of some names. Those that are not plain get no results."""
    flags = {key: streams[key].options.over(defaults) for key in rows["stream"].unique()}
    rows = with_epoch_us(rows).sort(allocations.ROW_ORDER)
    forced = pl.Series([key for key in flags if streams[key].options.job], dtype=ID)
    others = rows.filter(~_is_plain() | pl.col("stream").is_in(forced.implode()))["job"].unique()
    rows = rows.filter(~pl.col("job").is_in(others.implode()))
    if rows.is_empty():
        return {table: table.empty() for table in RESULT_TABLES}

    def flag(name: str, dtype: pl.DataType) -> pl.Expr:
        values = {key: getattr(options, name) for key, options in flags.items()}
        return pl.col("stream").replace_strict(values, return_dtype=dtype)

    rows = rows.with_columns(flag_gpus=flag("gpus", INT), price=flag("price", REAL))
    attempts = _attempts(rows.filter(~_has_only_waited()))
    jobs = _jobs(rows, attempts)
    firsts = jobs.unique(_KIND, keep="first")
    examples = allocations.jobs(rows.filter(pl.col("job").is_in(firsts["job_id"].implode())))
    worded = result_frames(
        result_of(job, {}, streams, flags[min(job.streams)]) for job in examples
    )[JOBS]
    shared = [
        column.name
        for column in worded
        if column.name not in (*_KIND, *JOB_LABELS, *_OWN_FIGURES) and column.count()
    ]
    # The flags can replace the model that the rows name.
    by_kind = firsts.select("job_id", *_KIND).join(
        worded.select(*shared, worded_model="gpu_model"), on="job_id"
    )
    jobs = jobs.join(
        by_kind.drop("job_id"), on=_KIND, nulls_equal=True, maintain_order="left"
    ).with_columns(gpu_model="worded_model")
    ledger = attempts.filter(pl.col("gpu_us") > 0).with_columns(
        entry=pl.lit(UNKNOWN.entry.value),
        charged_to=pl.lit(UNKNOWN.charged_to),
        gpu_seconds=_over(pl.col("gpu_us"), US_PER_S),
        cost=pl.col("gpu_hours") * pl.col("price"),
    )
    made = {JOBS: jobs, ATTEMPTS: attempts, LEDGER: ledger, LEDGER_PERIODS: ledger}
    return {t: t.conform(made.get(t, pl.DataFrame())) for t in RESULT_TABLES}


def _over(amount: pl.Expr, unit: int) -> pl.Expr:
    """Polars multiplies by the inverse of a constant, which can change the last digit."""
    return amount / (amount * 0 + unit)


def _before(name: str) -> pl.Expr:
    """In the job's row above. Rows are sorted by job, which spares a window for each."""
    return pl.when(pl.col("job") == pl.col("job").shift()).then(pl.col(name).shift())


def _has_only_waited() -> pl.Expr:
    elapsed_s = pl.col("elapsed_s")
    never_ran = elapsed_s.is_null() & pl.col("state").is_in(("PENDING", "CANCELLED"))
    return (pl.col("start_us").is_null() & ((elapsed_s == 0) | never_ran)).fill_null(False)


def _is_plain() -> pl.Expr:
    """Grouping would neither join this row to another job, nor split, drop or correct it."""
    start_us, elapsed_s = pl.col("start_us"), pl.col("elapsed_s")
    is_runaway = (pl.col("state") == "RUNNING") & (elapsed_s > pl.col("time_limit_s") + S_PER_DAY)
    is_sound = _has_only_waited() | ((elapsed_s >= 0) & ~is_runaway.fill_null(False))
    gap_us = pl.coalesce("submit_us", "start_us") - _before("end_us")
    follows = pl.all_horizontal(
        pl.col("stream") == _before("stream"),
        pl.col("cluster") == _before("cluster"),
        (gap_us < US_PER_DAY).fill_null(True),
        _before("start_us").is_not_null(),
        _has_only_waited()
        | (
            (start_us > _before("start_us"))
            & (start_us >= _before("start_us") + _before("elapsed_s") * US_PER_S)
            & (pl.col("gpus").is_null() == _before("gpus").is_null())
        ),
    )
    return pl.all_horizontal(
        is_sound,
        _before("job").is_null() | follows,
        pl.col("run").fill_null("") == "",
        (start_us > 0).fill_null(True),
    ).fill_null(False)


def _attempts(rows: pl.DataFrame) -> pl.DataFrame:
    start_us, number = pl.col("start_us"), pl.int_range(pl.len(), dtype=INT)
    rows = rows.with_columns(
        attempt=number + 1 - pl.when(_before("job").is_null()).then(number).forward_fill(),
        was_restarted=(pl.col("job") == pl.col("job").shift(-1)).fill_null(False),
        gpus=pl.coalesce("gpus", "flag_gpus"),
        lasted_us=pl.col("elapsed_s") * US_PER_S,
        end=start_us + pl.col("elapsed_s") * US_PER_S,
        hosts=expand_host_lists(rows["hosts"]),
    )
    since_us = (pl.when(t <= start_us).then(t) for t in (pl.col("submit_us"), _before("end")))
    rows = rows.with_columns(
        job_id="job",
        submit="submit_us",
        start="start_us",
        gpu_us=pl.col("lasted_us").cast(REAL) * pl.col("gpus"),
        queue_s=_over(start_us - pl.max_horizontal(since_us), US_PER_S),
    ).with_columns(gpu_hours=_over(pl.col("gpu_us"), US_PER_HOUR))
    kinds = rows.select(_OF_AN_ENDING).unique()
    endings = pl.DataFrame(map(_ending, kinds.iter_rows(named=True)), _ENDING, orient="row")
    return rows.join(
        kinds.hstack(endings), on=_OF_AN_ENDING, nulls_equal=True, maintain_order="left"
    )


def _ending(row: dict[str, Any]) -> tuple[Any, ...]:
    attempt = Attempt(None, None, state=row["state"], signs=signs_of(row, None))
    ending = ending_of(attempt, None, was_restarted=row["was_restarted"], steps_redone=0)
    return ending.cause, ending.detail, ending.charged_to, ending.is_interruption


def _jobs(rows: pl.DataFrame, attempts: pl.DataFrame) -> pl.DataFrame:
    def stated(name: str) -> pl.Expr:
        return pl.col(name).replace("" if rows.schema[name] == TEXT else 0, None)

    labels = (*JOB_LABELS, *_WORDED_LABELS)
    named = (
        rows.select("job", "stream", "price", *map(stated, (*labels, "state")))
        .group_by("job", maintain_order=True)
        .agg(pl.col("stream", "price", "state").last(), pl.col(labels).last(ignore_nulls=True))
    )
    held = attempts.group_by("job").agg(
        pl.col("submit", "start").first(),
        pl.col("end", "gpus").max(),
        pl.col("lasted_us", "gpu_us").sum(),
        pl.col("cause").last(),
        last_state=pl.col("state").last(),
        attempts=pl.len(),
        held_from=pl.when(pl.col("lasted_us") > 0).then("start").min(),
        held_until=pl.when(pl.col("lasted_us") > 0).then("end").max(),
    )
    has_started = pl.col("attempts").is_not_null()
    is_sized = pl.col("gpus").is_not_null() | ~has_started
    wall_us = pl.col("held_until") - pl.min_horizontal("submit", "held_from")
    return (
        named.join(held, on="job", how="left", maintain_order="left")
        .with_columns(
            pl.col("attempts").fill_null(0),
            job_id="job",
            state=pl.when(has_started).then("last_state").otherwise("state"),
            has_started=has_started,
            has_time=pl.when(is_sized).then("gpu_us").otherwise("lasted_us") > 0,
            gpu_hours=pl.when(is_sized).then(_over(pl.col("gpu_us").fill_null(0), US_PER_HOUR)),
            scheduling_goodput=pl.when(pl.col("submit").is_not_null(), wall_us != 0).then(
                pl.col("lasted_us") / wall_us
            ),
        )
        .with_columns(cost=pl.col("gpu_hours") * pl.col("price"))
    )
