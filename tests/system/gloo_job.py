"""A small data-parallel training on Gloo, with planted faults. PyTorch's own Python runs it.

    gloo_job.py FOLDER SCENARIO...

Each scenario leaves FOLDER/SCENARIO/traces, from the profiler, and FOLDER/SCENARIO/dumps, from the
Flight Recorder. Work is mostly sleep, so that ranks need no core of their own.
"""

import multiprocessing
import os
import sys
import time
from datetime import timedelta
from pathlib import Path

os.environ |= {"TORCH_FR_BUFFER_SIZE": "2000", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}

import torch
import torch._dynamo  # the optimizer imports it, and once is enough for all ranks
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile, schedule

RANKS, STEPS, WORK_S = 4, 40, 0.1
SLOW_RANK, SLOW_S = 2, 0.06
PAUSED_RANK, PAUSE_S, PAUSED_STEPS = 1, 0.5, (5, 13, 19, 28, 35)
HUNG_RANK, HUNG_STEP, TIMEOUT_S = 3, 8, 3


def train_step(scenario, rank, step, model, optimizer):
    delay_s = WORK_S
    if scenario == "slow_rank" and rank == SLOW_RANK:
        delay_s += SLOW_S
    if scenario == "pauses" and rank == PAUSED_RANK and step in PAUSED_STEPS:
        delay_s += PAUSE_S
    loss = model(torch.randn(8, 64)).square().mean()
    time.sleep(delay_s)
    if scenario == "mismatch" and (rank, step) == (HUNG_RANK, HUNG_STEP):
        dist.broadcast(loss.detach(), 0)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    dist.all_reduce(loss.detach())


def run_rank(folder, scenario, rank, stopped):
    timeout = timedelta(seconds=60)
    store = dist.FileStore(str(folder.with_suffix(".store")), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timeout)
    layers = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
    model = torch.nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    plan = schedule(wait=0, warmup=2, active=STEPS)
    with profile(activities=[ProfilerActivity.CPU], schedule=plan, record_shapes=True) as profiler:
        try:
            for step in range(STEPS):
                if scenario in ("hang", "mismatch") and step == HUNG_STEP:
                    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=TIMEOUT_S))
                if scenario == "hang" and (rank, step) == (HUNG_RANK, HUNG_STEP):
                    break
                train_step(scenario, rank, step, model, optimizer)
                profiler.step()
        except RuntimeError as error:
            print(f"rank {rank}: {error}", file=sys.stderr)
        stopped.wait(60)
    profiler.export_chrome_trace(str(folder / "traces" / f"rank{rank}.pt.trace.json"))
    (folder / "dumps" / f"trace_{rank}").write_bytes(torch._C._distributed_c10d._dump_fr_trace())
    stopped.wait(60)
    os._exit(0)


def run(folder, scenario):
    for part in ("traces", "dumps"):
        (folder / part).mkdir(parents=True)
    forks = multiprocessing.get_context("fork")
    stopped = forks.Barrier(RANKS)
    ranks = [
        forks.Process(target=run_rank, args=(folder, scenario, rank, stopped), daemon=True)
        for rank in range(RANKS)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(120)
    if any(process.exitcode != 0 for process in ranks):
        sys.exit(f"{scenario}: the ranks ended with {[process.exitcode for process in ranks]}")


if __name__ == "__main__":
    for name in sys.argv[2:]:
        run(Path(sys.argv[1]) / name, name)
