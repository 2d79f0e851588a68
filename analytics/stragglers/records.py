"""A launch's records with processes and communicators numbered, and exchanges made collectives."""

from dataclasses import dataclass

import polars as pl

from flopledger.analytics.stragglers.launches import Launch

_COLUMNS = (
    *("proc", "comm", "op", "seq", "comm_rank", "comm_size", "is_p2p", "peer", "size_bytes"),
    *("end_us", "duration_us", "description"),
)
_CONSISTENT = 0.99
_WRITE_DELAY_US = 1000


@dataclass
class Records:
    processes: pl.DataFrame
    """`process`, `host`, `pid`, `rank` and `gpu_index`; a row's place is its `proc`."""
    rows: pl.DataFrame
    strays: pl.DataFrame
    """`proc` and `end_us` of operations that cannot be matched, and are not work either."""
    has_durations: bool
    has_exact_times: bool
    """Its times are those of the operations, and not of when they were written."""


def number_records(launch: Launch) -> Records:
    rows = launch.collectives
    ranks = pl.col("process").replace_strict(
        launch.global_ranks(), default=None, return_dtype=pl.Int64
    )
    processes = (
        rows.group_by("process")
        .agg(pl.col("host", "pid", "rank", "gpu_index").max())
        .with_columns(rank=pl.coalesce("rank", ranks))
        .sort("rank", "host", "pid", nulls_last=True)
    )
    is_timed = pl.col("gpu_timed") & pl.col("duration_us").is_not_null()
    timed, enqueued = rows.select(is_timed.sum(), (~pl.col("gpu_timed")).sum().alias("n")).row(0)
    has_durations = timed * 4 >= enqueued or rows["duration_us"].count() > len(rows) / 2
    is_usable = (pl.col("comm") != "") & (is_timed if has_durations else True)
    # Where the start is known, it is exact, while `time` can be when the record was written.
    end_us = pl.coalesce(pl.col("start_us") + pl.col("duration_us"), "time_us")
    is_exact = not has_durations or rows["start_us"].count() > 0.9 * len(rows)
    rows = rows.select(
        *(name for name in _COLUMNS if name not in ("proc", "comm", "end_us", "duration_us")),
        proc=pl.col("process").cast(pl.Enum(processes["process"])).to_physical().cast(pl.Int64),
        comm=pl.col("comm").cast(pl.Enum(rows["comm"].unique().sort())).to_physical(),
        end_us=end_us if has_durations else pl.coalesce("start_us", "time_us"),
        duration_us=pl.col("duration_us") if has_durations else pl.lit(0, pl.Int64),
        is_usable=is_usable,
    ).with_columns(pl.col("comm").cast(pl.Int64))
    usable = rows.filter("is_usable").select(_COLUMNS)
    strays = rows.filter(~pl.col("is_usable")).select("proc", "end_us")
    return Records(processes, _join_exchanges(usable), strays, has_durations, is_exact)


def _join_exchanges(rows: pl.DataFrame) -> pl.DataFrame:
    """NCCL runs an all-to-all, or one turn of a ring, as sends and receives in one kernel."""
    sends = rows.filter("is_p2p", pl.col("peer").is_not_null())
    if sends.is_empty():
        return rows
    lane, seq, op = ("proc", "comm"), pl.col("seq"), pl.col("op")
    duration_us, end_us = pl.col("duration_us"), pl.col("end_us")
    slack_us = 0.75 * duration_us.shift(1) + (duration_us / 4).clip(upper_bound=_WRITE_DELAY_US)
    is_apart = (end_us - duration_us).diff() > slack_us
    is_new_lane = (pl.col("proc").diff() != 0) | (pl.col("comm").diff() != 0)
    sends = sends.sort(*lane, "seq").with_columns(opens=(is_apart | is_new_lane).fill_null(True))
    lanes = sends.group_by(lane).agg(
        peers=pl.col("peer").n_unique(),
        targets=pl.col("peer").filter(op == "Send").n_unique(),
        together=1 - pl.col("opens").mean(),
    )
    # In a pipeline, the sends of the warm-up break any short period.
    turns = sends.join(lanes, on=lane).group_by(*lane, turn=seq % (2 * pl.col("targets").clip(1)))
    is_send = (op == "Send").mean()
    regular = (
        turns.agg(same=pl.max_horizontal(is_send, 1 - is_send), sends=is_send > 0.5)
        .group_by("comm")
        .agg(is_regular=(pl.col("same").min() >= _CONSISTENT) & pl.col("sends").any())
    )
    sizes = sends.group_by("comm").agg(
        size=pl.col("comm_size").max(), has_first=pl.col("comm_rank").min() == 0
    )
    vouched = pl.col("is_regular") & pl.col("has_first")
    exchanges = (
        lanes.group_by("comm")
        .agg(pl.col("peers", "targets", "together").median())
        .join(regular, on="comm")
        .join(sizes, on="comm")
        .with_columns(is_regular=pl.col("is_regular") & (pl.col("together") > 0.2))
        # A pipeline's last stage is regular too, so only a group's first rank can vouch for it.
        .filter((pl.col("peers") >= 3) | (pl.col("is_regular") & vouched.any().over("size")))
        .select("comm", "targets", is_ring=(pl.col("targets") < 2) & (pl.col("size") > 2))
    )
    if exchanges.is_empty():
        return rows
    joined = (
        _number_kernels(sends.join(exchanges, on="comm", maintain_order="left"))
        .group_by(*lane, "kernel")
        .agg(
            pl.col("comm_rank", "comm_size", "description", "is_ring", "targets").first(),
            pl.col("end_us", "duration_us").max(),
            received=pl.col("size_bytes").filter(op == "Recv").mean(),
            either=pl.col("size_bytes").mean(),
        )
        .with_columns(
            seq="kernel",
            op=pl.when("is_ring").then(pl.lit("Ring")).otherwise(pl.lit("AllToAll")),
            is_p2p=False,
            peer=pl.lit(None, pl.Int64),
            size_bytes=(pl.coalesce("received", "either") * pl.col("targets")).cast(pl.Int64),
        )
    )
    rest = rows.filter(~(pl.col("is_p2p") & pl.col("comm").is_in(exchanges["comm"].implode())))
    return pl.concat([rest, joined.select(_COLUMNS)], how="vertical_relaxed")


def _number_kernels(sends: pl.DataFrame) -> pl.DataFrame:
    """By their numbers where each kernel has as many operations, and else by counting them."""
    seq, lane = pl.col("seq"), ("proc", "comm")
    firsts = sends.filter("opens").with_columns(stride=seq.diff().over(lane))
    strides = (
        firsts.filter(pl.col("stride") > 0).group_by("comm").agg(pl.col("stride").mode().min())
    )
    phases = (
        firsts.drop("stride")
        .join(strides, on="comm")
        .with_columns(phase=seq % pl.col("stride"))
        .group_by("comm")
        .agg(
            pl.col("stride").first(),
            pl.col("phase").mode().min(),
            is_even=(pl.col("phase") == pl.col("phase").mode().min()).mean() > 0.6,
        )
    )
    # Records written in one go show no kernels, but each has a send and a receive for each peer.
    stride = pl.col("stride").fill_null(2 * pl.col("targets").cast(pl.Int64).clip(1))
    return sends.join(phases, on="comm", how="left", maintain_order="left").with_columns(
        kernel=pl.when(pl.col("is_even").fill_null(True))
        .then((seq - pl.col("phase").fill_null(0)) // stride)
        .otherwise(pl.col("opens").cum_sum().over(lane))
    )
