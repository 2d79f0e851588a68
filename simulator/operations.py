"""The record of NCCL operations, numbered as NCCL and PyTorch number them."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import polars as pl

from flopledger.simulator.arrays import Floats, Ints
from flopledger.simulator.layout import Role

OPS = ("AllReduce", "AllGather", "ReduceScatter", "Send", "Recv")


class Operation(NamedTuple):
    """One line of the schedule, for the ranks of one stage. Times are [step, rank]."""

    role: Role
    op: str
    ranks: Ints
    start_s: Floats
    end_s: Floats
    size_bytes: int | Floats
    peers: Ints | None = None
    """Global ranks."""
    batched: bool = False
    """Whether it is in the same kernel as the operation before it."""


def to_frame(operations: list[Operation], began_s: Floats, steps_before: Ints) -> pl.DataFrame:
    """One row a rank and operation; `steps_before` counts the attempt's earlier steps.

    `seq` counts as Inspector does, by type. `launch` counts as PyTorch does, by communicator.
    """
    counts: Counter[tuple[object, ...]] = Counter()
    numbered = []
    for one in operations:
        place = (int(one.ranks[0]), one.role.name, one.peers is None)
        keys = {"seq": (*place, one.op if one.peers is None else ""), "launch": place}
        counts[keys["seq"]] += 1
        counts[keys["launch"]] += not one.batched
        numbered.append({name: (key, counts[key]) for name, key in keys.items()})
    columns: dict[str, list[np.ndarray]] = {}
    for order, (one, numbers) in enumerate(zip(operations, numbered, strict=True)):
        values = {
            "rank": one.ranks.astype(np.int32),
            "group": one.role.group_of(one.ranks).astype(np.int32),
            "place": one.role.place_of(one.ranks).astype(np.int32),
            "peer": np.int32(-1) if one.peers is None else one.role.place_of(one.peers),
            "size_bytes": np.asarray(one.size_bytes, np.int64),
            "start_s": one.start_s + began_s[:, None],
            "end_s": one.end_s + began_s[:, None],
            "duration_s": one.end_s - one.start_s,
            "order": steps_before[:, None] * len(operations) + order,
            "line": np.int32(order),
        }
        for name, (key, number) in numbers.items():
            values[name] = steps_before[:, None] * counts[key] + number - (name == "seq")
        for name, value in values.items():
            columns.setdefault(name, []).append(np.broadcast_to(value, one.end_s.shape).ravel())
    frame = pl.DataFrame({name: np.concatenate(columns.pop(name)) for name in list(columns)})
    roles = [one.role.name for one in operations]
    return frame.with_columns(
        role=pl.Series(roles, dtype=pl.Enum(sorted(set(roles)))).gather(frame["line"]),
        op=pl.Series([one.op for one in operations], dtype=pl.Enum(OPS)).gather(frame["line"]),
    ).drop("line")
