"""NCCL runs an all-to-all, or one turn of a ring, as sends and receives in one kernel."""

import numpy as np
import polars as pl

from flopledger.analytics.buckets import Buckets, changes, order_by
from flopledger.analytics.stragglers.robust import Flags, Ints

_CONSISTENT = 0.99
_WRITE_DELAY_US = 1000


def join_exchanges(rows: pl.DataFrame) -> pl.DataFrame:
    """Each such kernel becomes one collective."""
    at = np.flatnonzero((rows["is_p2p"] & rows["peer"].is_not_null()).to_numpy())
    if not len(at):
        return rows
    at = at[order_by(*(rows[name].to_numpy()[at] for name in ("comm", "proc", "seq")))]
    opens, lanes = _lanes(rows, at)
    exchanges = _exchanges(lanes)
    if exchanges.is_empty():
        return rows
    is_own = np.isin(rows["comm"].to_numpy()[at], exchanges["comm"].to_numpy())
    own = rows[at[is_own]].with_columns(opens=opens[is_own])
    joined = (
        _number_kernels(own.join(exchanges, on="comm", maintain_order="left"))
        .group_by("proc", "comm", "kernel")
        .agg(
            pl.col("comm_rank", "comm_size", "description", "is_ring", "targets").first(),
            pl.col("end_us", "duration_us").max(),
            received=pl.col("size_bytes").filter(pl.col("op") == "Recv").mean(),
            either=pl.col("size_bytes").mean(),
        )
        .with_columns(
            seq="kernel",
            op=pl.when("is_ring")
            .then(pl.lit("Ring"))
            .otherwise(pl.lit("AllToAll"))
            .cast(rows["op"].dtype),
            is_p2p=False,
            peer=pl.lit(None, pl.Int64),
            size_bytes=(pl.coalesce("received", "either") * pl.col("targets")).cast(pl.Int64),
        )
    )
    rest = rows.filter(~(pl.col("is_p2p") & pl.col("comm").is_in(exchanges["comm"].implode())))
    return pl.concat([rest, joined.select(rows.columns)], how="vertical_relaxed")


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


def _lanes(rows: pl.DataFrame, at: Ints) -> tuple[Flags, pl.DataFrame]:
    """Which of these rows open a kernel, and how each process uses each communicator."""

    def column(name: str) -> Ints:
        return rows[name].fill_null(0).to_numpy()[at]

    is_first = changes(column("comm"), column("proc"))
    opens = is_first | _are_apart(column("end_us"), column("duration_us"))
    lanes = Buckets(np.cumsum(is_first))
    is_send = (rows["op"] == "Send").to_numpy()[at]
    peers = Buckets(lanes.of, column("peer"))
    lane_of_peer = lanes.of[peers.firsts]
    targets = np.bincount(lane_of_peer[peers.highest(is_send)], minlength=len(lanes))
    # In a pipeline, the sends of the warm-up break any short period.
    turns = Buckets(lanes.of, column("seq") % (2 * targets.clip(1))[lanes.of])
    sent, by_lane = turns.total(is_send) / turns.sizes, Buckets(lanes.of[turns.firsts])
    return opens, rows.select("comm", "comm_size", "comm_rank")[at[is_first]].with_columns(
        peers=np.bincount(lane_of_peer),
        targets=targets,
        together=1 - lanes.total(opens) / lanes.sizes,
        same=by_lane.lowest(np.maximum(sent, 1 - sent)),
        sends=by_lane.highest(sent) > 0.5,
    )


def _are_apart(end_us: Ints, duration_us: Ints) -> Flags:
    slack_us = 0.75 * duration_us[:-1] + np.minimum(duration_us[1:] / 4, _WRITE_DELAY_US)
    return np.append(True, np.diff(end_us - duration_us) > slack_us)


def _exchanges(lanes: pl.DataFrame) -> pl.DataFrame:
    """The communicators whose sends are exchanges."""
    vouched = pl.col("is_regular") & pl.col("has_first")
    return (
        lanes.group_by("comm")
        .agg(
            pl.col("peers", "targets", "together").median(),
            pl.col("same").min(),
            pl.col("sends").any(),
            size=pl.col("comm_size").max(),
            has_first=pl.col("comm_rank").min() == 0,
        )
        .with_columns(
            is_regular=(pl.col("same") >= _CONSISTENT)
            & pl.col("sends")
            & (pl.col("together") > 0.2)
        )
        # A pipeline's last stage is regular too, so only a group's first rank can vouch for it.
        .filter((pl.col("peers") >= 3) | (pl.col("is_regular") & vouched.any().over("size")))
        .select("comm", "targets", is_ring=(pl.col("targets") < 2) & (pl.col("size") > 2))
    )
