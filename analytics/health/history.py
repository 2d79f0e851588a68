"""The jobs' results as a history of the nodes: who held each, and what failed there."""

from collections.abc import Iterable

import polars as pl

from flopledger.core.frames import (
    INT,
    REAL,
    S_PER_HOUR,
    TEXT,
    US_PER_DAY,
    US_PER_HOUR,
    US_PER_S,
    Frames,
    with_epoch_us,
)
from flopledger.core.health import JOB_PARTS
from flopledger.core.host_columns import short_hosts
from flopledger.core.overlap import overlapped
from flopledger.core.results import ATTEMPTS, FINDINGS, HARDWARE_CAUSES, JOBS, LEDGER, Entry, Party

WINDOW_DAYS = 90
"""How far back a lemon is looked for."""
KEY = ("job_id", "attempt")
# A node is taken out this near to the end of the job that it killed. The window is Meta's.
_BEFORE_END_US, _AFTER_END_US = 600 * US_PER_S, 300 * US_PER_S
_TOGETHER_US = 600 * US_PER_S
_IS_PLACED = pl.col("hosts").list.len() > 0
# Not repeated for each host, since `failure` and `culprit` say what they did.
_SPENT = ("state", "charged_to", "is_interruption", "failed_node", "fault_host", "down_host")
_SUMS = (pl.col("start_us").min(), pl.col("end_us").max(), pl.col("gpu_us").sum())


def _shortened(names: pl.Series) -> pl.Series:
    """Rows are many, but the names in them are few."""
    distinct = names.drop_nulls().unique()
    short = pl.select(short_hosts(pl.lit(distinct))).to_series()
    return names if short.equals(distinct) else names.replace(distinct, short)


def whole_history(parts: Iterable[Frames]) -> pl.DataFrame:
    """The attempts of all the parts. Uneventful ones too old to tell a lemon are summed by node."""
    history = _History()
    for _ in overlapped(history.add, parts):
        pass
    return history.whole()


class _History:
    def __init__(self) -> None:
        none = attempt_history({view: part.empty() for view, part in JOB_PARTS.items()})
        self._kept, self._swept_rows = none.cast({"gpus": REAL}), 0
        self._latest = none.select("cluster", "end_us")
        self._sums: list[pl.DataFrame] = []

    def add(self, results: Frames) -> None:
        attempts = attempt_history(results).cast({"gpus": REAL})
        ends = attempts.select("cluster", end_us=pl.when(_IS_PLACED).then("end_us"))
        self._latest = pl.concat([self._latest, ends]).group_by("cluster").max()
        self._kept = pl.concat([self._kept, self._less_the_old(attempts)])
        # A later part can age earlier ones. Looking after each part would take quadratic time.
        if len(self._kept) > 2 * self._swept_rows:
            self._kept = self._less_the_old(self._kept)
            self._swept_rows = len(self._kept)

    def whole(self) -> pl.DataFrame:
        kept = self._less_the_old(self._kept)
        stand_ins = [_stand_ins(pl.concat(self._sums))] if self._sums else []
        return pl.concat([kept, *stand_ins], how="diagonal_relaxed").sort(KEY)

    def _less_the_old(self, attempts: pl.DataFrame) -> pl.DataFrame:
        latest_us = pl.col("cluster").replace_strict(*self._latest, default=None, return_dtype=INT)
        is_old = pl.col("end_us") < latest_us - WINDOW_DAYS * US_PER_DAY
        is_eventful = pl.col("is_interruption") | pl.col("cause").is_in(
            list(HARDWARE_CAUSES)
        ).fill_null(False)
        is_summed = is_old & _IS_PLACED & ~is_eventful & pl.col("gpus").is_not_null()
        if not (summed := attempts.select(is_summed.fill_null(False)).to_series()).any():
            return attempts
        self._sums.append(_by_node(attempts.filter(summed)))
        return attempts.filter(~summed)


def _by_node(attempts: pl.DataFrame) -> pl.DataFrame:
    """An attempt's GPU time goes by its first node."""
    gpu_us = pl.col("gpus") * (pl.col("end_us") - pl.col("start_us"))
    return (
        attempts.select("cluster", "provider", "hosts", "start_us", "end_us", gpu_us=gpu_us)
        .with_row_index("row")
        .explode("hosts")
        .with_columns(pl.col("gpu_us") * pl.col("row").ne_missing(pl.col("row").shift()))
        .group_by("cluster", "provider", "hosts")
        .agg(*_SUMS, last_start_us=pl.col("start_us").max())
    )


def _stand_ins(sums: pl.DataFrame) -> pl.DataFrame:
    """For each node, an attempt with all that time, and an empty one that dates its provider."""
    nodes = (
        sums.group_by("cluster", "provider", "hosts")
        .agg(*_SUMS, pl.col("last_start_us").max())
        .sort("cluster", "provider", "hosts")
    )
    gpus = pl.col("gpu_us") / (pl.col("end_us") - pl.col("start_us")).clip(1)
    both = (
        nodes.with_columns(gpus=gpus),
        nodes.with_columns(gpus=0.0, start_us="last_start_us", end_us="last_start_us"),
    )
    return pl.concat(both).select(
        *("cluster", "provider", "start_us", "end_us", "gpus"),
        hosts=pl.concat_list("hosts"),
        job_id=pl.lit(""),
        attempt=-pl.int_range(pl.len()),
        is_interruption=False,
    )


def attempt_history(results: Frames) -> pl.DataFrame:
    """One row for each dated attempt. A running one ends on the hour, so that it seldom changes."""
    jobs, attempts, ledger, findings = (
        JOB_PARTS[view].conform(results[view]) for view in (JOBS, ATTEMPTS, LEDGER, FINDINGS)
    )
    losses = ledger.filter(pl.col("entry").is_in([Entry.STALL, Entry.LOST_WORK]))
    losses = losses.group_by(KEY).agg(lost_h=pl.col("gpu_seconds").sort().sum() / S_PER_HOUR)
    causes = findings.filter(pl.col("fault_id").is_not_null()).select(
        *KEY, "fault_id", fault_host=short_hosts(pl.col("hosts").list.first())
    )
    is_running = pl.col("state").eq_missing("RUNNING")
    on_the_hour_us = pl.max_horizontal("start_us", pl.col("end_us") // US_PER_HOUR * US_PER_HOUR)
    return (
        with_epoch_us(attempts)
        .drop_nulls(["start_us", "end_us"])
        .filter(pl.col("gpus").ne_missing(0))
        .join(jobs, on="job_id", how="left")
        .join(losses, on=KEY, how="left")
        .join(causes, on=KEY, how="left")
        .with_columns(
            pl.col("cluster", "provider").fill_null(""),
            end_us=pl.when(is_running).then(on_the_hour_us).otherwise("end_us"),
            lost_h=pl.when(~is_running).then("lost_h"),
        )
        .sort(KEY)
    )


def holdings(history: pl.DataFrame, outages: pl.DataFrame) -> pl.DataFrame:
    """A row for each attempt and host, with what its end says of the hardware.

    `failure` is `hardware`, `unexplained` or null. `culprit` is the one host known to be at fault.
    An `is_echo` failure only repeats another, as when one fault kills all the jobs of a node.
    """
    is_failure = pl.col("is_interruption") & pl.col("charged_to").ne_missing(Party.USER)
    attempts = (
        history.with_row_index("row")
        .with_columns(size=pl.col("hosts").list.len())
        .filter(pl.col("size") > 0)
    )
    downs = with_epoch_us(outages).filter(~pl.col("is_planned"))
    ended = attempts.filter(is_failure & pl.lit(not downs.is_empty()))
    taken_out = (
        _by_host(ended.select("row", "hosts", "cluster", from_us=pl.col("end_us") - _BEFORE_END_US))
        .sort("from_us")
        .join_asof(
            downs.select("host", down_cluster="cluster", down_us="start_us").sort("down_us"),
            left_on="from_us",
            right_on="down_us",
            by="host",
            strategy="forward",
            tolerance=_BEFORE_END_US + _AFTER_END_US,
            check_sortedness=False,
        )
        .filter(
            pl.col("down_us").is_not_null(),
            (pl.col("cluster") == "")
            | (pl.col("down_cluster") == pl.col("cluster")).fill_null(True),
        )
        .group_by("row")
        .agg(downs=pl.len(), down_host=pl.col("host").first())
    )
    is_hardware = pl.col("cause").is_in(list(HARDWARE_CAUSES)) | pl.col("downs").is_not_null()
    attempts = attempts.join(taken_out, on="row", how="left", maintain_order="left").with_columns(
        failure=pl.when(is_failure).then(
            pl.when(is_hardware).then(pl.lit("hardware")).otherwise(pl.lit("unexplained"))
        ),
        culprit=pl.coalesce(
            "fault_host",
            _shortened(attempts["failed_node"]),
            pl.when(pl.col("downs") == 1).then("down_host"),
            pl.when(pl.col("size") == 1).then(_shortened(attempts["hosts"].list.first())),
        ).cast(TEXT),
    )
    attempts = attempts.drop(_SPENT)
    echoes = _echoes(_by_host(attempts.filter(pl.col("failure").is_not_null())))
    return _by_host(attempts.with_columns(is_echo=pl.col("row").is_in(echoes.implode())))


def _by_host(attempts: pl.DataFrame) -> pl.DataFrame:
    held = attempts.explode("hosts")
    return held.with_columns(host=_shortened(held["hosts"])).drop("hosts")


def _echoes(failed: pl.DataFrame) -> pl.Series:
    alike = ("cluster", "host", "failure")
    suspects = (
        failed.filter((pl.col("culprit") == pl.col("host")).fill_null(True))
        .select(*alike, "row", "job_id", "start_us", "end_us", "fault_id")
        .sort("end_us", "row")
        .with_columns(group=pl.int_range(pl.len()))
        .with_columns(pl.col("group").first().over(alike))
    )

    def before(name: str) -> pl.Expr:
        return pl.col(name).shift().over("group")

    is_soon = pl.col("end_us") - before("end_us") <= _TOGETHER_US
    is_same_event = (pl.col("start_us") < before("end_us")) | (pl.col("job_id") == before("job_id"))
    is_echo = (is_soon & is_same_event) | (pl.col("fault_id") == before("fault_id"))
    return suspects.filter(is_echo)["row"].unique()
