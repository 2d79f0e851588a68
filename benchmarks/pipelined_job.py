"""A pipelined job with one slow rank, as the tables that the analysis reads from the store.

Usage: python benchmarks/pipelined_job.py FILE GPUS ops|collectives. It prints the truth.
"""

import json
import sys
from collections.abc import Iterator

import numpy as np
import polars as pl

from flopledger.core.facts import COLLECTIVES
from flopledger.core.frames import with_epoch_us

STAGES, TRANSFER_S, GRADIENTS_S = 4, 0.002, 0.1
WORK_S = {"forward": 0.1, "backward": 0.2}
SLOW_STAGE, SLOW_REPLICA = 1, 5

Part = dict[str, object]


def turns(stage: int, batches: int) -> list[tuple[str, int]]:
    """One forward pass, one backward pass, after a warm-up."""
    ahead = min(STAGES - 1 - stage, batches)
    order = [("forward", batch) for batch in range(ahead)]
    for batch in range(batches):
        order += [("forward", batch + ahead)] * (batch + ahead < batches) + [("backward", batch)]
    return order


def run_job(
    replicas: int, steps: int, batches: int, slow: float
) -> Iterator[tuple[list[Part], float]]:
    """The operations of each step, and when it ended."""
    chance, now_s = np.random.default_rng(0), 0.0
    parts: list[Part] = []

    def add(
        step: int, stage: int, op: str, seq: int, start_s: np.ndarray, end_s: np.ndarray
    ) -> None:
        times = {"replica": np.arange(replicas), "start_s": start_s, "end_s": end_s}
        parts.append({**times, "step": step, "stage": stage, "op": op, "seq": seq})

    for step in range(steps):
        free_s = [np.full(replicas, now_s) for _ in range(STAGES)]
        left = [turns(stage, batches) for stage in range(STAGES)]
        done_s: dict[tuple[int, str, int], np.ndarray] = {}
        while any(left):
            for stage in (stage for stage in range(STAGES) if left[stage]):
                way, batch = left[stage][0]
                source, start_s = stage - 1 if way == "forward" else stage + 1, free_s[stage]
                if 0 <= source < STAGES:
                    if (sent_s := done_s.get((source, way, batch))) is None:
                        continue
                    start_s = np.maximum(start_s, sent_s) + TRANSFER_S
                    add(step, source, f"{way}-send", batch, sent_s, sent_s + TRANSFER_S)
                    add(step, stage, f"{way}-recv", batch, free_s[stage], start_s)
                work_s = WORK_S[way] * chance.normal(1, 0.02, replicas)
                work_s[SLOW_REPLICA] *= slow if stage == SLOW_STAGE else 1
                free_s[stage] = done_s[stage, way, batch] = start_s + work_s
                add(step, stage, f"{way}-compute", batch, start_s, free_s[stage])
                left[stage].pop(0)
        reduced_s = [np.full(replicas, own_s.max() + GRADIENTS_S) for own_s in free_s]
        now_s = max(own_s[0] for own_s in reduced_s) + 0.001
        for stage in range(STAGES):
            add(step, stage, "grads-reduce-scatter", 0, free_s[stage], reduced_s[stage])
            end_s = np.full(replicas, now_s)
            add(step, stage, "optimizer-clip-main-grad", 0, reduced_s[stage], end_s)
        yield parts[:], now_s
        parts.clear()


def as_table(parts: list[Part]) -> pl.DataFrame:
    return pl.concat(map(pl.DataFrame, parts), rechunk=True).with_columns(
        pl.col("step", "stage", "seq").cast(pl.Int64),
        rank=pl.col("stage") * (pl.col("replica").max() + 1) + pl.col("replica"),
        start_us=(pl.col("start_s") * 1e6).cast(pl.Int64),
        duration_us=((pl.col("end_s") - pl.col("start_s")) * 1e6).cast(pl.Int64),
    )


def as_ops(rows: pl.DataFrame, gpus: int) -> pl.DataFrame:
    return rows.with_columns(pl.col("rank") * 4, chunk="stage", world_size=gpus)


def as_collectives(rows: pl.DataFrame, gpus: int) -> pl.DataFrame:
    op, stage, replica = pl.col("op"), pl.col("stage"), pl.col("replica")
    is_send, is_p2p = op.str.ends_with("send"), op.str.contains("send|recv")
    is_data = op == "grads-reduce-scatter"

    def by_group(pipeline: object, data: object, world: object) -> pl.Expr:
        return pl.when(is_p2p).then(pipeline).when(is_data).then(data).otherwise(world)

    rows = rows.filter(~op.str.ends_with("compute")).sort("rank", "start_us", ~is_send)
    direction = pl.when(is_send).then(pl.lit("Send")).otherwise(pl.lit("Recv"))
    records = rows.select(
        "duration_us",
        comm=by_group(pl.format("p{}", replica), pl.format("d{}", stage), pl.lit("world")),
        op=by_group(direction, pl.lit("ReduceScatter"), pl.lit("AllReduce")),
        seq=by_group(
            (is_p2p.cum_sum() + pl.col("step") * is_p2p.sum()).over("rank"), "step", "step"
        ),
        comm_rank=by_group(stage, replica, "rank"),
        comm_size=by_group(STAGES, gpus // STAGES, gpus),
        size_bytes=by_group(2**24, 2**26, 4),
        peer=pl.when(is_p2p).then(stage + 2 * (op.str.starts_with("forward") == is_send) - 1),
        host=pl.format("gpu-{}", pl.col("rank") // 8),
        pid="rank",
        time=1_780_000_000_000_000 + pl.col("start_us") + pl.col("duration_us"),
        is_p2p=is_p2p,
        gpu_timed=True,
    ).sample(fraction=0.9, seed=rows["step"][0])
    return with_epoch_us(COLLECTIVES.conform(records))


def main(path: str, gpus: int, is_ops: bool) -> None:
    shape = (gpus // STAGES // 4, 5, 32) if is_ops else (gpus // STAGES, 8, 8)
    steps = list(run_job(*shape, slow=1.3))
    took_s = steps[-1][1]
    convert = as_ops if is_ops else as_collectives
    rows = pl.concat([convert(as_table(steps.pop(0)[0]), gpus).lazy() for _ in range(shape[1])])
    # In the order of the table's key, as the store gives them.
    key = ("step", "rank", "op", "seq") if is_ops else ("comm", "op", "seq", "comm_rank")
    rows.sort(key).sink_parquet(path)
    *_, (_, healthy_s) = run_job(*shape, slow=1)
    rank = (SLOW_STAGE * shape[0] + SLOW_REPLICA) * (4 if is_ops else 1)
    print(json.dumps({"rank": rank, "slowdown": took_s / healthy_s}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3] == "ops")
