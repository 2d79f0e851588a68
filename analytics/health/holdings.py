"""Who held each node, and which of their failures were its own."""

import polars as pl

from flopledger.core.frames import TEXT, US_PER_S, with_epoch_us
from flopledger.core.host_columns import short_hosts
from flopledger.core.results import HARDWARE_CAUSES, Party

# A node is taken out this near to the end of the job that it killed. The window is Meta's.
_BEFORE_END_US, _AFTER_END_US = 600 * US_PER_S, 300 * US_PER_S
_TOGETHER_US = 600 * US_PER_S
# Not repeated for each host, since `failure` and `culprit` say what they did.
_SPENT = ("state", "charged_to", "is_interruption", "failed_node", "fault_host", "down_host")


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


def _shortened(names: pl.Series) -> pl.Series:
    """Rows are many, but the names in them are few."""
    distinct = names.drop_nulls().unique()
    short = pl.select(short_hosts(pl.lit(distinct))).to_series()
    return names if short.equals(distinct) else names.replace(distinct, short)
