"""Operations that are known by global rank, in the form of the Inspector's records."""

import polars as pl

from flopledger.analytics.traces.dump_sets import members_of
from flopledger.core.facts import COLLECTIVES
from flopledger.core.frames import INT, TEXT, with_epoch_us
from flopledger.core.operations import BATCH, nccl_name

_SEQ, _IS_P2P = pl.col("seq"), pl.col("is_p2p")


def as_collectives(operations: pl.DataFrame) -> pl.DataFrame:
    """`seq` need only order a group's operations and be shared by its members.

    The Inspector counts each kind of collective apart, and a rank's sends and receives together.
    """
    number = (
        pl.when(_IS_P2P)
        .then(_SEQ.rank("ordinal").over("comm", "is_p2p", "rank"))
        .otherwise(_SEQ.rank("dense").over("comm", "op"))
    )
    rows = operations.with_columns(
        seq=number.cast(INT) - 1, pid="rank", size_bytes=pl.col("size_bytes").fill_null(0)
    )
    return with_epoch_us(COLLECTIVES.conform(rows)).with_columns(
        process=pl.format("rank {}", "rank")
    )


def dump_collectives(groups: pl.DataFrame, entries: pl.DataFrame) -> pl.DataFrame:
    """The finished entries of one set of dumps, as far as every member still holds them."""
    places = pl.DataFrame(
        [
            (group, rank, at, len(ranks))
            for group, ranks in members_of(groups, entries).items()
            for at, rank in enumerate(sorted(ranks))
        ],
        {"group": TEXT, "rank": INT, "comm_rank": INT, "comm_size": INT},
        orient="row",
    )
    peers = places.select("group", peer="rank", comm_peer="comm_rank")
    described = groups.filter(~pl.col("description").is_in(["", "undefined"]))
    hosts = groups.group_by("rank").agg(pl.col("host").max())
    names = {op: nccl_name(op) for op in entries["op"].unique()}
    done = entries.filter("finished").with_columns(pl.col("op").replace(names))
    # Rings begin at different operations, and dumps are taken at different moments.
    own_seq, by_member = _SEQ.filter(~_IS_P2P), ("group", "rank")
    held = done.with_columns(
        first=own_seq.min().over(by_member), last=own_seq.max().over(by_member)
    )
    is_shared = _SEQ.is_between(
        pl.col("first").max().over("group"), pl.col("last").min().over("group")
    )
    # A batch of sends and receives has an entry for each, and one that closes it.
    closes_batch = (pl.col("op") == BATCH) & (pl.len().over(*by_member, "is_p2p", "seq") > 1)
    is_timed = pl.col("duration_us").is_not_null() & pl.col("end_us").is_not_null()
    return as_collectives(
        held.filter((_IS_P2P | is_shared) & ~closes_batch)
        .sort("rank", "record")
        .filter(_IS_P2P | pl.struct(*by_member, "is_p2p", "seq").is_last_distinct())
        .join(places, on=by_member, maintain_order="left")
        .join(peers, on=("group", "peer"), how="left", maintain_order="left")
        .join(described.select("group", "description").unique("group"), on="group", how="left")
        .join(hosts, on="rank", how="left")
        .with_columns(
            comm="group",
            seq=pl.when(_IS_P2P).then("record").otherwise("seq"),
            peer="comm_peer",
            host=pl.col("host").fill_null(""),
            time=pl.when(is_timed).then("end_us").otherwise("time_us"),
            duration_us=pl.when(is_timed).then("duration_us"),
            gpu_timed=is_timed,
        )
    )
