"""Infer from communicators which ranks do like work, and what each group is for."""

import re
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
import polars as pl

from flopledger.analytics.buckets import Buckets, order_by
from flopledger.analytics.stragglers.robust import Ints

BULK_BYTES = 8192
_MIN_REPEATS = 4
_MAX_TENSOR_GROUP = 72
_MAX_STAGES = 256


class Role(StrEnum):
    TENSOR = "tensor"
    CONTEXT = "context"
    EXPERT = "expert"
    DATA = "data"
    PIPELINE = "pipeline"
    OTHER = "other"


# The first match wins: Megatron has DATA_PARALLEL_GROUP_WITH_CP and EXPERT_DATA_PARALLEL_GROUP.
_DESCRIBED = (
    (Role.DATA, re.compile(r"data|(^|_)(dp|fsdp)(_|$)", re.IGNORECASE)),
    (Role.EXPERT, re.compile(r"expert_model|(^|_)ep$", re.IGNORECASE)),
    (Role.TENSOR, re.compile(r"tensor_(model_)?parallel|(^|_)tp$", re.IGNORECASE)),
    (Role.CONTEXT, re.compile(r"^context|(^|_)cp$", re.IGNORECASE)),
)


@dataclass(frozen=True)
class Kind:
    """Communicators that play the same part, each for other ranks."""

    role: Role
    stages: tuple[int, ...]
    size: int


@dataclass
class Layout:
    stage_of: Ints
    """By process. Ranks of one stage run the same program."""
    kinds: list[Kind]
    comms: pl.DataFrame
    """The `kind` of each `comm`."""
    members: pl.DataFrame
    """`proc`, `comm`, `comm_rank` and `kind`."""
    has_sends: bool

    @property
    def stages(self) -> int:
        return int(self.stage_of.max()) + 1

    @property
    def hides_pipeline(self) -> bool:
        """Stages must wait for one another, and nothing records it."""
        return self.stages > 1 and not self.has_sends

    def column(self, kind: int, name: str = "comm") -> Ints:
        """Each process's communicator of that kind, or its rank in it; negative if it has none."""
        own = self.members.filter(pl.col("kind") == kind)
        values = -1 - np.arange(len(self.stage_of))
        values[own["proc"].to_numpy()] = own[name].to_numpy()
        return values

    def kinds_of(self, stage: int, role: Role) -> list[int]:
        """Widest first."""
        found = [at for at, k in enumerate(self.kinds) if k.role == role and stage in k.stages]
        return sorted(found, key=lambda at: -self.kinds[at].size)


def infer_layout(records: pl.DataFrame, processes: int) -> Layout:
    """`records` name processes and communicators by number, and exchanges are collectives."""
    members = records.group_by("proc", "comm").agg(pl.col("comm_rank").first()).sort("comm", "proc")
    comms = _describe(records).join(
        members.group_by("comm").agg(stride=pl.col("proc").diff().median().fill_null(0)), on="comm"
    )
    members = members.join(comms, on="comm", maintain_order="left")
    pipes = members.filter("has_sends")
    stage_of = _pipeline_stages(pipes, processes) if len(pipes) else _islands(members, processes)
    members = members.with_columns(stage=pl.Series(stage_of).gather(members["proc"]))
    comms = _with_kinds(comms, members)
    kinds = _name_kinds(comms, np.bincount(stage_of))
    comms = comms.select("comm", "kind")
    members = members.select("proc", "comm", "comm_rank").join(comms, on="comm")
    return Layout(stage_of, kinds, comms, members.sort("proc", "comm"), len(pipes) > 0)


def is_bulk(size_bytes: pl.Expr) -> pl.Expr:
    """Some formats give no size, and then any operation may be a large one."""
    return (size_bytes >= BULK_BYTES) | (size_bytes.max() < BULK_BYTES)


def _describe(records: pl.DataFrame) -> pl.DataFrame:
    op = pl.col("op")
    comm = records["comm"].to_numpy()
    same = Buckets(comm, records["op"].to_physical().to_numpy(), records["seq"].to_numpy())
    first_us = same.lowest(records["end_us"].to_numpy())
    order = order_by(comm[same.firsts], first_us)
    operations = (
        records.select("comm", "op", "is_p2p", "description")[same.firsts[order]]
        .with_columns(
            size_bytes=same.highest(records["size_bytes"].to_numpy())[order],
            comm_size=same.highest(records["comm_size"].to_numpy())[order],
            first_us=first_us[order],
        )
        .with_columns(is_bulk=is_bulk(pl.col("size_bytes")))
        .set_sorted("comm")
    )
    # Sharded parameters are gathered layer after layer in the forward pass, with no reduction.
    gathers = (op == "AllGather") & pl.col("is_bulk")
    is_same = [pl.col("comm") == pl.col("comm").shift(n) for n in (1, 2)]
    # At a communicator's start, whether it is the third in a row is unknown.
    operations = operations.with_columns(
        is_third=gathers
        & pl.when(is_same[0]).then(gathers.shift(1))
        & pl.when(is_same[1]).then(gathers.shift(2)),
        is_exchange=(op == "AllToAll") & pl.col("is_bulk"),
        is_ring=op == "Ring",
    )
    return operations.group_by("comm").agg(
        pl.col("description").max().cast(pl.String),
        pl.col("first_us").min(),
        size=pl.col("comm_size").max(),
        has_sends=pl.col("is_p2p").sum() >= _MIN_REPEATS,
        count=pl.col("is_bulk").sum(),
        bytes=pl.col("size_bytes").top_k(_MIN_REPEATS).min(),
        exchanges=pl.col("is_exchange").sum() >= _MIN_REPEATS,
        is_ring=pl.col("is_ring").any(),
        is_sharded=pl.col("is_third").mean().fill_null(0) > 0.1,
    )


def _pipeline_stages(pipes: pl.DataFrame, processes: int) -> Ints:
    """A pipeline is one communicator, or a chain of pairs. Either way stages rise with rank."""
    proc, comm, rank = (pipes[name].to_numpy() for name in ("proc", "comm", "comm_rank"))
    stage = np.zeros(processes, np.int64)
    np.maximum.at(stage, proc, rank)
    for _ in range(_MAX_STAGES):
        first = np.zeros(comm.max() + 1, np.int64)
        first[comm[rank == 0]] = stage[proc[rank == 0]]
        before = stage.copy()
        np.maximum.at(stage, proc, first[comm] + rank)
        if np.array_equal(before, stage):
            break
    # A process with no record of a send may be of any stage, so it is like no other.
    stage[np.bincount(proc, minlength=processes) == 0] = stage.max() + 1
    return np.unique(stage, return_inverse=True)[1]


def _islands(members: pl.DataFrame, processes: int) -> Ints:
    """Sets of processes joined by groups that move real data, and of which everyone has one.

    That leaves out what spans pipeline stages: scalars, and the tied embeddings.
    """
    bulk = members.filter(pl.col("count") >= _MIN_REPEATS, pl.col("size") > 1).filter(
        pl.col("bytes") * 100 >= pl.col("bytes").max().over("proc").clip(upper_bound=10**7)
    )
    held = bulk.group_by("proc", "size").len()
    everyone = max(round(0.9 * held["proc"].n_unique()), 1)
    usual = held.group_by("size").agg(
        usual=pl.col("len").sort(descending=True).slice(everyone - 1, 1).sum()
    )
    nearest_first = pl.col("stride").rank("ordinal").over("proc", "size")
    like = bulk.join(usual, on="size", maintain_order="left").filter(
        nearest_first <= pl.col("usual")
    )
    proc, comm = like["proc"].to_numpy(), like["comm"].to_numpy()
    label = np.arange(processes)
    while len(proc):
        least = np.full(comm.max() + 1, processes)
        np.minimum.at(least, comm, label[proc])
        if np.array_equal(least[comm], label[proc]):
            break
        np.minimum.at(label, proc, least[comm])
    return np.unique(label, return_inverse=True)[1]


def _spans(members: pl.DataFrame) -> pl.DataFrame:
    """The `stages` of each communicator. One that lacks a member's file spans what its like do."""
    comms = members.group_by("comm").agg(
        pl.col("size", "has_sends", "exchanges").first(),
        stages=pl.col("stage").unique().sort(),
        lacks=pl.len() < pl.col("size").first(),
        one_a_stage=pl.len() == pl.col("stage").n_unique(),
    )
    shape = ("size", "has_sends", "exchanges")
    seen = comms.group_by(*shape, "stages").agg(pl.col("lacks").all()).sort(*shape, "stages").rows()
    rows = []
    for comm, *own_shape, stages, _, one_a_stage in comms.filter("lacks").iter_rows():
        alike = [row[-2:] for row in seen if list(row[:-2]) == own_shape]
        is_usual = any(other == stages and not all_lack for other, all_lack in alike)
        wider = [other for other, _ in alike if {*stages} < {*other}]
        if wider and not is_usual and (one_a_stage or len(stages) > 1):
            rows.append((comm, max(wider, key=len)))
    widened = pl.DataFrame(rows, {"comm": pl.Int64, "stages": pl.List(pl.Int64)}, orient="row")
    return pl.concat([comms.select("comm", "stages").join(widened, on="comm", how="anti"), widened])


def _with_kinds(comms: pl.DataFrame, members: pl.DataFrame) -> pl.DataFrame:
    """Where a process has several communicators of one size, their traffic tells them apart."""
    comms = comms.join(_spans(members), on="comm").with_columns(
        span=pl.col("stages").cast(pl.List(pl.String)).list.join(" ")
    )
    alike = ("span", "size", "has_sends", "exchanges")

    def level(name: str) -> pl.Expr:
        return ((pl.col(name) + 1).log().diff() > 0.3).fill_null(False).cum_sum().over(alike)

    comms = comms.sort("count").with_columns(busy=level("count"))
    comms = comms.sort("bytes").with_columns(heavy=level("bytes"))
    turns = (
        members.select("proc", "comm")
        .join(comms, on="comm")
        .sort("busy", "heavy", "stride", "first_us", descending=True)
        .with_columns(turn=pl.int_range(pl.len()).over("proc", *alike))
        .group_by("comm")
        .agg(pl.col("turn").max())
    )
    kind = pl.struct(*alike, "turn").rank("dense").cast(pl.Int64) - 1
    return comms.join(turns, on="comm").with_columns(kind=kind)


def _name_kinds(comms: pl.DataFrame, stage_sizes: Ints) -> list[Kind]:
    rows = (
        comms.group_by("kind")
        .agg(
            pl.col("stages", "size", "has_sends", "exchanges").first(),
            pl.col("count", "stride").median(),
            pl.col("is_ring", "is_sharded").mean() > 0.5,
            pl.col("description").max(),
        )
        .sort("kind")
        .to_dicts()
    )
    sends = max((row["count"] for row in rows if row["has_sends"]), default=0)
    roles: dict[int, Role] = {}
    unnamed: dict[int, list[dict[str, int]]] = {}
    for row in rows:
        described = (role for role, name in _DESCRIBED if name.search(row["description"] or ""))
        if row["has_sends"]:
            roles[row["kind"]] = Role.PIPELINE
        elif len(row["stages"]) > 1 or row["size"] < 2 or row["count"] < _MIN_REPEATS:
            roles[row["kind"]] = Role.OTHER
        elif role := next(described, None):
            roles[row["kind"]] = role
        elif row["is_ring"] or row["exchanges"]:
            roles[row["kind"]] = Role.CONTEXT if row["is_ring"] else Role.EXPERT
        else:
            unnamed.setdefault(row["stages"][0], []).append(row)
    for stage, own in unnamed.items():
        rarest = min(row["count"] for row in own)
        # Context ranks gather too, but far more often than gradients are reduced.
        sharded = [row for row in own if row["is_sharded"] and row["count"] <= 4 * rarest]
        frequent = iter((Role.TENSOR, Role.CONTEXT))
        for row in sorted(own, key=lambda row: (row["stride"], -row["count"], row["size"])):
            is_part = len(own) > 1 and row["size"] < stage_sizes[stage]
            is_inner = any(row["stride"] < other["stride"] for other in sharded)
            is_frequent = is_part and (row["count"] >= 1.3 * rarest or is_inner)
            is_model = (is_frequent or 0 < sends < 2 * row["count"]) and row not in sharded
            is_model &= row["size"] <= _MAX_TENSOR_GROUP
            roles[row["kind"]] = next(frequent, Role.DATA) if is_model else Role.DATA
    return [Kind(roles[row["kind"]], tuple(row["stages"]), row["size"]) for row in rows]
