"""Time and memory to judge and price a pipelined job of 16,384 GPUs with one slow rank.

It is run twice: as a trace that times compute, with one rank of each tensor group of four, and as
the Inspector's records of every rank, a tenth of them lost. Each runs in a process of its own,
from a table in memory to findings. Sorting the same table is the yardstick.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl

from flopledger.analytics.stragglers.attribution import attribute_launch, attribute_ops
from flopledger.analytics.stragglers.heat import rank_work
from flopledger.analytics.stragglers.launches import Launch
from flopledger.analytics.stragglers.wording import findings_of
from flopledger.core.facts import COLLECTIVES
from flopledger.core.frames import with_epoch_us
from flopledger.core.places import NO_PLACES

STAGES, TRANSFER_S, GRADIENTS_S = 4, 0.002, 0.1
WORK_S = {"forward": 0.1, "backward": 0.2}
SLOW_STAGE, SLOW_REPLICA = 1, 5


def turns(stage: int, batches: int) -> list[tuple[str, int]]:
    """One forward pass, one backward pass, after a warm-up."""
    ahead = min(STAGES - 1 - stage, batches)
    order = [("forward", batch) for batch in range(ahead)]
    for batch in range(batches):
        order += [("forward", batch + ahead)] * (batch + ahead < batches) + [("backward", batch)]
    return order


def run_job(replicas: int, steps: int, batches: int, slow: float) -> tuple[pl.DataFrame, float]:
    """Every operation, and how long the job took."""
    chance, parts, now_s = np.random.default_rng(0), [], 0.0

    def add(
        step: int, stage: int, op: str, seq: int, start_s: np.ndarray, end_s: np.ndarray
    ) -> None:
        columns = {"replica": np.arange(replicas), "start_s": start_s, "end_s": end_s}
        parts.append(pl.DataFrame({**columns, "step": step, "stage": stage, "op": op, "seq": seq}))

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
    return pl.concat(parts).with_columns(
        pl.col("step", "stage", "seq").cast(pl.Int64),
        rank=pl.col("stage") * replicas + pl.col("replica"),
        start_us=(pl.col("start_s") * 1e6).cast(pl.Int64),
        duration_us=((pl.col("end_s") - pl.col("start_s")) * 1e6).cast(pl.Int64),
    ), now_s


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
        seq=by_group(is_p2p.cum_sum().over("rank"), "step", "step"),
        comm_rank=by_group(stage, replica, "rank"),
        comm_size=by_group(STAGES, gpus // STAGES, gpus),
        size_bytes=by_group(2**24, 2**26, 4),
        peer=pl.when(is_p2p).then(stage + 2 * (op.str.starts_with("forward") == is_send) - 1),
        host=pl.format("gpu-{}", pl.col("rank") // 8),
        pid="rank",
        time=1_780_000_000_000_000 + pl.col("start_us") + pl.col("duration_us"),
        is_p2p=is_p2p,
        gpu_timed=True,
    ).sample(fraction=0.9, seed=0)
    process = pl.format("{} pid {}", "host", "pid")
    return with_epoch_us(COLLECTIVES.conform(records)).with_columns(process=process)


def measure(path: Path, gpus: int) -> tuple[list[tuple[str, list[int], float]], str]:
    rows = pl.read_parquet(path)
    began_s, began_cpu_s = time.perf_counter(), time.process_time()
    found = attribute_ops(rows) if "chunk" in rows.columns else attribute_launch(Launch(rows))
    findings = [one.finding for one in findings_of(found, NO_PLACES, gpus)]
    cells = len(rank_work(found.trace, found.processes)) if found.trace else 0
    took_s, cpu_s = time.perf_counter() - began_s, time.process_time() - began_cpu_s
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    began_s = time.perf_counter()
    rows.sort("op", "seq", "duration_us")
    sorts = took_s / (time.perf_counter() - began_s)
    figures = (
        f"{len(rows):,} | {took_s:.1f} | {cpu_s:.1f} | {sorts:.1f} | {peak_mib:,.0f} | {cells:,}"
    )
    return [(f.kind, f.ranks, f.slowdown or 0) for f in findings], figures


def write(path: Path, gpus: int, is_ops: bool) -> tuple[int, float]:
    """Returns the slow rank, and the slowdown against the same job without it."""
    shape = (gpus // STAGES // 4, 5, 32) if is_ops else (gpus // STAGES, 8, 8)
    rows, took_s = run_job(*shape, slow=1.3)
    (as_ops if is_ops else as_collectives)(rows, gpus).write_parquet(path)
    rank = (SLOW_STAGE * shape[0] + SLOW_REPLICA) * (4 if is_ops else 1)
    return rank, took_s / run_job(*shape, slow=1)[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=16_384, help="a multiple of 128")
    gpus = parser.parse_args().gpus
    print("| Input | Rows | Wall s | CPU s | Sorts | Peak MiB | Heat map rows | Slowdown | True |")
    print("|---|---|---|---|---|---|---|---|---|")
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
    ):
        for name, is_ops in (("Timed compute", True), ("Inspector", False)):
            path = Path(folder, "rows.parquet")
            rank, true = pool.submit(write, path, gpus, is_ops).result()
            findings, figures = pool.submit(measure, path, gpus).result()
            if [finding[:2] for finding in findings] != [("slow_rank", [rank])]:
                sys.exit(f"{name}: rank {rank} is slow, but the findings are {findings}")
            print(f"| {name} | {figures} | {findings[0][2]:.3f} | {true:.3f} |", flush=True)


if __name__ == "__main__":
    main()
