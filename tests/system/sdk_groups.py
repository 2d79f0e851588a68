"""Runs under torchrun: two tensor-parallel pairs, in which rank 2 is slow, and a forking loader."""

import time

import torch
import torch.distributed as dist

import flopledger_sdk

with flopledger_sdk.Run("groups") as run:
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    tensor_group = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
    data_group = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][rank % 2]
    values = torch.zeros(300_000)
    loader = torch.utils.data.DataLoader(torch.zeros(24, 8, dtype=torch.long), num_workers=1)
    for step, batch in enumerate(run.watch(loader)):
        with run.step(step, tokens=batch.numel() / 2):
            for _ in range(2):
                time.sleep(0.05 + 0.15 * (rank == 2))
                dist.all_reduce(values, group=tensor_group)
            dist.all_reduce(values, group=data_group)
dist.destroy_process_group()
